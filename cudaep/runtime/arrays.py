"""The device arrays that sessions return."""

import math
from contextlib import closing
from typing import NoReturn

import numpy as np

from cudaep.device import open_device
from cudaep.device.dlpack import capsule
from cudaep.device.interface import Device, Event
from cudaep.dtypes import SUPPORTED, Array, DType
from cudaep.errors import InputError
from cudaep.memory.results import ResultBlock, result_pool
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.runtime.copier import Copier
from cudaep.runtime.process import claim, refuse_if_forked

DEFAULT_STREAM = 1  # DLPack's number for CUDA's legacy default stream
_NO_STREAM = -1  # the consumer will do its own ordering


class DeviceArray:
    """A dense array in device memory. CuPy, PyTorch and JAX take it without a copy, by their `from_dlpack`."""

    __slots__ = ("_block", "_device", "_ready", "dtype", "shape")

    def __init__(
        self, device: Device, block: ResultBlock, shape: tuple[int, ...], dtype: DType, ready: Event | None = None
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._device, self._block, self._ready = device, block, ready

    @staticmethod
    def from_numpy(array: Array, device: str | None = None) -> "DeviceArray":
        claim()
        if not isinstance(array, np.ndarray | np.generic):
            raise InputError(f"from_numpy takes a NumPy array, and not a {type(array).__name__}.")
        native = array.dtype if array.dtype.isnative else array.dtype.newbyteorder()
        if native not in SUPPORTED:
            raise InputError(f"a device array cannot hold {array.dtype}. Convert it to real numbers or booleans.")
        array = np.asarray(array, native)
        opened = open_device(Options.of({"device": device}).device)
        block = result_pool(opened).take(array.nbytes, frozenset())
        with closing(opened.stream()) as stream:
            Copier(opened, stream, Metrics()).upload(block.address, array)
            stream.wait()
        return DeviceArray(opened, block, array.shape, array.dtype)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> Array:
        """A copy on the host."""
        refuse_if_forked()
        if self._block.readers:
            self._device.wait()  # whoever it was exported to may be writing it
        with closing(self._device.stream()) as stream:
            return Copier(self._device, stream, Metrics()).download(
                np.empty(self.shape, self.dtype), self._block.address
            )

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """Without this NumPy would wrap it in an array of one object."""
        raise InputError("a DeviceArray is not copied to the host implicitly. Call its numpy().")

    def __dlpack_device__(self) -> tuple[int, int]:
        return self._device.dlpack_device

    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        refuse_if_forked()
        if copy or (dl_device is not None and tuple(dl_device) != self._device.dlpack_device):
            raise BufferError("a DeviceArray is exported in place only. Use its numpy() for a copy on the host.")
        self._block.readers.add(stream or DEFAULT_STREAM)
        if self._ready is not None and stream != _NO_STREAM:
            self._device.borrow_stream(stream or DEFAULT_STREAM).wait_for(self._ready)
        versioned = max_version is not None and max_version[0] >= 1
        return capsule(self, self._block.address, self.shape, self.dtype, self._device.dlpack_device, versioned)

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._device.name!r})"


def note_pending_write(array: object, done: Event) -> None:
    """Whoever takes it next must wait. Other libraries' arrays are ordered by their owner, through the stream."""
    if type(array) is DeviceArray:
        array._ready = done


def note_finished_with(array: object, stream_handle: int) -> None:
    """So that the session which made it can reuse its memory, without waiting for that stream."""
    if type(array) is DeviceArray:
        array._block.readers.discard(stream_handle)
