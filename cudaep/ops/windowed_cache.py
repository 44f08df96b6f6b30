"""GroupQueryAttention's `sliding_window_cache`: a cache that holds only the latest positions, from row 0 on."""

from cudaep import dtypes
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.plan.sizes import Dim, expect, hint


def overflows(rows: Dim, window: int, total: Dim) -> bool:
    """Until it does, the cache is an ordinary one, which is updated in place."""
    if rows < window:
        expect(rows, window)  # which mends a nominal shape
        raise InputError(
            f"with sliding_window_cache, the past is a buffer of at least {window} rows, and not of {hint(rows)}"
        )
    return not rows >= total


class WindowedCache:
    """A step is ordinary attention over a copy with room for the new rows, which then loses its oldest ones."""

    def __init__(self, rows: Dim, window: int, queries: Dim, last_keys: Value, counts: Value | None) -> None:
        self._rows, self.capacity = rows, rows + queries
        at_once = known(rows - window + 1)

        def evicted(length: Value) -> Value:
            beyond = apply(fn.MAXIMUM, apply(fn.SUBTRACT, length, known(window)), 0)
            return apply(fn.MULTIPLY, apply(fn.DIVIDE, beyond, at_once), at_once)

        last = cast(last_keys, dtypes.INT64)
        total = apply(fn.ADD, last, 1)
        new = apply(fn.MINIMUM, total, known(queries))
        if counts is not None:
            new = apply(fn.MINIMUM, new, apply(fn.MAXIMUM, cast(counts, dtypes.INT64), 0))
        past = apply(fn.SUBTRACT, total, new)
        self.last_keys = cast(apply(fn.SUBTRACT, last, evicted(past)), dtypes.INT32)  # as rows of the copy
        self.positions = apply(fn.ADD, views.unsqueeze(past, [1]), views.iota(queries))
        self._shift = views.unsqueeze(apply(fn.SUBTRACT, evicted(total), evicted(past)), (1, 2, 3))

    def present(self, copy: Value) -> Value:
        shape = (*copy.shape[:2], self._rows, copy.shape[3])
        at = [views.positions(shape, axis) for axis in range(4)]
        at[2] = apply(fn.MINIMUM, apply(fn.ADD, at[2], self._shift), known(self.capacity - 1))
        return views.take(copy, at)
