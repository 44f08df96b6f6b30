"""cudaep by each of its ways in: `Session`, `cudaep.run`, the compatibility layer and the command line."""

import contextlib
import io
import json
import os
import statistics
import tempfile
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import torch

import cudaep
import cudaep.onnxruntime
from benchmarks import decoding, feeds, measure
from benchmarks.decoding import Case, Step, Tensors
from benchmarks.engines import gpu
from benchmarks.measure import SAMPLE_SECONDS, Measure, Measurement, Prepare, Runner
from benchmarks.models import MODELS
from benchmarks.rows import DECODER_KINDS, Row
from cudaep import oneshot
from cudaep.cli.main import main
from cudaep.observe.profile import Profile

PROFILED_RUNS = 5
COUNTED_REQUESTS = slice(None, None, 50)

facts = gpu.facts
_session = cache(cudaep.Session)
_one_shots: set[cudaep.Session] = set()  # also those that `cudaep.run` has dropped, so that no count falls


@cache
def _layer(path: Path, tf32: bool) -> Any:
    return cudaep.onnxruntime.InferenceSession(
        path, providers=[("CUDAExecutionProvider", {"use_tf32": int(tf32)})], enable_fallback=0
    )


def _metrics(session: cudaep.Session) -> Callable[[], dict[str, Any]]:
    return lambda: session.metrics().as_dict()


def _one_shot_metrics() -> dict[str, int]:
    _one_shots.update(oneshot._sessions.entries.values())
    return {name: sum(getattr(session.metrics(), name) for session in _one_shots) for name in measure.COUNTERS}


def command(*arguments: object) -> Any:
    """What the command line prints with `--json`."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        if status := main([*map(str, arguments), "--json"]):
            raise RuntimeError(f"cudaep {arguments[0]} ended with status {status}")
    return json.loads(printed.getvalue())


def counters_in(printed: Any) -> dict[str, int]:
    return {name: printed["metrics"][name] for name in measure.COUNTERS}


@cache
def _weight_bytes(path: Path) -> int:
    """Of those that a call reads whole, which tables that are looked up are not."""
    graph = onnx.load(path, load_external_data=False).graph
    read = {name for node in graph.node if node.op_type != "Gather" for name in node.input}
    weights = (tensor for tensor in graph.initializer if tensor.name in read)
    return int(
        sum(np.prod(each.dims) * onnx.helper.tensor_dtype_to_np_dtype(each.data_type).itemsize for each in weights)
    )


def _profile(call: Callable[[], object], runs: int = 1, warm_ups: int = 0) -> Profile:
    with cudaep.Trace() as trace:
        for _ in range(warm_ups):
            call()
        trace.clear()
        for _ in range(runs):
            call()
    return trace.profile(runs)


def _flops(call: Callable[[], object]) -> float:
    """The trace also drops every graph, so each row's own capture is counted when it is timed."""
    return sum(step.flops * step.calls for step in _profile(call).steps)


def _with_work(timed: Measure, open_call: Callable[[], Callable[[], object]], nbytes: float) -> Measure:
    """Notes the least that a call has to compute and to move."""
    work = {"flops": _flops(open_call()), "bytes": nbytes}

    def noted() -> Measurement:
        found = timed().noting(work=work)
        if os.environ.get(measure.PROFILE):
            return found.noting(profile=str(_profile(open_call(), PROFILED_RUNS, 3)).splitlines())
        return found

    return noted


def _decoder(row: Row, path: Path, **options: str) -> Measure:
    session, case = _session(path, **options), Case.of(row, path)

    def bind(inputs: Tensors, outputs: Tensors) -> Step:
        return lambda changed: session.run(inputs | changed, out=outputs)

    def open_call() -> Callable[[], object]:
        step, calls, _ = decoding.bound(case, bind)
        return partial(step, calls[0])

    timed = decoding.timed(case, bind, _metrics(session))
    nbytes = _weight_bytes(path) / session.metrics().compression_ratio + case.cache_bytes()
    prepared = _with_work(timed, open_call, nbytes)
    torch.cuda.empty_cache()
    return prepared


def _decoder_by_layer(row: Row, path: Path) -> Measure:
    layer = _layer(path, False)
    return decoding.timed(Case.of(row, path), partial(gpu.bind, layer), _metrics(layer.cudaep_session))


def _on_host(row: Row, path: Path) -> Runner:
    session = _session(path, allow_tf32=row.tf32)
    return Runner(session.run, fetch=dict.values, metrics=_metrics(session))


def _by_layer(row: Row, path: Path) -> Runner:
    layer = _layer(path, row.tf32)
    return Runner(partial(layer.run, None), metrics=_metrics(layer.cudaep_session))


def _on_device(row: Row, path: Path) -> Measure:
    runner, feed = _on_host(row, path), feeds.random_feed(row, path)
    like = runner.run(feed)
    if not MODELS[row.model].sized_by_data:
        run = runner.run
        runner = gpu.device_runner(feed, like, lambda _, outputs: partial(run, out=outputs), runner.metrics)
    nbytes = _weight_bytes(path) + sum(array.nbytes for array in (*feed.values(), *like.values()))
    timed = measure.repeated(row, path, lambda: runner)
    return _with_work(timed, lambda: partial(runner.run, runner.place(feed)), nbytes)


def _requests(row: Row, path: Path) -> Measure:
    timed = measure.varied(row, path, partial(_on_host, row, path), gpu.card_bytes)

    def noted() -> Measurement:
        found, requests, run = timed(), feeds.requests(row, path)[0], _on_host(row, path).run
        tokens = [request["input_ids"].size for request in requests]
        each_token = _flops(lambda: list(map(run, requests[COUNTED_REQUESTS]))) / sum(tokens[COUNTED_REQUESTS])
        return found.noting(work={"flops": each_token * statistics.fmean(tokens), "bytes": _weight_bytes(path)})

    return noted


def _by_command(row: Row, path: Path) -> Measure:
    """`cudaep run` gives the outputs, and `cudaep bench` the time."""
    folder, outputs = tempfile.TemporaryDirectory(), []

    def on(feed: feeds.Feed, name: str, *arguments: object) -> Any:
        np.savez(given := Path(folder.name, "inputs.npz"), **feed)
        return command(name, path, "-i", given, *["--allow-tf32"] * row.tf32, *arguments)

    for feed in feeds.checked_feeds(row, path):
        on(feed, "run", "-o", saved := Path(folder.name, "outputs.npz"))
        with np.load(saved) as arrays:
            outputs += measure.handed_in(arrays.values())

    def timed() -> Measurement:
        printed = on(feeds.random_feed(row, path), "bench", "--seconds", SAMPLE_SECONDS)
        if not printed["repeatable"]:
            raise ArithmeticError("its first and last answers differ")
        return Measurement({"ms": printed["median_microseconds"] / 1e3, "metrics": counters_in(printed)}, outputs)

    return timed


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    if row.kind in DECODER_KINDS:
        default = partial(_decoder, row, path)
        if row.group == "wide":
            return {"cudaep": default, "cudaep-layer": partial(_decoder_by_layer, row, path)}
        if row.precision == "int4":
            return {"cudaep": default}
        return {"cudaep": partial(default, weight_compression="off"), "cudaep-packed": default}
    if row.kind == "requests":
        return {"cudaep-numpy": partial(_requests, row, path)}

    def repeated(open_runner: Callable[[], Runner]) -> Prepare:
        return partial(measure.repeated, row, path, open_runner)

    found = {"cudaep": partial(_on_device, row, path)} if row.kind == "forward" else {}
    found["cudaep-numpy"] = repeated(partial(_on_host, row, path))
    if row.group in ("main", "wide"):
        one_shot = partial(cudaep.run, path, allow_tf32=row.tf32)
        found["cudaep.run"] = repeated(lambda: Runner(one_shot, fetch=dict.values, metrics=_one_shot_metrics))
    if row.group == "wide":
        found["cudaep-layer"] = repeated(partial(_by_layer, row, path))
        found["cudaep-command"] = partial(_by_command, row, path)
    return found
