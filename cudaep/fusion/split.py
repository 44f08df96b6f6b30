"""Splits a reduction of a few very long rows in two, so that many blocks share each row."""

from cudaep.fusion.rewrite import rewrite
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import reduce
from cudaep.ir.fold import known
from cudaep.ir.layouts import follows_convolution
from cudaep.ir.values import Concat, Map, Reduce, Value
from cudaep.plan.sizes import Dim, ceil_div, divides, product, same

LONG_ROW = 1 << 16  # one block gets through a shorter row in the time that more kernels would take to start
LONG_VARYING_ROW = (1 << 17) + 1  # so that a decoder's mask grows through a whole context on one plan
# ArgMax's keys of 64 bits cost so much arithmetic that short blocks win, until the rows alone fill the device.
LONG_KEY_ROW, KEY_ROWS, KEY_PIECE = 1 << 14, 256, 2048
FEW_ROWS = 256  # rows are few where their length is this many times their number
PIECE = 8192  # about this many elements make one partial result
# A block takes dozens of neighbouring columns, so it takes thousands of them to fill the device.
LONG_COLUMN, FEW_COLUMNS, COLUMN_PIECE = 1024, 1 << 13, 512


def _runs_down_columns(value: Reduce) -> bool:
    """Whether neighbours in memory belong to different results."""
    x = value.inputs[0]
    if x.rank > 2 and not same(x.shape[1], 1) and 1 not in value.axes and follows_convolution(x, (Map, Concat)):
        return True
    return not same(product(x.shape[value.axes[-1] + 1 :]), 1)


def _split(value: Value, _: object = None) -> Value | None:
    if not isinstance(value, Reduce):
        return None
    x, function = value.inputs[0], value.function
    length = product(x.shape[axis] for axis in value.axes)
    piece = PIECE
    if _runs_down_columns(value) and length >= LONG_COLUMN:
        if value.size > FEW_COLUMNS:
            return None
        piece = COLUMN_PIECE
    elif x.dtype == "uint64" and isinstance(length, int) and length >= LONG_KEY_ROW and value.size <= KEY_ROWS:
        piece = KEY_PIECE
    elif length < (LONG_ROW if isinstance(length, int) else LONG_VARYING_ROW) or length < FEW_ROWS * value.size:
        return None
    # A piece is all of the innermost reduced axes, and a stretch of the next one.
    *outer, axis = value.axes
    inner: list[int] = []
    within: Dim = 1
    while within * x.shape[axis] < piece:
        within *= x.shape[axis]
        inner.append(axis)
        axis = outer.pop()
    size, stretch = x.shape[axis], ceil_div(piece, within)
    # A length that may vary is always padded, so that whether it divides evenly needs no guard.
    pieces = size // stretch + (not divides(stretch, size))
    padded = views.pad(x, axis, 0, pieces * stretch - size, known(fn.identity_of(function, x.dtype), x.dtype))
    cut = views.reshape(padded, (*x.shape[:axis], pieces, stretch, *x.shape[axis + 1 :]))
    partial = views.squeeze(reduce(function, cut, [i + 1 for i in (axis, *inner)]), [axis + 1])
    total = reduce(function, partial, [*outer, axis])
    return _split(total) or total


def split_reductions(outputs: list[Value]) -> list[Value]:
    return rewrite(outputs, _split)
