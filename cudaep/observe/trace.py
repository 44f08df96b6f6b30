"""`Trace`: what the host, the disk, the link and the GPU did, and when."""

import json
import os
import threading
import time
import warnings
from collections import deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

from cudaep import watch
from cudaep.device.interface import Device, Program, Stream
from cudaep.errors import not_accepted
from cudaep.observe.opened import Observed, opened
from cudaep.observe.profile import Profile
from cudaep.observe.timed import Run, TimedProgram, clock_offset
from cudaep.observe.watching import Watching
from cudaep.plan.steps import Command, Operand

if TYPE_CHECKING:
    from types import TracebackType

MOST_SPANS = 2_000_000  # half a gigabyte as JSON, which is about what Perfetto's page opens


class Owner(NamedTuple):
    number: int  # of a session or generator, or 0 for the process
    name: str


_PROCESS = Owner(0, "cudaep")


class Span(NamedTuple):
    owner: Owner
    lane: str  # compute, wait, copy, disk or host
    name: str
    start: int  # in nanoseconds since the trace was made
    stop: int
    nbytes: int = 0
    flops: int = 0
    kernel: str = ""
    thread: str = ""  # for the host's lanes


class Trace(Watching):
    """Records every session and generator of the process, inside a `with` block."""

    def __init__(self) -> None:
        self._started = time.perf_counter_ns()
        self._lock = threading.Lock()
        self._offsets: dict[Device, int] = {}
        self._host_spans: list[Span] = []
        self._runs: list[tuple[Owner, Run]] = []
        self._pending: deque[Run] = deque()
        self._count = 0

    def __exit__(self, kind: object, error: object, traceback: "TracebackType | None") -> None:
        super().__exit__(kind, error, traceback)
        self._collect(wait=True)

    def clear(self) -> None:
        """Forget what has been recorded so far, such as a warm-up."""
        self._collect(wait=True)
        with self._lock:
            self._host_spans, self._runs, self._count = [], [], 0

    def spans(self) -> list[Span]:
        """In order of their starts."""
        self._collect(wait=True)
        spans = list(self._host_spans)
        for owner, run in self._runs:
            shift = self._offsets[run.device] - self._started
            spans += (
                Span(owner, item.lane, item.label, start + shift, stop + shift, *work, item.kernel)
                for item, start, stop, work in run.timings()
            )
        return sorted(spans, key=lambda span: (span.start, -span.stop))

    def profile(self, runs: int = 1) -> Profile:
        """The time of each step. `runs` is the number of like calls that were recorded, to give figures for one."""
        self._collect(wait=True)
        return Profile.of([(owner.name, run) for owner, run in self._runs], runs)

    def save(self, path: str | os.PathLike[str]) -> None:
        """As JSON in the Trace Event Format, which ui.perfetto.dev opens."""
        Path(path).expanduser().write_text(
            json.dumps({"displayTimeUnit": "ns", "traceEvents": list(_events(self.spans()))})
        )

    def report(self, session: Observed, path: str | os.PathLike[str], runs: int = 1) -> None:
        """Write a page of HTML on an open session or generator. Of `runs` like calls, it draws the last."""
        from cudaep.observe.report import page

        own = [span for span in self.spans() if span.owner.number in (session.number, _PROCESS.number)]
        steps = [span for span in own if span.lane == "compute"]
        earlier = len(steps) - len(steps) // runs
        start = steps[earlier - 1].stop if earlier else 0
        profile = Profile.of([(owner.name, run) for owner, run in self._runs if owner.number == session.number], runs)
        drawn = [span for span in own if span.start >= start]
        Path(path).expanduser().write_text(page(session, profile, drawn), "utf-8")

    @contextmanager
    def span(self, lane: watch.HostLane, name: str, nbytes: int, owner: Owner = _PROCESS) -> Iterator[None]:
        start = time.perf_counter_ns() - self._started
        try:
            yield
        finally:
            stop, thread = time.perf_counter_ns() - self._started, threading.current_thread().name
            if self._has_room(1):
                self._host_spans.append(Span(owner, lane, name, start, stop, nbytes, thread=thread))

    def program(self, device: Device, commands: Sequence[Command], register: Callable[[Operand], int]) -> Program:
        if device not in self._offsets:
            self._offsets[device] = clock_offset(device)
        return TimedProgram(device, commands, register, self._record)

    def _record(self, stream: Stream, launch: Callable[[], None], make_run: Callable[[], Run]) -> None:
        owners = (Owner(each.number, each.name) for each in opened() if each._holder._stream is stream)
        owner = next(owners, _PROCESS)
        with self.span("host", "launch", 0, owner):
            launch()
        if watch.watcher is self and self._has_room(0):
            run = make_run()
            with self._lock:
                self._pending.append(run)
                self._runs.append((owner, run))
            self._has_room(run.count)
        self._collect(wait=False)

    def _has_room(self, spans: int) -> bool:
        with self._lock:
            had_room = self._count <= MOST_SPANS
            self._count += spans
        if had_room and self._count > MOST_SPANS:
            warnings.warn(f"the trace holds {MOST_SPANS:,} spans, and records no more.", RuntimeWarning, stacklevel=2)
        return had_room

    def _collect(self, wait: bool) -> None:
        with self._lock:
            while self._pending and self._pending[0].collect(wait):
                self._pending.popleft()


def _events(spans: Sequence[Span]) -> Iterator[dict[str, Any]]:
    """Each session is a process of the format's, and each lane a thread."""
    owners: set[Owner] = set()
    lanes: dict[tuple[int, str], int] = {}
    for span in spans:
        process = span.owner.number + 1  # Perfetto takes 0 for the kernel's idle task
        if span.owner not in owners:
            owners.add(span.owner)
            yield {"ph": "M", "name": "process_name", "pid": process, "args": {"name": span.owner.name}}
        lane = f"{span.lane} ({span.thread})" if span.thread else span.lane
        if (process, lane) not in lanes:
            lanes[process, lane] = thread = 1000 + len(lanes)
            yield {"ph": "M", "name": "thread_name", "pid": process, "tid": thread, "args": {"name": lane}}
        figures = {"kernel": span.kernel, "bytes": span.nbytes, "flops": span.flops}
        yield {
            "ph": "X",
            "name": span.name,
            "cat": span.lane,
            "pid": process,
            "tid": lanes[process, lane],
            "ts": span.start / 1000,
            "dur": (span.stop - span.start) / 1000,
            "args": {name: value for name, value in figures.items() if value},
        }


class Runnable(Observed, Protocol):
    def run(self, inputs: Mapping[str, Any]) -> dict[str, Any]: ...
    def warm_up(self, example_inputs: Mapping[str, Any]) -> None: ...


def traced(session: Runnable, inputs: Mapping[str, Any], runs: int) -> Trace:
    """Of so many replays."""
    if not isinstance(runs, Integral) or runs < 1:
        raise not_accepted("runs", runs, "a whole number from 1 on")
    with Trace() as trace:
        session.warm_up(inputs)
        session.run(inputs)  # a graph's first launch uploads it
        trace.clear()
        for _ in range(runs):
            session.run(inputs)
    trace._runs = [(owner, run) for owner, run in trace._runs if owner.number == session.number]
    return trace


def profile(session: Runnable, inputs: Mapping[str, Any], runs: int = 10) -> Profile:
    """The time, bytes, operations and kernel of each step of a call with these inputs."""
    return traced(session, inputs, runs).profile(runs)


def report(session: Runnable, inputs: Mapping[str, Any], path: str | os.PathLike[str], runs: int = 10) -> None:
    """Write one self-contained page of HTML on calls with these inputs."""
    traced(session, inputs, runs).report(session, path, runs)
