"""One contiguous range of device memory that can grow, with or without virtual memory management."""

import itertools
from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import Literal, Protocol, TypeAlias

from cudaep.cancellation import uninterrupted
from cudaep.device.interface import Device
from cudaep.errors import OptionError, OutOfMemoryError, insisting
from cudaep.memory.governor import Account, Lease, Role, Tier
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.sizes import round_up
from cudaep.units import spelled

Allocator: TypeAlias = Literal["auto", "vmm", "plain"]

_LARGEST_HANDLE = 64 * 2**20


class Users(Protocol):
    """Whatever may still be using the memory: a stream, or the whole device."""

    def wait(self) -> None: ...


class Arena(ABC):
    """Holds `nbytes` at `address`. It is used by one thread at a time."""

    grows_in_place: bool  # and keeps its contents

    def __init__(self, device: Device, account: Account, role: Role, unit: int) -> None:
        self.address = 0
        self.nbytes = 0
        self._device, self._account, self._role, self._unit = device, account, role, unit
        self._leases: list[Lease] = []

    def rounded(self, nbytes: int) -> int:
        """What it would hold for so many bytes."""
        return round_up(nbytes, self._unit)

    def grow(self, nbytes: int, stream: Users, slack: bool = True) -> bool:
        """Hold at least `nbytes`, and return whether the address moved. The contents may be lost.

        After a failure a plain arena may hold nothing, so read `address` and `nbytes` again.
        """
        if nbytes <= self.nbytes:
            return False
        before = self.address
        needed, roomy = self.rounded(nbytes), self.rounded(self.nbytes + self.nbytes // 4)
        # Under a limit there is no slack: it could take bytes that a later request would have fitted in.
        if slack and roomy > needed and self._account.limit is None:
            with suppress(OutOfMemoryError):
                self._resize(roomy, stream)
        if self.nbytes < needed:
            self._resize(needed, stream)
        return self.address != before

    @uninterrupted()
    @insisting
    def close(self, stream: Users) -> None:
        if self.nbytes:
            stream.wait()
        self._empty()

    @abstractmethod
    def shrink_for(self, nbytes: int, stream: Users) -> None:
        """Give back what keeps it from growing to just `nbytes`. What it still holds then keeps its contents."""

    @abstractmethod
    def left_by(self, nbytes: int) -> int:
        """What it would still hold after `shrink_for(nbytes)`, for fewer bytes than it holds."""

    @abstractmethod
    def _resize(self, nbytes: int, stream: Users) -> None: ...

    @abstractmethod
    def _empty(self) -> None: ...


class _PlainArena(Arena):
    grows_in_place = False

    def shrink_for(self, nbytes: int, stream: Users) -> None:
        if self.rounded(nbytes) != self.nbytes:
            self.close(stream)

    def left_by(self, nbytes: int) -> int:
        return 0

    @uninterrupted()
    def _resize(self, nbytes: int, stream: Users) -> None:
        # A request past the limit is refused here, while the old memory is still in place.
        self._account.require_room(self._role, nbytes - self.nbytes)
        self.close(stream)
        self.address, lease = self._account.acquire(
            Tier.DEVICE, self._role, nbytes, lambda: self._device.allocate(nbytes)
        )
        self._leases.append(lease)
        self.nbytes = nbytes

    def _empty(self) -> None:
        if self.address:
            with self._leases[0]:
                self._device.free(self.address)
            self.address, self.nbytes, self._leases = 0, 0, []


class _MappedArena(Arena):
    """Each lease is one handle, in the order of their addresses."""

    grows_in_place = True

    def __init__(self, device: Device, account: Account, role: Role, granule: int, most: int) -> None:
        super().__init__(device, account, role, granule)
        self._reserved = round_up(max(most, 1), granule)
        self.address = device.reserve(self._reserved)

    def shrink_for(self, nbytes: int, stream: Users) -> None:
        if self.nbytes > self.rounded(nbytes):
            stream.wait()
            self._unmap_past(self.rounded(nbytes))

    def left_by(self, nbytes: int) -> int:
        ends = itertools.accumulate((lease.nbytes for lease in self._leases), initial=0)
        return max(end for end in ends if end <= self.rounded(nbytes))

    @uninterrupted()
    def _resize(self, nbytes: int, stream: Users) -> None:
        sizes, whole = self._account.acquire(Tier.DEVICE, self._role, nbytes - self.nbytes, lambda: self._map(nbytes))
        self._leases += whole.split(sizes)
        self.nbytes = nbytes

    def _map(self, end: int) -> list[int]:
        if end > self._reserved:
            raise OutOfMemoryError(f"{spelled(end)} do not fit a reservation of {spelled(self._reserved)}.")
        handle, sizes = self.rounded(_LARGEST_HANDLE), []
        with ExitStack() as undo:
            for offset in range(self.nbytes, end, handle):
                sizes.append(min(handle, end - offset))
                self._device.map(self.address + offset, sizes[-1])
                undo.callback(self._device.unmap, self.address + offset, sizes[-1])
            undo.pop_all()
        return sizes

    @uninterrupted()
    def _unmap_past(self, nbytes: int) -> None:
        while self.nbytes > nbytes:
            size = self._leases[-1].nbytes
            with self._leases[-1]:
                self._device.unmap(self.address + self.nbytes - size, size)
            self._leases.pop()
            self.nbytes -= size

    def _empty(self) -> None:
        self._unmap_past(0)
        if self._reserved:
            self._device.unreserve(self.address, self._reserved)
        self.address = self._reserved = 0


def unit_of(device: Device, allocator: Allocator) -> int:
    """An arena holds a multiple of this."""
    return ALIGNMENT if allocator == "plain" or device.granule is None else device.granule


def open_arena(device: Device, account: Account, role: Role, allocator: Allocator, most: int | None = None) -> Arena:
    """An empty arena, for `most` bytes or else the whole card. With virtual memory management it never moves."""
    return _open(device, account, role, allocator, most or device.memory_info()[1])


def open_fixed_arena(device: Device, account: Account, role: Role, allocator: Allocator, nbytes: int) -> Arena:
    """An arena of at least `nbytes`, which reserves no addresses to grow into."""
    arena = _open(device, account, role, allocator, min(nbytes, device.memory_info()[1]))
    try:
        arena.grow(nbytes, device)
    except BaseException:
        arena.close(device)
        raise
    return arena


def _open(device: Device, account: Account, role: Role, allocator: Allocator, most: int) -> Arena:
    if allocator == "vmm" and device.granule is None:
        raise OptionError(
            f"allocator='vmm' needs virtual memory management, which {device.name} lacks. Use 'auto' or 'plain'."
        )
    if allocator != "plain" and device.granule is not None:
        try:
            return _MappedArena(device, account, role, device.granule, most)
        except OutOfMemoryError:
            # A process has room for only about a thousand reservations of a large card's whole memory.
            if allocator == "vmm":
                raise
    return _PlainArena(device, account, role, ALIGNMENT)
