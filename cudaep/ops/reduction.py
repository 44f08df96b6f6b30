"""Operators that fold axes away."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, mean, reduce, require, retype, widen
from cudaep.ir.functions import Function
from cudaep.ir.values import Value
from cudaep.ops.elementwise import ABS, OR, UNARY
from cudaep.ops.registry import operator
from cudaep.ops.shape import given_axes
from cudaep.plan.sizes import product


def _sum(x: Value, axes: Sequence[int]) -> Value:
    return reduce(fn.ADD, x, axes)


def _sum_of_squares(x: Value, axes: Sequence[int]) -> Value:
    return _sum(apply(fn.MULTIPLY, x, x), axes)


def _mean(x: Value, axes: Sequence[int]) -> Value:
    """Integers are summed in 64 bits, since a mean can fit where the sum does not."""
    return mean(retype(x, np.dtype(f"{x.dtype.kind}8")) if x.dtype in dtypes.INTEGERS else x, axes)


def _real(x: Value) -> Value:
    return x if x.dtype in dtypes.FLOATS else retype(x, dtypes.FLOAT64)


def _log_sum_exp(x: Value, axes: Sequence[int]) -> Value:
    x = _real(x)
    top = reduce(fn.MAXIMUM, x, axes)
    shift = apply(fn.WHERE, apply(fn.LESS, apply(ABS, top), math.inf), top, 0)
    return apply(fn.ADD, apply(fn.LOG, _sum(apply(fn.QUICK_EXP, apply(fn.SUBTRACT, x, shift)), axes)), shift)


REDUCTIONS: dict[str, Callable[[Value, Sequence[int]], Value]] = {
    "ReduceL1": lambda x, axes: _sum(apply(ABS, x), axes),
    "ReduceL2": lambda x, axes: apply(fn.SQRT, _sum_of_squares(_real(x), axes)),
    "ReduceLogSum": lambda x, axes: apply(fn.LOG, _sum(_real(x), axes)),
    "ReduceLogSumExp": _log_sum_exp,
    "ReduceMax": functools.partial(reduce, fn.MAXIMUM),
    "ReduceMean": _mean,
    "ReduceMin": functools.partial(reduce, fn.MINIMUM),
    "ReduceProd": functools.partial(reduce, fn.MULTIPLY),
    "ReduceSum": _sum,
    "ReduceSumSquare": _sum_of_squares,
}


def _reduction(
    total: Callable[[Value, Sequence[int]], Value],
    x: Value,
    listed: Value | None = None,
    *,
    axes: Sequence[int] | None = None,
    keepdims: int = 1,
    noop_with_empty_axes: int = 0,
) -> Value:
    chosen = views.normalize_axes(given_axes(listed, axes) or range(0 if noop_with_empty_axes else x.rank), x.rank)
    result = retype(total(widen(x), chosen), x.dtype)
    return result if keepdims else views.squeeze(result, chosen)


def _order(x: Array) -> Array:
    """As `order_of` in kernels/scalar.cuh."""
    if x.dtype != dtypes.FLOAT32:
        return (x.astype(np.int64) + (2**31 if x.dtype in dtypes.SIGNED else 0)).astype(np.uint64)
    bits = (x + np.float32(0)).view(np.uint32)
    return np.where(np.isnan(x), _LOW_HALF, np.where(x < 0, ~bits, bits | np.uint32(2**31))).astype(np.uint64)


_LOW_HALF = 2**32 - 1
_ORDER = Function("order", "order_of<u32>({0})", _order, dtypes.NUMBERS, np.dtype(np.uint64), jumps=True)


def _in_one_pass(extreme: Function, x: Value, axis: int, last: bool) -> Value:
    """The largest of 64-bit keys, each an element's order above its position."""
    if extreme is fn.MINIMUM:
        x = apply(UNARY["Neg" if x.dtype in dtypes.FLOATS else "BitwiseNot"], x)
    order, flip = apply(_ORDER, x), 0 if last else _LOW_HALF
    position = cast(cast(views.positions(x.shape, axis), np.dtype(np.uint32)), order.dtype)
    keys = apply(fn.BIT_OR, apply(fn.SHIFT_LEFT, order, 32), apply(fn.BIT_XOR, position, flip))
    return cast(apply(fn.BIT_XOR, apply(fn.BIT_AND, reduce(fn.MAXIMUM, keys, [axis]), _LOW_HALF), flip), dtypes.INT64)


def _in_two_passes(extreme: Function, x: Value, axis: int, last: bool) -> Value:
    found = apply(fn.EQUAL, x, reduce(extreme, x, [axis]))
    if x.dtype in dtypes.FLOATS:
        found = apply(OR, found, apply(fn.IS_NAN, x))
    pick = fn.MAXIMUM if last else fn.MINIMUM
    candidates = apply(fn.WHERE, found, views.positions(x.shape, axis), int(fn.identity_of(pick, dtypes.INT64)))
    return reduce(pick, candidates, [axis])


def position_of(extreme: Function, x: Value, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Value:
    """As in NumPy, NaN counts as the extreme."""
    require(x, dtypes.NUMBERS)
    axis = views.normalize_axis(axis, x.rank)
    if x.shape[axis] == 0:
        raise InputError(f"axis {axis} is empty, so it has no extreme")
    search = _in_one_pass if x.dtype.itemsize <= 4 and x.shape[axis] <= 2**32 else _in_two_passes
    result = search(extreme, x, axis, bool(select_last_index))
    return result if keepdims else views.squeeze(result, [axis])


@operator("Hardmax")
def hardmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    """Before opset 13, all axes from `axis` on count as one."""
    axis = views.normalize_axis((1 if opset < 13 else -1) if axis is None else axis, x.rank)
    if x.empty:
        return x
    rows = views.reshape(x, (*x.shape[:axis], product(x.shape[axis:]))) if opset < 13 else x
    first = apply(fn.EQUAL, views.positions(rows.shape, axis), position_of(fn.MAXIMUM, rows, axis=axis))
    return views.reshape(cast(first, x.dtype), x.shape)


for _name, _total in REDUCTIONS.items():
    operator(_name)(functools.partial(_reduction, _total))
operator("ArgMax")(functools.partial(position_of, fn.MAXIMUM))
operator("ArgMin")(functools.partial(position_of, fn.MINIMUM))
