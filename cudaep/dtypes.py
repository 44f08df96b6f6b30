"""The element types that cudaep computes with, as NumPy dtypes."""

import functools
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

NARROW_FLOATS = frozenset({FLOAT16, BFLOAT16})
UP_TO_FLOAT32 = NARROW_FLOATS | {FLOAT32}
FLOATS = UP_TO_FLOAT32 | {FLOAT64}
SIGNED: frozenset[DType] = frozenset(np.dtype(f"i{width}") for width in (1, 2, 4, 8))
UNSIGNED: frozenset[DType] = frozenset(np.dtype(f"u{width}") for width in (1, 2, 4, 8))
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
SUPPORTED = NUMBERS | {BOOL}  # what kernels compute with

# These are only moved and cast. An element takes a byte, as in NumPy, except in the model's packed constants.
EXPONENT: DType = np.dtype(ml_dtypes.float8_e8m0fnu)
_TINY_FLOATS = "8_e4m3fn", "8_e4m3fnuz", "8_e5m2", "8_e5m2fnuz", "8_e8m0fnu", "6_e2m3fn", "6_e3m2fn", "4_e2m1fn"
TINY_FLOATS: frozenset[DType] = frozenset(np.dtype(getattr(ml_dtypes, f"float{name}")) for name in _TINY_FLOATS)
TINY_INTEGERS: frozenset[DType] = frozenset(
    map(np.dtype, (ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2, ml_dtypes.uint2))
)
TINY = TINY_FLOATS | TINY_INTEGERS
STORED = SUPPORTED | TINY  # what a tensor may hold


def limits(tiny: DType) -> Any:
    """As `numpy.finfo` or `numpy.iinfo`."""
    describe: Any = ml_dtypes.finfo if tiny in TINY_FLOATS else ml_dtypes.iinfo
    return describe(tiny)


def bits(dtype: DType) -> int:
    return int(limits(dtype).bits) if dtype in TINY else 8 * dtype.itemsize


def decoded(dtype: DType) -> DType:
    """The type that a tiny one is cast to for arithmetic."""
    if dtype in TINY_INTEGERS:
        return INT8 if limits(dtype).min < 0 else UINT8
    return FLOAT32 if dtype in TINY_FLOATS else dtype


def unpack(packed: Array, dtype: DType, count: int) -> Array:
    """The first `count` elements of a stream of bytes, which ONNX fills from the low bits."""
    each = np.unpackbits(packed, count=count * bits(dtype), bitorder="little").reshape(count, bits(dtype))
    return np.packbits(each, axis=1, bitorder="little").reshape(count).view(dtype)


def unsigned(dtype: DType) -> DType:
    """The type that holds the same bits."""
    return np.dtype(f"u{dtype.itemsize}")


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


@functools.cache
def c_name(dtype: DType) -> str:
    """The type's name in kernels/primitives.cuh."""
    if dtype == BOOL:
        return "bool"
    if dtype in TINY:
        return "u8"
    return "bf16" if dtype == BFLOAT16 else f"{dtype.kind}{8 * dtype.itemsize}"
