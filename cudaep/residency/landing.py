"""A head start: a model's tensors come to the device as they lie in their files, while the model is being planned.

Where a weight goes, and in what layout, is known only after planning, which for a large model takes nearly as long
as reading it. What has landed by then is laid out from device memory, at many times the rate of the link.
"""

import bisect
from collections.abc import Callable, Iterable
from contextlib import closing
from dataclasses import dataclass

from cudaep.device.interface import Device
from cudaep.graph.files import File
from cudaep.graph.model import Source, Stored
from cudaep.memory.arena import open_arena
from cudaep.memory.governor import Account, Role
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.sizes import round_up
from cudaep.residency.boxes import Box, boxes_of
from cudaep.residency.staging import Staging
from cudaep.residency.transfer import Call, Transfer, run_calls, scatter_call

LEAST_MODEL_BYTES = 256 << 20  # a smaller model is read in a few milliseconds
LEAST_TENSOR_BYTES = 1 << 18
_LEAD_BYTES = 256 << 20  # keeps the readers busy while the rest is sorted out and submitted


@dataclass(frozen=True)
class _Landed:
    box: Box  # whose target is its place in the area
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


def _place_in(landed: list[Box], box: Box) -> int | None:
    """Where the box's first element lands, if all of it does."""
    index = bisect.bisect_right(landed, box.position, key=lambda each: each.position) - 1
    if index < 0 or box.end > landed[index].end:
        return None
    return landed[index].target + box.position - landed[index].position


class Landing:
    """It must be closed after its transfer."""

    def __init__(self, device: Device, account: Account) -> None:
        self._device = device
        self._area = open_arena(device, account, Role.TRANSFERS, "plain")  # one call, where mapping takes hundreds
        self._tensors: list[_Landed] = []
        self._stream = device.stream()  # its own, so that laying out does not hold up the transfer

    def begin(self, transfer: Transfer, tensors: list[Stored]) -> None:
        """Tensors that adjoin in their file land as one range."""
        ranges: list[Box] = []
        place = through = 0
        for tensor in tensors:
            if ranges and (ranges[-1].source, ranges[-1].end) == (tensor.source, tensor.offset):
                ranges[-1] = ranges[-1]._replace(shape=(ranges[-1].nbytes + tensor.nbytes,))
            else:
                place = round_up(place, ALIGNMENT)
                ranges.append(Box.plain(tensor.source, tensor.offset, tensor.nbytes, place))
            through += tensor.nbytes
            self._tensors.append(_Landed(Box.plain(tensor.source, tensor.offset, tensor.nbytes, place), through))
            place += tensor.nbytes
        self._area.grow(round_up(place, ALIGNMENT), self._stream)
        for box in ranges:
            transfer.submit_range(box.source, box.position, box.nbytes, self._area.address + box.target)

    def complete(
        self, transfer: Transfer, boxes: list[Box], staging: Staging | None, report: Callable[[int], None]
    ) -> None:
        """Lay out and pack what has landed or soon will, and submit the rest. `staging` has two areas.

        The device has finished once both are closed.
        """
        last = bisect.bisect_left(self._tensors, transfer.begun_bytes + _LEAD_BYTES, key=lambda each: each.through)
        del self._tensors[last + 1 :]
        transfer.keep(self._tensors[-1].through)
        kept_bytes = transfer.submitted_bytes
        by_source: dict[Source, list[Box]] = {}
        for landed in self._tensors:
            by_source.setdefault(landed.box.source, []).append(landed.box)

        def laying_out(box: Box) -> Call | None:
            place = _place_in(by_source.get(box.source, []), box)
            return None if place is None else scatter_call(box, self._area.address + place)

        found = [(laying_out(box), box) for box in boxes]
        transfer.submit(box for call, box in found if call is None)
        calls = [call for call, _ in found]
        if staging:
            here = {weight: all(map(laying_out, boxes_of(weight.dense, 0))) for weight in staging.targets}
            for batch in staging.batches(weight for weight in here if not here[weight]):
                transfer.submit(batch.boxes, batch.packs)
            for batch in staging.batches(filter(here.get, here), area=1):
                calls += *map(laying_out, batch.boxes), *batch.packs
        with closing(self._device.event()) as fence:
            transfer.wait(kept_bytes, report)
            transfer.stream.record(fence)
            self._stream.wait_for(fence)
            run_calls(self._device, self._stream, filter(None, calls))

    def close(self) -> None:
        self._area.close(self._stream)
        self._stream.close()
