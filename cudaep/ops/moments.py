"""The statistics of group and instance norms, where a tensor lies with its channels last.

The generator would need five kernels for those: a group is then a few channels at every position, which many blocks
must share, and it has two results.
"""

import math

from cudaep import dtypes
from cudaep.ir.calls import Site, call
from cudaep.ir.layouts import follows_convolution
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.spelling import float_bits
from cudaep.ops.channels import to_channels_last
from cudaep.plan.sizes import at_least, ceil_div, hints, maximum, minimum, product, same
from cudaep.plan.steps import Address, Kernel, Launch, Scratch

THREADS = 256
SLAB_BYTES = 48 << 10  # one block reads this in the time that it takes to start another kernel
LEAST_RUN_BYTES = 64  # of one position, that a block reads


def _width(x: Value, group: int) -> int:
    (channels,) = hints(x.shape[1:2])
    widths = (width for width in range(group, channels + 1, group) if channels % width == 0)
    return next((width for width in widths if width * x.dtype.itemsize >= LEAST_RUN_BYTES), channels)


def _vector(x: Value, width: int) -> int:
    return math.gcd(width, 16 // x.dtype.itemsize)


def suits_moments(x: Value, group: int) -> bool:
    if x.empty or x.dtype == dtypes.FLOAT64 or not isinstance(x.shape[1], int):
        return False
    return _width(x, group) <= THREADS * _vector(x, _width(x, group)) and follows_convolution(x)


def _launch(site: Site, group: int, width: int, epsilon: float) -> list[Launch]:
    x = site.call.inputs[0]
    images, positions, channels = x.shape[0], product(x.shape[1:-1]), hints(x.shape)[-1]
    bundles = images * (channels // width)
    wanted = positions * width * x.dtype.itemsize // SLAB_BYTES
    slabs = maximum(minimum(minimum(wanted, positions), ceil_div(8 * site.traits.multiprocessors, bundles)), 1)
    groups, shared = images * (channels // group), at_least(slabs, 2)
    partials = Address(Scratch(shared * groups * slabs * 12))
    arguments = *site.inputs, partials, *site.results, images, positions, slabs, float_bits(epsilon)
    constants = {"T": dtypes.c_name(x.dtype), "THREADS": THREADS, "CHANNELS": channels, "GROUP": group, "WIDTH": width}
    launches = []
    for merge, blocks in enumerate([bundles * slabs, shared * ceil_div(groups, THREADS // 32)]):
        source = sources.configured("moments.cu", **constants, VECTOR=_vector(x, width), MERGE=merge)
        if not same(blocks, 0):
            label = "joining the moments of groups" if merge else "the moments of groups"
            launches.append(Launch(Kernel("moments", source), blocks, THREADS, arguments, label=label))
    return launches


def moments(x: Value, group: int, epsilon: float) -> list[Value]:
    """For each image and channel, the mean and 1 / sqrt(variance + epsilon) of the `group` channels that it is in."""
    result = dtypes.FLOAT32, (*x.shape[:2], *[1] * (x.rank - 2))
    return call(_launch, [to_channels_last(x)], [result] * 2, group, _width(x, group), epsilon)
