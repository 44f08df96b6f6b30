"""Decides, with a policy, where each of a session's weights lives, and moves them there."""

import functools
import warnings
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from cudaep.device.interface import Device, Stream
from cudaep.errors import OutOfMemoryError
from cudaep.kernels.clock import RUN_BYTES, TOTAL
from cudaep.memory.governor import Account, Role, Tier, spelled
from cudaep.memory.host import host_memory
from cudaep.memory.pinned import PinnedBlock, pinned_pool
from cudaep.options import Options
from cudaep.residency.copies import Copies
from cudaep.residency.heaps import Block, Heaps, Ring
from cudaep.residency.loader import Loader
from cudaep.residency.placement import PINNED, Demand, Place, Placement, Policy, consult
from cudaep.residency.policy import by_bytes, keep_all
from cudaep.residency.uses import Use

HEADROOM_BYTES = 1 << 30  # of the card, and a sixteenth at most: for kernels, graphs and returned arrays
STEP_BYTES = 64 << 20  # a growing KV cache takes at least this from the weights, or a 64th of the limit

Runs: TypeAlias = dict[tuple[Use, ...], None]


class _Choice(NamedTuple):
    placement: Placement
    footprint: int
    room: int  # what it was chosen for


def _ring(placement: Placement) -> Ring:
    return Ring(RUN_BYTES + placement.ring_bytes)


def _blocks(placement: Placement) -> list[Block]:
    return [*placement.weights(Place.KEEP), *[_ring(placement)] * bool(placement.ring_bytes)]


class Holder:
    """Only `stream` reads the weights, and one thread at a time uses the holder.

    Any lease on the account may move weights. `epoch` then changes, and whatever holds their addresses is stale.
    The files remain the source of truth, so whatever a move drops or leaves unfinished is simply loaded again.
    """

    def __init__(self, device: Device, account: Account, stream: Stream, loader: Loader, options: Options) -> None:
        self._device, self._account, self._stream, self._options = device, account, stream, options
        self.loader = loader
        self.epoch = 0
        self.placement = Placement({})
        self.paging = False  # whether any weight is not kept
        self.htod_bytes = self.evicted_bytes = self.moves = 0
        self.copies = Copies(device)
        self._heaps = Heaps(device, account, options.allocator, stream)
        self._policy: Policy = (options.placement or by_bytes) if options.paging else keep_all
        self._runs: Runs = {}
        self._room = 0
        self._step = min(STEP_BYTES, (account.limit or device.memory_info()[1]) // 64)
        self._totals: PinnedBlock | None = None
        self._last_totals = 0, 0, 0
        self._sound, self._moving, self._warned = False, False, False
        if options.paging:
            account.reclaim = self._give_up

    @property
    def demand(self) -> Demand:
        return Demand(list(self._runs), self._room, self._host_limit)

    @property
    def clock(self) -> int:
        """RUN_BYTES of device memory, which the ring follows."""
        return self._heaps.addresses.get(_ring(self.placement), 0)

    @property
    def totals_address(self) -> int:
        return self._totals.device_address if self._totals else 0

    def totals(self) -> tuple[int, int, int]:
        """The clock's `TOTAL`, over the runs that have had all their weights."""
        nbytes, streaming, waited = self._totals.array.view(TOTAL).item() if self._totals else self._last_totals
        return nbytes, streaming, waited

    def address(self, use: Use) -> int:
        """Of a weight that is read where it lives."""
        if self.placement.places[use.weight] is Place.KEEP:
            return self._heaps.addresses[use.weight]
        return self.copies.of[use.weight].device_address

    def admit(self, uses: tuple[Use, ...], reserve: int = 0, advised: int = 0) -> None:
        """Make a plan's weights ready, and leave room for `reserve` more bytes.

        A refusal changes nothing, and names a limit with room for `advised` bytes if that is more.
        """
        runs = {**self._runs, uses: None}
        if not (self._sound and self._serves(uses)):
            wished, most = self._bounds(reserve)
            if self._runs:  # a later plan's few constants may eat into the headroom
                wished = max(wished, min(most, self._held + 8 * self._heaps.unit))
            choice = self._choose(runs, wished)
            if choice.footprint > wished or any(place is not Place.KEEP for place in choice.placement.places.values()):
                self._account.governor.empty_caches(Tier.DEVICE)
                again, most = self._bounds(reserve)
                choice = self._choose(runs, again) if again > wished else choice
            if choice.footprint > most:
                raise self._refusal(choice.footprint, max(reserve, advised), "a run with its weights")
            self._move(choice)
        self._runs = runs

    def would_take_back(self, freed: int) -> bool:
        """Whether, with so many more bytes, a move would be worth its while."""
        room = self._bounds(-freed)[0]
        return room > self._room and (room >= self._room + 2 * self._margin or self._all_fit(room))

    def take_back(self) -> None:
        room = self._bounds(0)[0]
        choice = self._choose(self._runs, room if self._all_fit(room) else room - self._margin)
        if choice.footprint <= room:
            self._move(choice)
        self._room = room

    def close(self) -> None:
        self._account.reclaim = None
        self._stream.wait()
        self.placement, self.paging, self._sound = Placement({}), False, False
        self._heaps.close()
        self.copies.close()
        if self._totals:
            self._last_totals = self.totals()
            self._totals.release()
            self._totals = None

    @functools.cached_property
    def _host_limit(self) -> int:
        free, total = host_memory()
        limit = self._options.host_limit_bytes(total)
        return free // 2 if limit is None else limit

    @property
    def _margin(self) -> int:
        """What the weights leave alone, where the room keeps changing by a little."""
        return self._step if self._account.limit is None or self._account.held(Tier.DEVICE, Role.KV) else 0

    @property
    def _held(self) -> int:
        return self._account.held(Tier.DEVICE, Role.WEIGHTS)

    @property
    def _others(self) -> int:
        """The loader's own memory does not count, since it is gone before anything else is leased."""
        return self._account.held(Tier.DEVICE) - self._held - self._account.held(Tier.DEVICE, Role.TRANSFERS)

    def _bounds(self, reserve: int) -> tuple[int, int]:
        """The bytes that weights and ring should have, and the most that they can."""
        free, total = self._device.memory_info()
        most = free + self._account.held(Tier.DEVICE) - self._others - reserve
        wished = most - min(HEADROOM_BYTES, total // 16)
        if self._account.limit is not None:
            most = min(most, self._account.limit - self._others - reserve)
        return min(wished, most), most

    def _all_fit(self, room: int) -> bool:
        return self._heaps.footprint(list(self.placement.places)) <= room

    def _serves(self, uses: Sequence[Use]) -> bool:
        places = self.placement.places
        if not all(use.weight in places and (use.looked_up or places[use.weight] is not Place.MAP) for use in uses):
            return False
        return not self.paging or Demand([uses], 0, 0).least_ring(places) <= self.placement.ring_bytes

    def _choose(self, runs: Runs, room: int) -> _Choice:
        """The policy counts plain bytes, so it is asked again where rounding heaps up takes more than `room`."""
        budget = usable = max(room - room % self._heaps.unit, 0)
        while True:
            placement = consult(self._policy, Demand(list(runs), budget, self._host_limit))
            footprint = self._heaps.footprint(_blocks(placement))
            if footprint <= usable or placement.device_bytes > budget or not budget:
                return _Choice(placement, footprint, room)
            budget = max(placement.device_bytes - (footprint - usable), 0)

    def _give_up(self, role: Role, nbytes: int) -> None:
        if self._moving or not self._runs:
            return
        wished, most = self._bounds(nbytes)
        choice = self._choose(self._runs, wished - self._step * (role is Role.KV))
        if choice.footprint > most:
            raise self._refusal(choice.footprint, nbytes, f"{spelled(nbytes)} more for {role.value}")
        self._move(choice)

    def _refusal(self, footprint: int, reserve: int, what: str) -> OutOfMemoryError:
        least, limit = footprint + self._others + reserve, self._account.limit
        remedy = "use a smaller batch or model" if self._options.paging else "let the weights stream with paging=True"
        if limit is not None and least > limit:
            return OutOfMemoryError(
                f"{what} would pass the memory limit of {spelled(limit)}. The smallest limit that works is "
                f"{least:,} bytes. Raise memory_limit, or {remedy}."
            )
        return OutOfMemoryError(
            f"{self._device.name} has no room for {what}: running takes at least {spelled(least)} in all, and "
            f"{spelled(self._device.memory_info()[0])} are free. Close other sessions, drop results that are no "
            f"longer needed, or {remedy}."
        )

    def _move(self, choice: _Choice) -> None:
        old, new = self.placement, choice.placement
        self._room = choice.room
        if self._sound and (old.places, old.ring_bytes) == (new.places, new.ring_bytes):
            return
        paging = len(new.weights(Place.KEEP)) < len(new.places)
        if paging:
            self._warn(new)
        addresses, copies, was_sound = self._heaps.addresses, dict(self.copies.of), self._sound
        self._sound, self._moving = False, True
        self.epoch += 1
        try:
            self._stream.wait()
            self._fill(new)
        finally:
            self._moving = False
        self.placement, self.paging, self._sound = new, paging, True
        self.evicted_bytes += sum(w.nbytes for w in old.weights(Place.KEEP) if new.places.get(w) is not Place.KEEP)
        unmoved = addresses.items() <= self._heaps.addresses.items() and copies.items() <= self.copies.of.items()
        if was_sound and unmoved and old.places.items() <= new.places.items():
            self.epoch -= 1  # weights were only added, so graphs still hold
        elif old.places:
            self.moves += 1

    def _fill(self, placement: Placement) -> None:
        heaps, stream = self._heaps, self._stream
        if placement.ring_bytes and not self._totals:
            self._totals = pinned_pool(self._device).take(TOTAL.itemsize)
            self._totals.array[:] = 0
        missing = self.copies.missing(placement.weights(*PINNED), self._host_limit)
        leaving, absent = [w for w in missing if w in heaps.filled], [w for w in missing if w not in heaps.filled]
        with self.copies.adding(leaving) as copies:
            try:
                for weight, copy in copies.items():
                    stream.download(copy.address, heaps.addresses[weight], weight.nbytes)
            finally:
                stream.wait()
        try:
            heaps.arrange(_blocks(placement))
            empty = {w: heaps.addresses[w] for w in placement.weights(Place.KEEP) if w not in heaps.filled}
            for weight in [weight for weight in empty if weight in self.copies.of]:
                stream.upload(empty.pop(weight), self.copies.of[weight].address, weight.nbytes)
                self.htod_bytes += weight.nbytes
            with self.copies.adding(absent) as copies:
                self.loader.load(empty, {weight: copy.device_address for weight, copy in copies.items()})
            self.htod_bytes += sum(weight.nbytes for weight in empty)
            stream.wait()
        except BaseException:
            stream.wait()
            heaps.arrange(list(heaps.filled))
            raise
        heaps.filled.update(placement.weights(Place.KEEP))

    def _warn(self, placement: Placement) -> None:
        """Paging under a limit is what the user asked for. Paging for want of free memory is a surprise."""
        limit = self._account.limit
        by_card = limit is None or self._bounds(0)[0] < limit - self._others
        if by_card and self._options.placement is None and not self._warned:
            self._warned = True
            warnings.warn(
                f"the model does not fit the free memory of {self._device.name}, so "
                f"{spelled(placement.nbytes(*PINNED, Place.DISK))} of its weights stay on the host, and runs are "
                "slower. Set a memory_limit that fits to silence this, or pass paging=False to make it an error.",
                RuntimeWarning,
                stacklevel=2,
            )
