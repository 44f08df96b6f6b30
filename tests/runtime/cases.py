"""The models and arrays that the runtime's tests share."""

import ctypes

import numpy as np

from cudaep import DeviceArray
from cudaep.device.dlpack import borrow, capsule

DOUBLE = "(float[N] x) => (y) { y = Add(x, x) }"
DOUBLE_2D = "(float[N, M] x) => (y) { y = Add(x, x) }"
PAIR = "(float[N] x) => (y, z) { y = Add(x, x)  z = Neg(x) }"
GATHER = "(float[3, M] table, int64[N] rows) => (y) { [lookup] y = Gather(table, rows) }"
RESHAPE = "(float[N] x, int64[2] shape) => (y) { y = Reshape(x, shape) }"

LAYOUTS = {
    "transposed": lambda a: a.T,
    "reversed": lambda a: a[::-1, ::-1],
    "stepped": lambda a: a[1::2, ::3],
    "offset": lambda a: a.reshape(-1)[1 : 1 + a[1:].size].reshape(a[1:].shape),
    "broadcast": lambda a: np.broadcast_to(a[1], a.shape),
}

_FLAGS, _STRIDES = 24, 64  # where they lie in a DLManagedTensorVersioned
_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def ramp(count, start=0):
    return np.arange(start, start + count, dtype=np.float32)


def on_device(array):
    return DeviceArray.from_numpy(np.asarray(array))


def host(array):
    return array.numpy() if isinstance(array, DeviceArray) else array


def address(array):
    return borrow(array, None).address


class View:
    """Another library's view of device memory: `base` holds `values`, and is seen as `view(values)`."""

    def __init__(self, values, view, base=None, read_only=False):
        self.base = base or on_device(values)
        self._seen, self._read_only = view(values), read_only
        self._address = address(self.base) + self._seen.ctypes.data - values.ctypes.data

    def __dlpack_device__(self):
        return self.base.__dlpack_device__()

    def __dlpack__(self, **_):
        seen = self._seen
        exported = capsule(self, self._address, seen.shape, seen.dtype, self.__dlpack_device__(), True)
        tensor = _pointer(exported, b"dltensor_versioned")
        ctypes.c_uint64.from_address(tensor + _FLAGS).value = self._read_only
        strides = (ctypes.c_int64 * seen.ndim).from_address(ctypes.c_void_p.from_address(tensor + _STRIDES).value)
        strides[:] = [stride // seen.itemsize for stride in seen.strides]
        return exported
