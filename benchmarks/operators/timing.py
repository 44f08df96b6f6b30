"""Times one case in both engines, and checks one against the other."""

import contextlib
import statistics
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch

import cudaep
from benchmarks.decoding import Tensors
from benchmarks.engines import gpu, ort_cuda
from benchmarks.measure import COUNTERS, samples
from benchmarks.operators.cases import Case, Tensor
from benchmarks.results import Record

Run: TypeAlias = Callable[[Any], Any]

SECONDS = 0.006  # of warming up, and again of timing
TURNS, FEWEST_CALLS = 5, 3
WARM_UP_CALLS = 60  # cudaep's way of making a repeated call settles after about 40
COPIED_BYTES = 256 << 20
LIMITS = {torch.float16: 3e-3, torch.float32: 1e-4}  # of the relative error. Other types must be equal
ON_THE_GPU = {"session.disable_cpu_ep_fallback": "1"}


def _microseconds(*runs: Run) -> list[float]:
    """Each one's median. They take turns, so that a drift or a busy moment of the machine favours none."""
    for run in runs:
        samples(run, None, 0, FEWEST_CALLS)  # the first calls compile and capture
        samples(run, None, SECONDS, WARM_UP_CALLS)
    turns = [[samples(run, None, SECONDS / TURNS, FEWEST_CALLS)[0] for run in runs] for _ in range(TURNS)]
    return [statistics.median(map(statistics.median, own)) * 1e6 for own in zip(*turns, strict=True)]


def copy_rate() -> float:
    """Bytes read and written in a second, timed as the operators are."""
    source, target = (torch.randn(COPIED_BYTES // 4, device="cuda") for _ in range(2))
    return 2 * COPIED_BYTES / _microseconds(lambda _: (target.copy_(source), torch.cuda.synchronize()))[0] * 1e6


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


def _peer_session(case: Case, graph: bool) -> Any:
    return ort_cuda.open_session(case.model(), {"enable_cuda_graph": int(graph), "use_tf32": 0}, ON_THE_GPU)


def _bound(peer: Any, inputs: Tensors, like: torch.Tensor) -> tuple[Run, torch.Tensor]:
    """The call, and its output after it has been captured and replayed."""
    output = torch.zeros_like(like)
    torch.cuda.synchronize()
    samples(run := gpu.bind(peer, inputs, {"y": output}), None, 0, 2 * FEWEST_CALLS)
    return run, output


def _judged(record: Record, output: torch.Tensor, expected: torch.Tensor, session: cudaep.Session) -> Record:
    metrics, error = session.metrics().as_dict(), _error(output, expected)
    record |= {"error": error, **{counter: metrics[counter] for counter in COUNTERS}}
    return (
        record if error <= LIMITS.get(output.dtype, 0) else record | {"failure": f"the relative error is {error:.1e}"}
    )


def _on_device(case: Case, inputs: Tensors, session: cudaep.Session, peer: Any) -> Record:
    output = torch.from_dlpack(session.run(inputs)["y"]).clone().fill_(7)
    torch.cuda.synchronize()
    out = {"y": output}
    plain, expected = _bound(peer, inputs, output)
    theirs = [plain]
    with contextlib.suppress(Exception):  # some of its kernels cannot be captured, or replay wrongly
        graph, replayed = _bound(_peer_session(case, graph=True), inputs, output)
        if _error(replayed, expected) <= LIMITS.get(output.dtype, 0):
            theirs.append(graph)
    us, *ort_us = _microseconds(lambda _: session.run(inputs, out=out), *theirs)
    record = {"us": us, "ort_us": min(ort_us), "bytes": case.moved_bytes(list(inputs.values()), output)}
    return _judged(record, output, expected, session)


def _on_host(inputs: Tensors, session: cudaep.Session, peer: Any) -> Record:
    feed = {name: tensor.cpu().numpy() for name, tensor in inputs.items()}
    us, ort_us = _microseconds(lambda _: session.run(feed), lambda _: peer.run(None, feed))
    record = {"us": us, "ort_us": ort_us}
    return _judged(record, torch.tensor(session.run(feed)["y"]), torch.tensor(peer.run(None, feed)[0]), session)


def measure(case: Case) -> Record:
    torch.manual_seed(0)
    small, large = ({name: _drawn(x, n) for name, x in zip("abc", case.inputs, strict=False)} for n in case.sizes)
    peer = _peer_session(case, graph=False)
    with cudaep.Session(case.model()) as session:
        return {
            "name": case.name,
            "large": _on_device(case, large, session, peer),
            "small": _on_device(case, small, session, peer),
            "numpy": _on_host(small, session, peer),
        }
