"""Device memory for the arrays that sessions return. It is the caller's, so no session is charged for it."""

from collections.abc import Callable, Set
from dataclasses import dataclass

from cudaep.cancellation import uninterrupted
from cudaep.device.interface import Device, one_per_device
from cudaep.memory.governor import Lease, Role, Tier, governor_for
from cudaep.memory.landlord import landlord_for
from cudaep.memory.shelf import Shelf, size_class
from cudaep.plan.placement import ALIGNMENT

IDLE_BYTES = 512 * 2**20
IDLE_BLOCKS = 256
WAITING_BLOCKS = 32  # of one size, with readers that no call follows. One wait for the device frees them all for reuse


@dataclass(eq=False, slots=True)
class _Buffer:
    size: int
    address: int
    lease: Lease
    readers: set[int]


class ResultBlock:
    """Returns to its pool when it is collected.

    Its owner adds to `readers` the handle of every stream that writes it or that it is exported to.
    """

    __slots__ = ("_buffer", "_put", "address", "readers")

    def __init__(self, buffer: _Buffer, put: Callable[[_Buffer], None]) -> None:
        self.address = buffer.address
        self.readers: set[int] = set()
        self._buffer, self._put = buffer, put

    def __del__(self) -> None:
        # If no stream used the block, nothing was ordered after its earlier readers, and they still count.
        self._buffer.readers = self.readers or self._buffer.readers
        self._put(self._buffer)


class ResultPool:
    def __init__(self, device: Device) -> None:
        self.account = governor_for(device).account(None)
        self.account.press = landlord_for(device).room_for_results
        self._device = device
        self._shelf = Shelf(IDLE_BYTES, IDLE_BLOCKS, self._free)
        self.account.governor.register_cache(Tier.DEVICE, self._shelf.clear)

    def take(self, nbytes: int, ordered_after: Set[int]) -> ResultBlock:
        """The caller will order its work after all that is queued on the streams in `ordered_after`."""
        size = size_class(nbytes, ALIGNMENT)
        waiting: list[set[int]] = []

        def usable(idle: _Buffer) -> bool:
            if not (followed := idle.readers <= ordered_after):
                waiting.append(idle.readers)
            return followed

        buffer = self._shelf.take(size, usable)
        if buffer is None and len(waiting) >= max(min(WAITING_BLOCKS, IDLE_BYTES // 2 // size), 2):
            self._device.wait()
            for readers in waiting:
                readers.clear()  # whoever has used the block since has left another set
            buffer = self._shelf.take(size, usable)
        return self._new(size) if buffer is None else ResultBlock(buffer, self._shelf.put)

    @uninterrupted()
    def _new(self, size: int) -> ResultBlock:
        address, lease = self.account.acquire(Tier.DEVICE, Role.RESULTS, size, lambda: self._device.allocate(size))
        return ResultBlock(_Buffer(size, address, lease, set()), self._shelf.put)

    @uninterrupted()
    def _free(self, buffers: list[_Buffer]) -> None:
        self._device.wait()  # the readers' streams may have been destroyed, so they cannot be asked
        while buffers:
            with buffers[-1].lease:
                self._device.free(buffers[-1].address)
            buffers.pop()


result_pool = one_per_device(ResultPool)
