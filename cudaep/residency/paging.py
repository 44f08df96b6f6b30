"""The pass that adds copies and their fences to a plan's steps. It needs no device.

Two rules make a paged run read what a resident one would. A step waits until its weights have arrived. A copy waits
until the last reader of whatever lay in its place has finished, in this run or in any earlier one.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace

from cudaep.kernels.clock import READINGS, Moment
from cudaep.plan.steps import Command, Launch, Record, Step, Track, Upload, Wait
from cudaep.plan.weights import Weight
from cudaep.residency.placement import Place, Placement, through_ring
from cudaep.residency.ring import Part, Visit, visits_in
from cudaep.residency.uses import Use


@dataclass
class Segment:
    """The host waits for the segment before, reads `fetches` from disk, and only then queues `commands`."""

    fetches: list[Visit] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)


def visits_of(uses: Sequence[Use], placement: Placement, ring: int) -> list[Visit]:
    """The uses that go through the ring at the address `ring`."""
    visits = visits_in(through_ring(uses, placement.places), placement.ring_bytes)
    return [each._replace(address=ring + each.address) for each in visits]


class _Writer:
    def __init__(self, timed: bool) -> None:
        self._timed = timed
        self.segments = [Segment()]
        self._fences = 0
        self._followed: int | None = None  # the copy track has waited for the steps up to this one
        self._arrivals: deque[tuple[int, int]] = deque()  # not yet waited for: the first reader, and the fence

    def add(self, *commands: Command) -> None:
        self.segments[-1].commands += commands

    def read_clock(self, moment: Moment) -> None:
        if self._timed:
            self.add(READINGS[moment])

    def _record(self, track: Track) -> int:
        self._fences += 1
        self.add(Record(track, self._fences))
        return self._fences

    def upload(self, visit: Visit, part: Part, source: int, at: int) -> None:
        """Just before step `at`. Even the first waits, since the ring is shared with the runs before."""
        if self._followed is None or self._followed < part.free_after:
            self.add(Wait(Track.COPY, self._record(Track.COMPUTE)))
            self._followed = at - 1
        self.add(Upload(visit.address + part.start, source + visit.use.span.start + part.start, part.stop - part.start))
        if part is visit.parts[-1]:
            self._arrivals.append((visit.use.steps[0], self._record(Track.COPY)))

    def await_uploads(self, through: int) -> None:
        """Those for the steps up to `through`. They arrive in order, so one wait serves."""
        fence = None
        while self._arrivals and self._arrivals[0][0] <= through:
            fence = self._arrivals.popleft()[1]
        if fence is not None:
            self.add(Wait(Track.COMPUTE, fence))

    def cut(self, fetches: list[Visit]) -> None:
        self.segments.append(Segment(fetches))
        self._followed = None


def page(
    steps: Sequence[Step],
    visits: Sequence[Visit],
    placement: Placement,
    pinned: Callable[[Weight], int],
    timed: bool = True,
) -> list[Segment]:
    """One segment, unless weights are on disk. `pinned` gives the host's address of a streamed weight."""
    if not visits:
        return [Segment(commands=list(steps))]
    fetches = deque(visit for visit in visits if placement.places[visit.use.weight] is Place.DISK)
    in_memory = (visit for visit in visits if placement.places[visit.use.weight] is not Place.DISK)
    uploads = deque((visit, part) for visit in in_memory for part in visit.parts)
    firsts = {visit.use.steps[0] for visit in visits}
    readers = {at for visit in visits for at in visit.use.steps}
    writer = _Writer(timed)
    for at, step in enumerate(steps):
        while uploads and uploads[0][1].free_after < at:
            visit, part = uploads.popleft()
            writer.upload(visit, part, pinned(visit.use.weight), at)
        if at == 0:
            writer.read_clock(Moment.START)
        if at in firsts:
            writer.read_clock(Moment.NEEDED)
            if fetches and fetches[0].use.steps[0] == at:
                writer.await_uploads(len(steps))
                batch = []
                while fetches and fetches[0].free_after < at:
                    batch.append(fetches.popleft())
                writer.cut(batch)
            writer.await_uploads(at)
            writer.read_clock(Moment.LAST_ARRIVED if at == visits[-1].use.steps[0] else Moment.ARRIVED)
        # Our kernels read weights before they wait for their inputs, which only a constant weight allows.
        writer.add(replace(step, overlaps=False) if at in readers and isinstance(step, Launch) else step)
    return writer.segments
