"""Copies that stand outside a plan: large host arrays, and device arrays with strides."""

import os
from typing import NamedTuple

import numpy as np

from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Device, Program, Stream
from cudaep.dtypes import Array, DType
from cudaep.errors import InputError, insisting
from cudaep.kernels import transfer
from cudaep.memory.pinned import PinnedBlock, pinned_pool
from cudaep.observe.metrics import Metrics
from cudaep.runtime.spread import Spread

ROUND_BYTES = 64 << 20  # the most that one array pins
CHUNK_BYTES = 512 << 10  # the least that is sent while more is being copied
THREAD_BYTES = 256 << 10  # a thread copies about this much in the time that another takes to wake
THREADS = min(8, len(os.sched_getaffinity(0)))


def _spread(target: int, source: int, nbytes: int, for_device: bool) -> Spread:
    return Spread(target, source, nbytes, min(THREADS, nbytes // THREAD_BYTES), for_device)


class Strided(NamedTuple):
    """Device memory, described as a `Borrowed` array is."""

    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: DType


class Copier:
    """Everything is queued on one stream."""

    def __init__(self, device: Device, stream: Stream, metrics: Metrics) -> None:
        self._device, self._stream, self._metrics = device, stream, metrics
        self._pool = pinned_pool(device)
        self._restrides: dict[int, Program] = {}

    def pinned(self, nbytes: int) -> PinnedBlock:
        return self._metrics.count_pinned(self._pool.take(nbytes))

    def upload(self, target: int, array: Array) -> None:
        """Each chunk crosses the link while the next are still being copied to pinned memory."""
        source = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
        for start in range(0, source.size, ROUND_BYTES):
            self._upload_round(target + start, source[start : start + ROUND_BYTES])
            if start + ROUND_BYTES < source.size:
                self._stream.wait()

    def _upload_round(self, target: int, source: Array) -> None:
        fence, block = self._device.event(), self.pinned(source.size)
        copy, sent = _spread(block.address, source.ctypes.data, source.size, for_device=True), 0
        try:
            while sent < source.size:
                ready = copy.through(sent + CHUNK_BYTES)
                self._stream.upload(target + sent, block.address + sent, ready - sent)
                sent = ready
        finally:
            copy.through(source.size)
            try:
                insisting(self._stream.record)(fence)
            finally:
                block.release(fence)

    def download(self, array: Array, source: int) -> Array:
        """Fills a dense array, and waits."""
        target = array.reshape(-1).view(np.uint8)
        for start in range(0, target.size, ROUND_BYTES):
            self._download_round(target[start : start + ROUND_BYTES], source + start)
        return array

    def _download_round(self, target: Array, source: int) -> None:
        block = self.pinned(target.size)
        try:
            self._stream.download(block.address, source, target.size)
            self._stream.wait()
            _spread(target.ctypes.data, block.address, target.size, for_device=False).through(target.size)
        finally:
            block.release()

    def restride(self, array: Borrowed | Strided, dense: int, inward: bool) -> None:
        """Between `array` and its dense copy at `dense`."""
        itemsize, count = array.dtype.itemsize, 1
        axes: list[tuple[int, int, int]] = []  # size, our stride and the array's, innermost first
        strides = array.strides
        for axis, size in reversed(list(enumerate(array.shape))):
            stride = strides[axis] if strides else count
            if axes and stride == axes[-1][0] * axes[-1][2]:
                axes[-1] = (axes[-1][0] * size, *axes[-1][1:])
            elif size > 1:
                axes.append((size, count, stride))
            count *= size
        if len(axes) > transfer.RESTRIDE_RANK:
            raise InputError(f"an array has strides along more than {transfer.RESTRIDE_RANK} axes. Make it contiguous.")
        values = [-(-count // transfer.THREADS), *((dense, array.address) if inward else (array.address, dense)), count]
        for size, ours, theirs in reversed(axes):
            values += (size, ours, theirs) if inward else (size, theirs, ours)
        values += [1, 0, 0] * (transfer.RESTRIDE_RANK - len(axes))
        if itemsize not in self._restrides:
            step = transfer.restride(itemsize)
            self._restrides[itemsize] = self._device.program([step], [step.blocks, *step.arguments].index)
        self._restrides[itemsize].launch(self._stream, np.array(values, np.int64))

    def to_host(self, array: Borrowed) -> Array:
        """Of a small array."""
        block = self.pinned(array.nbytes)
        try:
            if array.nbytes:
                self.restride(array, block.device_address, inward=True)
                self._stream.wait()
            return block.array.view(array.dtype).reshape(array.shape).copy()
        finally:
            block.release()
