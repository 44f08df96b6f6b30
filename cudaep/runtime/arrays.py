"""The device arrays that sessions return."""

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NoReturn

import numpy as np
from numpy.typing import DTypeLike

from cudaep.device import open_device
from cudaep.dtypes import STORED, Array
from cudaep.errors import InputError
from cudaep.memory.results import result_pool
from cudaep.observe.metrics import Metrics
from cudaep.options import Options
from cudaep.runtime.copier import Copier
from cudaep.runtime.exportable import DEFAULT_STREAM, Exportable
from cudaep.runtime.process import claim, refuse_if_forked


def checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    try:
        sizes = tuple(map(operator.index, shape))
        if not sizes or min(sizes) >= 0:
            return sizes
    except TypeError:
        pass
    raise InputError(f"{shape!r} is not a shape. Give a list of whole numbers, none of them negative.")


class DeviceArray(Exportable):
    """A dense array in device memory. CuPy, PyTorch and JAX take it without a copy, by their `from_dlpack`."""

    __slots__ = ()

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
        array = np.asarray(array)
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

    def __repr__(self) -> str:
        return f"DeviceArray(shape={self.shape}, dtype={self.dtype}, device={self._device.name!r})"
