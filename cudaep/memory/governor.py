"""The ledger of who holds how many bytes. Nothing allocates without a lease."""

import threading
from collections import Counter, deque
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from enum import Enum
from typing import TypeVar

from cudaep.device.interface import Device, one_per_device
from cudaep.errors import OutOfMemoryError
from cudaep.units import spelled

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

    def __enter__(self) -> None:
        """Around the freeing. Until that has succeeded, nobody else may lease the bytes."""

    def __exit__(self, failure: object, *_: object) -> None:
        if failure is None:
            self.release()

    def release(self) -> None:
        # The garbage collector can call this at any point, inside the governor too, so it takes no
        # lock. The ledger catches up before anyone reads it.
        self.account.governor._released.append(self)


class Account:
    """One holder's share of the ledger. `limit` caps its device bytes, and `peak` is the most it has held.

    Memory that several holders use has an account of its own, which they `join`. It counts in each of theirs, and
    once in the governor's.
    """

    def __init__(self, governor: "Governor", limit: int | None) -> None:
        self.governor = governor
        self.own_limit = limit
        self.peak = 0
        self.joined: set[Account] = set()
        # Both are called on the thread that wants device bytes for a role. The first makes room within the limit,
        # and the second holds room among all accounts for as long as its context lasts.
        self.reclaim: Callable[[Role, int], None] | None = None
        self.press: Callable[[Role, int], AbstractContextManager[None]] | None = None
        self._held: Counter[tuple[Tier, Role]] = Counter()
        self._members: list[Account] = []
        self._asleep = False

    @property
    def asleep(self) -> bool:
        """What it has joined is then there for the others alone, and is not `charged`."""
        return self._asleep

    @asleep.setter
    def asleep(self, asleep: bool) -> None:
        with self.governor._lock:
            self._asleep = asleep
            self._note_peak()

    def charged(self) -> int:
        with self.governor._lock:
            return self.held(Tier.DEVICE) - sum(common.held(Tier.DEVICE) for common in self.joined if self._asleep)

    @property
    def limit(self) -> int | None:
        """The lower of its own and the process's. Either may change."""
        return min((limit for limit in (self.own_limit, self.governor.limit) if limit is not None), default=None)

    def held(self, tier: Tier, role: Role | None = None) -> int:
        return self.governor._sum(self._held, tier, role)

    def spare(self) -> int | None:
        """The device bytes that the limits leave, with nobody giving anything up. None if there is no limit."""
        limits = (self.own_limit, self.held(Tier.DEVICE)), (self.governor.limit, self.governor.charged())
        return min((max(limit - held, 0) for limit, held in limits if limit is not None), default=None)

    def join(self, common: "Account") -> None:
        with self.governor._lock:
            self.governor._settle()
            self.joined.add(common)
            common._members.append(self)
            self._held.update(common._held)
            self._note_peak()

    def leave(self, common: "Account") -> None:
        with self.governor._lock:
            self.governor._settle()
            self.joined.remove(common)
            common._members.remove(self)
            self._held.subtract(common._held)

    def require_room(self, role: Role, nbytes: int) -> None:
        """Raise if so many more device bytes would pass the limit, even after reclaiming."""
        if self.reclaim and self._would_pass(role, nbytes):
            self.reclaim(role, nbytes)
        self._check_limit(role, nbytes)

    def lease(self, tier: Tier, role: Role, nbytes: int) -> Lease:
        return self.acquire(tier, role, nbytes, lambda: None)[1]

    def acquire(self, tier: Tier, role: Role, nbytes: int, allocate: Callable[[], T]) -> tuple[T, Lease]:
        """Take a lease and allocate under it, or do neither. `allocate` must undo itself when it fails."""
        if tier is Tier.DEVICE:
            self.require_room(role, nbytes)
        if tier is not Tier.DEVICE or self.press is None:
            return self._acquire(tier, role, nbytes, allocate)
        with suppress(OutOfMemoryError), self.governor.gate():
            return self._acquire(tier, role, nbytes, allocate)
        with self.press(role, nbytes):
            return self._acquire(tier, role, nbytes, allocate)

    def _would_pass(self, role: Role, nbytes: int) -> bool:
        limit = self.limit
        return role is not Role.RESULTS and limit is not None and self.held(Tier.DEVICE) + nbytes > limit

    def _check_limit(self, role: Role, nbytes: int) -> None:
        if self._would_pass(role, nbytes):
            raise _past_limit(role, nbytes, self.limit or 0, self.held(Tier.DEVICE))

    def _count(self, tier: Tier, role: Role, nbytes: int) -> None:
        for ledger in self._held, self.governor._held, *(member._held for member in self._members):
            ledger[tier, role] += nbytes

    def _note_peak(self) -> None:
        self.peak = max(self.peak, self.charged())

    def _acquire(self, tier: Tier, role: Role, nbytes: int, allocate: Callable[[], T]) -> tuple[T, Lease]:
        governor = self.governor
        with governor._lock:
            if tier is Tier.DEVICE and role is not Role.RESULTS:
                self._check_limit(role, nbytes)
                if governor.limit is not None and governor.charged() + nbytes > governor.limit:
                    raise _past_limit(role, nbytes, governor.limit, governor.charged())
            self._count(tier, role, nbytes)
        lease = Lease(self, tier, role, nbytes)
        try:
            made = governor.obtain(lease, allocate)
        except BaseException:
            lease.release()
            raise
        if tier is Tier.DEVICE:  # pinning passes no gate, and could count another thread's lease that is about to fail
            with governor._lock:
                governor.peak = max(governor.peak, governor.charged())
                for account in self, *self._members:
                    account._note_peak()
        return made, lease


def _past_limit(role: Role, nbytes: int, limit: int, held: int) -> OutOfMemoryError:
    return OutOfMemoryError(
        f"{spelled(nbytes)} more for {role.value} would pass the memory limit of {spelled(limit)}, "
        f"of which {spelled(held)} are held. Raise memory_limit, or use a smaller batch or model."
    )


class Governor:
    """`limit` caps what is `charged`, and `peak` is the most that has been."""

    def __init__(self, device: Device) -> None:
        self.limit: int | None = None
        self.peak = 0
        self.gate: Callable[[], AbstractContextManager[None]] = nullcontext  # keeps leases from room made for others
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

    def charged(self) -> int:
        """The device bytes of all sessions. Their results are the caller's."""
        with self._lock:
            return self.held(Tier.DEVICE) - self._held[Tier.DEVICE, Role.RESULTS]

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

    def _settle(self) -> None:
        while self._released:
            lease = self._released.popleft()
            if lease._open:
                lease._open = False
                lease.account._count(lease.tier, lease.role, -lease.nbytes)

    def _sum(self, ledger: Counter[tuple[Tier, Role]], tier: Tier, role: Role | None) -> int:
        with self._lock:
            self._settle()
            if role is not None:
                return ledger[tier, role]
            return sum(nbytes for (its_tier, _), nbytes in list(ledger.items()) if its_tier is tier)


governor_for = one_per_device(Governor)
