"""Boxes of files, on their way to the device through a ring of pinned slots. It knows nothing of models."""

import bisect
import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack, closing
from typing import TypeAlias

import numpy as np

from cudaep.cancellation import POLL_SECONDS, checkpoint
from cudaep.device.interface import Device, Program, Stream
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

Call: TypeAlias = tuple[Launch, tuple[int, ...]]  # a step whose blocks and arguments are 0, 1, 2..., and their values


@functools.cache
def _scatter_step() -> Launch:
    return scatter.scatter(*range(1 + scatter.ARGUMENTS))


def scatter_call(box: Box, source: int) -> Call:
    """Lays out a box whose first element lies at the address `source`."""
    blocks, rest = scatter.geometry(box.itemsize, box.shape, box.source_strides, box.strides)
    return _scatter_step(), (blocks, box.target, source, *rest)


def run_calls(device: Device, stream: Stream, calls: Iterable[Call]) -> None:
    """Queues them from this thread."""
    programs: dict[Launch, Program] = {}
    with ExitStack() as cleanup:
        for step, values in calls:
            if step not in programs:
                programs[step] = cleanup.enter_context(closing(device.program([step], operator.index)))  # type: ignore[arg-type]
            programs[step].launch(stream, np.array(values, np.int64))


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
        self._prepared: dict[Launch, int] = {}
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

    def submit(self, boxes: Iterable[Box], then: Sequence[Call] = ()) -> None:
        """The kernels in `then` run after these boxes have arrived, and before any later ones do."""
        for filling, following in itertools.pairwise(itertools.chain(fillings(boxes, self._slot_bytes), [None])):
            checkpoint()
            assert filling is not None
            self._submit(filling, () if following else then)

    def submit_range(self, source: Source, position: int, nbytes: int, target: int) -> None:
        """As for a plain box, in a tenth of the time. It shares no slot, so it suits only long ranges."""
        end = position + nbytes
        while position < end:
            checkpoint()
            slot, place = self._next_slot().address, position % self._slot_bytes
            count = min(end - position, self._slot_bytes - place)
            self._totals.append(self._totals[-1] + count)
            self._pump.submit(
                slot, [Read(source, position, count, place, paged=True)], (target, slot + place, count), ()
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

    def _submit(self, filling: Filling, then: Sequence[Call]) -> None:
        slot, uploads, calls, nbytes = self._next_slot(), list[int](), list[Call](), 0
        for place, box in filling.boxes:
            nbytes += box.nbytes
            if box.dense and not box.pinned:
                uploads += box.target, slot.address + place, box.nbytes
            else:
                calls.append(scatter_call(box, slot.device_address + place))
        launches = []
        for step, values in (*calls, *then):
            if step not in self._prepared:
                self._prepared[step] = self._lane.prepare(step)
            launches.append((self._prepared[step], *values))
        self._totals.append(self._totals[-1] + nbytes)
        self._pump.submit(slot.address, filling.reads, uploads, launches)

    def _release_slots(self) -> None:
        while self._slots:
            self._slots.pop().release()
