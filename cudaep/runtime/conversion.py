"""Inputs whose types nobody chose: Python's numbers and lists, and those from files and tables."""

from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.graph.model import TensorInfo


def converted(values: Any, info: TensorInfo, from_json: bool = False) -> Array:
    """With the input's type. Floats may round, but no value may overflow, and integers stay exact."""
    try:
        array = np.asarray(values)
        if from_json and array.dtype.kind == "U" and info.dtype in dtypes.FLOATS:  # "NaN" and "Infinity"
            array = array.astype(np.float64)
    except (ValueError, TypeError, OverflowError, RuntimeError):
        raise InputError(
            f"input {info.name!r} is not one array of numbers. Pad rows of unequal length, and stack a list of arrays."
        ) from None
    if info.dtype is None or array.dtype == info.dtype:
        return array
    if array.dtype.type is np.void and array.dtype.itemsize == info.dtype.itemsize and info.dtype.isbuiltin != 1:
        return array.view(info.dtype)  # as NumPy saves bfloat16
    if array.dtype.newbyteorder("=") not in dtypes.STORED:
        kind = array.dtype if isinstance(values, np.ndarray) else f"a {type(values).__name__}"
        raise InputError(f"input {info.name!r} is {kind}, and not an array of numbers that fit {info.dtype}.")
    with np.errstate(all="ignore"):
        typed = array.astype(info.dtype)
        if dtypes.decoded(info.dtype) in dtypes.FLOATS:
            lost = np.isfinite(array) & ~np.isfinite(typed)
        else:
            if array.dtype.kind == "f" and isinstance(values, list | tuple):
                array = np.array(values, object)  # beside a float, a large integer has been rounded
            lost = typed != array
    if lost.any():
        raise InputError(f"input {info.name!r} holds {array[lost].flat[0]}, which does not fit {info.dtype}.")
    return typed
