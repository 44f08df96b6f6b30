"""Pooling: reductions over a view of sliding windows."""

from collections.abc import Callable
from typing import Any

from cudaep import dtypes
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, mean, reduce, require, retype, widen
from cudaep.ir.fold import dims, known
from cudaep.ir.formula import Formula
from cudaep.ir.functions import Function
from cudaep.ir.values import Value
from cudaep.ops.attributes import Extents, Pads, Positive, Steps, attributes_of
from cudaep.ops.elementwise import FLOAT_POWER
from cudaep.ops.registry import operator
from cudaep.ops.scatters import scatter
from cudaep.ops.window_planes import suits_planes, window_planes
from cudaep.ops.windows import Windows, checked_steps, windows
from cudaep.plan.sizes import hints, product


def _pool(function: Function, x: Value, geometry: Windows, padding: object) -> Value:
    neutral = known(fn.identity_of(function, x.dtype), x.dtype)
    slid = geometry.slide(geometry.padded(x, neutral if padding is None else known(padding, x.dtype)), neutral)
    return reduce(function, slid, range(x.rank, slid.rank))


@operator("MaxPool")
@attributes_of(windows)
def max_pool(
    x: Value,
    *,
    kernel_shape: Extents,
    storage_order: int = 0,
    outputs: int,
    **window: Any,
) -> list[Value]:
    geometry = windows(x, kernel_shape, **window)
    if outputs == 1 and suits_planes(x, geometry):
        return [window_planes(x, geometry)]
    results = [_pool(fn.MAXIMUM, x, geometry, None)]
    if outputs > 1:
        results.append(_first_places(x, results[0], geometry, bool(storage_order)))
    return [views.squeeze(result, range(x.rank, result.rank)) for result in results]


def _first_places(x: Value, greatest: Value, geometry: Windows, by_columns: bool) -> Value:
    """Where each window has its greatest element or NaN for the first time, counted through all of `x`."""
    zero, rank = known(0, x.dtype), greatest.rank
    slid = Formula(geometry.slide(geometry.padded(x, zero), zero))
    hit = slid.equals(greatest).where(slid.equals(slid), True)
    place = Formula(known(0))
    for i, size in enumerate(x.shape[2:]):
        corner = Formula.count(geometry.counts[i], 2 + i, rank) * geometry.strides[i] - geometry.before[i]
        at = corner + Formula.count(geometry.kernel[i], x.rank + i, rank) * geometry.dilations[i]
        hit, place = hit & at.within(size), place * size + at
    area = product(x.shape[2:])
    first = Formula(reduce(fn.MINIMUM, place.where(hit, area).value, range(x.rank, rank)))
    if by_columns:
        rest, first = first, Formula(known(0))
        for size in reversed(x.shape[2:]):
            rest, first = rest // size, first * size + rest % size
    return (first + (Formula.count(x.shape[0], 0, rank) * x.shape[1] + Formula.count(x.shape[1], 1, rank)) * area).value


@operator("MaxUnpool")
def max_unpool(
    x: Value,
    places: Value,
    output_shape: Value | None = None,
    *,
    kernel_shape: Extents,
    strides: Steps = None,
    pads: Pads = None,
) -> Value:
    strides, _, pads = checked_steps(x, kernel_shape, strides, None, pads, "NOTSET")
    axes = zip(x.shape[2:], kernel_shape, strides, pads, pads[len(strides) :], strict=False)
    shape = [*x.shape[:2], *((size - 1) * stride + taps - low - high for size, taps, stride, low, high in axes)]
    shape = dims(output_shape, "output shape") if output_shape else shape
    if places.shape != x.shape or len(shape) != x.rank or any(size < 0 for size in shape):
        raise InputError(f"{hints(x.shape)} with indices of shape {hints(places.shape)} cannot fill {hints(shape)}")
    flat = views.full((product(shape),), 0, x.dtype)
    return views.reshape(scatter(flat, views.reshape(places, (x.size, 1)), views.reshape(x, (x.size,)), [0]), shape)


def _lp(x: Value, p: int, total: Callable[[Value], Value]) -> Value:
    require(x, dtypes.FLOATS)
    size = abs(Formula.wide(x))
    summed = Formula(total((size if p == 1 else size * size if p == 2 else size.apply(FLOAT_POWER, p)).value))
    root = summed if p == 1 else summed.apply(fn.SQRT) if p == 2 else summed.apply(FLOAT_POWER, 1 / p)
    return root.to(x.dtype).value


@operator("LpPool")
@attributes_of(windows)
def lp_pool(
    x: Value,
    *,
    kernel_shape: Extents,
    p: Positive = 2,
    **window: Any,
) -> Value:
    geometry = windows(x, kernel_shape, **window)
    pooled = _lp(x, p, lambda powers: _pool(fn.ADD, powers, geometry, 0))
    return views.squeeze(pooled, range(x.rank, pooled.rank))


@operator("GlobalLpPool")
def global_lp_pool(x: Value, *, p: Positive = 2) -> Value:
    return _lp(x, p, lambda powers: reduce(fn.ADD, powers, range(2, x.rank)))


@operator("AveragePool")
@attributes_of(windows)
def average_pool(
    x: Value,
    *,
    kernel_shape: Extents,
    count_include_pad: int = 0,
    **window: Any,
) -> Value:
    require(x, dtypes.FLOATS)
    geometry, wide = windows(x, kernel_shape, **window), widen(x)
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
