"""Page-locked host memory, reused, since locking it costs far more than filling it.

The pages are private mappings of our own that the device only locks. So an array over them stays
valid after the device is gone.

Before Linux 5.9, a fork makes locked pages copy-on-write, and the parent's next write parts it from the device. So a
child inherits only the pages of arrays that were lent, and those are not used again.
"""

import math
import mmap
import os
import threading
import weakref
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from cudaep.cancellation import uninterrupted
from cudaep.device.interface import Device, Event, one_per_device
from cudaep.dtypes import Array, DType
from cudaep.errors import DeviceError, OutOfMemoryError, insisting
from cudaep.memory.governor import Lease, Role, Tier, governor_for
from cudaep.memory.shelf import Shelf, size_class

LENDING_BUDGET = 256 * 2**20
IDLE_BYTES = 256 * 2**20
IDLE_BLOCKS = 1024
_HUGE_PAGE = 2 * 2**20
_WIPE_ON_FORK, _KEEP_ON_FORK = 18, 19  # advice that Python does not name
_TOUCHED_BYTES = 16 * 2**20  # by one thread at a time


def _touch(pages: NDArray[np.uint8]) -> None:
    """Locking would have one thread fault in and clear every page, at a tenth of the rate of all cores."""
    parts = (pages[at : at + _TOUCHED_BYTES : mmap.PAGESIZE] for at in range(0, len(pages), _TOUCHED_BYTES))
    with ThreadPoolExecutor(len(os.sched_getaffinity(0)), "cudaep-touch") as threads:
        list(threads.map(lambda part: np.copyto(part, 0), parts))


@dataclass(eq=False, slots=True)
class _Buffer:
    size: int
    pages: mmap.mmap
    offset: int  # into `pages`
    address: int
    device_address: int = 0
    fence: Event | None = None
    inherited: bool = False

    def advise(self, advice: int) -> None:
        with suppress(OSError):  # not every kernel knows it
            self.pages.madvise(advice, self.offset, self.size)


class PinnedBlock:
    """The `nbytes` that were asked for, at `address` for the host and at `device_address` for kernels."""

    __slots__ = ("_buffer", "_held", "_pool", "address", "device_address", "nbytes", "reused")

    def __init__(self, pool: "PinnedPool", buffer: _Buffer, nbytes: int, reused: bool) -> None:
        self.address, self.device_address = buffer.address, buffer.device_address
        self.nbytes, self.reused = nbytes, reused
        self._pool, self._buffer, self._held = pool, buffer, True

    @property
    def array(self) -> NDArray[np.uint8]:
        return np.ndarray(self.nbytes, np.uint8, self._buffer.pages, self._buffer.offset)

    def release(self, after: Event | None = None) -> None:
        """The block is not handed out again until `after` has passed. A lent block waits for its array too."""
        if self._held:
            self._buffer.fence = after
            if self not in self._pool._loans:
                self._held = False
                self._pool._shelf.put(self._buffer)

    def _end_loan(self, _: object) -> None:
        del self._pool._loans[self]
        self._pool._repaid.append(self._buffer.size)
        self.release(self._buffer.fence)


class PinnedPool:
    def __init__(self, device: Device) -> None:
        self.account = governor_for(device).account(None)
        self._device = device
        self._shelf = Shelf(IDLE_BYTES, IDLE_BLOCKS, self._free)
        # Holding every buffer keeps its pages mapped for as long as the device has them locked.
        self._leases: dict[_Buffer, Lease] = {}
        self._loans: dict[PinnedBlock, weakref.ref[Array]] = {}
        self._lending = threading.Lock()
        self._lent = 0
        self._repaid: deque[int] = deque()  # finalizers append here, since they may take no lock
        self.account.governor.register_cache(Tier.PINNED, self._shelf.clear)
        os.register_at_fork(before=self._bequeath)

    def _bequeath(self) -> None:
        for block in self._loans.copy():
            block._buffer.inherited = True
            block._buffer.advise(_KEEP_ON_FORK)

    def take(self, nbytes: int) -> PinnedBlock:
        return self._take(nbytes, size_class(nbytes, mmap.PAGESIZE), Role.TRANSFERS)

    def lend(self, shape: tuple[int, ...], dtype: DType) -> tuple[Array, PinnedBlock] | None:
        """An array for the user to keep, whose block returns when the array and its views are gone.

        None if that would pass the budget, so that keeping results does not lock the machine's memory.
        """
        nbytes = math.prod(shape) * dtype.itemsize
        size = size_class(nbytes, mmap.PAGESIZE)
        with self._lending:
            while self._repaid:
                self._lent -= self._repaid.popleft()
            if self._lent + size > LENDING_BUDGET:
                return None
            self._lent += size
        try:
            block = self._take(nbytes, size, Role.RESULTS)
        except BaseException:
            self._repaid.append(size)
            raise
        # A view's base is the last array before the mapping, so every view keeps this one alive.
        array: Array = np.ndarray(shape, dtype, block._buffer.pages, block._buffer.offset)
        self._loans[block] = weakref.ref(array, block._end_loan)
        return array, block

    def dedicate(self, nbytes: int, role: Role) -> PinnedBlock:
        """A block of just that size, for long use. It ends by `discard`, and never comes to the shelf."""
        return self._new(nbytes, nbytes, role)

    def discard(self, block: PinnedBlock) -> None:
        """The device must have finished with it."""
        insisting(self._free)([block._buffer])

    def _take(self, nbytes: int, size: int, role: Role) -> PinnedBlock:
        buffer = self._shelf.take(size, lambda idle: not idle.inherited and self._is_free(idle))
        if buffer is not None:
            return PinnedBlock(self, buffer, nbytes, True)
        return self._new(nbytes, size, role)

    def _new(self, nbytes: int, size: int, role: Role) -> PinnedBlock:
        with ExitStack() as undo:
            with uninterrupted():
                buffer, lease = self.account.acquire(Tier.PINNED, role, size, lambda: self._pin(size))
                self._leases[buffer] = lease
                undo.callback(self._free, [buffer])
            undo.pop_all()
        return PinnedBlock(self, buffer, nbytes, False)

    def _is_free(self, buffer: _Buffer) -> bool:
        if buffer.fence is not None:
            try:
                if not buffer.fence.passed():
                    return False
            except DeviceError:
                self._device.wait()  # the pool outlives events, and one that was closed cannot be asked
            buffer.fence = None
        return True

    def _pin(self, size: int) -> _Buffer:
        alignment = _HUGE_PAGE if size >= _HUGE_PAGE else mmap.PAGESIZE
        try:
            pages = mmap.mmap(-1, size + alignment - mmap.PAGESIZE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        except OSError as error:
            raise OutOfMemoryError(f"the host has no room: {error.strerror}.") from error
        start = np.frombuffer(pages, np.uint8).ctypes.data
        offset = -start % alignment
        buffer = _Buffer(size, pages, offset, start + offset)
        buffer.advise(_WIPE_ON_FORK)
        if alignment == _HUGE_PAGE:
            buffer.advise(mmap.MADV_HUGEPAGE)
        if size > _TOUCHED_BYTES:
            _touch(np.frombuffer(pages, np.uint8, size, offset))
        buffer.device_address = self._device.pin(buffer.address, size)
        return buffer

    @uninterrupted()
    def _free(self, buffers: list[_Buffer]) -> None:
        for buffer in [buffer for buffer in buffers if self._is_free(buffer)]:
            self._device.unpin(buffer.address)
            buffers.remove(buffer)
            self._leases.pop(buffer).release()


pinned_pool = one_per_device(PinnedPool)
