"""The ledger of who holds how many bytes. Nothing allocates without a lease."""

import functools
import threading
from collections import Counter, deque
from collections.abc import Callable
from enum import Enum
from typing import TypeVar

from cudaep.device.interface import Device
from cudaep.errors import OutOfMemoryError

T = TypeVar("T")


class Tier(Enum):
    DEVICE = "device"
    PINNED = "pinned"


class Role(Enum):
    WEIGHTS = "weights"
    ACTIVATIONS = "activations"
    KV = "the KV cache"
    TRANSFERS = "transfers"
    RESULTS = "results"


def spelled(nbytes: int) -> str:
    return f"{nbytes:,} bytes" if nbytes < 2**20 else f"{nbytes / 2**20:,.1f} MiB"


def one_per_device(make: Callable[[Device], T]) -> Callable[[Device], T]:
    """Like `functools.cache`, but threads that race for the first call get the same object."""
    made: dict[Device, T] = {}
    lock = threading.Lock()

    @functools.wraps(make)
    def shared(device: Device) -> T:
        if device not in made:
            with lock:
                if device not in made:
                    made[device] = make(device)
        return made[device]

    return shared


class Lease:
    """The right to hold `nbytes`. It is released by whoever frees them."""

    def __init__(self, account: "Account", tier: Tier, role: Role, nbytes: int) -> None:
        self.account, self.tier, self.role, self.nbytes = account, tier, role, nbytes
        self._open = True  # guarded by the governor's lock

    def split(self, sizes: list[int]) -> list["Lease"]:
        """Leases that add up to this one, and take its place."""
        assert sum(sizes) == self.nbytes
        self.nbytes = 0
        return [Lease(self.account, self.tier, self.role, nbytes) for nbytes in sizes]

    def release(self) -> None:
        # The garbage collector can call this at any point, inside the governor too, so it takes no
        # lock. The ledger catches up before anyone reads it.
        self.account.governor._released.append(self)


class Account:
    """One holder's share of the ledger. `limit` caps its device bytes, and `peak` is the most it has held."""

    def __init__(self, governor: "Governor", limit: int | None) -> None:
        self.governor = governor
        self.limit = limit
        self.peak = 0
        # Asked to free device bytes for a role, on the thread that wants them and with no lock held.
        self.reclaim: Callable[[Role, int], None] | None = None
        self._held: Counter[tuple[Tier, Role]] = Counter()

    def held(self, tier: Tier, role: Role | None = None) -> int:
        return self.governor._sum(self._held, tier, role)

    def require_room(self, role: Role, nbytes: int) -> None:
        """Raise if so many more device bytes would pass the limit, even after reclaiming."""
        if self.reclaim and self.limit is not None and self.held(Tier.DEVICE) + nbytes > self.limit:
            self.reclaim(role, nbytes)
        self._check_limit(role, nbytes)

    def _check_limit(self, role: Role, nbytes: int) -> None:
        if self.limit is not None and (held := self.held(Tier.DEVICE)) + nbytes > self.limit:
            raise OutOfMemoryError(
                f"{spelled(nbytes)} more for {role.value} would pass the memory limit of {spelled(self.limit)}, "
                f"of which {spelled(held)} are held. Raise memory_limit, or use a smaller batch or model."
            )

    def lease(self, tier: Tier, role: Role, nbytes: int) -> Lease:
        if tier is Tier.DEVICE:
            self.require_room(role, nbytes)
        with self.governor._lock:
            held = self.held(tier)
            if tier is Tier.DEVICE:
                self._check_limit(role, nbytes)
                self.peak = max(self.peak, held + nbytes)
            self._held[tier, role] += nbytes
            self.governor._held[tier, role] += nbytes
        return Lease(self, tier, role, nbytes)

    def acquire(self, tier: Tier, role: Role, nbytes: int, allocate: Callable[[], T]) -> tuple[T, Lease]:
        """Take a lease and allocate under it, or do neither. `allocate` must undo itself when it fails."""
        if tier is Tier.DEVICE and self.reclaim:
            self.require_room(role, nbytes)
            try:
                return self._acquire(tier, role, nbytes, allocate)
            except OutOfMemoryError:  # the card is full, whatever the limit
                self.reclaim(role, nbytes)
        return self._acquire(tier, role, nbytes, allocate)

    def _acquire(self, tier: Tier, role: Role, nbytes: int, allocate: Callable[[], T]) -> tuple[T, Lease]:
        peak = self.peak
        lease = self.lease(tier, role, nbytes)
        try:
            return self.governor.obtain(lease, allocate), lease
        except BaseException:
            with self.governor._lock:
                lease.release()
                self.peak = max(peak, self.held(Tier.DEVICE))
            raise


class Governor:
    def __init__(self, device: Device) -> None:
        self._device = device
        self._lock = threading.RLock()
        self._held: Counter[tuple[Tier, Role]] = Counter()
        self._released: deque[Lease] = deque()
        self._caches: dict[Tier, list[Callable[[], None]]] = {tier: [] for tier in Tier}

    def account(self, limit: int | None) -> Account:
        return Account(self, limit)

    def held(self, tier: Tier, role: Role | None = None) -> int:
        """Over all accounts."""
        return self._sum(self._held, tier, role)

    def register_cache(self, tier: Tier, give_back: Callable[[], None]) -> None:
        """`give_back` frees the cache's idle memory. It is called with no lock held."""
        self._caches[tier].append(give_back)

    def empty_caches(self, tier: Tier) -> None:
        for give_back in self._caches[tier]:
            give_back()

    def obtain(self, lease: Lease, allocate: Callable[[], T]) -> T:
        """Call `allocate`. If there is no room, have the caches give back what is idle, and call it again."""
        try:
            return allocate()
        except OutOfMemoryError:
            self.empty_caches(lease.tier)
        try:
            return allocate()
        except OutOfMemoryError as error:
            raise OutOfMemoryError(
                f"{self._device.name} has no room for {spelled(lease.nbytes)} more of {lease.tier.value} memory for "
                f"{lease.role.value}, beside the {spelled(self.held(lease.tier) - lease.nbytes)} that cudaep holds. "
                "Close other sessions, drop results that are no longer needed, or use a smaller batch or model."
            ) from error

    def _sum(self, ledger: Counter[tuple[Tier, Role]], tier: Tier, role: Role | None) -> int:
        with self._lock:
            while self._released:
                lease = self._released.popleft()
                if lease._open:
                    lease._open = False
                    lease.account._held[lease.tier, lease.role] -= lease.nbytes
                    self._held[lease.tier, lease.role] -= lease.nbytes
            return sum(ledger[tier, each] for each in (Role if role is None else (role,)))


governor_for = one_per_device(Governor)
