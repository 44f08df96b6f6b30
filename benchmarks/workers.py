"""Run engines in processes of their own: all prepare at once, then one at a time is timed."""

import importlib
import multiprocessing
import time
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any, TypeVar

from benchmarks.measure import Measurement
from benchmarks.progress import say
from benchmarks.rows import Row
from cudaep.kernels.compilers import compilers

T = TypeVar("T")
Outcomes = dict[str, Measurement | str]  # by way of calling; a string says why there is no measurement


@dataclass(frozen=True)
class Job:
    """The work of one process."""

    engine: str  # a module, as benchmarks.engines describes
    rows: Mapping[Row, Path]  # with their models

    @property
    def name(self) -> str:
        return self.engine.rpartition(".")[2]


def _attempt(action: Callable[[], T]) -> T | str:
    try:
        return action()
    except Exception as error:
        traceback.print_exc()
        return f"{type(error).__name__}: {error}"


def _serve(job: Job, pipe: Connection) -> None:
    engine = _attempt(lambda: importlib.import_module(job.engine))
    if isinstance(engine, str):
        pipe.send(engine)
        return
    ways = {row: engine.ways(row, path) for row, path in job.rows.items()}
    ready = {row: {way: _attempt(prepare) for way, prepare in ways[row].items()} for row in job.rows}
    compilers.wait()  # for the kernels of other sizes, whose compiling would disturb the timings
    pipe.send(_attempt(engine.facts))
    while True:
        measures = ready[pipe.recv()]
        pipe.send({way: each if isinstance(each, str) else _attempt(each) for way, each in measures.items()})


class _Worker:
    def __init__(self, job: Job) -> None:
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["onnx", "torch"])  # seconds to import, and neither touches the GPU yet
        self.job = job
        self.failure: str | None = None
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_serve, args=(job, theirs))
        self.process.start()
        theirs.close()

    def receive(self, deadline: float) -> dict[str, Any]:
        """The next answer. A worker that gives none is ended, so that it cannot disturb the others."""
        try:
            answer = self.pipe.recv() if self.pipe.poll(max(0, deadline - time.monotonic())) else "timed out"
        except (EOFError, ConnectionError):
            self.process.join(5)
            answer = f"the process ended with status {self.process.exitcode}"
        if isinstance(answer, dict):
            return answer
        self.failure = answer
        self.process.kill()
        self.process.join()
        return {}

    def measure(self, row: Row, timeout: float) -> Outcomes:
        if not self.failure:
            if self.process.is_alive():
                self.pipe.send(row)
            outcomes = self.receive(time.monotonic() + timeout)
        return {self.job.name: self.failure} if self.failure else outcomes


def run_jobs(
    jobs: Sequence[Job], rows: Sequence[Row], timeout: float
) -> Iterator[tuple[Row, Outcomes, dict[str, str]]]:
    """Yield each row as it is done, with its outcomes and what the engines say of the machine.

    `timeout` bounds the preparation as a whole, and then each measurement.
    """
    began = time.monotonic()
    facts: dict[str, str] = {}
    with ExitStack() as stack:
        # Workers stay until the end: one that left would free GPU memory under another's measurement.
        workers: list[_Worker] = []
        stack.callback(lambda: [worker.process.join() for worker in workers])  # until the card is empty again
        for job in jobs:
            workers.append(_Worker(job))
            stack.callback(workers[-1].process.kill)

        waiting = list(workers)
        while waiting:
            heard = wait([worker.pipe for worker in waiting], max(0, began + timeout - time.monotonic()))
            for worker in [worker for worker in waiting if worker.pipe in heard or not heard]:
                facts |= worker.receive(began + timeout)
                waiting.remove(worker)
                models = " ".join(dict.fromkeys(row.model for row in worker.job.rows))
                say(f"{worker.job.name} {models}: {worker.failure or 'ready'}, {len(waiting)} to go")

        for row in rows:
            outcomes: Outcomes = {}
            for worker in workers:
                if row in worker.job.rows:
                    outcomes |= worker.measure(row, timeout)
            times = [
                f"{way} FAILED" if isinstance(outcome, str) else f"{way} {outcome.figures['ms']:.4g}"
                for way, outcome in outcomes.items()
                if isinstance(outcome, str) or "ms" in outcome.figures
            ]
            say(f"{row.name} (ms): {', '.join(times)}")
            yield row, outcomes, facts
