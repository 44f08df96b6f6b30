"""The launch of convolution_image.cu."""

import math
from collections.abc import Sequence

from cudaep.kernels.convolution import OwnConvolution
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.plan.sizes import Shape, ceil_div, maximum, minimum
from cudaep.plan.steps import Launch
from cudaep.plan.traits import Traits

CHANNELS = 4  # at most
THREADS, LINES, WIDTH = 256, 8, 16  # as in the kernel
MOST_PIXELS = 5 * THREADS  # under a tile, since they wait in registers
MOST_TAPS = 64
SPLIT_STEPS = 5  # the products that tensor cores may add up, since they truncate
RESIDENT = 2  # blocks on a multiprocessor


def _pixels(taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> int:
    axes = zip((LINES, WIDTH), taps, strides, dilations, strict=True)
    return math.prod((count - 1) * stride + (size - 1) * dilation + 1 for count, size, stride, dilation in axes)


def suits_image(channels: int, taps: Sequence[int], strides: Sequence[int], dilations: Sequence[int]) -> bool:
    few = channels <= CHANNELS and len(taps) == 2 and math.prod(taps) <= MOST_TAPS
    return few and _pixels(taps, strides, dilations) <= MOST_PIXELS


def image_launch(conv: OwnConvolution, x_strides: Shape, ending: Ending, traits: Traits, label: str) -> Launch:
    (down, along), itemsize = conv.axes, conv.dtype.itemsize
    steps = -(-down.taps * along.taps * CHANNELS * itemsize // 32)
    rounds = -(-steps // SPLIT_STEPS) if conv.split else steps
    each, columns = -(-steps // rounds), 32 if conv.filters <= 32 or conv.split else 64
    pixels = _pixels((down.taps, along.taps), (down.stride, along.stride), (down.dilation, along.dilation))
    shared_bytes = columns * 32 * rounds * each + pixels * CHANNELS * itemsize
    resident = min(RESIDENT, max(traits.shared_bytes // (shared_bytes + 1024), 1))
    constants = {
        "SPATIAL": 2, "CHANNELS": conv.channels, "COLUMNS": columns, "SPLIT": conv.split, "STEPS": each,
        "ROUNDS": rounds, "ROUNDS_AT_ONCE": 1 if conv.split else rounds, "SHARED_BYTES": shared_bytes,
        "VECTOR": math.gcd(conv.filters, 4), "RESIDENT_BLOCKS": resident,
    }  # fmt: skip
    for name, axis in ("DOWN", down), ("ALONG", along):
        constants |= {f"TAPS_{name}": axis.taps, f"STRIDE_{name}": axis.stride, f"DILATION_{name}": axis.dilation}
    tiles, banks = conv.images * ceil_div(down.count, LINES) * ceil_div(along.count, WIDTH), -(-conv.filters // columns)
    operands = conv.x, conv.w, conv.w_is_resident, tiles, conv.filters, *x_strides
    kernel, arguments = conv.kernel("convolve_image", "convolution_image.cu", constants, ending, operands)
    blocks = banks * minimum(tiles, maximum(resident * traits.multiprocessors // banks, 1))
    return Launch(kernel, blocks, THREADS, arguments, shared_bytes, label=f"of an image: {label}", flops=conv.flops)
