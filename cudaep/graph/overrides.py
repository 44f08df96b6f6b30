"""Arrays that take the place of a model's initializers."""

import hashlib
from collections.abc import Hashable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from cudaep.cancellation import checkpoint
from cudaep.dtypes import SUPPORTED, Array
from cudaep.errors import OptionError, did_you_mean
from cudaep.graph.model import Stored
from cudaep.graph.tensors import TensorReader, dtype_of


@dataclass(frozen=True, eq=False)
class _Snapshot:
    """A copy, since paging and later plans read it long after the caller may have changed the array."""

    data: Array = field(repr=False)

    def read_into(self, target: memoryview, position: int) -> None:
        np.frombuffer(target, np.uint8)[:] = self.data[position : position + len(target)]


def _array(name: object, given: Any) -> Array:
    if not isinstance(given, np.ndarray | np.generic) or given.dtype.hasobject:
        raise OptionError(
            f"initializers[{name!r}] is a {type(given).__name__}, where a NumPy array of numbers is needed."
        )
    return np.asarray(given)


def _bytes_of(array: Array, copy: bool | None) -> Array:
    return np.array(array, order="C", copy=copy).reshape(-1).view(np.uint8)


def replacements(
    given: Mapping[str, Any], own: Mapping[str, onnx.TensorProto | onnx.SparseTensorProto], tensors: TensorReader
) -> dict[str, Stored]:
    found = {}
    for name, value in given.items():
        checkpoint()
        if name not in own:
            advice = did_you_mean(name, own) or " Feed inputs through run."
            raise OptionError(f"initializers has {name!r}, which is none of the model's initializers.{advice}")
        array, tensor = _array(name, value), own[name]
        dtype = dtype_of((tensor if isinstance(tensor, onnx.TensorProto) else tensor.values).data_type)
        if (array.dtype, array.shape) != (dtype, tuple(tensor.dims)):
            raise OptionError(
                f"initializers[{name!r}] is {array.dtype} of shape {list(array.shape)}, where the model's is {dtype} "
                f"of shape {list(tensor.dims)}. Convert the array."
            )
        if array.dtype in SUPPORTED:
            found[name] = Stored(array.dtype, array.shape, _Snapshot(_bytes_of(array, True)), name=name)
        else:  # such as 4-bit integers, which ONNX packs
            found[name] = tensors.read(onnx.numpy_helper.from_array(array), name)
    return found


def fingerprint(given: Mapping[str, Any]) -> Hashable:
    """By contents, since an array can be changed in place."""
    arrays = {name: _array(name, value) for name, value in given.items()}
    return frozenset(
        (name, array.dtype, array.shape, hashlib.sha256(_bytes_of(array, None).data).digest())
        for name, array in arrays.items()
    )
