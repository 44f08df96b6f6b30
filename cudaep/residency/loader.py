"""Brings a session's weights to their addresses, in the way that its options ask for."""

import time
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from itertools import chain
from types import MappingProxyType

from cudaep import watch
from cudaep.cancellation import cancellable
from cudaep.device.interface import Device, one_per_device
from cudaep.errors import CancelledError, Error
from cudaep.graph.model import Model, Stored
from cudaep.kernels.packing import Packed
from cudaep.memory.governor import Account, Tier, governor_for
from cudaep.memory.landlord import landlord_for
from cudaep.options import Options
from cudaep.plan.collector import rarely_collecting
from cudaep.plan.weights import Weight
from cudaep.residency.boxes import boxes_of, is_padded
from cudaep.residency.landing import FIRST_BYTES, Landing, RoomLoad, worth_landing
from cudaep.residency.ordinary import load_ordinarily
from cudaep.residency.packer import Packer
from cudaep.residency.progress import Reporter
from cudaep.residency.rooms import Room, in_groups
from cudaep.residency.staging import Batch, PoolOverflow, Staging
from cudaep.residency.transfer import RING_BYTES, Transfer
from cudaep.residency.uses import Use
from cudaep.units import spelled

_planning: ContextVar["Loader | None"] = ContextVar("planning", default=None)


def _give_way() -> None:
    if (loader := _planning.get()) is not None:
        loader._stop()


@one_per_device
def _yield_to_needs(device: Device) -> None:
    """A head start only saves time, so it ends when its own thread finds the device full."""
    governor_for(device).register_cache(Tier.DEVICE, _give_way)


def _by_room(
    rooms: Sequence[Room], raw: list[Batch], padded: list[Batch], packed: Mapping[Packed, int]
) -> list[RoomLoad]:
    """The last is for addresses that have their memory."""
    loads = [*(RoomLoad(room.back) for room in rooms), RoomLoad(lambda: None)]

    def load_at(address: int) -> RoomLoad:
        return loads[next((index for index, room in enumerate(rooms) if address in room.addresses), -1)]

    for batch in raw:
        load_at(batch.address).boxes.extend(batch.boxes)
    for batch in padded:
        load_at(batch.address).padded.append(batch)
    for weight, address in packed.items():
        load_at(address).packed.append(weight)
    return loads


class Loader:
    """`cancel` and `progress` hold until the model is open and its weights have loaded for the first time."""

    def __init__(self, device: Device, account: Account, options: Options) -> None:
        self.ring_bytes = RING_BYTES
        self._fallback_reasons: Counter[str] = Counter()
        self._loaded_bytes = self._direct_bytes = 0
        self._seconds = 0.0
        self._device, self._account, self._options = device, account, options
        self._opening = self._has_loaded = False
        self._head_start: tuple[Transfer, Landing, float] | None = None
        self._unlanded: list[Stored] = []
        self._undo, self._while_planning = ExitStack(), ExitStack()
        self.packer: Packer | None = None
        self._proven: set[Weight] = set()
        self._larger: dict[Weight, Weight] = {}

    @contextmanager
    def opening(self, tensors: Iterable[Stored]) -> Iterator[None]:
        """Around the planning that leads to the first `load`. A large model's first `tensors` are read meanwhile."""
        landlord = landlord_for(self._device)
        with landlord.opening():
            self._opening = True
            try:
                if self._options.weight_load != "off" and self._account.limit is None:
                    landed = worth_landing(tensors, self._device.memory_info()[0])
                    # Where another session has the file open, its weights are shared, and not read.
                    if landlord.families().isdisjoint(tensor.source for tensor in landed):
                        self._start(landed)
                _planning.set(self)
                with self._while_planning:
                    self._while_planning.enter_context(rarely_collecting())
                    yield
            finally:
                _planning.set(None)
                self._opening = False
                self._stop()

    @property
    def has_head_start(self) -> bool:
        return self._head_start is not None

    def packing(self, model: Model) -> Packer:
        """The pass for the model's plans that chooses which weights are packed."""
        free = self._device.memory_info()[0] + self._account.held(Tier.DEVICE)
        self.packer = Packer(model, self._options.weight_compression, min(free, self._account.limit or free))
        return self.packer

    def settle(self, uses: tuple[Use, ...], admit: Callable[[tuple[Use, ...]], None]) -> tuple[Use, ...]:
        """Returns the uses as `admit` took them: a packed weight that overflowed gives way to a larger one."""
        while True:
            if self._larger:
                larger = [self._larger.get(use.weight) for use in uses]
                uses = tuple(
                    use._replace(weight=new, span=range(new.nbytes)) if new else use
                    for use, new in zip(uses, larger, strict=True)
                )
            try:
                admit(uses)
                return uses
            except PoolOverflow as overflow:
                if overflow.larger.keys().isdisjoint(use.weight for use in uses):
                    raise
                self._larger |= overflow.larger

    def prove(self, weights: Iterable[Weight]) -> None:
        """Raise `PoolOverflow` now if loading these later would."""
        if unproven := [weight for weight in weights if isinstance(weight, Packed) and weight not in self._proven]:
            self.load(dict.fromkeys(unproven, 0))

    def load(
        self,
        addresses: Mapping[Weight, int],
        pinned: Mapping[Weight, int] = MappingProxyType({}),
        in_run: bool = False,
        rooms: Sequence[Room] = (),
    ) -> int:
        """Fill the memory at each weight's address, and return how many bytes that took from the model.

        `pinned` has the device's addresses of pinned host memory. Whether this returns or raises, the device has
        finished with all that memory. `in_run` says that no device memory may be leased. Addresses in `rooms`
        get their memory as late as can be.
        """
        _planning.set(None)
        targets = [(weight, at, own is pinned) for own in (addresses, pinned) for weight, at in own.items()]
        packed = {weight: at for weight, at, _ in targets if isinstance(weight, Packed)}
        raw = {Batch(at, w.nbytes, boxes_of(w, at, own)): w for w, at, own in targets if not isinstance(w, Packed)}
        total = sum(box.nbytes for batch in raw for box in batch.boxes) + sum(weight.dense_bytes for weight in packed)
        first = self._opening or not self._has_loaded
        started = self._head_start[2] if self._head_start else time.perf_counter()
        reporter = Reporter(first and self._options.progress)

        def report(done: int) -> None:
            reporter.report(min(done, total), total)

        with (
            watch.span("disk", "load weights", total),
            cancellable(self._options.cancel if first else None),
            closing(reporter),
        ):
            accelerated = self._options.weight_load != "off"
            try:
                if accelerated:
                    with self._staging(packed, in_run) as staging:
                        padded = [batch for batch, weight in raw.items() if is_padded(weight)]
                        self._transfer(list(raw), padded, staging, rooms, total, report)
            except Error as error:
                final = isinstance(error, CancelledError | PoolOverflow)
                if final or reporter.failed or self._options.weight_load == "required":
                    raise
                accelerated = False
                self._fallback_reasons[str(error)] += 1
                watch.log.warning("loading weights ordinarily, since the loader failed: %s", str(error))
            if not accelerated:
                self._stop()
                for room in rooms:
                    room.back()
                with self._staging(packed, in_run) as staging:
                    load_ordinarily(self._device, chain(raw, staging.batches(packed) if staging else ()), report)
            report(total)
        self._proven.update(packed)
        self._has_loaded = True
        self._loaded_bytes += total
        self._seconds += time.perf_counter() - started
        return total

    def counts(self) -> dict[str, int]:
        """By the names of the metrics."""
        return {
            "loaded_bytes": self._loaded_bytes,
            "direct_read_bytes": self._direct_bytes,
            "load_microseconds": round(self._seconds * 1e6),
            "load_fallbacks": self._fallback_reasons.total(),
        }

    def explain(self) -> list[str]:
        way = "ordinarily, since weight_load='off'" if self._options.weight_load == "off" else "through pinned memory"
        return [
            f"Loading: {spelled(self._loaded_bytes)} in {self._seconds:.3f} s, {way}. "
            f"{spelled(self._direct_bytes)} were read past the page cache.",
            *(f"Loaded ordinarily instead: {reason}" for reason in self._fallback_reasons),
        ]

    def _start(self, tensors: list[Stored]) -> None:
        if not tensors:
            return
        started = time.perf_counter()
        _yield_to_needs(self._device)
        first = next(in_groups(tensors, FIRST_BYTES))
        with self._trying_head_start():
            landing = self._undo.enter_context(closing(Landing(self._device, self._account)))
            transfer = self._open_transfer(sum(tensor.nbytes for tensor in tensors), spare_cores=True)
            landing.begin(transfer, first)
            self._head_start, self._unlanded = (transfer, landing, started), tensors[len(first) :]

    def read_on(self) -> None:
        """Planning is about to take long, so the head start goes on to all of its tensors."""
        tensors, self._unlanded = self._unlanded, []
        if self._head_start:
            transfer, landing, _ = self._head_start
            with self._trying_head_start():
                landing.begin(transfer, tensors)

    @contextmanager
    def _trying_head_start(self) -> Iterator[None]:
        planning = _planning.set(None)  # it does not give way to itself
        try:
            yield
        except CancelledError:
            raise
        except Error:
            self._stop()  # only time is lost: if the cause lasts, `load` meets it again
        finally:
            _planning.reset(planning)

    def _open_transfer(self, nbytes: int, spare_cores: bool = False) -> Transfer:
        return self._undo.enter_context(closing(Transfer(self._device, nbytes, self.ring_bytes, spare_cores)))

    def _stop(self) -> None:
        self._head_start = None
        self._undo.close()

    @contextmanager
    def _staging(self, packed: Mapping[Packed, int], in_run: bool) -> Iterator[Staging | None]:
        if not packed:
            yield None
            return
        room = 0 if in_run else self._device.memory_info()[0] // 2
        if (spare := self._account.spare()) is not None:
            room = min(room, spare)
        areas = 2 if self._head_start else 1
        with closing(Staging(self._device, self._account, packed, areas, room, self.ring_bytes // 4)) as staging:
            yield staging
            staging.check()

    def _transfer(
        self,
        raw: list[Batch],
        padded: list[Batch],
        staging: Staging | None,
        rooms: Sequence[Room],
        total: int,
        report: Callable[[int], None],
    ) -> None:
        try:
            transfer = self._head_start[0] if self._head_start else self._open_transfer(total)
            if self._head_start:
                loads = _by_room(rooms, raw, padded, staging.targets if staging else {})
                self._head_start[1].complete(transfer, loads, staging, report)
            else:
                for room in rooms:
                    room.back()
                for batch in padded:
                    transfer.stream.zero(batch.address, batch.nbytes)
                transfer.submit(box for batch in raw for box in batch.boxes)
                for batch in staging.batches(staging.targets) if staging else ():
                    transfer.submit(batch.boxes, batch.packs)
            self._while_planning.close()  # the collection that is due runs while the last bytes arrive
            transfer.finish(report)
            self._direct_bytes += transfer.direct_bytes
        finally:
            self._stop()
