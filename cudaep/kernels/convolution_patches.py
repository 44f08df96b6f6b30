"""The launch of convolution_patches.cu, and the sizes that it takes."""

import math

from cudaep.kernels.convolution import OwnConvolution
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.plan.sizes import Dim, at_least, ceil_div, minimum, product
from cudaep.plan.steps import Launch, TensorMap
from cudaep.plan.traits import Traits

LINE_BYTES = 128  # of the channels, in one stage
SIDE, PATCHES = 16, 2  # as in the kernel
THREADS = 32 * SIDE + 128
LEAST_STAGES, MOST_STAGES = 4, 8
MOST_FILTERS = 64  # with more, the other kernels have enough work for each pixel that they read
# Tasks overhang the image and its channels, and fill the last wave in part. From this share of useful products it beats
# the other kernels on an H200. cuDNN is good at over 32 filters, unless the products are split.
LEAST_PERCENT_USED, LEAST_PERCENT_BESIDE_CUDNN = 65, 85


def _columns(conv: OwnConvolution) -> int:
    return max(1 << (conv.filters - 1).bit_length(), 16)


def _patch(conv: OwnConvolution) -> list[int]:
    """Its height and width."""
    return [SIDE + (axis.taps - 1) * axis.dilation for axis in conv.axes[-2:]]


def _shared_bytes(conv: OwnConvolution, stages: int) -> int:
    """The size of `Shared` in the kernel."""
    lines = PATCHES * -(-math.prod(_patch(conv)) // 8) * 8 + stages * (1 + conv.split) * _columns(conv)
    return lines * LINE_BYTES + SIDE * SIDE * 4 * (min(_columns(conv), 32) + 8) + 8 * (2 * PATCHES + 3 * stages)


def _tasks(conv: OwnConvolution) -> Dim:
    *planes, down, along = (axis.count for axis in conv.axes)
    return conv.images * product(planes) * ceil_div(down, SIDE) * ceil_div(along, SIDE)


def suits_patches(conv: OwnConvolution, traits: Traits) -> Dim:
    """1 or 0."""
    if traits.arch != 90 or len(conv.axes) < 2 or conv.groups > 1 or conv.filters > MOST_FILTERS:
        return 0
    if any(axis.stride > 1 for axis in conv.axes) or any(axis.taps == 1 for axis in conv.axes[-2:]):
        return 0
    if _shared_bytes(conv, LEAST_STAGES) > traits.shared_bytes:
        return 0
    least = LEAST_PERCENT_USED if conv.split or conv.filters <= 32 else LEAST_PERCENT_BESIDE_CUDNN
    row_bytes = conv.channels * conv.dtype.itemsize
    slots = ceil_div(_tasks(conv), traits.multiprocessors) * traits.multiprocessors
    done = slots * SIDE * SIDE * -(-row_bytes // LINE_BYTES) * LINE_BYTES
    return at_least(100 * conv.tokens * row_bytes, least * done)


def patches_launch(conv: OwnConvolution, when: Dim, ending: Ending, traits: Traits, label: str) -> Launch:
    """Its grid is empty where `when` is 0."""
    itemsize, columns, (height, width) = conv.dtype.itemsize, _columns(conv), _patch(conv)
    stages = max(n for n in range(MOST_STAGES + 1) if _shared_bytes(conv, n) <= traits.shared_bytes)
    line, tf32, sizes = LINE_BYTES // itemsize, itemsize == 4 and not conv.split, [axis.size for axis in conv.axes]
    strides = tuple(product(sizes[index:]) * conv.pixel * itemsize for index in range(len(sizes) + 1))
    box = *[1] * (len(sizes) - 1), height, width, line
    x = TensorMap(conv.x, itemsize, (conv.images, *sizes, conv.channels), strides, box, tf32)
    shape, box = (conv.filters, conv.depth // conv.channels, conv.channels), (conv.filters, 1, line)
    w = TensorMap(conv.w, itemsize, shape, (conv.depth * itemsize, conv.channels * itemsize), box, tf32)
    constants = {
        "SPATIAL": len(sizes), "COLUMNS": columns, "PATCH_HEIGHT": height, "PATCH_WIDTH": width,
        "STAGES": stages, "SPLIT": conv.split, "VECTOR": math.gcd(conv.filters, 16 // itemsize),
        "SHARED_BYTES": (shared_bytes := _shared_bytes(conv, stages)),
    }  # fmt: skip
    operands = conv.w_is_resident, _tasks(conv), conv.channels, conv.filters
    kernel, arguments = conv.kernel("convolve_patches", "convolution_patches.cu", constants, ending, operands)
    blocks, text = when * minimum(_tasks(conv), traits.multiprocessors), f"in patches: {label}"
    return Launch(kernel, blocks, THREADS, arguments, shared_bytes, label=text, flops=conv.flops, maps=(x, w))
