"""A head start: a model's tensors come to the device as they lie in their files, while the model is being planned.

Where a weight goes, and in what layout, is known only after planning, which for a large model takes nearly as long
as reading it. What has landed by then is laid out from device memory, at many times the rate of the link.
"""

import bisect
from collections.abc import Callable, Container, Iterable
from contextlib import closing
from dataclasses import dataclass, field
from itertools import chain

from cudaep.cancellation import checkpoint
from cudaep.device.interface import Device
from cudaep.errors import insisting
from cudaep.graph.files import File
from cudaep.graph.model import Source, Stored
from cudaep.kernels.packing import Packed
from cudaep.memory.arena import Arena, open_fixed_arena
from cudaep.memory.governor import Account, Role
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.sizes import round_up
from cudaep.residency.boxes import Box, boxes_of
from cudaep.residency.rooms import in_groups
from cudaep.residency.staging import Batch, Staging
from cudaep.residency.transfer import Call, Transfer, run_calls, scatter_call

LEAST_MODEL_BYTES = 256 << 20  # a smaller model is read in a few milliseconds
LEAST_TENSOR_BYTES = 1 << 18
FIRST_BYTES = 2 << 30  # keeps the link busy while a stored plan is read and placed
_AREA_BYTES = 256 << 20
_LEAD_BYTES = 256 << 20  # keeps the readers busy while the rest is sorted out and submitted


@dataclass(frozen=True)
class RoomLoad:
    """What goes to memory that is there once `back` has been called."""

    back: Callable[[], None]
    boxes: list[Box] = field(default_factory=list)
    padded: list[Batch] = field(default_factory=list)
    packed: list[Packed] = field(default_factory=list)


@dataclass(frozen=True)
class _Landed:
    box: Box  # whose target is its address
    area: Arena
    through: int  # the bytes submitted, up to and including its own


def worth_landing(tensors: Iterable[Stored], free_bytes: int) -> list[Stored]:
    """In their files' order, as many as fit half of the memory that the model itself will leave free."""
    by_file: dict[Source, dict[int, Stored]] = {}
    total = 0
    for tensor in tensors:
        total += tensor.nbytes
        if isinstance(tensor.source, File) and tensor.nbytes >= LEAST_TENSOR_BYTES:
            by_file.setdefault(tensor.source, {})[tensor.offset] = tensor
    room, chosen = (free_bytes - total) // 2, []
    for own in by_file.values():
        end = 0
        for offset, tensor in sorted(own.items()):
            if offset >= end and tensor.nbytes <= room:
                chosen.append(tensor)
                end, room = offset + tensor.nbytes, room - tensor.nbytes
    return chosen if total >= LEAST_MODEL_BYTES else []


def _holding(landed: list[_Landed], box: Box) -> _Landed | None:
    """The tensor that has all of the box."""
    index = bisect.bisect_right(landed, box.position, key=lambda each: each.box.position) - 1
    return landed[index] if index >= 0 and box.end <= landed[index].box.end else None


class Landing:
    """It must be closed after its transfer. Its areas are freed one by one, as the weights take their place."""

    def __init__(self, device: Device, account: Account) -> None:
        self._device, self._account = device, account
        self._areas: list[Arena] = []
        self._tensors: list[_Landed] = []
        self._stream = device.stream()  # its own, so that laying out does not hold up the transfer

    def begin(self, transfer: Transfer, tensors: list[Stored]) -> None:
        """Tensors that adjoin in their file land as one range. It may be called again, with later ones."""
        through = transfer.submitted_bytes
        for group in in_groups(tensors, _AREA_BYTES):
            ranges: list[Box] = []
            places, place = [], 0
            for tensor in group:
                if ranges and (ranges[-1].source, ranges[-1].end) == (tensor.source, tensor.offset):
                    ranges[-1] = ranges[-1]._replace(shape=(ranges[-1].nbytes + tensor.nbytes,))
                else:
                    place = round_up(place, ALIGNMENT)
                    ranges.append(Box.plain(tensor.source, tensor.offset, tensor.nbytes, place))
                places.append(place)
                place += tensor.nbytes
            self._areas.append(area := open_fixed_arena(self._device, self._account, Role.TRANSFERS, "plain", place))
            for tensor, place in zip(group, places, strict=True):
                through += tensor.nbytes
                box = Box.plain(tensor.source, tensor.offset, tensor.nbytes, area.address + place)
                self._tensors.append(_Landed(box, area, through))
            for box in ranges:
                transfer.submit_range(box.source, box.position, box.nbytes, area.address + box.target)

    def complete(
        self, transfer: Transfer, loads: list[RoomLoad], staging: Staging | None, report: Callable[[int], None]
    ) -> None:
        """Lay out and pack what has landed or soon will, and submit the rest. `staging` has two areas.

        The device has finished once both are closed.
        """
        last = bisect.bisect_left(self._tensors, transfer.begun_bytes + _LEAD_BYTES, key=lambda each: each.through)
        transfer.keep(self._tensors[min(last, len(self._tensors) - 1)].through)
        kept_bytes = transfer.submitted_bytes
        by_source: dict[Source, list[_Landed]] = {}
        for landed in self._tensors[: last + 1]:
            by_source.setdefault(landed.box.source, []).append(landed)

        def holding(box: Box) -> _Landed | None:
            return _holding(by_source.get(box.source, []), box)

        def laying_out(box: Box) -> Call | None:
            landed = holding(box)
            return scatter_call(box, landed.box.target + box.position - landed.box.position) if landed else None

        def fill(load: RoomLoad) -> None:
            load.back()
            for batch in load.padded:
                self._stream.zero(batch.address, batch.nbytes)
                self._stream.wait()
            found = [(laying_out(box), box) for box in load.boxes]
            transfer.submit(box for call, box in found if call is None)
            calls = [call for call, _ in found]
            if staging:
                here = {weight: all(map(holding, dense[weight])) for weight in load.packed}
                for batch in staging.batches(weight for weight in here if not here[weight]):
                    transfer.submit(batch.boxes, batch.packs)
                for batch in staging.batches(filter(here.get, here), area=1):
                    calls += *map(laying_out, batch.boxes), *batch.packs
            run_calls(self._device, self._stream, filter(None, calls))

        def free_all_but(needed: Container[Arena]) -> None:
            for area in self._areas:
                if area not in needed:
                    area.close(self._stream)

        dense = {weight: boxes_of(weight.dense, 0) for load in loads for weight in load.packed}
        reads = [
            {each.area for each in map(holding, chain(load.boxes, *map(dense.__getitem__, load.packed))) if each}
            for load in loads
        ]
        begun = bisect.bisect_left(self._tensors, kept_bytes, key=lambda each: each.through)
        free_all_but({landed.area for landed in self._tensors[: begun + 1]})
        for load, areas in zip(loads, reads, strict=True):
            if not areas:  # these first, so that the link has work meanwhile
                fill(load)
        transfer.wait(kept_bytes, report)
        with closing(self._device.event()) as fence:
            transfer.stream.record(fence)
            fence.wait()
        for index, load in enumerate(loads):
            if reads[index]:
                checkpoint()
                free_all_but(set().union(*reads[index:]))
                fill(load)

    @insisting
    def close(self) -> None:
        self._stream.wait()
        for area in self._areas:
            area.close(self._stream)
        self._stream.close()
