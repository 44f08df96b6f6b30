"""Exact products of 8-bit integers that have zero points: of matrices, and of an image with filters."""

from dataclasses import dataclass

from cudaep import dtypes
from cudaep.dtypes import INT32
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, require
from cudaep.ir.fold import known
from cudaep.ir.values import Map, Value
from cudaep.plan.sizes import Dim, Shape, hints, multiple_of, product, round_up, same

BYTES = frozenset(dtype for dtype in dtypes.SIGNED | dtypes.UNSIGNED if dtype.itemsize == 1)


@dataclass(eq=False, repr=False)
class IntegerProduct(Value):
    """The int32 sums of (x - x_zero) * (w - w_zero), whose inputs are those four, with features last.

    Without a `kernel`, x is [..., tokens, channels], and w is [features, channels], or has x's leading axes too.
    With one, x is [images, *sizes, groups * channels], w is [groups * features, *kernel, channels], and the padding
    is x_zero. A zero point is a scalar, or one number for each row. The channels are a multiple of 4.
    """

    kernel: Shape = ()
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    before: Shape = ()
    padded: bool = False
    groups: int = 1

    @property
    def matrices(self) -> Dim:
        return 1 if self.kernel else product(self.inputs[1].shape[:-2])

    @property
    def tokens(self) -> Dim:
        """Of one matrix."""
        return product(self.shape[:-1]) if same(self.matrices, 1) else self.shape[-2]

    @property
    def features(self) -> Dim:
        """Of one group."""
        return self.shape[-1] // self.groups

    @property
    def channels(self) -> Dim:
        return self.inputs[1].shape[-1]

    @property
    def depth(self) -> Dim:
        return product(self.kernel) * self.channels


@dataclass(eq=False, repr=False)
class Kept(Map):
    """Codes that go to memory, since whoever would compute them in passing would have to read int32 sums."""


def centred(codes: Value, zero: Value) -> Value:
    return apply(fn.SUBTRACT, cast(codes, INT32), cast(zero, INT32))


def is_scalar(value: Value) -> bool:
    return same(views.compact(value).size, 1)


def _per_row(zero: Value, rows: Value) -> Value:
    """`zero` broadcasts to `rows`, and is the same along the last axis."""
    if is_scalar(zero):
        return views.reshape(views.compact(zero), ())
    return views.squeeze(views.broadcast(views.compact(zero), (*rows.shape[:-1], 1)), [rows.rank - 1])


def deepened(x: Value, w: Value, x_zero: Value, unit: int) -> tuple[Value, Value]:
    """Both with a multiple of 4 along their last axis. Where x is its zero point, w counts for nothing."""
    if multiple_of(w.shape[-1], 4):
        return x, w

    def padded(operand: Value, filler: Value) -> Value:
        depth = operand.shape[-1]
        if isinstance(depth, int):
            return views.pad(operand, operand.rank - 1, 0, -depth % unit, filler)
        # A depth that varies always gets some, so that whether it divides evenly needs no guard.
        return views.pad(operand, operand.rank - 1, 0, round_up(depth + 1, unit) - depth, filler)

    return padded(x, cast(views.compact(x_zero), x.dtype)), padded(w, known(0, w.dtype))


def integer_matmul(a: Value, a_zero: Value, b: Value, b_zero: Value) -> Value:
    """As `numpy.matmul`. Each zero point broadcasts to its operand, and is the same along the depth."""
    require(a, BYTES)
    require(b, BYTES)
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise InputError(f"cannot multiply the shapes {hints(a.shape)} and {hints(b.shape)}")
    if a.rank == 1:
        result = integer_matmul(views.unsqueeze(a, [0]), a_zero, b, b_zero)
        return views.squeeze(result, [max(result.rank - 2, 0)])
    if b.rank == 1:
        return views.squeeze(integer_matmul(a, a_zero, views.unsqueeze(b, [1]), b_zero), [a.rank - 1])
    batch = views.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.empty or b.empty:
        return views.full(shape, 0, INT32)
    x = views.broadcast(a, (*batch, *a.shape[-2:]))
    w, w_zero = views.swap_last(b), views.swap_last(views.broadcast(b_zero, b.shape))
    if all(same(size, 1) for size in b.shape[:-2]):
        w, w_zero = (views.squeeze(each, range(b.rank - 2)) for each in (w, w_zero))
    else:
        w = views.broadcast(w, (*batch, *w.shape[-2:]))
    zeros = _per_row(a_zero, x), _per_row(w_zero, w)
    return IntegerProduct(INT32, shape, (*deepened(x, w, a_zero, 16), *zeros))
