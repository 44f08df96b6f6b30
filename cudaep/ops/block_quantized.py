"""Operators on block-quantized weights."""

from typing import Annotated, Literal, TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, matmul, plus, require, require_alike, retype, widen
from cudaep.ir.fold import known
from cudaep.ir.quantized import WORD, Format, as_words, expanded, field, packed_at, scaled
from cudaep.ir.values import Constant, Known, MatMul, Nibbles, Quantized, Value
from cudaep.ops.attributes import Positive, one_of
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, ceil_div, hints, product, round_up

_BYTES = frozenset({dtypes.UINT8})
_NIBBLES = frozenset(dtype for dtype in dtypes.TINY_INTEGERS if dtypes.bits(dtype) == 4)
BlockSize: TypeAlias = Annotated[int, one_of([1 << power for power in range(4, 21)])]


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
    block_size: BlockSize,
    bits: Literal[2, 4, 8] = 4,
    accuracy_level: int = 0,
    weight_prepacked: Annotated[int, one_of([0], "Export the model without packing its weights for one GPU")] = 0,
) -> Value:
    """`accuracy_level` is the least that the model accepts. The activations are never quantized here."""
    require(x, dtypes.UP_TO_FLOAT32)
    require(codes, _BYTES)
    require_alike(x, scales)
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
        constant = all(isinstance(plane, Constant | Known) for plane in planes)
        if constant and groups is None and bits > 2 and planes[0].dtype == WORD:
            weight = Quantized(x.dtype, (K, N), tuple(map(_aligned, planes)), bits, block_size)
            result = MatMul(x.dtype, (*rows.shape[:-1], N), (rows, weight))
        else:
            result = matmul(rows, expanded(planes, Format(bits, block_size, K), groups and views.reshape(groups, (K,))))
        result = views.reshape(result, shape)
    return plus(result, bias)


# The sixteen numbers of bitsandbytes' FP4, and of its NF4.
_LEVELS = (
    [sign * size / 12 for sign in (1, -1) for size in (0, 0.0625, 8, 12, 4, 6, 2, 3)],
    [
        -1, -0.6961928009986877, -0.5250730514526367, -0.39491748809814453, -0.28444138169288635, -0.18477343022823334,
        -0.09105003625154495, 0, 0.07958029955625534, 0.16093020141124725, 0.24611230194568634, 0.33791524171829224,
        0.44070982933044434, 0.5626170039176941, 0.7229568362236023, 1,
    ],
)  # fmt: skip


@operator("MatMulBnb4", "com.microsoft")
def matmul_bnb4(
    x: Value,
    codes: Value,
    scales: Value,
    *,
    K: Positive,
    N: Positive,
    block_size: BlockSize,
    quant_type: Literal[0, 1],
    transB: int = 1,
    training_mode: int = 0,
) -> Value:
    """The blocks run through the whole [N, K] weight, and a byte's first code is its high one."""
    require(x, dtypes.UP_TO_FLOAT32)
    require(codes, _BYTES)
    require_alike(x, scales)
    blocks, length = -(-N * K // block_size), -(-N * K // 2)
    padded = views.pad(
        _rows(codes, 1, length, "weights"), 1, 0, blocks * block_size // 2 - length, known(0, codes.dtype)
    )
    pairs = field(views.reshape(padded, (blocks, block_size // 2, 1)), views.iota(2, 1, -1), 4)
    levels = views.take(known(np.array(_LEVELS[quant_type]), dtypes.FLOAT32), [cast(pairs, dtypes.INT32)])
    real = apply(fn.MULTIPLY, levels, widen(views.unsqueeze(_rows(scales, blocks, 1, "scales"), [2])))
    weight = views.reshape(views.narrow(views.reshape(retype(real, x.dtype), (real.size,)), 0, 0, N * K), (N, K))
    return matmul(x, views.swap_last(weight) if transB else weight)


def _code(table: Value, at: list[Value], bits: int) -> Value:
    """4-bit types are packed as one run, and bytes row by row."""
    if table.dtype in _BYTES:
        return packed_at(lambda byte: views.take(table, [*at[:-1], byte]), at[-1], bits)
    if not isinstance(table, Nibbles):
        return cast(views.take(table, at), dtypes.INT32)
    flat = at[0]
    for index, size in zip(at[1:], table.shape[1:], strict=True):
        flat = apply(fn.ADD, apply(fn.MULTIPLY, flat, known(size)), index)
    code = cast(packed_at(lambda byte: views.take(table.inputs[0], [byte]), flat, 4), dtypes.INT32)
    if dtypes.decoded(table.dtype) not in dtypes.SIGNED:
        return code
    return apply(fn.WHERE, apply(fn.LESS, code, 8), code, apply(fn.SUBTRACT, code, 16))


@operator("GatherBlockQuantized", "com.microsoft")
def gather_block_quantized(
    table: Value,
    indices: Value,
    scales: Value,
    zeros: Value | None = None,
    *,
    bits: Literal[2, 4, 8] = 4,
    block_size: BlockSize = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> Value:
    """Unlike Gather, it gives zeros for an index out of range, as its specification says."""
    require(scales, dtypes.UP_TO_FLOAT32)
    require(indices, dtypes.SIGNED)
    require_alike(table, *filter(None, [zeros]))
    axis, along = (views.normalize_axis(given, table.rank) for given in (gather_axis, quantize_axis))
    sizes: list[Dim] = list(table.shape)
    require(table, _BYTES | _NIBBLES)
    if packed := table.dtype in _BYTES:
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
