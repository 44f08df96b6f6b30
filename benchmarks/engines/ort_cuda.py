"""ONNX Runtime's CUDA provider: as most users call it, and in its fastest set-ups found so far."""

import tempfile
from collections.abc import Callable
from functools import cache, partial
from operator import itemgetter
from pathlib import Path
from typing import Any

import torch  # loads the CUDA libraries, which ONNX Runtime does not find by itself

# isort: split
import onnxruntime as ort

from benchmarks import measure
from benchmarks.engines import gpu
from benchmarks.measure import Prepare, Runner
from benchmarks.rows import Row

PROVIDER = "CUDAExecutionProvider"
ONNX_TYPES = {torch.float32: 1, torch.int64: 7, torch.float16: 10}
OPTIMIZER_TYPES = {"minilm-fp32": "bert", "vit-base-fp16": "vit"}
PROVIDER_OPTIONS = {"resnet50-fp16": {"prefer_nhwc": 1}}


@cache
def _optimized(path: Path, model_type: str) -> bytes:
    from onnxruntime.transformers.optimizer import optimize_model  # slow to import

    with tempfile.TemporaryDirectory() as folder:
        saved = Path(folder, "model.onnx")
        optimize_model(str(path), model_type, opt_level=0, use_gpu=True).save_model_to_file(str(saved))
        return saved.read_bytes()


def _session(row: Row, path: Path, tuned: bool, graph: bool = False) -> ort.InferenceSession:
    model = _optimized(path, OPTIMIZER_TYPES[row.model]) if tuned and row.model in OPTIMIZER_TYPES else path
    provider = {"enable_cuda_graph": int(graph), "use_tf32": int(not row.full_precision)}
    if tuned:
        provider |= PROVIDER_OPTIONS.get(row.model, {})
    options = ort.SessionOptions()
    options.log_severity_level = 3
    session = ort.InferenceSession(model, options, providers=[(PROVIDER, provider)])
    if session.get_providers()[0] != PROVIDER:
        raise RuntimeError(f"the CUDA provider of onnxruntime {ort.__version__} did not load: install onnxruntime-gpu")
    session.disable_fallback()  # a failed run would otherwise move the session to the CPU
    return session


def _bind(session: ort.InferenceSession, inputs: gpu.Tensors, outputs: gpu.Tensors) -> Callable[[Any], Any]:
    binding = session.io_binding()
    for bind, tensors in (binding.bind_input, inputs), (binding.bind_output, outputs):
        for name, tensor in tensors.items():
            bind(name, "cuda", 0, ONNX_TYPES[tensor.dtype], list(tensor.shape), tensor.data_ptr())
    return lambda _: session.run_with_iobinding(binding)


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    def on_device(graph: bool) -> Runner:
        return gpu.device_runner(row, path, partial(_bind, _session(row, path, tuned=True, graph=graph)))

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
