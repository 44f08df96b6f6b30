"""cudaep: with tensors on the GPU, with NumPy arrays, and through `cudaep.run`."""

from functools import partial
from pathlib import Path

import cudaep
from benchmarks import feeds, measure
from benchmarks.engines import gpu
from benchmarks.measure import Prepare, Runner
from benchmarks.rows import Row

facts = gpu.facts


def _only(outputs: feeds.Feed) -> feeds.Array:
    (output,) = outputs.values()
    return output


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    def on_device() -> Runner:
        session = cudaep.Session(path, allow_tf32=row.tf32)
        return gpu.device_runner(
            row, path, lambda _, outputs: partial(session.run, out=outputs), lambda: session.metrics().as_dict()
        )

    def on_host() -> Runner:
        session = cudaep.Session(path, allow_tf32=row.tf32)
        return Runner(session.run, fetch=_only, metrics=lambda: session.metrics().as_dict())

    def without_session() -> Runner:
        return Runner(partial(cudaep.run, path, allow_tf32=row.tf32), fetch=_only)

    if row.kind == "startup":
        return {"cudaep-numpy": partial(measure.startup, row, path, on_host)}
    if row.kind == "requests":
        return {"cudaep-numpy": partial(measure.varied, row, path, on_host, gpu.card_bytes)}
    runners = {"cudaep-numpy": on_host, "cudaep.run": without_session}
    if row.kind != "call":
        runners = {"cudaep": on_device, **runners}
    return {way: partial(measure.repeated, row, path, open_runner) for way, open_runner in runners.items()}
