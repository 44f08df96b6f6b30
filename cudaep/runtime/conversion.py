"""Inputs from files and tables, whose types nobody chose."""

from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.graph.model import TensorInfo


def converted(values: Any, info: TensorInfo) -> Array:
    """With the input's type. Floats may round, but no value may overflow, and integers stay exact."""
    try:
        array = np.asarray(values)
        if array.dtype.kind == "U" and info.dtype in dtypes.FLOATS:  # JSON holds NaN and infinities as strings
            array = array.astype(np.float64)
    except (ValueError, TypeError, OverflowError):
        raise InputError(f"input {info.name!r} is not one array of numbers. Pad rows of unequal length.") from None
    if info.dtype is None or array.dtype == info.dtype:
        return array
    if array.dtype.type is np.void and array.dtype.itemsize == info.dtype.itemsize and info.dtype.isbuiltin != 1:
        return array.view(info.dtype)  # as NumPy saves bfloat16
    if array.dtype.newbyteorder("=") not in dtypes.STORED:
        raise InputError(f"input {info.name!r} holds {array.dtype}, where the model takes {info.dtype}.")
    with np.errstate(all="ignore"):
        typed = array.astype(info.dtype)
        rounds = dtypes.decoded(info.dtype) in dtypes.FLOATS
        lost = np.isfinite(array) & ~np.isfinite(typed) if rounds else typed != array
    if lost.any():
        raise InputError(f"input {info.name!r} holds {array[lost].flat[0]}, which does not fit {info.dtype}.")
    return typed
