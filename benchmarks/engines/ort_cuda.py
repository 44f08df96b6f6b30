"""ONNX Runtime's CUDA provider: as most users call it, and in its fastest set-ups found so far."""

import itertools
import math
import tempfile
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch  # noqa: F401 - loads the CUDA libraries, which ONNX Runtime does not find by itself

# isort: split
import onnxruntime as ort

from benchmarks import decoding, measure
from benchmarks.decoding import Case, Step, Tensors
from benchmarks.engines import gpu
from benchmarks.measure import Measure, Prepare, Runner
from benchmarks.rows import DECODER_KINDS, Row

PROVIDER = "CUDAExecutionProvider"
ONNX_TYPES = {dtype: code for code, dtype in decoding.TYPES.items()}
OPTIMIZER_TYPES = {"minilm-fp32": "bert", "vit-base-fp16": "vit"}
PROVIDER_OPTIONS = {"resnet50-fp16": {"prefer_nhwc": 1}}
NO_GRAPH = -1

_graph_ids = itertools.count(1)


@cache
def optimized(path: Path, model_type: str) -> bytes:
    from onnxruntime.transformers.optimizer import FusionOptions, optimize_model  # slow to import

    fusions = FusionOptions(model_type)
    fusions.enable_shape_inference &= model_type != "unet"  # it fails on that one
    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.onnx")
        model = optimize_model(str(path), model_type, optimization_options=fusions, opt_level=0, use_gpu=True)
        for tensor in model.model.graph.initializer:  # it labels a GroupNorm's fp16 gains as float32
            if tensor.data_type == tensor.FLOAT and 0 < len(tensor.raw_data) == 2 * math.prod(tensor.dims):
                tensor.data_type = tensor.FLOAT16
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


def _session(row: Row, path: Path, tuned: bool, graph: bool = False) -> ort.InferenceSession:
    model = optimized(path, OPTIMIZER_TYPES[row.model]) if tuned and row.model in OPTIMIZER_TYPES else path
    provider = {"enable_cuda_graph": int(graph), "use_tf32": int(not row.full_precision)}
    if tuned:
        provider |= PROVIDER_OPTIONS.get(row.model, {})
    return open_session(model, provider, {})


def _attach(bind: Callable[..., None], tensors: Tensors) -> None:
    for name, tensor in tensors.items():
        bind(name, "cuda", 0, ONNX_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())


def _binding(session: ort.InferenceSession, inputs: Tensors, outputs: Tensors) -> ort.IOBinding:
    binding = session.io_binding()
    _attach(binding.bind_input, inputs)
    _attach(binding.bind_output, outputs)
    return binding


def bind(session: ort.InferenceSession, inputs: Tensors, outputs: Tensors) -> Callable[[Any], Any]:
    binding = _binding(session, inputs, outputs)
    return lambda _: session.run_with_iobinding(binding)


@cache
def _decoder_session(path: Path, fpa_intb: bool, varying: bool) -> ort.InferenceSession:
    """Each run chooses its own graph, or none, so one copy of the weights serves all rows."""
    provider = {"enable_cuda_graph": int(not varying), "arena_extend_strategy": "kSameAsRequested"}
    return open_session(path, provider, {"ep.cuda.fpa_intb_gemm": "1"} if fpa_intb else {}, varying)


def _decoder(row: Row, path: Path, mode: str, fpa_intb: bool) -> Measure:
    session = _decoder_session(path, fpa_intb, mode == "varying")

    def bind(inputs: Tensors, outputs: Tensors) -> Step:
        binding, options = _binding(session, inputs, outputs), ort.RunOptions()
        options.add_run_config_entry("gpu_graph_id", str(next(_graph_ids) if mode == "graph" else NO_GRAPH))

        def step(changed: Tensors) -> None:
            inputs.update(changed)  # the binding holds only their addresses
            _attach(binding.bind_input, changed)
            session.run_with_iobinding(binding, options)

        return step

    return decoding.timed(Case.of(row, path), bind)


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    if row.kind in DECODER_KINDS:
        return {
            f"ort-{mode}{'-fpa' if fpa else ''}": partial(_decoder, row, path, mode, fpa)
            for fpa in ([False, True] if row.model.endswith("int4") else [False])
            for mode in ("bound", "varying" if row.kind == "growing" else "graph")  # a graph fixes the mask's shape
        }

    def on_device(graph: bool) -> Runner:
        return gpu.device_runner(row, path, partial(bind, _session(row, path, tuned=True, graph=graph)))

    def on_host(tuned: bool) -> Runner:
        return Runner(partial(_session(row, path, tuned).run, None), fetch=itemgetter(0))

    runners = {"ort-numpy": partial(on_host, tuned=False)}
    if row.kind == "startup":
        return {"ort-numpy": partial(measure.startup, row, path, runners["ort-numpy"])}
    if row.model in OPTIMIZER_TYPES or row.model in PROVIDER_OPTIONS:
        runners["ort-numpy-tuned"] = partial(on_host, tuned=True)
    if row.kind in ("forward", "untuned"):
        runners |= {"ort-graph": partial(on_device, graph=True), "ort-bound": partial(on_device, graph=False)}
    timing = measure.varied if row.kind == "requests" else measure.repeated
    return {way: partial(timing, row, path, open_runner) for way, open_runner in runners.items()}


def facts() -> dict[str, str]:
    return {"onnxruntime": ort.__version__}
