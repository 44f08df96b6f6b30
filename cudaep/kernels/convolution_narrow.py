"""The launch of convolution_narrow.cu, whose weights lie with their features last."""

import math

from cudaep.kernels.convolution import OwnConvolution
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.plan.sizes import ceil_div, product
from cudaep.plan.steps import Launch

THREADS = 128
RESIDENT = 4  # blocks. Unless told so, the compiler saves registers by waiting for one load at a time


def narrow_launch(conv: OwnConvolution, ending: Ending, label: str) -> Launch:
    *outer, last = conv.axes
    features, widths = conv.features, [n for n in (8, 4, 2, 1) if n * conv.dtype.itemsize <= 16]
    vector = next(
        n
        for n in widths
        if conv.filters % n == 0 or (n % conv.filters == 0 == features % n and n * conv.channels <= 16)
    )
    lines = math.prod(axis.taps for axis in outer)
    overlap = last.taps * conv.channels <= 64 and last.taps * last.dilation + 4 * last.stride <= 128
    strip = 4 if overlap and not (isinstance(last.count, int) and last.count < 4) else 1
    constants = {
        "SPATIAL": len(conv.axes), "THREADS": THREADS, "RESIDENT_BLOCKS": RESIDENT, "VECTOR": vector, "STRIP": strip,
        "GROUPS": conv.groups, "CHANNELS": conv.channels, "FILTERS": conv.filters,
        "TAPS": last.taps, "STRIDE": last.stride, "DILATION": last.dilation,
        "LINES": lines, "HEIGHT": outer[-1].taps if outer else 1,
        "LINES_AT_ONCE": lines if lines * last.taps * conv.channels <= 25 else 1,
        "TAPS_AT_ONCE": last.taps if overlap else 2,
    }  # fmt: skip
    all_lines = conv.images * product(axis.count for axis in outer)
    operands = conv.x, conv.w, all_lines
    kernel, arguments = conv.kernel("convolve_narrow", "convolution_narrow.cu", constants, ending, operands)
    blocks = ceil_div(all_lines * ceil_div(last.count, strip) * (features // vector), THREADS)
    return Launch(kernel, blocks, THREADS, arguments, label=label, flops=conv.flops)
