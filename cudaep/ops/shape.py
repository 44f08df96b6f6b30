"""Operators that read, make or rearrange shapes. Most leave no step behind."""

import math
from collections.abc import Sequence

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.graph.model import Stored
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, require, retype, widen
from cudaep.ir.fold import contents, dims, ints, known
from cudaep.ir.values import Known, Map, Reshape, Value, View
from cudaep.ops.registry import operator
from cudaep.plan.sizes import LARGEST, Dim, ceil_div, hints, product, same


def given_axes(operand: Value | None, attribute: Sequence[int] | None) -> Sequence[int] | None:
    """Later opsets moved the `axes` attribute to an input."""
    return attribute if operand is None else ints(operand, "list of axes")


_OPEN_ENDS = 2**31 - 1, 2**63 - 1  # to ONNX Runtime they mean no end, backwards too


def _sizes(shape: Value) -> list[Dim]:
    sizes = dims(shape, "shape")
    if any(size < 0 for size in sizes):
        raise InputError(f"the shape {hints(sizes)} has a negative size")
    return sizes


@operator("Shape")
def shape_of(x: Value, *, start: int = 0, end: int | None = None) -> Value:
    return known(list(x.shape[start:end]))


@operator("Size")
def size_of(x: Value) -> Value:
    return known(x.size)


@operator("Reshape")
def reshape(x: Value, shape: Value, *, allowzero: int = 0) -> Value:
    asked = dims(shape, "shape")
    sizes = [x.shape[i] if not allowzero and i < x.rank and size == 0 else size for i, size in enumerate(asked)]
    inferred = [axis for axis, size in enumerate(sizes) if size == -1]
    rest = product(size for axis, size in enumerate(sizes) if axis not in inferred)
    whole = x.size
    if allowzero and inferred and x.empty and rest == 0:  # torch.export writes these. Empty axes are left out
        whole = product(size for size in x.shape if size != 0)
        rest = product(size for size in sizes if size > 0)
    if len(inferred) == 1 and rest > 0 and whole % rest == 0:
        sizes[inferred[0]] = whole // rest
    return views.reshape(x, sizes)


@operator("Flatten")
def flatten(x: Value, *, axis: int = 1) -> Value:
    axis = axis if axis == x.rank else views.normalize_axis(axis, x.rank)
    return views.reshape(x, [product(x.shape[:axis]), product(x.shape[axis:])])


@operator("Squeeze")
def squeeze(x: Value, listed: Value | None = None, *, axes: Sequence[int] | None = None) -> Value:
    chosen = given_axes(listed, axes)
    if chosen is None:
        chosen = [axis for axis, size in enumerate(x.shape) if size == 1]
    return views.squeeze(x, views.normalize_axes(chosen, x.rank))


@operator("Unsqueeze")
def unsqueeze(x: Value, listed: Value | None = None, *, axes: Sequence[int] | None = None) -> Value:
    chosen = given_axes(listed, axes)
    if chosen is None:
        raise ModelError("its axes are missing")
    return views.unsqueeze(x, views.normalize_axes(chosen, x.rank + len(chosen)))


@operator("Transpose")
def transpose(x: Value, *, perm: Sequence[int] | None = None) -> Value:
    order = range(x.rank)[::-1] if perm is None else views.normalize_axes(perm, x.rank)
    if len(order) != x.rank:
        raise InputError(f"perm={list(order)} does not fit a tensor of rank {x.rank}")
    return views.permute(x, order)


@operator("Expand")
def expand(x: Value, shape: Value) -> Value:
    return views.broadcast(x, views.broadcast_shapes(x.shape, _sizes(shape)))


@operator("Tile")
def tile(x: Value, repeats: Value) -> Value:
    counts = _sizes(repeats)
    if len(counts) != x.rank:
        raise InputError(f"{len(counts)} repeats do not fit a tensor of rank {x.rank}")
    pairs = list(zip(counts, x.shape, strict=True))
    spread = views.broadcast(views.unsqueeze(x, range(0, 2 * x.rank, 2)), [size for pair in pairs for size in pair])
    return views.reshape(spread, [count * size for count, size in pairs])


@operator("Concat")
def concat(first: Value, *rest: Value, axis: int) -> Value:
    return views.concat([first, *rest], views.normalize_axis(axis, first.rank))


@operator("Split")
def split(
    x: Value,
    listed: Value | None = None,
    *,
    outputs: int,
    axis: int = 0,
    split: Sequence[int] | None = None,
    num_outputs: int | None = None,
) -> list[Value]:
    axis = views.normalize_axis(axis, x.rank)
    total = x.shape[axis]
    lengths: Sequence[Dim] | None = split if listed is None else _sizes(listed)
    if lengths is None:
        each = ceil_div(total, outputs)
        lengths = [*[each] * (outputs - 1), total - each * (outputs - 1)]
    if len(lengths) != (num_outputs or outputs):
        raise InputError(f"cannot split axis {axis} of {hints(x.shape)} into {outputs} parts of {hints(lengths)}")
    return views.split(x, axis, lengths)


def _clamp(position: Dim, size: Dim, low: int, high: Dim) -> Dim:
    position = position + size if position < 0 else position
    return low if position < low else high if position > high else position


@operator("Slice")
def slice_(x: Value, starts: Value, ends: Value, axes: Value | None = None, steps: Value | None = None) -> Value:
    first, last = dims(starts, "start"), dims(ends, "end")
    chosen = views.normalize_axes(given_axes(axes, range(len(first))) or (), x.rank)
    strides = [1] * len(first) if steps is None else ints(steps, "step")
    if not len(first) == len(last) == len(chosen) == len(strides) or 0 in strides:
        raise InputError("its starts, ends, axes and steps must be equally many, and no step may be 0")
    for axis, start, end, step in zip(chosen, first, last, strides, strict=True):
        size, step = x.shape[axis], max(-LARGEST, min(step, LARGEST))
        if same(size, 0):
            continue
        if step > 0:
            start, end = _clamp(start, size, 0, size), _clamp(end, size, 0, size)
            count = ceil_div(end - start, step)
        else:
            end = -LARGEST if isinstance(end, int) and end in _OPEN_ENDS else end
            start, end = _clamp(start, size, 0, size - 1), _clamp(end, size, -1, size - 1)
            count = ceil_div(start - end, -step)
        x = views.narrow(x, axis, start, 1 if abs(step) == LARGEST and count > 0 else count, step)
    return x


@operator("ConstantOfShape")
def constant_of_shape(shape: Value, *, value: Stored | None = None) -> Value:
    filler = known(0, dtypes.FLOAT32) if value is None else views.constant(value)
    require(filler, dtypes.STORED)
    return views.broadcast(views.reshape(filler, ()), _sizes(shape))


def _whole_number(x: Value) -> Value | None:
    """As int64, if the float is known to be one and exact. A size then stays a size, and costs no plan."""
    while isinstance(x, View | Reshape) and same(x.inputs[0].size, 1):
        x = x.inputs[0]
    exact = 2 ** (np.finfo(x.dtype).nmant + 1) if x.dtype.kind == "f" else 0
    if isinstance(x, Map) and x.function is fn.CAST and x.inputs[0].dtype in dtypes.SIGNED:
        (size,) = dims(x.inputs[0], "bound")
        return known(size) if -exact <= size <= exact else None
    number = float(x.array.item()) if isinstance(x, Known) else math.nan
    return known(int(number)) if abs(number) <= exact and number.is_integer() else None


@operator("Range")
def range_(start: Value, limit: Value, delta: Value, *, stash_type: int = 1) -> Value:
    require(start, dtypes.NUMBERS)
    start, limit, delta = (views.reshape(x, ()) for x in (start, limit, delta))
    if start.dtype in dtypes.INTEGERS:
        (first,), (end,), (step,) = dims(start, "start"), dims(limit, "limit"), dims(delta, "step")
        if step == 0:
            raise InputError("its step is 0")
        count = ceil_div(end - first, step) if step > 0 else ceil_div(first - end, -step)
        return cast(views.iota(count, first, step), start.dtype)
    whole = [_whole_number(x) for x in (start, limit, delta)]
    if all(x is not None for x in whole) and start.dtype.itemsize >= 4:
        return cast(range_(*filter(None, whole)), start.dtype)
    a, b, c = (contents(widen(x), "bound").astype(dtypes.widened(x.dtype)) for x in (start, limit, delta))
    with np.errstate(all="ignore"):
        steps = float(b - a) / np.float64(c)
    if not math.isfinite(steps):
        raise InputError(f"there is no range from {a} to {b} in steps of {c}")
    counted = cast(views.iota(math.ceil(steps)), a.dtype)
    return retype(apply(fn.ADD, apply(fn.MULTIPLY, counted, widen(delta)), widen(start)), start.dtype)
