"""Sessions on one device, which take memory from each other.

Whoever needs room joins one queue, and only its head moves memory. The head takes from those that are idle or in the
queue, and waits for those that run. A running session waits for nobody but in that queue, so waits form no cycle.
"""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

from cudaep.cancellation import checkpoint
from cudaep.device.interface import Device, one_per_device
from cudaep.errors import Error, OutOfMemoryError
from cudaep.memory.chores import ChoreLock
from cudaep.memory.governor import Account, Role, Tier, governor_for
from cudaep.memory.tenant import EVERYTHING, Offer, StartOver, Tenant
from cudaep.units import spelled

HEADROOM_BYTES = 1 << 30  # of the card, and a sixteenth at most: for kernels, graphs and returned arrays
# A session that another thread keeps calling, as for a stream of tokens, is left alone for a few times as long as its
# refill took. Threads would otherwise take the memory from each other for every token.
STAY_SECONDS_PER_BYTE = 1 / 10e9
PAUSE_SECONDS = 0.005  # between two calls that count as one stay
_POLL_SECONDS = 0.001  # the end of a call tells nobody, and so takes no lock


class Landlord:
    """`tenants` and the queue change only within `lock`, and so does any memory that another thread could take."""

    def __init__(self, device: Device) -> None:
        self._device, self.governor = device, governor_for(device)
        self.tenants: list[Tenant] = []
        self.lock = ChoreLock()
        self._threads = threading.local()
        self._queue: list[Tenant] = []
        self._head: Tenant | None = None
        self._opening: list[int] = []  # threads
        self.governor.gate = self.lock

    @contextmanager
    def opening(self) -> Iterator[None]:
        """Around the opening of a session, which relies on the limit that it finds."""
        with self.lock():
            self._opening.append(threading.get_ident())
        try:
            yield
        finally:
            with self.lock():
                self._opening.remove(threading.get_ident())

    def admit(self, account: Account, evictable: bool) -> Tenant:
        with self.lock():
            tenant = Tenant(self, account, evictable)
            self.tenants.append(tenant)
            self.note_call(tenant)
            return tenant

    def note_call(self, tenant: Tenant) -> None:
        """Before a thread may block on a session. Nobody may then wait for a call that it is already inside."""
        called: list[Tenant] = self._threads.__dict__.setdefault("called", [])
        if not called or called[-1] is not tenant:
            called[:] = [outer for outer in called if outer is not tenant and outer.inside_here]
            for outer in called:
                outer.callee = tenant
            called.append(tenant)

    def dismiss(self, tenant: Tenant) -> None:
        with self.lock():
            if tenant in self.tenants:
                self.tenants.remove(tenant)
                sleepers = {other for other in self.kin(tenant) if other.account.asleep}
                for weights in filter(None, (other.weights for other in sleepers)):
                    weights.evict(EVERYTHING, sleepers)  # those that only this one kept on the device
            tenant.weights, tenant.scratch, tenant.caches = None, [], []
            tenant.flagged, tenant.calls = False, tenant.calls or threading.RLock()

    def tenant_of(self, account: Account) -> Tenant | None:
        return next((tenant for tenant in self.tenants.copy() if tenant.account is account), None)

    def families(self) -> set[Hashable]:
        return {tenant.family for tenant in self.tenants.copy()}

    def kin(self, tenant: Tenant) -> list[Tenant]:
        if tenant.family is None:
            return []
        return [other for other in self.tenants if other is not tenant and other.family == tenant.family]

    def put_to_sleep(self, tenant: Tenant) -> None:
        with self.lock():
            tenant.flagged = tenant.account.asleep = True
            tenant.evict(EVERYTHING, {each for each in self.tenants if each.account.asleep})

    def headroom(self, total: int) -> int:
        return min(HEADROOM_BYTES, total // 16)

    def fixed_bytes(self, tenant: Tenant) -> int:
        """What others hold that this one cannot come by, however long it waits."""
        fixed, common = 0, set()
        for other in self.tenants:
            if other is tenant:
                continue
            if other.gives_way and not self._is_stuck(other):
                fixed += other.state_bytes  # not the ledger less its scratch, which disagree while that grows
            else:
                fixed += other.account.held(Tier.DEVICE) - other.account.held(Tier.DEVICE, Role.WEIGHTS)
                common |= other.account.joined
        return fixed + sum(account.held(Tier.DEVICE) for account in common - tenant.account.joined)

    def is_head(self, tenant: Tenant) -> bool:
        return self._head is tenant

    @contextmanager
    def turn(self, tenant: Tenant, offer: Offer) -> Iterator[None]:
        """The tenant is the head of the queue within this."""
        if self.lock.inside_here:
            raise Error("a session cannot be used from within a placement policy or a finalizer that interrupts one.")
        self.note_call(tenant)
        with self.lock():
            tenant.thread, tenant.offer, tenant.deferred = threading.get_ident(), offer, False
            try:
                self._line_up(tenant)
                yield
            finally:
                self._step_out(tenant)
                tenant.offer, tenant.ousted = None, False

    def make_room(self, tenant: Tenant, needed: Callable[[], int], limited: bool = True) -> int:
        """For the head. Returns how many of the `needed` bytes cannot be had; they are asked anew after any change."""
        emptied = False
        while True:
            nbytes, (free, total), limit = needed(), self._device.memory_info(), self.governor.limit
            over = self.governor.charged() + nbytes - limit if limited and limit is not None else 0
            cramped = nbytes + self.headroom(total) - free if nbytes > 0 else 0
            if max(over, cramped) <= 0:
                return 0
            if cramped > 0 and not emptied:
                self.governor.empty_caches(Tier.DEVICE)
                emptied = True
            elif not self._take(tenant, max(over, cramped)):
                short = max(over, nbytes - free, 0)
                if not (short and self._last_resort(tenant)):
                    return short

    def _guest(self) -> Tenant:
        """For a turn on behalf of no session."""
        guest = Tenant(self, self.governor.account(None), evictable=False)
        guest.calls = threading.RLock()
        return guest

    @contextmanager
    def room_for_results(self, role: Role, nbytes: int) -> Iterator[None]:
        guest = self._guest()
        with self.turn(guest, Offer.ALL):
            self.make_room(guest, lambda: nbytes, limited=False)
            yield

    def set_limit(self, limit: int | None) -> None:
        """It waits for the loads that are under way. A refusal leaves the old limit."""
        governor, guest = self.governor, self._guest()
        guest.after_loads = True
        with self.turn(guest, Offer.ALL):
            before, governor.limit = governor.limit, limit
            try:
                short = 0 if limit is None else max(self.fixed_bytes(guest) - limit, 0)
                if short := short or self.make_room(guest, lambda: 0):
                    raise OutOfMemoryError(
                        f"the open sessions cannot give up enough for a limit of {spelled(limit or 0)}. The smallest "
                        f"limit that works is {(limit or 0) + short:,} bytes. Close those with paging=False, or put "
                        "them to sleep."
                    )
            except BaseException:
                governor.limit = before
                raise
            governor.peak = governor.charged()
            for tenant in self.tenants:
                tenant.flagged = True  # so that each looks at its placement before its next call

    def _last_resort(self, tenant: Tenant) -> bool:
        """Those that wait in the middle of a call have more to give once that has ended, so they go first. Where they
        have done the same, or wait for a load, one is moved to the host altogether."""
        halted = [other for other in self._queue if other is not tenant and other.offer is not Offer.ALL]
        if not all(other.deferred or self._loading_kin(other) for other in halted):
            tenant.deferred = True
            self._step_out(tenant)
            self._line_up(tenant)
            return True
        before = self.governor.charged()
        for other in halted:
            if other.evictable and other.offer is Offer.WEIGHTS and self.governor.charged() >= before:
                other.spill()
        return self.governor.charged() < before or self._oust(tenant, [each for each in halted if each.can_make_way])

    def _oust(self, tenant: Tenant, others: list[Tenant]) -> bool:
        """The latest call starts over, so the earliest always ends."""
        if not others:
            return False
        latest = max(others + [tenant] * tenant.can_make_way, key=lambda each: each.began or 0)
        if latest is tenant:
            raise StartOver
        latest.ousted = True
        self._wait()
        return True

    def _line_up(self, tenant: Tenant) -> None:
        self._queue.append(tenant)
        while self._head or tenant is not next((each for each in self._queue if self._may_lead(each)), None):
            if any(map(self._is_stuck, self._loading_kin(tenant))):
                raise Error("a model cannot be used from a progress callback of another session of the same file.")
            self._wait()
            if tenant.ousted:
                raise StartOver
        self._head = tenant

    def _step_out(self, tenant: Tenant) -> None:
        if tenant in self._queue:
            self._queue.remove(tenant)
        if self._head is tenant:
            self._head = None
        self.lock.notify()

    def _wait(self) -> None:
        checkpoint()
        self.lock.wait(_POLL_SECONDS)

    def _loading_kin(self, tenant: Tenant) -> list[Tenant]:
        return [other for other in self.kin(tenant) if other.loading]

    def _may_lead(self, tenant: Tenant) -> bool:
        if tenant.after_loads:
            return {*self._opening, *(other.thread for other in self.tenants if other.loading)} <= {tenant.thread}
        return not self._loading_kin(tenant)

    def _is_stuck(self, other: Tenant) -> bool:
        """Whether its call has led to another session's, by a callback, and that one waits."""
        return other.callee in self._queue and other.offer is None and other.inside

    def _stays(self, other: Tenant) -> bool:
        now = time.monotonic()
        if now >= other.stays_until or other.thread == threading.get_ident() or other.offer is not None:
            return False
        if other.inside:
            other.used = now
        return now < other.used + PAUSE_SECONDS

    def _is_busy(self, other: Tenant) -> bool:
        """If not, it will not begin a call without coming through the queue."""
        if self._stays(other):
            return True
        other.flagged = True
        return other.offer is None and other.inside

    def _take(self, tenant: Tenant, nbytes: int) -> bool:
        """From the least recently used first, and last from those in the queue. Failing that, it waits for a call to
        end. False if neither is left to do."""
        before, willing, busy = self.governor.charged(), set(), []
        for other in sorted(self.tenants, key=lambda each: (each.offer is not None, each.used)):
            if other is tenant or not other.gives_way or other.offer is Offer.NOTHING:
                continue
            if not self._is_busy(other):
                willing.add(other)
                other.evict(nbytes - (before - self.governor.charged()), willing)
                if before - self.governor.charged() >= nbytes:
                    break
            elif not self._is_stuck(other):
                busy.append(other)
        if self.governor.charged() < before:
            return True
        while busy and all(each in self.tenants and self._is_busy(each) and not self._is_stuck(each) for each in busy):
            self._wait()
        return bool(busy)


landlord_for = one_per_device(Landlord)
