"""Making values that compute."""

from collections.abc import Sequence

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import tiny, views
from cudaep.ir.fold import folded, known, peek, uniform
from cudaep.ir.functions import Function
from cudaep.ir.values import Iota, Known, Map, MatMul, Reduce, Value, View
from cudaep.plan.sizes import bounds, hints, is_empty, product, same


def require(x: Value, accepted: frozenset[DType]) -> None:
    if x.dtype not in accepted:
        raise UnsupportedError(f"it gets {x.dtype}, where {', '.join(sorted(map(str, accepted)))} are accepted")


def require_alike(*operands: Value) -> None:
    if len({operand.dtype for operand in operands}) > 1:
        raise ModelError(f"its inputs are {' and '.join(str(x.dtype) for x in operands)}, but must have one type")


def apply(function: Function, *arguments: Value | float, dtype: DType | None = None) -> Value:
    """Broadcasts. A plain number takes the type of the last tensor."""
    last = next(x for x in reversed(arguments) if isinstance(x, Value))
    operands = [x if isinstance(x, Value) else known(x, last.dtype) for x in arguments]
    require(last, function.accepts)
    require_alike(*operands[function is fn.WHERE :])
    dtype = dtype or function.result or last.dtype
    shape = views.broadcast_shapes(*(x.shape for x in operands))
    if is_empty(shape):
        return views.full(shape, 0, dtype)
    # Work is done before repeating, where it is least and may fold.
    operands = [views.compact(x) for x in operands]
    core = views.broadcast_shapes(*(x.shape for x in operands))
    result = _shortcut(function, operands)
    if result is None:
        result = folded(Map(dtype, core, tuple(views.broadcast(x, core) for x in operands), function))
    return views.broadcast(result, shape)


def _shortcut(function: Function, operands: list[Value]) -> Value | None:
    """Exporters build masks from conditions that always hold, which would hide that a mask repeats."""
    numbers = [uniform(x) for x in operands]
    if function is fn.WHERE and numbers[0] is not None:
        return operands[1 if numbers[0] else 2]
    if function in (fn.AND, fn.MULTIPLY):
        for number, other in zip(numbers, reversed(operands), strict=True):
            if number is not None and number == 1:
                return other
    if function is fn.DIVIDE and numbers[1] is not None and numbers[1] == 1:
        return operands[0]
    if function is fn.LESS_EQUAL and numbers[0] is not None:
        counted = operands[1].inputs[0] if isinstance(operands[1], View) else operands[1]
        if isinstance(counted, Iota) and bounds(counted.step)[0] >= 0 and bounds(counted.start)[0] >= int(numbers[0]):
            return known(True, dtypes.BOOL)
    return None


def plus(x: Value, *addends: Value | None) -> Value:
    """With each addend that is there, in the shape of `x`."""
    for addend in filter(None, addends):
        x = apply(fn.ADD, x, views.broadcast(addend, x.shape))
    return x


def _require_stored(dtype: DType) -> None:
    if dtype not in dtypes.STORED:
        raise UnsupportedError(f"it gives {dtype}, where real numbers and booleans are accepted")


def cast(x: Value, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Value:
    """As ONNX's Cast. `saturate` concerns 8-bit floats alone, and `round_mode` float8e8m0."""
    _require_stored(dtype)
    if x.dtype == dtype:
        return x
    if x.dtype in dtypes.TINY:
        return cast(apply(tiny.decoder(x.dtype), x), dtype, saturate, round_mode)
    if dtype in dtypes.TINY:
        x = cast(x, dtypes.INT32) if dtype in dtypes.TINY_INTEGERS else x
        return apply(tiny.encoder(dtype, saturate, round_mode), x)
    return apply(fn.CAST, x, dtype=dtype)


def bit_cast(x: Value, dtype: DType) -> Value:
    """The same bits, as another type that takes as many bytes."""
    _require_stored(dtype)
    if x.dtype == dtype:
        return x
    if dtype == dtypes.BOOL:  # kernels rely on a boolean being 0 or 1
        return cast(bit_cast(x, dtypes.UINT8), dtype)
    if isinstance(x, Known) and x.array.dtype != object:
        return known(x.array.view(dtype), dtype)
    return apply(fn.reinterpreting(x.dtype, dtype), x)


def retype(x: Value, dtype: DType) -> Value:
    if x.dtype == dtype or x.dtype in dtypes.TINY or dtype in dtypes.TINY:
        return cast(x, dtype)
    return apply(fn.RETYPE, x, dtype=dtype)


def widen(x: Value) -> Value:
    """An operator of several steps works on this, so that no step's result is stored narrow."""
    return retype(x, dtypes.widened(dtypes.decoded(x.dtype)))


def reduce(function: Function, x: Value, axes: Sequence[int]) -> Value:
    """The axes stay, with size 1."""
    require(x, function.accepts)
    axes = tuple(sorted(axis for axis in axes if not same(x.shape[axis], 1)))
    shape = tuple(1 if axis in axes else size for axis, size in enumerate(x.shape))
    if x.empty:
        return views.full(shape, fn.identity_of(function, x.dtype), x.dtype)
    if not axes:
        return x
    wide = widen(x)
    return retype(folded(Reduce(wide.dtype, shape, (wide,), function, axes)), x.dtype)


def mean(x: Value, axes: Sequence[int]) -> Value:
    wide = widen(x)
    count = cast(known(product(x.shape[axis] for axis in axes)), wide.dtype)
    return retype(apply(fn.DIVIDE, reduce(fn.ADD, wide, axes), count), x.dtype)


def below_maximum(x: Value, axis: int) -> Value:
    """Widened, and shifted so that no exponential overflows."""
    wide = widen(x)
    return apply(fn.SUBTRACT, wide, reduce(fn.MAXIMUM, wide, [axis]))


def matmul(a: Value, b: Value) -> Value:
    """As `numpy.matmul`."""
    require(a, dtypes.NUMBERS)
    require_alike(a, b)
    if min(a.rank, b.rank) == 0 or a.shape[-1] != b.shape[-min(b.rank, 2)]:
        raise InputError(f"cannot multiply the shapes {hints(a.shape)} and {hints(b.shape)}")
    if a.rank == 1:
        result = matmul(views.unsqueeze(a, [0]), b)
        return views.squeeze(result, [max(result.rank - 2, 0)])
    if b.rank == 1:
        return views.squeeze(matmul(a, views.unsqueeze(b, [1])), [a.rank - 1])
    batch = views.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    shape = (*batch, a.shape[-2], b.shape[-1])
    if a.empty or b.empty:
        return views.full(shape, 0, a.dtype)
    a = views.broadcast(a, (*batch, *a.shape[-2:]))
    if a.dtype in dtypes.INTEGERS or same(a.shape[-1], 1) or (peek(a) is not None and peek(b) is not None):
        terms = apply(fn.MULTIPLY, views.unsqueeze(widen(a), [a.rank]), views.unsqueeze(widen(b), [b.rank - 2]))
        return retype(views.squeeze(reduce(fn.ADD, terms, [a.rank - 1]), [a.rank - 1]), a.dtype)
    if all(same(size, 1) for size in b.shape[:-2]):
        b = views.squeeze(b, range(b.rank - 2))
    else:
        b = views.broadcast(b, (*batch, *b.shape[-2:]))
    return MatMul(a.dtype, shape, (a, b))
