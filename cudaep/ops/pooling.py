"""Pooling: reductions over a view of sliding windows."""

from collections.abc import Sequence

from cudaep import dtypes
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, mean, reduce, require, retype, widen
from cudaep.ir.fold import known
from cudaep.ir.functions import Function
from cudaep.ir.values import Value
from cudaep.ops.registry import operator
from cudaep.ops.windows import Windows, windows


def _pool(function: Function, x: Value, geometry: Windows, padding: object) -> Value:
    neutral = known(fn.identity_of(function, x.dtype), x.dtype)
    slid = geometry.slide(geometry.padded(x, neutral if padding is None else known(padding, x.dtype)), neutral)
    return reduce(function, slid, range(x.rank, slid.rank))


@operator("MaxPool")
def max_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    storage_order: int = 0,
) -> Value:
    """`storage_order` concerns the second output alone."""
    pooled = _pool(fn.MAXIMUM, x, windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode), None)
    return views.squeeze(pooled, range(x.rank, pooled.rank))


@operator("AveragePool")
def average_pool(
    x: Value,
    *,
    kernel_shape: Sequence[int],
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Value:
    require(x, dtypes.FLOATS)
    geometry, wide = windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode), widen(x)
    counts = _pool(fn.ADD, views.full(x.shape, 1, wide.dtype), geometry, 1 if count_include_pad else 0)
    pooled = retype(apply(fn.DIVIDE, _pool(fn.ADD, wide, geometry, 0), counts), x.dtype)
    return views.squeeze(pooled, range(x.rank, pooled.rank))


@operator("GlobalAveragePool")
def global_average_pool(x: Value) -> Value:
    require(x, dtypes.FLOATS)
    return mean(x, range(2, x.rank))


@operator("GlobalMaxPool")
def global_max_pool(x: Value) -> Value:
    return reduce(fn.MAXIMUM, x, range(2, x.rank))
