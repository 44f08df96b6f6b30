"""Times one case in both engines, with every tensor on the GPU, and checks one against the other."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

import cudaep
from benchmarks.decoding import Tensors
from benchmarks.engines import ort_cuda
from benchmarks.measure import samples
from benchmarks.operators.cases import Case, Tensor
from benchmarks.results import COUNTERS, Record

SECONDS = 0.008  # of warming up, and again of timing
FEWEST_CALLS = 3
COPIED_BYTES = 256 << 20
LIMITS = {torch.float16: 3e-3, torch.float32: 1e-4}  # of the relative error. Other types must be equal
ON_THE_GPU = {"session.disable_cpu_ep_fallback": "1"}

ort_cuda.ONNX_TYPES[torch.bool] = 9


def _microseconds(run: Callable[[Any], Any]) -> float:
    samples(run, None, 0, FEWEST_CALLS)  # the first calls compile and capture
    samples(run, None, SECONDS, 1)
    return statistics.median(samples(run, None, SECONDS, FEWEST_CALLS)[0]) * 1e6


def copy_rate() -> float:
    """Bytes read and written in a second, timed as the operators are."""
    source, target = (torch.randn(COPIED_BYTES // 4, device="cuda") for _ in range(2))
    return 2 * COPIED_BYTES / _microseconds(lambda _: (target.copy_(source), torch.cuda.synchronize())) * 1e6


def _drawn(tensor: Tensor, n: int) -> torch.Tensor:
    *shape, below = (n if size == "N" else size for size in (*tensor.shape, tensor.below))
    dtype = getattr(torch, tensor.dtype)
    if tensor.distinct:
        return torch.randperm(below, device="cuda")[: np.prod(shape)].reshape(shape)
    if below:
        return torch.randint(below, shape, device="cuda", dtype=dtype)
    return torch.randn(shape, device="cuda", dtype=dtype)


def _error(output: torch.Tensor, expected: torch.Tensor) -> float:
    return float((output.float() - expected.float()).norm() / expected.float().norm())


def _peer(model: bytes, inputs: Tensors, like: torch.Tensor) -> tuple[float, torch.Tensor]:
    """The faster of a bound call and a CUDA graph. Some kernels cannot be captured, or replay wrongly."""
    found = []
    for graph in 0, 1:
        with contextlib.suppress(*[Exception] * graph):
            output = torch.zeros_like(like)
            torch.cuda.synchronize()
            provider = {"enable_cuda_graph": graph, "use_tf32": 0}
            session = ort_cuda.open_session(model, provider, ON_THE_GPU)
            found.append((_microseconds(ort_cuda.bind(session, inputs, {"y": output})), output))
    right = (time for time, output in found if _error(output, found[0][1]) <= LIMITS.get(like.dtype, 0))
    return min(right), found[0][1]


def measure(case: Case, n: int, session: cudaep.Session) -> Record:
    torch.manual_seed(0)
    inputs = {name: _drawn(tensor, n) for name, tensor in zip("abc", case.inputs, strict=False)}
    output = torch.from_dlpack(session.run(inputs)["y"]).clone().fill_(7)
    torch.cuda.synchronize()
    out = {"y": output}
    record: Record = {"n": n, "us": _microseconds(lambda _: session.run(inputs, out=out))}
    record["bytes"] = case.moved_bytes(list(inputs.values()), output)
    record |= {counter: session.metrics().as_dict()[counter] for counter in COUNTERS}
    try:
        record["ort_us"], expected = _peer(case.model(), inputs, output)
    except Exception as error:  # ONNX Runtime's errors share no base
        return record | {"failure": f"ONNX Runtime: {error}"}
    record["error"] = _error(output, expected)
    if not record["error"] <= LIMITS.get(output.dtype, 0):
        record["failure"] = f"the relative error is {record['error']:.1e}"
    return record
