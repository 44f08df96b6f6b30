"""The tensors that cross seams, and the device memory that holds them."""

import bisect
import math
from collections import defaultdict

from cudaep.cancellation import uninterrupted
from cudaep.device.interface import Device, Stream
from cudaep.dtypes import Array, DType
from cudaep.errors import insisting
from cudaep.memory.belongings import Pool
from cudaep.memory.governor import Account, Lease, Role, Tier
from cudaep.memory.landlord import landlord_for
from cudaep.memory.shelf import size_class
from cudaep.plan.placement import ALIGNMENT

SMALLEST_BLOCK = 4096
IDLE_BYTES = 64 << 20  # without a limit, this much is kept idle for other shapes, or as much as a call has used


class Block:
    """Returns to its store when it is collected. One stream does all the work, so the next user need not wait."""

    __slots__ = ("_call", "_size", "_store", "address")

    def __init__(self, store: "Store", address: int, size: int) -> None:
        self._store, self._call, self.address, self._size = store, store.failures, address, size

    def __del__(self) -> None:
        if self._call == self._store.failures:
            self._store.put(self.address, self._size)


class Tensor:
    """Dense. It lies on the host, at an address of the device, or both."""

    __slots__ = ("address", "dtype", "fixed", "host", "nbytes", "owner", "shape")

    def __init__(self, shape: tuple[int, ...], dtype: DType, fixed: tuple[int | None, ...] | None = None) -> None:
        self.shape, self.dtype, self.nbytes = shape, dtype, math.prod(shape) * dtype.itemsize
        self.fixed = fixed or (None,) * len(shape)  # the sizes that will be the same in every call
        self.host: Array | None = None
        self.address = 0
        self.owner: object = None  # of the memory at `address`, or else of `host` where that is not ours to give

    @staticmethod
    def of(array: Array, fixed: tuple[int | None, ...] | None = None) -> "Tensor":
        tensor = Tensor(array.shape, array.dtype, fixed)
        tensor.host = tensor.owner = array
        return tensor

    def viewed(self, shape: tuple[int, ...], fixed: tuple[int | None, ...] | None) -> "Tensor":
        """The same elements."""
        tensor = Tensor(shape, self.dtype, fixed if fixed and len(fixed) == len(shape) else None)
        tensor.host = None if self.host is None else self.host.reshape(shape)
        tensor.address, tensor.owner = self.address, self if self.owner is None else self.owner
        return tensor

    def as_row(self) -> "Tensor":
        return self.viewed((1, *self.shape), (1, *self.fixed))


class Store(Pool):
    """Equal calls get equal addresses, which the graphs that use large tensors in place rely on."""

    def __init__(self, device: Device, account: Account, stream: Stream) -> None:
        self._device, self._account, self._stream = device, account, stream
        self._leases: dict[int, Lease] = {}
        self._idle: defaultdict[int, list[int]] = defaultdict(list)  # addresses, by size
        self._idle_bytes = self._used_bytes = self._most_bytes = self.failures = 0
        if tenant := landlord_for(device).tenant_of(account):
            tenant.scratch.append(self)

    @property
    def nbytes(self) -> int:
        return self._idle_bytes + self._used_bytes

    def place(self, tensor: Tensor) -> None:
        size = size_class(max(tensor.nbytes, SMALLEST_BLOCK), ALIGNMENT)
        if idle := self._idle[size]:
            address = idle.pop()
            self._idle_bytes -= size
        else:
            address = self._allocate(size)
        self._used_bytes += size
        tensor.address, tensor.owner = address, Block(self, address, size)

    @uninterrupted()
    def _allocate(self, size: int) -> int:
        account = self._account
        self._most_bytes = max(self._most_bytes, self._used_bytes + size)
        short = account.limit is not None and account.held(Tier.DEVICE) + size > account.limit
        if short or self._idle_bytes > max(IDLE_BYTES, self._most_bytes):
            self.trim()
        address, lease = account.acquire(Tier.DEVICE, Role.ACTIVATIONS, size, lambda: self._device.allocate(size))
        self._leases[address] = lease
        return address

    def put(self, address: int, size: int) -> None:
        if address in self._leases:
            bisect.insort(self._idle[size], address)
            self._idle_bytes += size
            self._used_bytes -= size

    def take_all_back(self) -> None:
        """After a call has failed: its traceback may hold blocks for long, and drop them in any thread."""
        self.failures += 1
        self._idle.clear()
        for address, lease in sorted(self._leases.items()):
            self._idle[lease.nbytes].append(address)
        self._idle_bytes, self._used_bytes = self.nbytes, 0

    def trim(self) -> bool:
        """Frees the idle blocks, and tells whether there were any."""
        addresses = [address for idle in self._idle.values() for address in idle]
        self._idle.clear()
        self._idle_bytes = 0
        self._free(addresses)
        return bool(addresses)

    def close(self) -> None:
        self._idle.clear()
        self._free(list(self._leases))

    @uninterrupted()
    @insisting
    def _free(self, addresses: list[int]) -> None:
        if addresses:
            self._stream.wait()
        for address in filter(self._leases.__contains__, addresses):
            with self._leases[address]:
                self._device.free(address)
            del self._leases[address]
