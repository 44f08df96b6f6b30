"""When a session's weights move: for a new plan, for other needs, and back again. The budget says where to."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager

from cudaep.device.interface import Device, Stream
from cudaep.graph.files import File
from cudaep.memory.governor import Account, Role, Tier
from cudaep.memory.landlord import landlord_for
from cudaep.memory.tenant import Offer
from cudaep.options import Options
from cudaep.residency.budget import Budget, Choice, Runs
from cudaep.residency.heaps import Block
from cudaep.residency.loader import Loader
from cudaep.residency.placement import PINNED, Demand, Place, Placement
from cudaep.residency.stopwatch import Stopwatch
from cudaep.residency.store import Store, ring_of
from cudaep.residency.uses import Use
from cudaep.units import spelled


def _main_file(uses: Sequence[Use]) -> File | None:
    pieces = (piece.stored for use in uses for piece in use.weight.pieces)
    sized = ((stored.nbytes, stored.source) for stored in pieces if isinstance(stored.source, File))
    return max(sized, key=lambda pair: pair[0], default=(0, None))[1]


class Holder:
    """Only `stream` reads the weights, and one thread at a time uses the holder.

    Any lease on the account may move weights. `epoch` then changes, and whatever holds their addresses is stale.
    Other sessions may evict the weights between calls, and while a lease waits. That leaves the addresses alone, and
    `wake`, or the lease, starts a refill, which a `Binding`'s program follows.
    """

    def __init__(self, device: Device, account: Account, stream: Stream, loader: Loader, options: Options) -> None:
        self.device, self.account, self._stream, self._options = device, account, stream, options
        self.loader = loader
        self.epoch = self.moves = self.refills = 0
        self.placement = Placement({})
        self.paging = False  # whether any weight is not kept
        self._chosen = Choice(self.placement, {})
        self._coming: Choice | None = None  # whose memory is in place, and is still to be filled
        self._addresses: dict[Block, int] = {}
        self._runs: Runs = {}
        self._nominal = 0  # what the first plan was admitted beside
        self.stopwatch = Stopwatch(device)
        self._sound = False  # whether the memory is as `placement` says. A move that failed leaves it otherwise
        self._warned = False
        self._landlord = landlord_for(device)
        self.tenant = self._landlord.admit(account, evictable=options.paging)
        self.tenant.weights = self.store = Store(device, self.tenant, stream, loader, options)
        self._budget = Budget(device, self.tenant, self.store, options)
        account.press = self._press
        if options.paging:
            account.reclaim = self._give_up

    @property
    def demand(self) -> Demand:
        return Demand(list(self._runs), self._chosen.room, self.store.host_limit)

    @property
    def clock(self) -> int:
        """RUN_BYTES of device memory, which the ring follows."""
        return self._addresses.get(ring_of(self.placement), 0)

    def address(self, use: Use) -> int:
        """Of a weight that is read where it lives."""
        if self.placement.places[use.weight] is Place.KEEP:
            return self._addresses[use.weight]
        return self.store.copies.of[use.weight].device_address

    def rebind(self) -> None:
        """Has everything bound and captured again."""
        self.epoch += 1

    def admit(self, uses: tuple[Use, ...], reserve: int = 0, advised: int = 0) -> None:
        """Make a plan's weights ready, and leave room for `reserve` more bytes.

        A refusal changes nothing, and names a limit with room for `advised` bytes if that is more.
        """
        runs = {**self._runs, uses: None}
        if not self._runs:
            self._nominal = reserve
        if not (self._sound and self._serves(uses)):
            self.tenant.family = self.tenant.family or _main_file(uses)
            with self._turn(Offer.WEIGHTS):
                wished, most, _ = self._budget.bounds(reserve)
                if self._runs:
                    wished = max(wished, min(most, self._chosen.footprint + self._budget.slack))
                self._place(self._budget.within(runs, wished, most, max(reserve, advised)))
        self._runs = runs

    def would_take_back(self, freed: int) -> bool:
        """Whether, with so many more bytes, a move would be worth its while."""
        with self._landlord.lock():
            room, before = self._budget.bounds(-freed).wished, self._chosen.room
            return room > before and (
                room >= before + 2 * self._budget.margin or self._budget.keeps_all(self.placement.places, room)
            )

    def take_back(self) -> None:
        with self._turn(Offer.WEIGHTS):
            self._place(self._roomier())

    def wake(self) -> None:
        """Before a call, if the tenant is flagged. What is missing is on its way when this returns."""
        with self._turn(Offer.ALL):
            choice = self._refitted()
            # Unmapping and mapping take a tenth as long as the copies, so the first copies go ahead of the rest.
            lead = self.store.lead() if self._is_in_place(choice) else None
            if lead and not self._landlord.make_room(self.tenant, lambda: lead.lacking):
                self.store.send_ahead(lead)
            self._place(choice)

    def sleep(self) -> None:
        self._landlord.put_to_sleep(self.tenant)
        self.account.governor.empty_caches(Tier.DEVICE)

    def set_limit(self, limit: int | None) -> None:
        """Between calls. A sleeping session follows it when it wakes. A refusal leaves the old limit."""
        with self._turn(Offer.ALL):
            before, self.account.own_limit = self.account.own_limit, limit
            try:
                choice = self._refitted()
            except BaseException:
                self.account.own_limit = before
                raise
            if not self.account.asleep:
                self._place(choice)
        self.account.peak = self.account.charged()

    def close(self) -> None:
        self.account.reclaim = self.account.press = None
        with closing(self.stopwatch), self._landlord.lock():
            self.placement, self.paging, self._sound = Placement({}), False, False
            try:
                self.store.close()
            finally:
                self._landlord.dismiss(self.tenant)

    def _serves(self, uses: Sequence[Use]) -> bool:
        places = self.placement.places
        if not all(use.weight in places and (use.looked_up or places[use.weight] is not Place.MAP) for use in uses):
            return False
        return not self.paging or Demand([uses], 0, 0).least_ring(places) <= self.placement.ring_bytes

    def _roomier(self) -> Choice:
        room = self._budget.bounds().wished
        choice = self._budget.choose(
            self._runs, room if self._budget.keeps_all(self.placement.places, room) else room - self._budget.margin
        )
        return (choice if choice.footprint <= room else self._chosen)._replace(room=room)

    def _refitted(self) -> Choice:
        """Between calls. The limits, or the card's free memory, may not be what they were."""
        wished, most, _ = self._budget.bounds()
        if self._options.paging and self.store.heaps.lacking:
            most = min(most, wished + self._budget.slack)
        if self._chosen.footprint <= most:
            return self._roomier() if self.paging and self.would_take_back(0) else self._chosen
        for scratch in self.tenant.scratch:
            scratch.drop()
        reserve = max(self._nominal - self._budget.beside_weights, 0)
        wished, most, _ = self._budget.bounds(reserve)
        return self._budget.within(self._runs, wished, most, reserve)

    def _give_up(self, role: Role, nbytes: int) -> None:
        if self._runs and not (self._coming or self._landlord.is_head(self.tenant)):
            with self._turn(Offer.WEIGHTS):
                wished, most, _ = self._budget.bounds(nbytes)
                wished -= self._budget.step * (role is Role.KV)
                self._place(self._budget.within(self._runs, wished, most, nbytes, role))

    @contextmanager
    def _press(self, role: Role, nbytes: int) -> Iterator[None]:
        if self._landlord.is_head(self.tenant):
            yield
        elif self._coming or not self._runs:
            with self._landlord.turn(self.tenant, Offer.NOTHING):
                self._landlord.make_room(self.tenant, lambda: nbytes)
                yield
        else:
            with self._turn(Offer.WEIGHTS):
                self._place(self._chosen, role, nbytes)
                self._fill()  # now, so that the room is still there, and nothing fails once the lease is made
                yield

    @contextmanager
    def _turn(self, offer: Offer) -> Iterator[None]:
        """Memory changes hands within the landlord's turn. It is filled afterwards, so that others need not wait."""
        try:
            with self._landlord.turn(self.tenant, offer):
                yield
            self._fill()
        except BaseException:
            if self._coming or (self.tenant.flagged and offer is Offer.WEIGHTS):
                self._sound = False
                self.epoch += 1
                with self._landlord.lock():
                    self.store.retreat()
            raise
        finally:
            self._coming, self.tenant.loading = None, False

    def _is_in_place(self, choice: Choice) -> bool:
        old, new = self.placement, choice.placement
        same = old is new or (old.places, old.ring_bytes) == (new.places, new.ring_bytes)
        return self._sound and same and choice.footprint >= self._chosen.footprint

    def _place(self, choice: Choice, role: Role = Role.WEIGHTS, extra: int = 0) -> None:
        """Gets the memory for it, and room for `extra` bytes. If others cannot give that, fewer weights are kept."""
        store, tenant = self.store, self.tenant

        def needed() -> int:
            if self._is_in_place(choice):
                return store.heaps.lacking + tenant.lacking + extra
            return store.heaps.growth(store.wanted(choice.placement, choice.shares)) + tenant.lacking + extra

        while short := self._landlord.make_room(tenant, needed):
            most = choice.footprint - short
            wished = min(most, self._budget.bounds(extra).wished) - self._budget.step * (role is Role.KV)
            choice = self._budget.within({**self._runs, **choice.runs}, wished, most, extra, role if extra else None)
        if not self._is_in_place(choice):
            self._warn(choice.placement)
            self._coming, tenant.loading = choice, True
            store.arrange(choice.placement, choice.shares)
        elif tenant.flagged:
            self._chosen = self._coming = self._chosen._replace(room=choice.room)
            tenant.loading = True
            self.refills += store.heaps.lacking > 0
            store.heaps.restore()
        else:
            self._chosen = self._chosen._replace(room=choice.room)
        tenant.restore()
        tenant.flagged = self.account.asleep = False

    def _fill(self) -> None:
        if (choice := self._coming) is None:
            return
        old, new = self.placement, choice.placement
        if new.ring_bytes:
            self.stopwatch.start()
        self.store.fill(new, [use for run in {**choice.runs, **self._runs} for use in run])
        if choice is not self._chosen:
            self.store.wait()
        addresses = self.store.addresses(new)
        # Where weights were only added or refilled, graphs still hold.
        unmoved = self._addresses.items() <= addresses.items() and old.places.items() <= new.places.items()
        if not (self._sound and unmoved):
            self.epoch += 1
            self.moves += bool(old.places)
        self.placement, self.paging = new, not new.keeps_all
        self._chosen, self._addresses, self._sound = choice, addresses, True
        self._coming, self.tenant.loading = None, False

    def _warn(self, placement: Placement) -> None:
        """Paging under a limit is what the user asked for. Paging for want of free memory is a surprise."""
        absent = placement.nbytes(*PINNED, Place.DISK)
        if absent and self._options.placement is None and not self._warned and self._budget.bounds().by_card:
            self._warned = True
            warnings.warn(
                f"the model does not fit the free memory of {self.device.name}, so {spelled(absent)} of its weights "
                "stay on the host, and runs are slower. Set a memory_limit that fits to silence this, or pass "
                "paging=False to make it an error.",
                RuntimeWarning,
                stacklevel=2,
            )
