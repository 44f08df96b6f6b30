"""One contiguous range of device memory that can grow, with or without virtual memory management."""

from abc import ABC, abstractmethod
from contextlib import ExitStack, suppress
from typing import Literal, Protocol, TypeAlias

from cudaep.device.interface import Device
from cudaep.errors import OptionError, OutOfMemoryError
from cudaep.memory.governor import Account, Lease, Role, Tier, spelled

Allocator: TypeAlias = Literal["auto", "vmm", "plain"]

ALIGNMENT = 256  # of every address that an allocation returns
_LARGEST_HANDLE = 64 * 2**20


class Users(Protocol):
    """Whatever may still be using the memory: a stream, or the whole device."""

    def wait(self) -> None: ...


def round_up(nbytes: int, unit: int) -> int:
    return -(-nbytes // unit) * unit


class Arena(ABC):
    """Holds `nbytes` at `address`. It is used by one thread at a time."""

    def __init__(self, device: Device, account: Account, role: Role, unit: int) -> None:
        self.address = 0
        self.nbytes = 0
        self._device, self._account, self._role, self._unit = device, account, role, unit
        self._leases: list[Lease] = []

    def grow(self, nbytes: int, stream: Users) -> bool:
        """Hold at least `nbytes`, and return whether the address moved. The contents may be lost.

        After a failure a plain arena may hold nothing, so read `address` and `nbytes` again.
        """
        if nbytes <= self.nbytes:
            return False
        before = self.address
        needed = round_up(nbytes, self._unit)
        roomy = round_up(self.nbytes + self.nbytes // 4, self._unit)
        # Under a limit there is no slack: it could take bytes that a later request would have fitted in.
        if roomy > needed and self._account.limit is None:
            with suppress(OutOfMemoryError):
                self._resize(roomy, stream)
        if self.nbytes < needed:
            self._resize(needed, stream)
        return self.address != before

    def close(self, stream: Users) -> None:
        if self.nbytes:
            stream.wait()
        self._empty()

    @abstractmethod
    def _resize(self, nbytes: int, stream: Users) -> None: ...

    def _empty(self) -> None:
        self.address = self.nbytes = 0
        while self._leases:
            self._leases.pop().release()


class _PlainArena(Arena):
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
        address = self.address
        super()._empty()
        if address:
            self._device.free(address)


class _MappedArena(Arena):
    def __init__(self, device: Device, account: Account, role: Role, granule: int, most: int) -> None:
        super().__init__(device, account, role, granule)
        self._reserved = round_up(max(most, 1), granule)
        self.address = device.reserve(self._reserved)
        self._undo = ExitStack()
        self._undo.callback(device.unreserve, self.address, self._reserved)

    def _resize(self, nbytes: int, stream: Users) -> None:
        undo, lease = self._account.acquire(Tier.DEVICE, self._role, nbytes - self.nbytes, lambda: self._map(nbytes))
        self._undo.push(undo)
        self._leases.append(lease)
        self.nbytes = nbytes

    def _map(self, end: int) -> ExitStack:
        if end > self._reserved:
            raise OutOfMemoryError(f"{spelled(end)} do not fit a reservation of {spelled(self._reserved)}.")
        handle = round_up(_LARGEST_HANDLE, self._unit)
        with ExitStack() as undo:
            for offset in range(self.nbytes, end, handle):
                extent = self.address + offset, min(handle, end - offset)
                self._device.map(*extent)
                undo.callback(self._device.unmap, *extent)
            return undo.pop_all()

    def _empty(self) -> None:
        self._reserved = 0
        super()._empty()
        self._undo.close()


def open_arena(device: Device, account: Account, role: Role, allocator: Allocator) -> Arena:
    """An empty arena. With virtual memory management it never moves."""
    return _open(device, account, role, allocator, device.memory_info()[1])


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
            return _MappedArena(device, account, role, device.granule, min(most, account.limit or most))
        except OutOfMemoryError:
            # A process has room for only about a thousand reservations of a large card's whole memory.
            if allocator == "vmm":
                raise
    return _PlainArena(device, account, role, ALIGNMENT)
