"""Device memory as host pages: poisoned when fresh, and out of reach once given back."""

import bisect
import ctypes
import itertools
import mmap
import os
import weakref
from collections import deque

from cudaep.errors import DeviceError, OutOfMemoryError
from cudaep.plan.sizes import concrete, round_up

GRANULE = 2 << 20
ALIGNMENT = 256  # what cuMemAlloc promises
POISON = 0xFF  # NaN in every float type
_QUARANTINED = 64  # so many freed ranges keep their addresses, so that a stale pointer does not find new memory
_PROT_NONE = 0
_MAP_FIXED = 0x10
_PUNCH_HOLE = 0x03  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long]
_libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]
_libc.mprotect.argtypes = _libc.madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
_libc.fallocate.argtypes = [ctypes.c_int, ctypes.c_int, ctypes.c_long, ctypes.c_long]


def _checked(result: int) -> int:
    if result == -1:
        raise OutOfMemoryError(f"the host has no memory for the emulator: {os.strerror(ctypes.get_errno())}.")
    return result


def _commit(address: int, nbytes: int) -> None:
    _checked(_libc.mprotect(address, nbytes, mmap.PROT_READ | mmap.PROT_WRITE))
    ctypes.memset(address, POISON, nbytes)


def _decommit(address: int, nbytes: int) -> None:
    _checked(_libc.mprotect(address, nbytes, _PROT_NONE))
    _checked(_libc.madvise(address, nbytes, mmap.MADV_DONTNEED))


class Ranges:
    """Ranges of addresses that do not overlap."""

    def __init__(self) -> None:
        self.sizes: dict[int, int] = {}
        self._starts: list[int] = []

    def add(self, address: int, nbytes: int) -> None:
        self.sizes[address] = nbytes
        bisect.insort(self._starts, address)

    def remove(self, address: int) -> int:
        self._starts.remove(address)
        return self.sizes.pop(address)

    def overlap(self, address: int, nbytes: int) -> bool:
        return self._end_of_last_from(address + nbytes - 1) > address

    def cover(self, address: int, nbytes: int) -> bool:
        end = address + nbytes
        while address < end:
            if (reached := self._end_of_last_from(address)) <= address:
                return False
            address = reached
        return True

    def _end_of_last_from(self, address: int) -> int:
        """Where the last range that starts at or before `address` ends."""
        index = bisect.bisect_right(self._starts, address)
        return self._starts[index - 1] + self.sizes[self._starts[index - 1]] if index else 0


class Memory:
    def __init__(self, capacity: int) -> None:
        self.capacity = capacity
        self.used = 0
        self.pinned = Ranges()
        self._allocated = Ranges()
        self._reserved = Ranges()
        self._mapped = Ranges()
        self._spans: dict[int, tuple[int, int]] = {}  # the pages around each allocation and reservation
        self._quarantine: deque[tuple[int, int]] = deque()
        # A page is a granule of one file in memory, and its handle is its offset there.
        self._file = ctypes.CDLL(None).memfd_create(b"cudaep pages", 1)  # some builds of Python lack the wrapper
        weakref.finalize(self, os.close, self._file).atexit = False
        self._offsets = itertools.count(GRANULE, GRANULE)
        self._pages: set[int] = set()
        self._page_at: dict[int, int] = {}

    def require(self, address: int, nbytes: int, what: str) -> None:
        """Raise unless the device can reach the whole range."""
        if nbytes < 0 or not any(kind.cover(address, nbytes) for kind in (self._mapped, self._allocated, self.pinned)):
            raise DeviceError(f"{what}: {nbytes} bytes at {address:#x} are not all allocated, mapped or pinned.")

    def allocate(self, nbytes: int) -> int:
        if nbytes <= 0:
            raise DeviceError(f"cannot allocate {nbytes} bytes.")
        self._require_room(nbytes)
        pages = concrete(round_up(nbytes, mmap.PAGESIZE))
        start, span = self._span(pages)
        _commit(start + GRANULE, pages)
        address = (start + GRANULE + pages - nbytes) // ALIGNMENT * ALIGNMENT  # it ends at the guard pages
        self._spans[address] = start, span
        self._allocated.add(address, nbytes)
        self.used += nbytes
        return address

    def free(self, address: int) -> None:
        if address not in self._allocated.sizes:
            raise DeviceError(f"cannot free {address:#x}: no allocation starts there.")
        self.used -= self._allocated.remove(address)
        self._retire(address)

    def reserve(self, nbytes: int) -> int:
        if nbytes <= 0 or nbytes % GRANULE:
            raise DeviceError(f"cannot reserve {nbytes} bytes: they must be whole granules of {GRANULE}.")
        start, span = self._span(nbytes)
        address = (start + GRANULE) // GRANULE * GRANULE
        self._spans[address] = start, span
        self._reserved.add(address, nbytes)
        return address

    def unreserve(self, address: int, nbytes: int) -> None:
        if self._reserved.sizes.get(address) != nbytes or self._mapped.overlap(address, nbytes):
            raise DeviceError(f"cannot unreserve {nbytes} bytes at {address:#x}: not a whole, unmapped reservation.")
        self._reserved.remove(address)
        self._retire(address)

    def map(self, address: int, nbytes: int) -> None:
        self._require_vacant(address, nbytes)
        self._require_room(nbytes)
        _commit(address, nbytes)
        self._mapped.add(address, nbytes)
        self.used += nbytes

    def unmap(self, address: int, nbytes: int) -> None:
        if self._mapped.sizes.get(address) != nbytes:
            raise DeviceError(f"cannot unmap {nbytes} bytes at {address:#x}: not one whole mapping.")
        self._mapped.remove(address)
        if self._page_at.pop(address, None):
            _checked(_libc.mmap(address, nbytes, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | _MAP_FIXED, -1, 0))
        else:
            self.used -= nbytes
            _decommit(address, nbytes)

    def create_page(self) -> int:
        self._require_room(GRANULE)
        page = next(self._offsets)
        os.pwrite(self._file, bytes([POISON]) * GRANULE, page)
        self._pages.add(page)
        self.used += GRANULE
        return page

    def map_page(self, address: int, page: int) -> None:
        self._require_vacant(address, GRANULE)
        if page not in self._pages:
            raise DeviceError(f"cannot map the page {page:#x}: there is none.")
        access = mmap.PROT_READ | mmap.PROT_WRITE
        _checked(_libc.mmap(address, GRANULE, access, mmap.MAP_SHARED | _MAP_FIXED, self._file, page))
        self._mapped.add(address, GRANULE)
        self._page_at[address] = page

    def release_page(self, page: int) -> None:
        if page not in self._pages or page in self._page_at.values():
            raise DeviceError(f"cannot release the page {page:#x}: there is none, or it is still mapped.")
        self._pages.remove(page)
        self.used -= GRANULE
        _checked(_libc.fallocate(self._file, _PUNCH_HOLE, page, GRANULE))

    def pin(self, address: int, nbytes: int) -> int:
        if address <= 0 or nbytes <= 0 or self.pinned.overlap(address, nbytes):
            raise DeviceError(f"cannot pin {nbytes} bytes at {address:#x}: the range is empty, or already pinned.")
        self.pinned.add(address, nbytes)
        return address

    def unpin(self, address: int) -> None:
        if address not in self.pinned.sizes:
            raise DeviceError(f"cannot unpin {address:#x}: no pinned range starts there.")
        self.pinned.remove(address)

    def _require_vacant(self, address: int, nbytes: int) -> None:
        whole = nbytes > 0 and address % GRANULE == nbytes % GRANULE == 0
        if not whole or not self._reserved.cover(address, nbytes) or self._mapped.overlap(address, nbytes):
            raise DeviceError(f"cannot map {nbytes} bytes at {address:#x}: not whole granules, reserved and unmapped.")

    def _require_room(self, nbytes: int) -> None:
        if self.used + nbytes > self.capacity:
            free = self.capacity - self.used
            raise OutOfMemoryError(f"the emulator has no room for {nbytes} bytes: {free} of {self.capacity} are free.")

    @staticmethod
    def _span(nbytes: int) -> tuple[int, int]:
        """Unreachable pages for `nbytes`, and a granule on each side."""
        span = nbytes + 2 * GRANULE
        return _checked(_libc.mmap(None, span, _PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS, -1, 0)), span

    def _retire(self, address: int) -> None:
        span = self._spans.pop(address)
        _decommit(*span)
        self._quarantine.append(span)
        if len(self._quarantine) > _QUARANTINED:
            _checked(_libc.munmap(*self._quarantine.popleft()))
