"""DequantizePacked: the block formats of GGUF files.

A format is a function from `j`, the numbers of a block's elements, to those elements. It says where each field lies by
arithmetic on `j`, which becomes a small table of bit positions.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Annotated, Any, TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import FLOAT32, INT32, UINT8, Array
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, bit_cast, cast, require
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.ops.attributes import TypeCode, one_of
from cudaep.ops.elementwise import named_type
from cudaep.ops.registry import operator
from cudaep.plan.sizes import hints

Place: TypeAlias = Array | int  # for each element, or for all
_times, _plus, _minus = (partial(apply, function) for function in (fn.MULTIPLY, fn.ADD, fn.SUBTRACT))

NONLINEAR = -127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113
DOUBLED_E2M1 = [sign * size for sign in (1, -1) for size in (0, 1, 2, 3, 4, 6, 8, 12)]
HALVED_E8M0 = 2.0 ** (np.arange(256) - 128)
HALVED_E4M3 = [0 if c == 127 else (c % 8 + 8 * (c % 128 > 7)) * 2.0 ** (max(c % 128 // 8, 1) - 11) for c in range(256)]


class Blocks:
    """Reads a field of every block, as [blocks, elements], or [blocks, 1] if the elements share it."""

    def __init__(self, rows: Value) -> None:
        self._rows = rows

    def bits(self, byte: Place, shift: Place = 0, width: Place = 8) -> Value:
        block = views.positions((self._rows.shape[0], 1), 0)
        found = cast(views.take(self._rows, [block, known(byte, INT32)]), INT32)
        return apply(fn.BIT_AND, apply(fn.SHIFT_RIGHT, found, known(shift, INT32)), known((1 << width) - 1, INT32))

    def planes(self, start: int, j: Array, width: int, run: int) -> Value:
        """Codes that fill the low bits of `run` bytes, then the next bits of the same bytes, and then the next run."""
        plane, per_byte = j // run, 8 // width
        return self.bits(start + plane // per_byte * run + j % run, plane % per_byte * width, width)

    def number(self, byte: Place, dtype: Any = np.float16) -> Value:
        whole, size = self.bits(byte), np.dtype(dtype).itemsize
        for i in range(1, size):
            whole = _joined(whole, self.bits(byte + i), 8 * i)
        return cast(bit_cast(cast(whole, np.dtype(f"u{size}")), np.dtype(dtype)), FLOAT32)


def _joined(low: Value, high: Value, shift: Place) -> Value:
    return apply(fn.BIT_OR, low, apply(fn.SHIFT_LEFT, high, known(shift, INT32)))


def _real(code: Value, zero: int = 0) -> Value:
    return cast(_minus(code, zero), FLOAT32)


def _looked_up(table: Any, code: Value) -> Value:
    return views.take(known(np.array(table), FLOAT32), [code])


def _five_bits(b: Blocks, j: Array, start: int) -> Value:
    return _joined(b.planes(start + 4, j, 4, 16), b.planes(start, j, 1, 1), 4)


def _q2_k(b: Blocks, j: Array) -> Value:
    scale, least = (_times(b.number(80 + 2 * i), _real(b.bits(j // 16, 4 * i, 4))) for i in (0, 1))
    return _minus(_times(scale, _real(b.planes(16, j, 2, 32))), least)


def _q3_k(b: Blocks, j: Array) -> Value:
    scale = _real(_joined(b.planes(96, j // 16, 4, 8), b.planes(104, j // 16, 2, 4), 4), 32)
    return _times(_times(b.number(108), scale), _real(_joined(b.planes(32, j, 2, 32), b.planes(0, j, 1, 32), 2), 4))


def _with_minimums(b: Blocks, j: Array, codes: Value) -> Value:
    """Eight scales and minimums of 6 bits. The last four of each have their high bits above the first four."""
    part, late = j // 32 % 4, j >= 128

    def factor(i: int) -> Value:
        own = 4 + 4 * i + part
        low, high = b.bits(np.where(late, 12 + part, own), late * 4 * i, 4), b.bits(own, 4 + 2 * late, 2)
        return _times(b.number(2 * i), _real(_joined(low, high, 4)))

    return _minus(_times(factor(0), _real(codes)), factor(1))


def _q6_k(b: Blocks, j: Array) -> Value:
    codes = _joined(b.planes(0, j, 4, 64), b.planes(128, j, 2, 32), 4)
    return _times(_times(b.number(208), b.number(192 + j // 16, np.int8)), _real(codes, 32))


def _iq4_xs(b: Blocks, j: Array) -> Value:
    scale = _real(_joined(b.planes(4, j // 32, 4, 1), b.planes(2, j // 32, 2, 1), 4), 32)
    return _times(_times(b.number(0), scale), _looked_up(NONLINEAR, b.planes(8, j, 4, 16)))


def _tq1_0(b: Blocks, j: Array) -> Value:
    """Each byte is a fraction in base 3, of five digits or four."""
    first, start, run = np.array([(0, 0, 32), (160, 32, 16), (240, 48, 4)])[np.searchsorted([160, 240], j, "right")].T
    turned = apply(fn.BIT_AND, _times(b.bits(start + (j - first) % run), known(3 ** ((j - first) // run), INT32)), 255)
    return _times(b.number(52), _real(apply(fn.SHIFT_RIGHT, _times(turned, 3), 8), 1))


# Elements and bytes of a block, and its meaning.
FORMATS: dict[str, tuple[int, int, Callable[[Blocks, Array], Value]]] = {
    "q1_0": (128, 18, lambda b, j: _times(b.number(0), _looked_up((-1, 1), b.planes(2, j, 1, 1)))),
    "q2_0": (64, 18, lambda b, j: _times(b.number(0), _real(b.planes(2, j, 2, 1), 1))),
    "q4_0": (32, 18, lambda b, j: _times(b.number(0), _real(b.planes(2, j, 4, 16), 8))),
    "q4_1": (32, 20, lambda b, j: _plus(_times(b.number(0), _real(b.planes(4, j, 4, 16))), b.number(2))),
    "q5_0": (32, 22, lambda b, j: _times(b.number(0), _real(_five_bits(b, j, 2), 16))),
    "q5_1": (32, 24, lambda b, j: _plus(_times(b.number(0), _real(_five_bits(b, j, 4))), b.number(2))),
    "q8_0": (32, 34, lambda b, j: _times(b.number(0), b.number(2 + j, np.int8))),
    "q8_1": (32, 36, lambda b, j: _times(b.number(0), b.number(4 + j, np.int8))),
    "q2_k": (256, 84, _q2_k),
    "q3_k": (256, 110, _q3_k),
    "q4_k": (256, 144, lambda b, j: _with_minimums(b, j, b.planes(16, j, 4, 32))),
    "q5_k": (256, 176, lambda b, j: _with_minimums(b, j, _joined(b.planes(48, j, 4, 32), b.planes(16, j, 1, 32), 4))),
    "q6_k": (256, 210, _q6_k),
    "q8_k": (256, 292, lambda b, j: _times(b.number(0, np.float32), b.number(4 + j, np.int8))),
    "iq4_nl": (32, 18, lambda b, j: _times(b.number(0), _looked_up(NONLINEAR, b.planes(2, j, 4, 16)))),
    "iq4_xs": (256, 136, _iq4_xs),
    "tq1_0": (256, 54, _tq1_0),
    "tq2_0": (256, 66, lambda b, j: _times(b.number(64), _real(b.planes(0, j, 2, 32), 1))),
    "mxfp4": (
        32,
        17,
        lambda b, j: _times(_looked_up(HALVED_E8M0, b.bits(0)), _looked_up(DOUBLED_E2M1, b.planes(1, j, 4, 16))),
    ),
    "nvfp4": (
        64,
        36,
        lambda b, j: _times(_looked_up(HALVED_E4M3, b.bits(j // 16)), _looked_up(DOUBLED_E2M1, b.planes(4, j, 4, 8))),
    ),
}
Format: TypeAlias = Annotated[str, one_of([f"gguf:{name}" for name in FORMATS], "Quantize the model to one of those")]


@operator("DequantizePacked")
def dequantize_packed(x: Value, *, format: Format, shape: Sequence[int], output_dtype: TypeCode = 1) -> Value:
    require(x, frozenset({UINT8}))
    elements, nbytes, meaning = FORMATS[format.removeprefix("gguf:")]
    dtype = named_type(output_dtype)
    if dtype not in dtypes.FLOATS or not shape or min(shape) < 0 or shape[-1] % elements:
        raise ModelError(f"it cannot give {dtype} in the shape {list(shape)}: it gives floats, in rows of whole blocks")
    blocks = math.prod(shape) // elements
    if x.shape != (blocks * nbytes,):
        raise InputError(f"it gets bytes of shape {hints(x.shape)}, where {blocks * nbytes} are needed")
    if not blocks:
        return views.full(shape, 0, dtype)
    return views.reshape(cast(meaning(Blocks(views.reshape(x, (blocks, nbytes))), np.arange(elements)), dtype), shape)
