"""Decides, with a policy, where each of a session's weights lives, and when they move."""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import NamedTuple, TypeAlias

from cudaep.device.interface import Device, Stream
from cudaep.errors import OutOfMemoryError
from cudaep.graph.files import File
from cudaep.memory.governor import Account, Role, Tier, spelled
from cudaep.memory.tenants import Offer, landlord_for
from cudaep.options import Options
from cudaep.residency.heaps import Block
from cudaep.residency.loader import Loader
from cudaep.residency.placement import PINNED, Demand, Place, Placement, Policy, consult
from cudaep.residency.policy import by_bytes, keep_all
from cudaep.residency.stopwatch import Stopwatch
from cudaep.residency.store import Store, ring_of
from cudaep.residency.uses import Use

STEP_BYTES = 64 << 20  # a growing KV cache takes at least this from the weights, or a 64th of the limit
SLACK_UNITS = 8  # of the headroom, which a later plan's few constants may take
_A_RUN = "a run with its weights"

Runs: TypeAlias = dict[tuple[Use, ...], None]


class _Choice(NamedTuple):
    placement: Placement
    runs: Runs
    footprint: int = 0
    room: int = 0  # what it was chosen for
    shares: bool = True  # heaps with other sessions


class _Bounds(NamedTuple):
    """For weights and ring, once other sessions have given what they can."""

    wished: int
    most: int
    by_card: bool  # and not by a limit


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
        self._policy: Policy = (options.placement or by_bytes) if options.paging else keep_all
        self._chosen = _Choice(self.placement, {})
        self._coming: _Choice | None = None  # whose memory is in place, and is still to be filled
        self._addresses: dict[Block, int] = {}
        self._runs: Runs = {}
        self._nominal = 0  # what the first plan was admitted beside
        self._capacity = device.memory_info()[1]
        self.stopwatch = Stopwatch(device)
        self.totals = self.stopwatch.totals
        self._sound = self._warned = False
        self._landlord = landlord_for(device)
        self.tenant = self._landlord.admit(account, evictable=options.paging)
        self.tenant.weights = self.store = Store(device, self.tenant, stream, loader, options)
        self.copies = self.store.copies
        account.press = self._press
        if options.paging:
            account.reclaim = self._give_up

    @property
    def demand(self) -> Demand:
        return Demand(list(self._runs), self._chosen.room, self.store.host_limit)

    @property
    def htod_bytes(self) -> int:
        return self.store.htod_bytes

    @property
    def evicted_bytes(self) -> int:
        return self.store.evicted_bytes

    @property
    def clock(self) -> int:
        """RUN_BYTES of device memory, which the ring follows."""
        return self._addresses.get(ring_of(self.placement), 0)

    def address(self, use: Use) -> int:
        """Of a weight that is read where it lives."""
        if self.placement.places[use.weight] is Place.KEEP:
            return self._addresses[use.weight]
        return self.copies.of[use.weight].device_address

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
                wished, most, _ = self._bounds(reserve)
                if self._runs:
                    wished = max(wished, min(most, self._chosen.footprint + self._slack))
                self._place(self._within(runs, wished, most, max(reserve, advised), _A_RUN))
        self._runs = runs

    def would_take_back(self, freed: int) -> bool:
        """Whether, with so many more bytes, a move would be worth its while."""
        with self._landlord.lock():
            room, before = self._bounds(-freed).wished, self._chosen.room
            return room > before and (room >= before + 2 * self._margin or self._all_fit(room))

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

    @property
    def _step(self) -> int:
        return min(STEP_BYTES, (self.account.limit or self._capacity) // 64)

    @property
    def _slack(self) -> int:
        return SLACK_UNITS * self.store.heaps.unit

    @property
    def _margin(self) -> int:
        """What the weights leave alone, where the room keeps changing by a little."""
        return self._step if self.account.limit is None or self.account.held(Tier.DEVICE, Role.KV) else 0

    @property
    def _others(self) -> int:
        """The loader's own memory does not count, since it is gone before anything else is leased."""
        held = self.account.held
        return held(Tier.DEVICE, Role.ACTIVATIONS) + held(Tier.DEVICE, Role.KV) + self.tenant.lacking

    def _bounds(self, reserve: int) -> _Bounds:
        governor, taken = self.account.governor, self._others + reserve
        fixed = self._landlord.fixed_bytes(self.tenant)
        card = self.device.memory_info()[0] + governor.charged() - fixed - taken
        wished = card - self._landlord.headroom(self._capacity)
        limits = self.account.own_limit, governor.limit and governor.limit - fixed
        most = min([card, *(limit - taken for limit in limits if limit is not None)])
        return _Bounds(min(wished, most), most, wished < most)

    def _all_fit(self, room: int) -> bool:
        return self._measured(Placement(dict.fromkeys(self.placement.places, Place.KEEP)), {}, room).footprint <= room

    def _serves(self, uses: Sequence[Use]) -> bool:
        places = self.placement.places
        if not all(use.weight in places and (use.looked_up or places[use.weight] is not Place.MAP) for use in uses):
            return False
        return not self.paging or Demand([uses], 0, 0).least_ring(places) <= self.placement.ring_bytes

    def _measured(self, placement: Placement, runs: Runs, room: int) -> _Choice:
        """Heaps are shared, unless only heaps of its own would fit."""
        shared, own = (
            _Choice(placement, runs, self.store.heaps.footprint(self.store.wanted(placement, shares)), room, shares)
            for shares in (True, False)
        )
        return shared if shared.footprint <= max(room, own.footprint) else own

    def _choose(self, runs: Runs, room: int, reserve: int = 0) -> _Choice:
        """The policy counts plain bytes, so it is asked again where rounding heaps up takes more than `room`."""
        budget = usable = max(room - room % self.store.heaps.unit, 0)
        scratch, growing = self.account.held(Tier.DEVICE, Role.ACTIVATIONS) + reserve, bool(self.tenant.caches)
        while True:
            placement = consult(self._policy, Demand(list(runs), budget, self.store.host_limit, scratch, growing))
            choice = self._measured(placement, runs, room)
            if choice.footprint <= usable or placement.device_bytes > budget or not budget:
                return choice
            budget = max(placement.device_bytes - (choice.footprint - usable), 0)

    def _within(self, runs: Runs, wished: int, most: int, reserve: int, what: str) -> _Choice:
        choice = self._choose(runs, wished, reserve)
        if choice.footprint > wished or len(choice.placement.weights(Place.KEEP)) < len(choice.placement.places):
            before = self._bounds(0)
            self.account.governor.empty_caches(Tier.DEVICE)
            after = self._bounds(0)
            if after.wished > before.wished:
                choice = self._choose(runs, wished + after.wished - before.wished, reserve)
            most += after.most - before.most
        if choice.footprint > most:
            raise self._refusal(choice.footprint, reserve, what)
        return choice

    def _roomier(self) -> _Choice:
        room = self._bounds(0).wished
        choice = self._choose(self._runs, room if self._all_fit(room) else room - self._margin)
        return (choice if choice.footprint <= room else self._chosen)._replace(room=room)

    def _refitted(self) -> _Choice:
        """Between calls. The limits, or the card's free memory, may not be what they were."""
        wished, most, _ = self._bounds(0)
        if self._options.paging and self.store.heaps.lacking:
            most = min(most, wished + self._slack)
        if self._chosen.footprint <= most:
            return self._roomier() if self.paging and self.would_take_back(0) else self._chosen
        for scratch in self.tenant.scratch:
            scratch.drop()
        reserve = max(self._nominal - self._others, 0)
        wished, most, _ = self._bounds(reserve)
        return self._within(self._runs, wished, most, reserve, _A_RUN)

    def _give_up(self, role: Role, nbytes: int) -> None:
        if self._runs and not (self._coming or self._landlord.is_head(self.tenant)):
            with self._turn(Offer.WEIGHTS):
                wished, most, _ = self._bounds(nbytes)
                wished -= self._step * (role is Role.KV)
                self._place(self._within(self._runs, wished, most, nbytes, f"{spelled(nbytes)} more for {role.value}"))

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

    def _refusal(self, footprint: int, reserve: int, what: str) -> OutOfMemoryError:
        least, own, total = footprint + self._others + reserve, self.account.own_limit, self.account.governor.limit
        fixed = self._landlord.fixed_bytes(self.tenant)
        remedy = "use a smaller batch or model" if self._options.paging else "let the weights stream with paging=True"
        if own is not None and least > own:
            return OutOfMemoryError(
                f"{what} would pass the memory limit of {spelled(own)}. The smallest limit that works is "
                f"{least:,} bytes. Raise memory_limit, or {remedy}."
            )
        if total is not None and not (least + fixed <= total and self._bounds(0).by_card):
            return OutOfMemoryError(
                f"{what} would pass the process's memory limit of {spelled(total)}, of which other sessions cannot "
                f"give up {spelled(fixed)}. The smallest limit that works is {least + fixed:,} bytes. Raise it with "
                f"cudaep.set_memory_limit, close other sessions, or {remedy}."
            )
        return OutOfMemoryError(
            f"{self.device.name} has no room for {what}: running takes at least {spelled(least)} in all, and "
            f"{spelled(self.device.memory_info()[0])} are free. Close other sessions, drop results that are no "
            f"longer needed, or {remedy}."
        )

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

    def _is_in_place(self, choice: _Choice) -> bool:
        old, new = self.placement, choice.placement
        same = old is new or (old.places, old.ring_bytes) == (new.places, new.ring_bytes)
        return self._sound and same and choice.footprint >= self._chosen.footprint

    def _place(self, choice: _Choice, role: Role = Role.WEIGHTS, extra: int = 0) -> None:
        """Gets the memory for it, and room for `extra` bytes. If others cannot give that, fewer weights are kept."""
        store, tenant = self.store, self.tenant

        def needed() -> int:
            if self._is_in_place(choice):
                return store.heaps.lacking + tenant.lacking + extra
            return store.heaps.growth(store.wanted(choice.placement, choice.shares)) + tenant.lacking + extra

        while short := self._landlord.make_room(tenant, needed):
            most = choice.footprint - short
            wished = min(most, self._bounds(extra).wished) - self._step * (role is Role.KV)
            what = f"{spelled(extra)} more for {role.value}" if extra else _A_RUN
            choice = self._within({**self._runs, **choice.runs}, wished, most, extra, what)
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
        self.placement, self.paging = new, len(new.weights(Place.KEEP)) < len(new.places)
        self._chosen, self._addresses, self._sound = choice, addresses, True
        self._coming, self.tenant.loading = None, False

    def _warn(self, placement: Placement) -> None:
        """Paging under a limit is what the user asked for. Paging for want of free memory is a surprise."""
        absent = placement.nbytes(*PINNED, Place.DISK)
        if absent and self._options.placement is None and not self._warned and self._bounds(0).by_card:
            self._warned = True
            warnings.warn(
                f"the model does not fit the free memory of {self.device.name}, so {spelled(absent)} of its weights "
                "stay on the host, and runs are slower. Set a memory_limit that fits to silence this, or pass "
                "paging=False to make it an error.",
                RuntimeWarning,
                stacklevel=2,
            )
