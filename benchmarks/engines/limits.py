"""What the card can do at best: the rates of its memory, its tensor cores and its link."""

from collections.abc import Callable
from pathlib import Path

import torch

from benchmarks.engines import gpu
from benchmarks.measure import Measure, Measurement, Prepare, samples
from benchmarks.rows import Row

SIDE = 8192
COPIED_BYTES = 2 << 30
LINK_BYTES = 256 << 20
TRIALS = 8

facts = gpu.facts


def _rate(amount: int, call: Callable[[], object]) -> float:
    """The best of a few calls, before a long load lowers the clocks."""
    times, _ = samples(lambda _: (call(), torch.cuda.synchronize()), None, 0, TRIALS)
    return amount / min(times)


def link_rate() -> float:
    """Bytes a second, from pinned memory."""
    source = torch.empty(LINK_BYTES, dtype=torch.uint8, pin_memory=True)
    target = source.cuda()
    return _rate(LINK_BYTES, lambda: target.copy_(source))


def _rates() -> dict[str, float]:
    torch.backends.cuda.matmul.allow_tf32 = True
    data, wide = torch.ones(2, COPIED_BYTES // 4, device="cuda"), torch.randn(SIDE, SIDE, device="cuda")
    narrow, codes, flops = wide.bfloat16(), (wide * 30).to(torch.int8), 2 * SIDE**3
    return {
        "bandwidth": max(_rate(data.nbytes, lambda: data[0].copy_(data[1])), _rate(data.nbytes, data.sum)),
        "half": _rate(flops, lambda: narrow @ narrow.T),
        "tf32": _rate(flops, lambda: wide @ wide.T),
        "int8": _rate(flops, lambda: torch._int_mm(codes, codes.T)),
        "link": link_rate(),
    }


def _measure() -> Measurement:
    rates = _rates()
    torch.cuda.empty_cache()
    return Measurement(rates, [])


def _prepare() -> Measure:
    _measure()  # loads the libraries
    return _measure


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    return {"limits": _prepare}
