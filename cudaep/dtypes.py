"""The element types that cudaep computes with, as NumPy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)

NARROW_FLOATS = frozenset({FLOAT16, BFLOAT16})
FLOATS = NARROW_FLOATS | {FLOAT32, FLOAT64}
SIGNED: frozenset[DType] = frozenset(np.dtype(f"i{width}") for width in (1, 2, 4, 8))
UNSIGNED: frozenset[DType] = frozenset(np.dtype(f"u{width}") for width in (1, 2, 4, 8))
INTEGERS = SIGNED | UNSIGNED
NUMBERS = FLOATS | INTEGERS
SUPPORTED = NUMBERS | {BOOL}


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in."""
    return FLOAT32 if dtype in NARROW_FLOATS else dtype


def c_name(dtype: DType) -> str:
    """The type's name in kernels/primitives.cuh."""
    if dtype == BOOL:
        return "bool"
    return "bf16" if dtype == BFLOAT16 else f"{dtype.kind}{8 * dtype.itemsize}"
