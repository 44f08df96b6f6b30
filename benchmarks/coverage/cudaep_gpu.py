"""cudaep with its default options, but for TF32."""

from functools import cache, partial
from pathlib import Path

import cudaep
from benchmarks.coverage import timing
from benchmarks.coverage.cases import CASES, feed_for
from benchmarks.engines import gpu
from benchmarks.measure import Measure, Prepare
from benchmarks.rows import Row

facts = gpu.facts
_session = cache(cudaep.Session)


def _prepare(row: Row, path: Path, on_device: bool) -> Measure:
    session, feed = _session(path, allow_tf32=row.tf32), feed_for(row, path)
    call = timing.Call(lambda _: session.run(feed), lambda outputs: list(outputs.values()))
    if on_device:
        call = timing.on_device(feed, session.run(feed), lambda _, outputs: partial(session.run, out=outputs))
    for _ in range(3):
        call.run(None)
    return partial(call.measured, lambda: {"metrics": session.metrics().as_dict()})


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    on_device = not CASES[row.model].sized_by_data
    return {"cudaep": partial(_prepare, row, path, on_device), "cudaep-numpy": partial(_prepare, row, path, False)}
