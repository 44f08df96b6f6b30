"""cudaep: with tensors on the GPU, with NumPy arrays, and through `cudaep.run`."""

from functools import cache, partial
from pathlib import Path

import cudaep
from benchmarks import decoding, feeds, measure
from benchmarks.decoding import Case, Step, Tensors
from benchmarks.engines import gpu
from benchmarks.measure import Measure, Prepare, Runner
from benchmarks.rows import DECODER_KINDS, Row

facts = gpu.facts
_decoder_session = cache(cudaep.Session)


def _only(outputs: feeds.Feed) -> feeds.Array:
    (output,) = outputs.values()
    return output


def _decoder(row: Row, path: Path, **options: str) -> Measure:
    session = _decoder_session(path, **options)

    def bind(inputs: Tensors, outputs: Tensors) -> Step:
        return lambda changed: session.run(inputs | changed, out=outputs)

    return decoding.timed(Case.of(row, path), bind, lambda: session.metrics().as_dict())


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    if row.kind in DECODER_KINDS:
        default = partial(_decoder, row, path)
        if row.model.endswith("int4"):
            return {"cudaep": default}
        return {"cudaep": partial(default, weight_compression="off"), "cudaep-packed": default}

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
