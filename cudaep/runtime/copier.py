"""Copies that stand outside a plan: large host arrays, and device arrays with strides."""

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np

from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Device, Program, Stream
from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.kernels import transfer
from cudaep.memory.pinned import PinnedBlock, pinned_pool
from cudaep.observe.metrics import Metrics
from cudaep.plan.layout import coalesce, dense_strides, row_major
from cudaep.plan.sizes import hint, hints

ROUND_BYTES = 64 << 20  # the most that one array pins
CHUNK_BYTES = 1 << 20
THREADS = min(8, len(os.sched_getaffinity(0)))  # one core copies at a fifth of the link's rate


@functools.cache
def _helpers() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(THREADS, "cudaep-copy")


def _in_chunks(nbytes: int, work: Callable[[slice], None]) -> None:
    chunks = iter([slice(start, min(start + CHUNK_BYTES, nbytes)) for start in range(0, nbytes, CHUNK_BYTES)])

    def drain() -> None:
        for chunk in chunks:
            work(chunk)

    others = []
    try:
        with suppress(RuntimeError):  # the pool takes no work once the main thread has ended, though others go on
            for _ in range(min(THREADS, nbytes // CHUNK_BYTES) - 1):
                others.append(_helpers().submit(drain))
        drain()
    finally:
        wait(others)
    for other in others:
        other.result()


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
        block, fence = self.pinned(source.size), self._device.event()
        staged = block.array

        def send(chunk: slice) -> None:
            staged[chunk] = source[chunk]
            self._stream.upload(target + chunk.start, block.address + chunk.start, chunk.stop - chunk.start)

        try:
            _in_chunks(source.size, send)
        finally:
            self._stream.record(fence)
            block.release(fence)

    def download(self, array: Array, source: int) -> Array:
        """Fills a dense array, and waits."""
        target = array.reshape(-1).view(np.uint8)
        for start in range(0, target.size, ROUND_BYTES):
            self._download_round(target[start : start + ROUND_BYTES], source + start)
        return array

    def _download_round(self, target: Array, source: int) -> None:
        block = self.pinned(target.size)
        staged = block.array
        try:
            self._stream.download(block.address, source, target.size)
            self._stream.wait()
            _in_chunks(target.size, lambda chunk: np.copyto(target[chunk], staged[chunk]))
        finally:
            block.release()

    def restride(self, array: Borrowed, dense: int, inward: bool) -> None:
        """Between `array` and its dense copy at `dense`."""
        rank, itemsize = len(array.shape), array.dtype.itemsize
        ours = hints(dense_strides(array.shape, row_major(rank)))
        sides = [(dense, ours), (array.address, list(array.strides or ours))]
        (target, to), (source, from_) = sides if inward else sides[::-1]
        runs = coalesce(array.shape, [to, from_], range(rank))
        if len(runs) > transfer.RESTRIDE_RANK:
            raise InputError(f"an array has strides along more than {transfer.RESTRIDE_RANK} axes. Make it contiguous.")
        axes = [(hint(size), to[axis], from_[axis]) for size, axis in runs]
        axes += [(1, 0, 0)] * (transfer.RESTRIDE_RANK - len(runs))
        count = array.nbytes // itemsize
        values = [-(-count // transfer.THREADS), target, source, count, *(part for axis in axes for part in axis)]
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
