"""Describing a rearrangement of constants as one weight, so that it happens while loading."""

import dataclasses

from cudaep.dtypes import UINT8
from cudaep.graph.model import Stored
from cudaep.ir.fold import FOLDED_ELEMENTS, uniform
from cudaep.ir.values import Concat, Constant, Known, Value, View
from cudaep.kernels import scatter
from cudaep.plan.layout import Order, coalesce, dense_strides, row_major
from cudaep.plan.sizes import Shape, hint, hints, same
from cudaep.plan.weights import Piece, Weight

MOST_PARTS = 4096  # joins of joins could otherwise double them with every node
DEEPEST = 32  # of joins within joins. Those above are computed in each run


def is_zero(value: Value) -> bool:
    number = uniform(value)
    return number is not None and not any(number.tobytes())


def is_weight(value: Value) -> bool:
    """Constants, perhaps transposed, joined and padded with zeros."""
    parts = [(value, 0)]
    for part, depth in parts:
        if len(parts) > MOST_PARTS or depth > DEEPEST or not all(isinstance(size, int) for size in part.shape):
            return False
        if isinstance(part, Concat | View) and part.rank > scatter.RANK:
            return False
        if isinstance(part, Concat):
            parts += [(each, depth + 1) for each in part.inputs if not is_zero(each)]
        elif part.rank == 1 and is_zero(part) and hint(part.size) <= FOLDED_ELEMENTS:
            continue
        elif isinstance(part, View) and part.permutes:
            parts.append((part.inputs[0], depth + 1))
        elif not (isinstance(part, Constant) or (isinstance(part, Known) and part.array.dtype != object)):
            return False
    return True


def _pieces(value: Value, strides: Shape, offset: int) -> list[Piece]:
    if is_zero(value):
        return []
    if isinstance(value, Concat):
        pieces = []
        for part in value.inputs:
            pieces += _pieces(part, strides, offset)
            offset += hint(part.shape[value.axis] * strides[value.axis])
        return pieces
    if isinstance(value, View):
        moved = {source[0]: stride for source, stride in zip(value.sources, strides, strict=True) if source}
        return _pieces(value.inputs[0], tuple(moved.get(axis, 0) for axis in range(value.inputs[0].rank)), offset)
    assert isinstance(value, Constant | Known)
    stored = value.stored if isinstance(value, Constant) else Stored.of(value.array)
    # In this one form, a table that a product also reads transposed is the same weight for both.
    runs = coalesce(value.shape, [strides], row_major(value.rank))
    if len(runs) == 1 and same(strides[runs[0][1]], 1):  # plain bytes, whatever type they are read as
        flat = dataclasses.replace(stored, dtype=UINT8, shape=(stored.nbytes,))
        return [Piece(flat, flat.shape, (1,), offset * value.dtype.itemsize)]
    flat = dataclasses.replace(stored, shape=(hint(value.size),))
    return [Piece(flat, tuple(hint(size) for size, _ in runs), tuple(hints(strides[axis] for _, axis in runs)), offset)]


def weight_of(value: Value, order: Order) -> Weight:
    pieces = _pieces(value, dense_strides(value.shape, order), 0)
    return Weight(hint(value.size) * value.dtype.itemsize, tuple(pieces))
