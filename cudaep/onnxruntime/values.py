"""`OrtValue`: a NumPy array or a device array, under ONNX Runtime's names."""

import ctypes
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx

from cudaep.device import open_device
from cudaep.device.dlpack import borrow, capsule
from cudaep.dtypes import Array, DType
from cudaep.onnxruntime.native import invalid
from cudaep.onnxruntime.providers import device_of
from cudaep.runtime.arrays import DeviceArray, checked_shape
from cudaep.runtime.exportable import DEFAULT_STREAM

_HOST = 1, 0  # DLPack's kDLCPU
_PINNED_HOST = 3


@dataclass(slots=True)
class Foreign:
    """Device memory of someone else's."""

    address: int
    owner: object = None
    readers: set[int] = field(default_factory=lambda: {DEFAULT_STREAM})


def dtype_of(element_type: Any) -> DType:
    """Of a NumPy type, or of ONNX's number for one."""
    try:
        is_number = isinstance(element_type, int)
        return np.dtype(onnx.helper.tensor_dtype_to_np_dtype(element_type) if is_number else element_type)
    except (KeyError, TypeError):
        raise invalid(f"{element_type!r} is not an element type. Use a NumPy type, or ONNX's number for it.") from None


def type_name(dtype: DType | None) -> str:
    number = onnx.TensorProto.UNDEFINED if dtype is None else onnx.helper.np_dtype_to_tensor_dtype(dtype)
    return f"tensor({onnx.TensorProto.DataType.Name(number).lower()})"


def is_cuda(device_type: str) -> bool:
    if (kind := device_type.lower()) not in ("cpu", "cuda", "gpu"):
        raise invalid(f"the device type {device_type!r} is not accepted: use 'cpu' or 'cuda'.")
    return kind != "cpu"


def host_array(address: int, shape: tuple[int, ...], dtype: DType, owner: object = None) -> Array:
    """Over memory that is someone else's."""
    if not (nbytes := math.prod(shape) * dtype.itemsize):
        return np.empty(shape, dtype)
    if not address:
        raise invalid(f"an array of shape {list(shape)} cannot lie at address 0.")
    memory = (ctypes.c_ubyte * nbytes).from_address(address)
    memory.owner = owner  # type: ignore[attr-defined]
    return np.ndarray(shape, dtype, memoryview(memory))


class OrtValue:
    def __init__(self, array: Array | DeviceArray) -> None:
        self._array = array

    @classmethod
    def ortvalue_from_numpy(cls, array: Array, /, device_type: str = "cpu", device_id: int = 0) -> "OrtValue":
        """On the host it shares the array's memory."""
        if is_cuda(device_type):
            return cls(DeviceArray.from_numpy(array, device_of(device_id)))
        return cls(np.asarray(array, array.dtype.newbyteorder("="), order="C"))

    @classmethod
    def ortvalue_from_numpy_with_onnx_type(cls, array: Array, /, onnx_element_type: int) -> "OrtValue":
        dtype = dtype_of(onnx_element_type)
        if dtype.itemsize != array.itemsize:
            raise invalid(f"an array of {array.dtype} cannot be read as {dtype}, whose elements have another size.")
        return cls.ortvalue_from_numpy(array.view(dtype))

    @classmethod
    def ortvalue_from_shape_and_type(
        cls, shape: Sequence[int], element_type: Any, device_type: str = "cpu", device_id: int = 0
    ) -> "OrtValue":
        if is_cuda(device_type):
            return cls(DeviceArray.empty(shape, dtype_of(element_type), device_of(device_id)))
        return cls(np.empty(checked_shape(shape), dtype_of(element_type)))

    @classmethod
    def from_dlpack(cls, data: object, /) -> "OrtValue":
        """It shares the array's memory."""
        found = borrow(data, DEFAULT_STREAM)
        if found.strides is not None:
            raise invalid("an OrtValue is dense, and this array has strides. Make it contiguous.")
        if found.device[0] in (_HOST[0], _PINNED_HOST):
            return cls(host_array(found.address, found.shape, found.dtype, found))
        device = open_device(device_of(found.device[1]))
        if found.device != device.dlpack_device:
            raise invalid(f"the array is on DLPack device {found.device}, and not on {device.name}.")
        if found.producer_stream:
            device.borrow_stream(found.producer_stream).wait()  # from here on, only the default stream is followed
        return cls(DeviceArray(device, Foreign(found.address, found), found.shape, found.dtype))

    def data_ptr(self) -> int:
        return self._array.address if isinstance(self._array, DeviceArray) else int(self._array.ctypes.data)

    def device_name(self) -> str:
        return "cuda" if isinstance(self._array, DeviceArray) else "cpu"

    def shape(self) -> list[int]:
        return list(self._array.shape)

    def data_type(self) -> str:
        return type_name(self._array.dtype)

    def element_type(self) -> int:
        return onnx.helper.np_dtype_to_tensor_dtype(self._array.dtype)

    def tensor_size_in_bytes(self) -> int:
        return self._array.nbytes

    def has_value(self) -> bool:
        return True

    def is_tensor(self) -> bool:
        return True

    def is_sparse_tensor(self) -> bool:
        return False

    def is_tensor_sequence(self) -> bool:
        return False

    def numpy(self) -> Array:
        """A copy if it is on the device."""
        return self._array.numpy() if isinstance(self._array, DeviceArray) else self._array

    def update_inplace(self, data: "Array | OrtValue") -> None:
        array = np.asarray(data)
        if (array.dtype, array.size) != (self._array.dtype, math.prod(self._array.shape)):
            raise invalid(
                f"{array.dtype} {list(array.shape)} cannot be written to an OrtValue of {self._array.dtype} "
                f"{self.shape()}."
            )
        if isinstance(self._array, DeviceArray):
            self._array.write(array.reshape(self._array.shape))
        else:
            self._array[...] = array.reshape(self._array.shape)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self.numpy(), dtype, copy=copy)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._array.__dlpack_device__() if isinstance(self._array, DeviceArray) else _HOST

    def __dlpack__(self, **request: Any) -> object:
        if isinstance(self._array, DeviceArray) or self._array.dtype.isbuiltin == 1:
            return self._array.__dlpack__(**request)
        versioned = (request.get("max_version") or (0,))[0] >= 1  # NumPy exports none of the types of ml_dtypes
        return capsule(self, self.data_ptr(), self._array.shape, self._array.dtype, _HOST, versioned)
