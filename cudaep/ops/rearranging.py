"""Operators that move elements between axes, or make patterns of them."""

from collections.abc import Sequence
from typing import Annotated, Literal

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, require
from cudaep.ir.fold import dims, known
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.ops.attributes import OptionalTypeCode, Positive, one_of
from cudaep.ops.elementwise import named_type
from cudaep.ops.registry import operator
from cudaep.ops.shape import given_axes
from cudaep.plan.sizes import Dim, hints, same


def _mirrored(place: Formula, size: Dim, reach: Dim) -> Formula:
    if reach >= size:
        place = place % (2 * size - 2 if size > 1 else 1)
    return 0 - (abs(abs(place) - (size - 1)) - (size - 1))


def _wrapped(place: Formula, size: Dim, reach: Dim) -> Formula:
    """A negative index counts back by itself."""
    return place % size if reach > size else place.where(place < size, place - size)


_BORDERS = {"edge": lambda place, size, _: place.clip(0, size - 1), "reflect": _mirrored, "wrap": _wrapped}


def _bordered(x: Value, margins: Sequence[tuple[int, Dim, Dim]], mode: str) -> Value:
    """What is cropped is gone before the rest is continued."""
    places = {}
    for axis, before, after in margins:
        start, end = (0 if amount >= 0 else -amount for amount in (before, after))
        size, before, after = x.shape[axis] - start - end, before + start, after + end
        if size < 0 or (size == 0 and before + after > 0):
            raise InputError(f"nothing is left of axis {axis} of {hints(x.shape)} to pad with in mode {mode!r}")
        x = views.narrow(x, axis, start, size)
        if not same(before + after, 0) and size > 0:
            place = Formula.count(before + size + after, axis, x.rank) - before
            places[axis] = _BORDERS[mode](place, size, before if before > after else after)
    indices = [places.get(axis) or Formula.count(size, axis, x.rank) for axis, size in enumerate(x.shape)]
    return views.take(x, [index.value for index in indices]) if places else x


@operator("Pad")
def pad(
    x: Value,
    pads: Value,
    fill: Value | None = None,
    axes: Value | None = None,
    *,
    mode: Annotated[str, one_of(["constant", *_BORDERS])] = "constant",
) -> Value:
    chosen = views.normalize_axes(given_axes(axes, range(x.rank)) or (), x.rank)
    amounts = dims(pads, "padding")
    if len(amounts) != 2 * len(chosen):
        raise InputError(f"{len(amounts)} pads do not fit {len(chosen)} axes")
    margins = list(zip(chosen, amounts, amounts[len(chosen) :], strict=False))
    if any(x.shape[axis] + before + after < 0 for axis, before, after in margins):
        raise InputError(f"the pads {hints(amounts)} remove more than the shape {hints(x.shape)} has")
    if mode != "constant":
        return _bordered(x, margins, mode)
    filler = known(0, x.dtype) if fill is None or fill.empty else views.reshape(fill, ())
    for axis, before, after in margins:
        length = x.shape[axis] + before + after
        x = views.narrow(views.pad(x, axis, before, after, filler), axis, 0 if before >= 0 else -before, length)
    return x


def _depth_order(x: Value, mode: str) -> list[int]:
    """Of the axes [batch, channel, row, row in a block, column, column in a block], when blocks lie in the depth."""
    if x.rank != 4:
        raise InputError(f"the shape {hints(x.shape)} is not [batch, channels, height, width]")
    return [0, 3, 5, 1, 2, 4] if mode == "DCR" else [0, 1, 3, 5, 2, 4]


@operator("DepthToSpace")
def depth_to_space(x: Value, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    order = _depth_order(x, mode)
    n, depth, h, w = x.shape
    blocks = n, depth // blocksize**2, h, blocksize, w, blocksize
    spread = views.permute(views.reshape(x, [blocks[axis] for axis in order]), [order.index(i) for i in range(6)])
    return views.reshape(spread, (n, blocks[1], h * blocksize, w * blocksize))


@operator("SpaceToDepth")
def space_to_depth(x: Value, *, blocksize: Positive, mode: Literal["DCR", "CRD"] = "DCR") -> Value:
    order = _depth_order(x, mode)
    n, depth, h, w = *x.shape[:2], x.shape[2] // blocksize, x.shape[3] // blocksize
    gathered = views.permute(views.reshape(x, (n, depth, h, blocksize, w, blocksize)), order)
    return views.reshape(gathered, (n, depth * blocksize**2, h, w))


@operator("ReverseSequence")
def reverse_sequence(x: Value, lengths: Value, *, batch_axis: Literal[0, 1] = 1, time_axis: Literal[0, 1] = 0) -> Value:
    if {batch_axis, time_axis} != {0, 1}:
        raise ModelError("one of batch_axis and time_axis must be 0, and the other 1")
    if x.rank < 2 or lengths.shape != (x.shape[batch_axis],):
        raise InputError(f"lengths of shape {hints(lengths.shape)} do not fit data of shape {hints(x.shape)}")
    indices = [Formula.count(size, axis, x.rank) for axis, size in enumerate(x.shape)]
    length = Formula(views.unsqueeze(cast(lengths, dtypes.INT64), [i for i in range(x.rank) if i != batch_axis]))
    time = indices[time_axis]
    indices[time_axis] = (length - 1 - time).where(time < length, time)
    return views.take(x, [index.value for index in indices])


@operator("OneHot")
def one_hot(indices: Value, depth: Value, values: Value, *, opset: int, axis: int = -1) -> Value:
    require(indices, dtypes.NUMBERS)
    axis, counts = views.normalize_axis(axis, indices.rank + 1), dims(cast(depth, dtypes.INT64), "depth")
    if len(counts) != 1 or counts[0] < 0 or values.size != 2:
        raise InputError("it takes one depth that is not negative, and two values")
    index = Formula(views.unsqueeze(cast(indices, dtypes.INT64), [axis]))
    if opset >= 11 and indices.dtype not in dtypes.UNSIGNED:
        index = index.where(index >= 0, index + counts[0])
    off, on = (views.narrow(views.reshape(values, [2]), 0, i, 1) for i in (0, 1))
    return apply(fn.WHERE, index.equals(Formula.count(counts[0], axis, indices.rank + 1)).value, on, off)


@operator("EyeLike")
def eye_like(x: Value, *, dtype: OptionalTypeCode = None, k: int = 0) -> Value:
    if x.rank != 2:
        raise InputError(f"the shape {hints(x.shape)} is no matrix")
    row, column = (Formula.count(size, axis, 2) for axis, size in enumerate(x.shape))
    return cast((column - row).equals(k).value, x.dtype if dtype is None else named_type(dtype))
