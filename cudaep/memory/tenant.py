"""A session as the others on its device see it: whether it is in a call, and what can be taken from it."""

import threading
import time
from collections.abc import Hashable, Set
from enum import Enum, auto
from typing import TYPE_CHECKING, Protocol

from cudaep.memory.belongings import Belonging, Pool, Scratch
from cudaep.memory.governor import Account

if TYPE_CHECKING:
    from cudaep.memory.landlord import Landlord

EVERYTHING = 1 << 62


class Offer(Enum):
    """What may be taken from a session that waits in the queue."""

    ALL = auto()  # its call has not begun
    WEIGHTS = auto()  # and at the last resort the rest, whose contents are kept
    NOTHING = auto()  # it is loading


class StartOver(Exception):
    """Another call needs memory whose contents cannot be kept. The call lets go of it, and begins again."""


class Weights(Protocol):
    def evict(self, nbytes: int, willing: Set["Tenant"]) -> None:
        """Free so many bytes, or all that it has. What sessions share goes only if all of them are `willing`."""


class Tenant:
    """Until it has `calls`, it is being opened, which counts as a call.

    A call takes the lock `calls` and then reads `flagged`. The head sets `flagged` and then tests that lock. So one of
    them always sees the other, and a call that nobody has disturbed takes no lock here.
    """

    def __init__(self, landlord: "Landlord", account: Account, evictable: bool) -> None:
        self.landlord, self.account, self.evictable = landlord, account, evictable
        self.weights: Weights | None = None
        self.scratch: list[Scratch] = []
        self.caches: list[Belonging] = []
        self.state_bytes = 0  # on the device, and never given up
        self.family: Hashable = None  # those of one family may share weights, so they load one at a time
        self.calls: threading.RLock | None = None
        self.thread = threading.get_ident()  # of the latest call
        self.callee: Tenant | None = None  # another session, which a callback of the present call has called
        self.flagged = self.loading = False
        self.used = self.stays_until = time.monotonic()
        self.offer: Offer | None = None  # while it is in the queue
        self.deferred = False  # it has gone to the back of the queue once, in this turn
        self.ousted = False  # it is to start over
        self.after_loads = False  # it waits for every load, and not just for its family's
        self.began: float | None = None  # of the present call, for as long as that can start over

    @property
    def inside_here(self) -> bool:
        """Whether this thread is in a call."""
        if self.calls is None:
            return self.thread == threading.get_ident()
        return bool(self.calls._is_owned())  # type: ignore[attr-defined]  # as threading.Condition asks it

    @property
    def inside(self) -> bool:
        """Whether a call is under way."""
        lock = self.calls
        if lock is None or self.inside_here or not lock.acquire(blocking=False):
            return True
        lock.release()
        return False

    @property
    def gives_way(self) -> bool:
        return self.evictable or self.account.asleep

    @property
    def lacking(self) -> int:
        return sum(each.lacking for each in (*self.scratch, *self.caches))

    @property
    def can_make_way(self) -> bool:
        """Whether starting over would free what `spill` cannot."""
        pooled = any(isinstance(each, Pool) and each.nbytes for each in self.scratch)
        return pooled and self.evictable and self.offer is Offer.WEIGHTS and self.began is not None

    def restore(self) -> None:
        for each in *self.scratch, *self.caches:
            each.restore()

    def spill(self) -> None:
        for scratch in self.scratch:
            scratch.spill()
        for cache in self.caches:
            cache.evict(EVERYTHING)

    def evict(self, nbytes: int, willing: Set["Tenant"]) -> None:
        """What is cheapest to bring back goes first."""
        charged = self.account.governor.charged
        goal, between_calls = charged() - nbytes, self.offer is not Offer.WEIGHTS
        for scratch in self.scratch * between_calls:
            if charged() > goal:
                scratch.evict(charged() - goal)
        if self.weights and charged() > goal:
            self.weights.evict(charged() - goal, willing)
        for cache in self.caches * between_calls:
            if charged() > goal:
                cache.evict(charged() - goal)
