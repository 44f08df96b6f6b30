"""Rotary position embedding, in plain values."""

from cudaep.dtypes import INT64
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, retype, widen
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.plan.sizes import Dim, hint, hints


def rows_at(table: Value, positions: Value) -> Value:
    """A table's row for each position. Unlike an index, a negative position is out of range."""
    if table.rank != 2:
        raise InputError(f"its rotary tables have the shape {hints(table.shape)}, where a matrix is needed")
    shape = (*positions.shape, table.shape[1])
    rows = views.unsqueeze(cast(positions, INT64), [positions.rank])
    return views.take(table, [never_from_the_end(rows, table.shape[0]), views.positions(shape, positions.rank)])


def never_from_the_end(index: Value, size: Dim) -> Value:
    """An int64 index that `take` reports where it is negative."""
    return apply(fn.WHERE, apply(fn.LESS, index, 0), apply(fn.SUBTRACT, index, known(size)), index)


def rotate(x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Turns the first features of x, [batch, heads, positions, features], by angles [batch, positions, pairs]."""
    pairs, rest = cos.shape[2], x.shape[3] - 2 * cos.shape[2]
    if rest < 0 or cos.shape != sin.shape:
        raise InputError(
            f"cosines of shape {hints(cos.shape)} and sines of shape {hints(sin.shape)} do not fit "
            f"heads of size {hint(x.shape[3])}"
        )
    shape = (*x.shape[:3], pairs)
    cos, sin = (views.broadcast(views.unsqueeze(widen(table), [1]), shape) for table in (cos, sin))
    starts, step = ((0, 1), 2) if interleaved else ((0, pairs), 1)
    a, b = (widen(views.narrow(x, 3, start, pairs, step)) for start in starts)
    turned = [
        retype(apply(combine, apply(fn.MULTIPLY, own, cos), apply(fn.MULTIPLY, other, sin)), x.dtype)
        for combine, own, other in ((fn.SUBTRACT, a, b), (fn.ADD, b, a))
    ]
    if interleaved:
        turned = [
            views.reshape(views.concat([views.unsqueeze(part, [4]) for part in turned], 4), (*shape[:3], 2 * pairs))
        ]
    return views.concat([*turned, views.narrow(x, 3, 2 * pairs, rest)], 3)
