"""The bytes of a session's weights: in heaps, in pinned copies, and on their way between those and the files."""

import functools
import time
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from typing import NamedTuple

from cudaep import watch
from cudaep.device.interface import Device, Event, Stream, one_per_device
from cudaep.errors import OutOfMemoryError, insisting
from cudaep.kernels.clock import RUN_BYTES
from cudaep.memory.governor import Role, Tier
from cudaep.memory.host import host_memory, pinning_limit
from cudaep.memory.landlord import STAY_SECONDS_PER_BYTE
from cudaep.memory.tenant import Tenant
from cudaep.options import Options
from cudaep.plan.weights import Weight
from cudaep.residency import heaps
from cudaep.residency.copies import Copies
from cudaep.residency.heaps import Block, Heap, Heaps, Ring, Wanted
from cudaep.residency.loader import Loader
from cudaep.residency.placement import PINNED, Place, Placement
from cudaep.residency.rooms import Room, in_file_order
from cudaep.residency.uses import Use, aligned

STAGES = 8  # of a refill, and of the run that follows it


class Refill(NamedTuple):
    """Copies on their way to the heaps. A weight has arrived when the event of its stage, or else the first, passes."""

    events: Sequence[Event]
    stages: dict[Weight, int]


@one_per_device
def _refill_stream(device: Device) -> Stream:
    """One for all, so that an event there follows whatever other sessions have sent to the heaps that they share."""
    return device.stream()


def ring_of(placement: Placement) -> Ring:
    return Ring(RUN_BYTES + placement.ring_bytes)


def _blocks(placement: Placement) -> list[Block]:
    return [*placement.weights(Place.KEEP), *[ring_of(placement)] * bool(placement.ring_bytes)]


class Store:
    """The files remain the source of truth, so whatever is dropped or left unfinished is simply loaded again."""

    def __init__(self, device: Device, tenant: Tenant, stream: Stream, loader: Loader, options: Options) -> None:
        self._device, self._tenant, self._stream, self._loader, self._options = device, tenant, stream, loader, options
        self.heaps = Heaps(device, tenant, options.allocator, stream)
        self.copies = Copies(device)
        self.refill: Refill | None = None  # until all of it has arrived, or `stream` has been told to wait for that
        self.htod_bytes = self.evicted_bytes = 0
        self._kept: dict[Weight, None] = {}
        self._tables: set[Weight] = set()  # they come last, since lookups can read their copies meanwhile
        self._events: list[Event] = []
        self._has_loaded = False

    @functools.cached_property
    def host_limit(self) -> int:
        return pinning_limit(self._options)

    @property
    def absent_bytes(self) -> int:
        """Of the kept weights."""
        return sum(weight.nbytes for weight in self._kept if not self.heaps.holds(weight))

    def wanted(self, placement: Placement, shares: bool) -> Wanted:
        in_place = self.heaps.unit == self._device.granule
        offered = [heap for kin in self._kin() for heap in kin.heaps.heaps if heap.arena.grows_in_place == in_place]
        blocks = _blocks(placement)
        if self._is_landing(placement):
            blocks = [*in_file_order(placement.weights(Place.KEEP), heaps.HEAP_BYTES)]
        return Wanted(blocks, set(placement.weights(*PINNED, Place.DISK)), offered if shares else None)

    def addresses(self, placement: Placement) -> dict[Block, int]:
        """Where runs read each weight from, and the ring."""
        found = {block: self.heaps.address(block) for block in _blocks(placement)}
        found.update((weight, self.copies.of[weight].address) for weight in placement.weights(*PINNED))
        return found

    def wait(self) -> None:
        """For all that reads or writes the weights."""
        if self.refill:
            self.refill.events[-1].wait()
            self.refill = None
        self._stream.wait()

    def arrange(self, placement: Placement, shares: bool) -> None:
        """As the head of the queue. `fill` follows."""
        self.wait()
        for refill in filter(None, (kin.refill for kin in self._kin())):
            refill.events[-1].wait()
        pinned, copies = placement.weights(*PINNED), self.copies
        if copies.nbytes_with(pinned) > self.host_limit:
            copies.close()
        copies.borrow(pinned, (kin.copies for kin in self._kin()), self.host_limit)
        self._download(list(filter(self.heaps.holds, copies.missing(pinned))))
        self.evicted_bytes += sum(w.nbytes for w in self._kept if placement.places.get(w) is not Place.KEEP)
        self._kept = dict.fromkeys(placement.weights(Place.KEEP))
        self.heaps.arrange(self.wanted(placement, shares))
        # Plain memory, which serves where no more addresses can be reserved, has no address until it is backed.
        if not (self._is_landing(placement) and all(heap.arena.grows_in_place for heap in self.heaps.heaps)):
            self.heaps.restore()

    def fill(self, placement: Placement, uses: Sequence[Use]) -> None:
        """Gives every weight its contents. Those that have pinned copies are still on their way, in order of use."""
        homes, copies = self.heaps.homes, self.copies
        whole = dict.fromkeys(use.weight for use in uses if not use.looked_up)
        self._tables = {use.weight for use in uses if use.looked_up and use.weight not in whole}
        empty = [w for w in (*whole, *self._tables) if w in self._kept and not self.heaps.holds(w)]
        self._upload([weight for weight in empty if weight in copies.of])
        unread = {weight: self.heaps.address(weight) for weight in copies.missing(empty)}
        self._loader.prove(placement.weights(Place.DISK))
        unpinned = copies.missing(placement.weights(*PINNED))
        if unread or unpinned or (placement.places and not self._has_loaded):  # the first also reports progress
            rooms = [self._room(heap) for heap in self.heaps.heaps if heap.lacking]
            with copies.adding(unpinned) as added:
                pinned = {weight: copy.device_address for weight, copy in added.items()}
                self._loader.load(unread, pinned, rooms=rooms)
            self._has_loaded = True
        for weight in unread:
            homes[weight].filled.add(weight)
            self.htod_bytes += weight.nbytes
        self._tenant.stays_until = time.monotonic() + STAY_SECONDS_PER_BYTE * sum(weight.nbytes for weight in empty)

    def lead(self) -> Heap | None:
        """An evicted heap to refill first, where there are enough for the run to start behind it all the same."""
        evicted = [heap for heap in self.heaps.heaps if heap.lacking]
        urgent = (
            heap for heap in evicted if 2 * sum(w.nbytes for w in self._tables if w in heap.offsets) < heap.nbytes
        )
        return next(urgent, None) if len(evicted) > 2 else None

    def send_ahead(self, heap: Heap) -> None:
        self.heaps.back(heap)
        own = [w for w in heap.past(0) if w in self._kept and w in self.copies.of and self.heaps.homes[w] is heap]
        self._upload([weight for weight in own if weight not in heap.filled and weight not in self._tables])

    def evict(self, nbytes: int, willing: Set[Tenant]) -> None:
        self.heaps.evict(nbytes, willing, self._save_for_all)

    def retreat(self) -> None:
        self.wait()
        self.heaps.retreat()

    @insisting
    def close(self) -> None:
        self.wait()
        self._kept = {}
        self.heaps.close()
        self.copies.close()
        while self._events:
            self._events.pop().close()

    def _is_landing(self, placement: Placement) -> bool:
        """The loader then backs heaps one by one, as it frees the memory of its head start."""
        first = self._loader.has_head_start and not self._has_loaded and self.heaps.unit == self._device.granule
        return first and not self._kin() and placement.keeps_all

    def _room(self, heap: Heap) -> Room:
        def back() -> None:
            press = self._tenant.account.press
            assert press is not None
            with press(Role.WEIGHTS, heap.lacking):
                self.heaps.back(heap)

        return Room(range(heap.arena.address, heap.arena.address + heap.nbytes), back)

    def _kin(self) -> list["Store"]:
        return _stores(self._tenant.landlord.kin(self._tenant))

    def _save_for_all(self, heap: Heap, left: int) -> None:
        owners = _stores(heap.owners)
        for store in owners:
            store.wait()
        for store in owners:
            own = [block for block in heap.past(left) if block in store._kept and store.heaps.homes.get(block) is heap]
            store.evicted_bytes += sum(weight.nbytes for weight in own if weight in heap.filled)
            store._save(own)

    def _save(self, weights: list[Weight]) -> None:
        """As far as the host has room. By default all sessions together pin half of what it would have without them."""
        self.copies.borrow(weights, (kin.copies for kin in self._kin()), self.host_limit)
        missing = list(filter(self.heaps.holds, self.copies.missing(weights)))
        room = self.host_limit - self.copies.nbytes
        if missing and self._options.host_memory_limit is None:
            room = min(room, (host_memory()[0] - self._tenant.account.governor.held(Tier.PINNED)) // 2)
        saved = []
        for weight in missing:
            if aligned(weight.nbytes) <= room:
                room -= aligned(weight.nbytes)
                saved.append(weight)
        with suppress(OutOfMemoryError):
            self._download(saved)

    def _download(self, weights: list[Weight]) -> None:
        if not weights:
            return
        with watch.span("host", "save weights", sum(w.nbytes for w in weights)), self.copies.adding(weights) as copies:
            try:
                for weight, copy in copies.items():
                    self._stream.download(copy.address, self.heaps.address(weight), weight.nbytes)
            finally:
                self._stream.wait()

    def _upload(self, weights: list[Weight]) -> None:
        if not weights and not self.heaps.shared_bytes:
            return
        while len(self._events) < STAGES + 2:
            self._events.append(self._device.event())
        stream, homes = _refill_stream(self._device), self.heaps.homes
        total = sum(weight.nbytes for weight in weights if weight not in self._tables)
        stages: dict[Weight, int] = {}
        self.refill = Refill(self._events, stages)
        recorded = sent = 0
        try:
            for weight in weights:
                stages[weight] = 1 + (STAGES if weight in self._tables else sent * STAGES // (total + 1))
                for event in self._events[recorded : stages[weight]]:
                    stream.record(event)
                recorded = stages[weight]
                stream.upload(self.heaps.address(weight), self.copies.of[weight].address, weight.nbytes)
                homes[weight].filled.add(weight)
                sent += weight.nbytes
            for event in self._events[recorded:]:
                stream.record(event)
        except BaseException:
            stream.wait()
            raise
        finally:
            self.htod_bytes += sent


def _stores(tenants: Iterable[Tenant]) -> list[Store]:
    return [tenant.weights for tenant in tenants if isinstance(tenant.weights, Store)]
