"""Keeps one copy of each of a session's weights in device memory."""

from collections.abc import Iterable
from contextlib import ExitStack

from cudaep.device.interface import Device
from cudaep.memory.arena import ALIGNMENT, Allocator, Arena, Users, open_fixed_arena, round_up
from cudaep.memory.governor import Account, Role
from cudaep.plan.weights import Weight
from cudaep.residency.loader import Loader


class Holder:
    """A weight never moves once it is placed. It is used by one thread at a time."""

    def __init__(self, device: Device, account: Account, allocator: Allocator, loader: Loader) -> None:
        self.resident_bytes = 0
        self.htod_bytes = 0
        self._device, self._account, self._allocator = device, account, allocator
        self._loader = loader
        self._addresses: dict[Weight, int] = {}
        self._heaps: list[Arena] = []
        self._spare = range(0)  # addresses at the end of a heap, which later plans' small constants can use

    def place(self, weights: Iterable[Weight]) -> None:
        """Load those that are not yet resident, in order. If that fails, all is as it was before."""
        sizes = {weight: round_up(weight.nbytes or 1, ALIGNMENT) for weight in weights if weight not in self._addresses}
        if not sizes:
            return
        total = sum(sizes.values())
        with ExitStack() as undo:
            room, heaps = self._spare, []
            if total > len(room):
                heap = open_fixed_arena(self._device, self._account, Role.WEIGHTS, self._allocator, total)
                undo.callback(heap.close, self._device)
                room, heaps = range(heap.address, heap.address + heap.nbytes), [heap]
            addresses = {}
            for weight, size in sizes.items():
                addresses[weight], room = room.start, room[size:]
            self.htod_bytes += self._loader.load(addresses)
            undo.pop_all()
        self._heaps += heaps
        self._spare = max(self._spare, room, key=len) if heaps else room
        self._addresses |= addresses
        self.resident_bytes += sum(weight.nbytes for weight in addresses)

    def address(self, weight: Weight) -> int:
        return self._addresses[weight]

    def close(self, users: Users | None = None) -> None:
        """Waits first: for the stream that reads the weights, or else for the whole device."""
        self._addresses, self._spare, self.resident_bytes = {}, range(0), 0
        while self._heaps:
            self._heaps[-1].close(users or self._device)
            self._heaps.pop()
