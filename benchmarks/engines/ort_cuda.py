"""ONNX Runtime's CUDA provider: as most users call it, and in its fastest set-ups found so far."""

import itertools
import tempfile
from functools import cache, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch  # noqa: F401 - loads the CUDA libraries, which ONNX Runtime does not find by itself

# isort: split
import onnxruntime as ort

from benchmarks import decoding, feeds, measure
from benchmarks.decoding import Case, Step, Tensors
from benchmarks.engines import gpu
from benchmarks.engines.gpu import bind
from benchmarks.measure import Measure, Measurement, Prepare, Runner
from benchmarks.models import MODELS
from benchmarks.results import LOOSE_LIMIT, relative_error
from benchmarks.rows import DECODER_KINDS, Row

PROVIDER = "CUDAExecutionProvider"
FRUGAL = {"arena_extend_strategy": "kSameAsRequested"}  # since many sessions share the card
TRIALS = 5
NO_GRAPH = -1

_graph_ids = itertools.count(1)


@cache
def optimized(name: str, path: Path) -> bytes:
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_model  # slow to import

    # isort: split
    from fusion_group_norm import FusionGroupNorm  # the import above puts its folder on the path

    def as_float32(fusion: Any, vals: Any, **rest: Any) -> Any:
        """It declares a GroupNorm's gains as float32, and fails on fp16 ones."""
        return super(FusionGroupNorm, fusion).add_initializer(vals=vals.astype("float32"), **rest)

    model_type = MODELS[name].optimizer
    fusions = FusionOptions(model_type)
    fusions.enable_shape_inference &= MODELS[name].infers_shapes
    with tempfile.TemporaryDirectory() as folder, patch.object(FusionGroupNorm, "add_initializer", as_float32):
        saved = Path(folder, "model.onnx")
        model = optimize_model(str(path), model_type, optimization_options=fusions, opt_level=0, use_gpu=True)
        model.save_model_to_file(str(saved))
        return saved.read_bytes()


def open_session(
    model: Path | bytes,
    provider: dict[str, Any],
    config: dict[str, str],
    varying: bool = False,
    sizes: dict[str, int] | None = None,
) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.enable_mem_pattern = not varying  # a pattern is made for each shape, and pays only if it comes again
    options.log_severity_level = 3
    for key, value in config.items():
        options.add_session_config_entry(key, value)
    for name, size in (sizes or {}).items():
        options.add_free_dimension_override_by_name(name, size)
    session = ort.InferenceSession(model, options, providers=[(PROVIDER, provider)])
    if session.get_providers()[0] != PROVIDER:
        raise RuntimeError(f"the CUDA provider of onnxruntime {ort.__version__} did not load: install onnxruntime-gpu")
    session.disable_fallback()  # a failed run would otherwise move the session to the CPU
    return session


def _precision(row: Row) -> dict[str, int]:
    return {"use_tf32": int(row.precision != "fp32")}


def _on_host(session: ort.InferenceSession) -> Runner:
    return Runner(partial(session.run, None))


@cache
def _default(row: Row, path: Path) -> ort.InferenceSession:
    return open_session(path, _precision(row), {})


def _tuned(row: Row, path: Path, offline: bool, nhwc: bool, graph: bool) -> Runner:
    """Its free dimensions are fixed, so that the arithmetic on shapes folds away."""
    model, feed, default = MODELS[row.model], feeds.random_feed(row, path), _default(row, path)
    outputs = dict(zip((each.name for each in default.get_outputs()), default.run(None, feed), strict=True))
    provider = {**_precision(row), **FRUGAL, "prefer_nhwc": int(nhwc), "enable_cuda_graph": int(graph)}
    session = open_session(optimized(row.model, path) if offline else path, provider, {}, sizes=feeds.sizes(row, path))
    runner = _on_host(session) if model.sized_by_data else gpu.device_runner(feed, outputs, partial(bind, session))
    found = measure.warmed(runner, feed).fetch(runner.run(runner.place(feed)))
    if max(map(relative_error, found, outputs.values())) > (model.error_limit or 5 * LOOSE_LIMIT):
        raise ArithmeticError("its outputs are not those of the default set-up")
    return runner


@cache
def _set_ups(row: Row, path: Path) -> tuple[dict[str, Runner], dict[str, str]]:
    """Those that load and give the default's answer, and why the others do not."""
    model, runners, refused = MODELS[row.model], {}, {}
    for offline, nhwc in itertools.product({False, bool(model.optimizer)}, {False, model.convolves}):
        for graph in (False,) if model.sized_by_data else (True, False):
            name = ", ".join(itertools.compress(("fixed", "optimized", "NHWC", "graph"), (1, offline, nhwc, graph)))
            try:
                runners[name] = _tuned(row, path, offline, nhwc, graph)
                break
            except Exception as error:  # its errors have no common base
                refused[name] = str(error)[:200]
    return runners, refused


def _fastest(row: Row, path: Path, with_numpy: bool) -> Measure:
    (runners, refused), feed = _set_ups(row, path), feeds.random_feed(row, path)
    if not runners:
        raise RuntimeError(f"every tuned set-up was refused: {refused}")
    if with_numpy and not MODELS[row.model].sized_by_data:
        runners = {name: gpu.with_copies(runner) for name, runner in runners.items()}

    def fastest() -> Measurement:
        trials = {
            name: 1e3 * min(measure.samples(runner.run, runner.place(feed), 0, TRIALS)[0])
            for name, runner in runners.items()
        }
        best = min(trials, key=trials.__getitem__)
        return measure.timed(runners[best], feed).noting(set_up=best, trial_ms=trials, refused=refused)

    return fastest


@cache
def _decoder_session(path: Path, fpa_intb: bool, varying: bool) -> ort.InferenceSession:
    """Each run chooses its own graph, or none, so one copy of the weights serves all rows."""
    provider = {"enable_cuda_graph": int(not varying), **FRUGAL}
    return open_session(path, provider, {"ep.cuda.fpa_intb_gemm": "1"} if fpa_intb else {}, varying)


def _decoder(row: Row, path: Path, mode: str, fpa_intb: bool) -> Measure:
    session = _decoder_session(path, fpa_intb, mode == "varying")

    def bind_graph(inputs: Tensors, outputs: Tensors) -> Step:
        options = ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(next(_graph_ids) if mode == "graph" else NO_GRAPH))
        return bind(session, inputs, outputs, options)

    return decoding.timed(Case.of(row, path), bind_graph)


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    if row.kind in DECODER_KINDS:
        return {
            f"ort-{mode}{'-fpa' if fpa else ''}": partial(_decoder, row, path, mode, fpa)
            for fpa in ([False, True] if row.precision == "int4" else [False])
            for mode in ("bound", "varying" if row.kind == "growing" else "graph")  # a graph fixes the mask's shape
        }
    timing = partial(measure.varied if row.kind == "requests" else measure.repeated, row, path)
    found = {"ort-numpy": partial(timing, lambda: _on_host(_default(row, path)))}
    if row.kind == "forward":
        found |= {way: partial(_fastest, row, path, way != "ort-best") for way in ("ort-best", "ort-numpy-tuned")}
    elif MODELS[row.model].optimizer:
        found["ort-numpy-tuned"] = partial(
            timing, lambda: _on_host(open_session(optimized(row.model, path), _precision(row), {}))
        )
    return found


def facts() -> dict[str, str]:
    return {"onnxruntime": ort.__version__}
