"""Convolution."""

from collections.abc import Sequence
from typing import Any

from cudaep import dtypes
from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, matmul, plus, require, require_alike
from cudaep.ir.fold import known
from cudaep.ir.values import Conv, Value
from cudaep.ops.attributes import Positive, Steps, attributes_of
from cudaep.ops.channels import from_channels_last
from cudaep.ops.integer_windows import convolve_dequantized
from cudaep.ops.registry import operator
from cudaep.ops.window_planes import suits_planes, window_planes
from cudaep.ops.windows import Windows, windows
from cudaep.plan.sizes import hints, product, same, same_shape

LEAST_BANK = 32  # taps


def check_filters(
    x: Value, w: Value, bias: Value | None, kernel_shape: Sequence[int] | None, group: int, transposed: bool = False
) -> None:
    require(x, dtypes.FLOATS)
    require_alike(x, w, bias or x)
    if not 3 <= w.rank <= 5:
        raise UnsupportedError(f"{w.rank - 2} spatial axes, where 1 to 3 are supported")
    filters, channels = (w.shape[1] * group, w.shape[0]) if transposed else (w.shape[0], w.shape[1] * group)
    if x.rank != w.rank or x.shape[1] != channels or w.shape[0] % group != 0:
        raise InputError(f"filters of shape {hints(w.shape)} in {group} groups do not fit the shape {hints(x.shape)}")
    if kernel_shape is not None and tuple(kernel_shape) != w.shape[2:]:
        raise InputError(f"kernel_shape={list(kernel_shape)} disagrees with filters of shape {hints(w.shape)}")
    if bias is not None and bias.shape != (filters,):
        raise InputError(f"a bias of shape {hints(bias.shape)} does not fit filters of shape {hints(w.shape)}")


def with_bias(x: Value, bias: Value | None) -> Value:
    return x if bias is None else apply(fn.ADD, x, views.unsqueeze(bias, range(1, x.rank - 1)))


@operator("Conv")
@attributes_of(windows, "ceil_mode")
def conv(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kernel_shape: Steps = None,
    group: Positive = 1,
    **window: Any,
) -> Value:
    check_filters(x, w, bias, kernel_shape, group)
    geometry = windows(x, w.shape[2:], **window)
    if (exact := convolve_dequantized(x, w, geometry, group)) is not None:
        return with_bias(exact, bias)
    if group == 1 and (_cuts_patches(x, geometry) or _is_filter_bank(w)):
        return _on_patches(x, w, bias, geometry)
    if x.shape[1] == w.shape[0] == group and suits_planes(x, geometry):
        return window_planes(x, geometry, w, bias)
    return with_bias(_convolve(x, w, geometry, group), bias)


def _cuts_patches(x: Value, geometry: Windows) -> bool:
    """Windows that do not overlap, over too few channels to fill cuDNN's tiles: a vision transformer's first layer."""
    plain = all(same(size, 0) for size in geometry.before + geometry.after) and set(geometry.dilations) == {1}
    return plain and same_shape(geometry.kernel, geometry.strides) and max(geometry.strides) > 1 and x.shape[1] < 8


def _is_filter_bank(w: Value) -> bool:
    """Many long filters over one channel, as in a spectrogram. Its windows take little more room than its result."""
    return w.shape[1] == 1 and LEAST_BANK <= product(w.shape[2:]) <= 4 * w.shape[0]


def _on_patches(x: Value, w: Value, bias: Value | None, geometry: Windows) -> Value:
    zero = known(0, x.dtype)
    slid = geometry.slide(geometry.padded(x, zero), zero)
    patches = views.permute(slid, [0, *range(2, x.rank), 1, *range(x.rank, slid.rank)])
    depth = product(w.shape[1:])
    rows = views.reshape(patches, (x.shape[0], *geometry.counts, depth))
    result = matmul(rows, views.swap_last(views.reshape(w, (w.shape[0], depth))))
    return from_channels_last(plus(result, bias))


def _convolve(x: Value, w: Value, geometry: Windows, group: int) -> Value:
    shape = (x.shape[0], w.shape[0], *geometry.counts)
    if x.empty or w.empty:
        return views.full(shape, 0, x.dtype)
    return Conv(x.dtype, shape, (x, w), geometry.before, geometry.after, geometry.strides, geometry.dilations)
