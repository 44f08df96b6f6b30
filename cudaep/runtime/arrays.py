"""The device arrays that sessions return."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NoReturn, Protocol

import numpy as np
from numpy.typing import DTypeLike

from cudaep.device import open_device
from cudaep.device.dlpack import capsule
from cudaep.device.interface import Device, Event
from cudaep.dtypes import STORED, Array, DType
from cudaep.errors import InputError
from cudaep.memory.results import result_pool
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.runtime.copier import Copier
from cudaep.runtime.process import claim, refuse_if_forked

DEFAULT_STREAM = 1  # DLPack's number for CUDA's legacy default stream
_NO_STREAM = -1  # the consumer will do its own ordering


class Block(Protocol):
    """Device memory that lives as long as this does. `readers` has the streams that may be using it."""

    address: int
    readers: set[int]


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
        if not sizes or min(sizes) >= 0:
            return sizes
    except TypeError:
        pass
    raise InputError(f"{shape!r} is not a shape. Give a list of whole numbers, none of them negative.")


class DeviceArray:
    """A dense array in device memory. CuPy, PyTorch and JAX take it without a copy, by their `from_dlpack`."""

    __slots__ = ("_block", "_device", "_ready", "dtype", "shape")

    def __init__(
        self, device: Device, block: Block, shape: tuple[int, ...], dtype: DType, ready: Event | None = None
    ) -> None:
        self.shape, self.dtype = shape, dtype
        self._device, self._block, self._ready = device, block, ready

    @staticmethod
    def empty(shape: Sequence[int], dtype: DTypeLike, device: str | None = None) -> "DeviceArray":
        claim()
        shape, dtype = checked_shape(shape), np.dtype(dtype)
        if dtype not in STORED:
            raise InputError(f"a device array cannot hold {dtype}. Convert it to real numbers or booleans.")
        opened = open_device(Options.of({"device": device}).device)
        block = result_pool(opened).take(math.prod(shape) * dtype.itemsize, frozenset())
        return DeviceArray(opened, block, shape, dtype)

    @staticmethod
    def from_numpy(array: Array, device: str | None = None) -> "DeviceArray":
        if not isinstance(array, np.ndarray | np.generic):
            raise InputError(f"from_numpy takes a NumPy array, and not a {type(array).__name__}.")
        made = DeviceArray.empty(
            array.shape, array.dtype if array.dtype.isnative else array.dtype.newbyteorder(), device
        )
        made.write(array)
        return made

    def write(self, array: Array) -> None:
        """Copy a NumPy array of the same shape and type into it, after all earlier work, and wait."""
        if array.shape != self.shape or not np.can_cast(array.dtype, self.dtype, "equiv"):
            raise InputError(f"{array.dtype} {list(array.shape)} cannot be written to {self!r}.")
        with self._copier() as copier:
            copier.upload(self._block.address, np.asarray(array, self.dtype))

    @contextmanager
    def _copier(self) -> Iterator[Copier]:
        refuse_if_forked()
        if self._block.readers:
            self._device.wait()  # whoever it was exported to may be using it
        with closing(self._device.stream()) as stream:
            yield Copier(self._device, stream, Metrics())
            stream.wait()

    @property
    def address(self) -> int:
        """Of its first element, for work on the default stream. It holds while the array lives."""
        self._share_with(DEFAULT_STREAM)
        return self._block.address

    def _share_with(self, stream: int) -> None:
        refuse_if_forked()
        self._block.readers.add(stream)
        if self._ready is not None and stream != _NO_STREAM:
            self._device.borrow_stream(stream).wait_for(self._ready)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def numpy(self) -> Array:
        """A copy on the host."""
        with self._copier() as copier:
            return copier.download(np.empty(self.shape, self.dtype), self._block.address)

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
        if copy or (dl_device is not None and tuple(dl_device) != self._device.dlpack_device):
            raise BufferError("a DeviceArray is exported in place only. Use its numpy() for a copy on the host.")
        self._share_with(stream or DEFAULT_STREAM)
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
