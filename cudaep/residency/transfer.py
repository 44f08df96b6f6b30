"""Boxes of files, on their way to the device through a ring of pinned slots. It knows nothing of models."""

import bisect
import os
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing

from cudaep.cancellation import POLL_SECONDS, checkpoint
from cudaep.device.interface import Device
from cudaep.graph.model import Source
from cudaep.kernels import scatter
from cudaep.memory.pinned import PinnedBlock, pinned_pool
from cudaep.plan.steps import Launch
from cudaep.residency.boxes import Box
from cudaep.residency.pump import Pump
from cudaep.residency.slots import PAGE, Filling, Read, fillings

RING_BYTES = 64 << 20
SLOTS = 8
CHUNK_BYTES = 1 << 20  # what one thread reads at a time
MOST_READERS = 16
SCATTER_OPERANDS = tuple(range(1 + scatter.ARGUMENTS))


def scatter_step() -> Launch:
    return scatter.scatter(*SCATTER_OPERANDS)


def scatter_values(box: Box, source: int) -> tuple[int, ...]:
    """The blocks and arguments that lay out a box whose first element lies at the address `source`."""
    blocks, rest = scatter.geometry(box.itemsize, box.shape, box.source_strides, box.strides)
    return (blocks, box.target, source, *rest)


class Transfer:
    """Reading goes on in the background, from `submit` on. Once it is closed, the device has done with the targets.

    `expected_bytes` sizes the ring, since pinning a large one takes longer than a small load.
    `spare_cores` leaves an eighth of them to a caller that goes on working.
    """

    def __init__(self, device: Device, expected_bytes: int, ring_bytes: int, spare_cores: bool = False) -> None:
        ample = max(min(2 * expected_bytes, CHUNK_BYTES), expected_bytes // (4 * SLOTS))
        self._slot_bytes = max(PAGE, 1 << (min(ample, ring_bytes // SLOTS) or 1).bit_length() - 1)
        self._pool = pinned_pool(device)
        self._slots: list[PinnedBlock] = []
        self._totals = [0]  # the bytes of the first so many fillings
        self._prepared = False
        cores = len(os.sched_getaffinity(0))
        with ExitStack() as undo:
            self.stream = undo.enter_context(closing(device.stream()))
            events = [undo.enter_context(closing(device.event())) for _ in range(SLOTS)]
            self._lane = device.lane(self.stream, events)
            undo.callback(self._release_slots)
            undo.callback(self.stream.wait)
            self._pump = Pump(self._lane, min(MOST_READERS, cores - spare_cores * cores // 8), CHUNK_BYTES)
            undo.callback(self._pump.close)
            self.close = undo.pop_all().close

    @property
    def submitted_bytes(self) -> int:
        return self._totals[-1]

    @property
    def begun_bytes(self) -> int:
        return self._totals[self._pump.begun]

    @property
    def direct_bytes(self) -> int:
        """Those that were read past the page cache."""
        return self._pump.direct_bytes

    def submit(self, boxes: Iterable[Box]) -> None:
        for filling in fillings(boxes, self._slot_bytes):
            checkpoint()
            self._submit(filling)

    def submit_range(self, source: Source, position: int, nbytes: int, target: int) -> None:
        """As for a plain box, in a tenth of the time. It shares no slot, so it suits only long ranges."""
        end = position + nbytes
        while position < end:
            checkpoint()
            slot, place = self._next_slot().address, position % self._slot_bytes
            count = min(end - position, self._slot_bytes - place)
            self._totals.append(self._totals[-1] + count)
            self._pump.submit(
                slot, [Read(source, position, count, place, 1, 0, True)], (target, slot + place, count), ()
            )
            position, target = position + count, target + count

    def keep(self, nbytes: int) -> None:
        """Withdraw what is not needed for the first `nbytes`, unless it is being read already."""
        del self._totals[1 + self._pump.keep(self._fillings_for(nbytes)) :]

    def wait(self, nbytes: int, report: Callable[[int], None]) -> None:
        """Until the first `nbytes` are queued on `stream`. `report` is told how many are, now and then."""
        count, queued = self._fillings_for(nbytes), -1
        while queued < count:
            checkpoint()
            queued = self._pump.wait(count, POLL_SECONDS)
            report(self._totals[queued])

    def finish(self, report: Callable[[int], None]) -> None:
        self.wait(self.submitted_bytes, report)
        self.stream.wait()
        self._pump.check_files()

    def _fillings_for(self, nbytes: int) -> int:
        return bisect.bisect_left(self._totals, nbytes)

    def _next_slot(self) -> PinnedBlock:
        index = (len(self._totals) - 1) % SLOTS
        if index == len(self._slots):  # one at a time, so that reading overlaps the pinning of the rest
            self._slots.append(self._pool.take(self._slot_bytes))
        return self._slots[index]

    def _submit(self, filling: Filling) -> None:
        slot, uploads, launches, nbytes = self._next_slot(), list[int](), [], 0
        for place, box in filling.boxes:
            nbytes += box.nbytes
            if box.dense and not box.pinned:
                uploads += box.target, slot.address + place, box.nbytes
            else:
                launches.append(scatter_values(box, slot.device_address + place))
        if launches and not self._prepared:
            self._lane.prepare(scatter_step())
            self._prepared = True
        self._totals.append(self._totals[-1] + nbytes)
        self._pump.submit(slot.address, filling.reads, uploads, launches)

    def _release_slots(self) -> None:
        while self._slots:
            self._slots.pop().release()
