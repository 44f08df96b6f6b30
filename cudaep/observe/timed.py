"""A program that reads the device's clock after each of its steps and copies. It is captured like any other."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from typing import Literal, NamedTuple, TypeAlias

import numpy as np

from cudaep.device.interface import Device, Graph, Registers, Stream
from cudaep.kernels import clock, sources
from cudaep.memory.pinned import pinned_pool
from cudaep.memory.results import result_pool
from cudaep.observe.work import Work, Works, kernel_of
from cudaep.plan.steps import Command, Given, Kernel, Launch, Operand, Record, Step, Track, Upload, Wait, switch_of

DeviceLane: TypeAlias = Literal["compute", "copy", "wait"]

_STAMP = Kernel("stamp", sources.read("stamp.cu"))
_OPENING_STAMPS = 3  # the last two are one stamp's own cost apart
_CLOCK_TRIES = 8


@dataclass(frozen=True, eq=False)
class Item:
    """What is timed: a step, an upload, or the steps' wait for one."""

    lane: DeviceLane
    label: str
    kernel: str


class Timing(NamedTuple):
    item: Item
    start: int  # in nanoseconds of the device's clock
    stop: int
    work: Work


def _stamp(index: int, track: Track = Track.COMPUTE, overlaps: bool = False) -> Launch:
    blocks, target = Given(f"stamp {index} is taken"), Given(f"stamp {index}")
    return Launch(_STAMP, blocks, 32, (target,), overlaps=overlaps, label="read the clock", track=track)


def clock_offset(device: Device) -> int:
    """What to add to the device's clock to get `time.perf_counter_ns`. It errs by a few microseconds, to the late."""
    step, block = _stamp(0), pinned_pool(device).take(8)
    offsets = []
    try:
        program = device.program([step], [step.blocks, *step.arguments].index)
        with closing(program), closing(device.stream()) as stream:
            for _ in range(_CLOCK_TRIES):
                program.launch(stream, np.array([1, block.device_address], np.int64))
                stream.wait()
                offsets.append(time.perf_counter_ns() - block.array.view(np.int64).item())
    finally:
        block.release()
    return int(min(offsets))


def _item(command: Command) -> Item | None:
    if isinstance(command, Upload):
        return Item("copy", "stream weights", kernel_of(command))
    if isinstance(command, Wait | Record):
        return Item("wait", "wait for weights", "") if command.track is Track.COMPUTE else None
    return None if command in clock.READINGS.values() else Item("compute", command.label, kernel_of(command))


class Layout:
    """Commands with a stamp after each. Stamps are numbered in the order in which they stand."""

    def __init__(self, commands: Sequence[Command], register: Callable[[Operand], int]) -> None:
        self.stamps = [_stamp(index, overlaps=index > 0) for index in range(_OPENING_STAMPS)]
        self.commands: list[Command] = list(self.stamps)
        self._switches: dict[int, int] = {}  # by stamp, the register that is 0 when its step is skipped
        stamped: list[Command] = []
        for command in commands:
            self.commands.append(command)
            if isinstance(command, Record):
                continue
            if isinstance(command, Step):
                self._switches[len(self.stamps)] = register(switch_of(command))
            track = Track.COPY if isinstance(command, Upload) else getattr(command, "track", Track.COMPUTE)
            self.stamps.append(_stamp(len(self.stamps), track, overlaps=not isinstance(command, Upload | Wait)))
            self.commands.append(self.stamps[-1])
            stamped.append(command)
        self._items = [_item(command) for command in stamped]
        self.works = Works(stamped, register)

    def taken(self, registers: Registers) -> Registers:
        """For each stamp, 1 or 0."""
        taken = np.ones(len(self.stamps), np.int64)
        taken[list(self._switches)] = registers[list(self._switches.values())] != 0
        return taken

    def timings(self, times: Registers, works: list[Work], replayed: bool) -> Iterator[Timing]:
        """`times` is 0 for a stamp that was not taken."""
        *_, before, last = times[:_OPENING_STAMPS].tolist()
        own_cost = last - before if replayed else 0  # otherwise the host sets the pace
        latest = dict.fromkeys(Track, last)
        rest = slice(_OPENING_STAMPS, None)
        for stamp, now, item, work in zip(self.stamps[rest], times[rest].tolist(), self._items, works, strict=True):
            if now:
                if item:
                    yield Timing(item, min(latest[stamp.track] + own_cost, now), now, work)
                latest[stamp.track] = now


class Run:
    """One launch of a timed program. Its stamps follow it to the host, and nothing waits for them."""

    def __init__(self, program: "TimedProgram", stream: Stream, registers: Registers, replayed: bool) -> None:
        self.device, self.replayed = program.device, replayed
        self._layout = layout = program.layout
        self._works, self._times = layout.works.of(registers), layout.taken(registers)
        self.count = int(self._times.sum())
        self._block = block = pinned_pool(self.device).take(self._times.nbytes)
        self._arrived = self.device.event()
        stream.download(block.address, program.times.address, block.nbytes)
        stream.record(self._arrived)

    def collect(self, wait: bool) -> bool:
        """Whether its stamps have arrived. Once they have, it must not be called again."""
        if not wait and not self._arrived.passed():
            return False
        self._arrived.wait()
        self._times *= self._block.array.view(np.int64)
        self._block.release()
        self._arrived.close()
        return True

    def timings(self) -> Iterator[Timing]:
        return self._layout.timings(self._times, self._works, self.replayed)


# Makes a launch on that stream. What it is given makes the `Run`, and must be called straight afterwards or not at all.
Observer: TypeAlias = Callable[[Stream, Callable[[], None], Callable[[], Run]], None]


class TimedProgram:
    """Its own registers stand before those of the plan: whether each stamp is taken, then where each goes."""

    def __init__(
        self, device: Device, commands: Sequence[Command], register: Callable[[Operand], int], record: Observer
    ) -> None:
        self.device, self._record = device, record
        self.layout = layout = Layout(commands, register)
        self.times = result_pool(device).take(8 * len(layout.stamps), frozenset())  # so no session's limit pays
        self._targets = self.times.address + 8 * np.arange(len(layout.stamps), dtype=np.int64)
        givens = [stamp.blocks for stamp in layout.stamps] + [stamp.arguments[0] for stamp in layout.stamps]
        own = {id(given): index for index, given in enumerate(givens)}
        self._program = device.program(
            layout.commands, lambda operand: own[id(operand)] if id(operand) in own else len(own) + register(operand)
        )

    def _extended(self, registers: Registers) -> Registers:
        return np.concatenate([self.layout.taken(registers), self._targets, registers])

    def launch(self, stream: Stream, registers: Registers, graph: Graph | None = None) -> None:
        self.times.readers.add(stream.handle)
        extended = self._extended(registers)
        self._record(
            stream,
            lambda: (graph or self._program).launch(stream, extended),
            lambda: Run(self, stream, registers, graph is not None),
        )

    def capture(self, registers: Registers) -> Graph:
        return _TimedGraph(self, self._program.capture(self._extended(registers)))

    def close(self) -> None:
        self._program.close()


class _TimedGraph:
    def __init__(self, program: TimedProgram, graph: Graph) -> None:
        self._program, self._graph = program, graph

    def launch(self, stream: Stream, registers: Registers) -> None:
        self._program.launch(stream, registers, self._graph)

    def close(self) -> None:
        self._graph.close()
