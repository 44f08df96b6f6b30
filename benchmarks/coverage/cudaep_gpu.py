"""cudaep with its default options, but for TF32."""

from functools import cache, partial
from pathlib import Path

import cudaep
from benchmarks.coverage import timing
from benchmarks.coverage.cases import CASES, feed_for, path_of
from benchmarks.engines import gpu
from benchmarks.measure import Measure, Prepare
from benchmarks.rows import Row

PROFILED_RUNS = 3

facts = gpu.facts
_session = cache(cudaep.Session)


def _prepare(row: Row, path: Path, with_numpy: bool) -> Measure:
    session, feed = _session(path, allow_tf32=row.tf32), feed_for(row, path)
    call = timing.Call(lambda _: session.run(feed), lambda outputs: list(outputs.values()))
    if not with_numpy and not CASES[row.model].sized_by_data:
        call = timing.on_device(feed, session.run(feed), lambda _, outputs: partial(session.run, out=outputs))
    for _ in range(3):
        call.run(None)

    def figures() -> dict[str, object]:
        found: dict[str, object] = {"metrics": session.metrics().as_dict()}
        if not with_numpy:
            found["profile"] = str(cudaep.profile(session, feed, PROFILED_RUNS)).splitlines()
        return found

    return partial(call.measured, figures)


def ways(row: Row, folder: Path) -> dict[str, Prepare]:
    path = path_of(row, folder)
    return {"cudaep": partial(_prepare, row, path, False), "cudaep-numpy": partial(_prepare, row, path, True)}
