"""Operators on block-quantized weights."""

from cudaep import dtypes
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, matmul, require, require_alike
from cudaep.ir.fold import known
from cudaep.ir.quantized import WORD, Format, as_words, expanded, packed_at, scaled
from cudaep.ir.values import Constant, Known, MatMul, Nibbles, Quantized, Value
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, ceil_div, hints, product, round_up

_BYTES = frozenset({dtypes.UINT8})
_REAL = dtypes.FLOATS - {dtypes.FLOAT64}


def _check_format(bits: int, block_size: int) -> None:
    if bits not in (2, 4, 8):
        raise UnsupportedError(f"bits={bits}, where 2, 4 and 8 are supported")
    if block_size < 16 or block_size & (block_size - 1):
        raise ModelError(f"block_size={block_size} is not a power of two from 16 up")


def _rows(plane: Value, rows: int, length: int, role: str) -> Value:
    if plane.size != rows * length:
        raise InputError(f"its {role} have the shape {hints(plane.shape)}, where {rows} rows of {length} are needed")
    return views.reshape(plane, (rows, length))


def _aligned(plane: Value) -> Value:
    length = plane.shape[1]
    return views.pad(plane, 1, 0, round_up(length, 16 // plane.dtype.itemsize) - length, known(0, plane.dtype))


@operator("MatMulNBits", "com.microsoft")
def matmul_n_bits(
    x: Value,
    codes: Value,
    scales: Value,
    zeros: Value | None = None,
    groups: Value | None = None,
    bias: Value | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
    weight_prepacked: int = 0,
) -> Value:
    """`accuracy_level` is the least that the model accepts. The activations are never quantized here."""
    require(x, _REAL)
    require(codes, _BYTES)
    require_alike(x, scales)
    _check_format(bits, block_size)
    if weight_prepacked:
        raise UnsupportedError("its weights are prepacked for one GPU. Export the model without that")
    if x.rank == 0 or x.shape[-1] != K:
        raise InputError(f"the shape {hints(x.shape)} does not end in K={K}")
    shape = (*x.shape[:-1], N)
    if x.empty or codes.empty:
        result = views.full(shape, 0, x.dtype)
    else:
        blocks = -(-K // block_size)
        planes = [
            as_words(_rows(codes, N, blocks * block_size * bits // 8, "weights")),
            _rows(scales, N, blocks, "scales"),
        ]
        if zeros is not None:
            require(zeros, _BYTES | {x.dtype})
            planes.append(_rows(zeros, N, blocks if zeros.dtype == x.dtype else -(-blocks * bits // 8), "zero points"))
        rows = x if x.rank > 1 else views.unsqueeze(x, [0])
        if (
            groups is None
            and bits > 2
            and planes[0].dtype == WORD
            and all(isinstance(p, Constant | Known) for p in planes)
        ):
            weight = Quantized(x.dtype, (K, N), tuple(map(_aligned, planes)), bits, block_size)
            result = MatMul(x.dtype, (*rows.shape[:-1], N), (rows, weight))
        else:
            result = matmul(rows, expanded(planes, Format(bits, block_size, K), groups and views.reshape(groups, (K,))))
        result = views.reshape(result, shape)
    return result if bias is None else apply(fn.ADD, result, views.broadcast(bias, shape))


def _code(table: Value, at: list[Value], bits: int) -> Value:
    """4-bit types are packed as one run, and bytes row by row."""
    if not isinstance(table, Nibbles):
        return packed_at(lambda byte: views.take(table, [*at[:-1], byte]), at[-1], bits)
    flat = at[0]
    for index, size in zip(at[1:], table.shape[1:], strict=True):
        flat = apply(fn.ADD, apply(fn.MULTIPLY, flat, known(size)), index)
    code = cast(packed_at(lambda byte: views.take(table.inputs[0], [byte]), flat, 4), dtypes.INT32)
    return apply(fn.WHERE, apply(fn.LESS, code, 8), code, apply(fn.SUBTRACT, code, 16)) if table.signed else code


@operator("GatherBlockQuantized", "com.microsoft", nibbles=True)
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Unlike Gather, it gives zeros for an index out of range, as its specification says."""
    require(scales, _REAL)
    require(indices, dtypes.SIGNED)
    require_alike(table, *filter(None, [zeros]))
    _check_format(bits, block_size)
    axis, along = (views.normalize_axis(given, table.rank) for given in (gather_axis, quantize_axis))
    sizes: list[Dim] = list(table.shape)
    if packed := not isinstance(table, Nibbles):
        require(table, _BYTES)
        sizes[-1] *= 8 // bits
    blocks = [ceil_div(size, block_size) if i == along else size for i, size in enumerate(sizes)]
    rows = [*blocks[:-1], ceil_div(blocks[-1] * bits, 8)] if packed else blocks
    if list(scales.shape) != blocks or (zeros is not None and list(zeros.shape) != rows):
        raise InputError(f"its scales or zero points do not fit {hints(sizes)} in blocks of {block_size}")
    shape = (*sizes[:axis], *indices.shape, *sizes[axis + 1 :])
    if product(sizes) == 0:
        return views.full(shape, 0, scales.dtype)
    after, size = range(axis + indices.rank, len(shape)), known(sizes[axis])
    index = views.unsqueeze(cast(indices, dtypes.INT64), range(indices.rank, indices.rank + len(after)))
    valid = apply(fn.AND, apply(fn.LESS_EQUAL, known(-sizes[axis]), index), apply(fn.LESS, index, size))
    # It shares no value with `valid`, since each value that both read would take a kernel of its own.
    row = apply(fn.MINIMUM, apply(fn.MAXIMUM, index, known(-sizes[axis])), known(sizes[axis] - 1))
    row = apply(fn.WHERE, apply(fn.LESS, row, 0), apply(fn.ADD, row, size), row)
    at = [*(views.positions(shape, i) for i in range(axis)), row]
    at += [views.positions(shape, i) for i in after]
    block = [apply(fn.DIVIDE, part, block_size) if i == along else part for i, part in enumerate(at)]
    zero = known(packed << bits - 1, scales.dtype) if zeros is None else _code(zeros, block, bits)
    return apply(fn.WHERE, valid, scaled(_code(table, at, bits), zero, views.take(scales, block)), 0)
