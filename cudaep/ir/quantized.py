"""Block-quantized weights: what they mean, spelled in core values."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cudaep import dtypes
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, retype, widen
from cudaep.ir.fold import known
from cudaep.ir.functions import Function
from cudaep.ir.values import Constant, Known, Quantized, Value
from cudaep.plan.sizes import hints, product

WORD = np.dtype(np.uint32)
FIELD = Function("field", "{0} >> {1} & {2}", lambda word, shift, mask: word >> shift & mask, dtypes.UNSIGNED)


@dataclass(frozen=True)
class Format:
    bits: int
    block: int
    depth: int


def field(words: Value, index: Value, bits: int) -> Value:
    """Code number `index` of each word, counted from the low bits."""
    return apply(FIELD, words, cast(apply(fn.MULTIPLY, index, bits), words.dtype), (1 << bits) - 1)


def _unpacked(words: Value, bits: int) -> Value:
    """With one more axis, for the codes of a word."""
    return field(views.unsqueeze(words, [words.rank]), views.iota(8 * words.dtype.itemsize // bits), bits)


def scaled(codes: Value, zeros: Value, scales: Value) -> Value:
    wide = widen(scales)
    difference = apply(fn.SUBTRACT, retype(codes, wide.dtype), retype(zeros, wide.dtype))
    return retype(apply(fn.MULTIPLY, difference, wide), scales.dtype)


def as_words(codes: Value) -> Value:
    """Rows of constant bytes as rows of 32-bit words, so that a thread reads several codes at once."""
    rows, length = hints(codes.shape)
    if isinstance(codes, Constant):
        return Constant(WORD, (rows, length // 4), (), replace(codes.stored, dtype=WORD, shape=(rows, length // 4)))
    return known(np.ascontiguousarray(codes.array).view(WORD), WORD) if isinstance(codes, Known) else codes


def dequantized(planes: Sequence[Value], form: Format, groups: Value | None = None) -> Value:
    """[features, blocks, words of a block, codes of a word], from rows of codes, scales and perhaps zero points.

    `groups` says for each position along the depth which block's scale it takes.
    """
    codes, scales, *given = planes
    rows, blocks = codes.shape[0], -(-form.depth // form.block)
    words = form.block * form.bits // (8 * codes.dtype.itemsize)
    values = _unpacked(views.view(codes, (rows, blocks, words), [(0, 1), (1, words), (1, 1)]), form.bits)
    block = views.positions(values.shape, 1)
    if groups is not None:
        block = views.reshape(
            views.pad(groups, 0, 0, blocks * form.block - form.depth, known(0, groups.dtype)), values.shape[1:]
        )

    def of_block(plane: Value, index: Value) -> Value:
        return views.take(plane, [views.positions(values.shape, 0), index])

    zeros: Value = known(1 << form.bits - 1, scales.dtype)
    if given and given[0].dtype == scales.dtype:
        zeros = of_block(given[0], block)
    elif given:
        zeros = packed_at(lambda byte: of_block(given[0], byte), block, form.bits)
    return scaled(values, zeros, of_block(scales, block))


def expanded(planes: Sequence[Value], form: Format, groups: Value | None = None) -> Value:
    """[depth, features]."""
    plain = dequantized(planes, form, groups)
    rows = views.reshape(plain, (plain.shape[0], product(plain.shape[1:])))
    return views.swap_last(views.narrow(rows, 1, 0, form.depth))


def packed_at(read: Callable[[Value], Value], index: Value, bits: int) -> Value:
    """Code number `index` of a row of bytes, which `read` gives by their own number."""
    byte = apply(fn.DIVIDE, index, 8 // bits)
    return field(read(byte), apply(fn.SUBTRACT, index, apply(fn.MULTIPLY, byte, 8 // bits)), bits)


def format_of(weight: Quantized) -> Format:
    return Format(weight.bits, weight.block, hints(weight.shape)[0])
