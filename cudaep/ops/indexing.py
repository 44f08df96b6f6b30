"""Operators that read at computed positions."""

from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply
from cudaep.ir.fold import known, uniform
from cudaep.ir.values import Value
from cudaep.ops.registry import operator
from cudaep.plan.sizes import hint, hints, same


@operator("Gather")
def gather(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = views.normalize_axis(axis, x.rank)
    shape = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :])
    if (number := uniform(indices)) is not None and same(indices.size, 1) and indices.dtype.kind == "i":
        index, size = int(number), x.shape[axis]
        if index >= size or index < -size:
            raise InputError(f"index {index} is out of range for an axis of size {hint(size)}")
        return views.reshape(views.narrow(x, axis, index + size if index < 0 else index, 1), shape)
    after = range(axis + indices.rank, len(shape))
    picked = views.unsqueeze(indices, range(indices.rank, indices.rank + len(after)))
    return views.take(
        x, [*(views.positions(shape, i) for i in range(axis)), picked, *(views.positions(shape, i) for i in after)]
    )


@operator("GatherElements")
def gather_elements(x: Value, indices: Value, *, axis: int = 0) -> Value:
    axis = views.normalize_axis(axis, x.rank)
    if indices.rank != x.rank or any(indices.shape[i] > x.shape[i] for i in range(x.rank) if i != axis):
        raise InputError(f"indices of shape {hints(indices.shape)} do not fit data of shape {hints(x.shape)}")
    return views.take(x, [indices if i == axis else views.positions(indices.shape, i) for i in range(x.rank)])


@operator("GatherND")
def gather_nd(x: Value, indices: Value, *, batch_dims: int = 0) -> Value:
    last = indices.rank - 1
    depth = hint(indices.shape[last]) if indices.rank else 0
    if (
        not 0 <= batch_dims <= last
        or indices.shape[last] != depth
        or not 1 <= depth <= x.rank - batch_dims
        or indices.shape[:batch_dims] != x.shape[:batch_dims]
    ):
        raise InputError(f"indices of shape {hints(indices.shape)} do not fit data of shape {hints(x.shape)}")
    shape = (*indices.shape[:last], *x.shape[batch_dims + depth :])
    after = range(last, len(shape))
    picked = [views.unsqueeze(views.pick(indices, last, i), after) for i in range(depth)]
    before = [views.positions(shape, i) for i in range(batch_dims)]
    return views.take(x, [*before, *picked, *(views.positions(shape, i) for i in after)])


@operator("Trilu")
def triangle(x: Value, k: Value | None = None, *, upper: int = 1) -> Value:
    if x.rank < 2:
        raise InputError(f"the shape {hints(x.shape)} holds no matrix")
    row, column = (views.positions(x.shape[-2:], axis) for axis in (0, 1))
    pair = known(0) if k is None else views.reshape(k, ()), apply(fn.SUBTRACT, column, row)
    return apply(fn.WHERE, apply(fn.LESS_EQUAL, *(pair if upper else pair[::-1])), x, known(0, x.dtype))
