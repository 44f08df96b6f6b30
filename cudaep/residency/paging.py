"""The pass that adds copies and their fences to a plan's steps. It needs no device.

Two rules make a paged run read what a resident one would. A step waits until its weights have arrived. A copy waits
until the last reader of whatever lay in its place has finished, in this run or in any earlier one.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from cudaep.kernels.clock import READINGS, Moment
from cudaep.plan.steps import Command, Launch, Record, Step, Track, Upload, Wait
from cudaep.plan.weights import Weight
from cudaep.residency.placement import Place, Placement, through_ring
from cudaep.residency.ring import lay_out
from cudaep.residency.uses import Use


class Visit(NamedTuple):
    use: Use
    address: int
    free_after: int  # the last step that reads an earlier weight there, or -1


@dataclass
class Segment:
    """The host waits for the segment before, reads `fetches` from disk, and only then queues `commands`."""

    fetches: list[Visit] = field(default_factory=list)
    commands: list[Command] = field(default_factory=list)


def visits_of(uses: Sequence[Use], placement: Placement, ring: int) -> list[Visit]:
    """The uses that go through the ring at the address `ring`."""
    streamed = through_ring(uses, placement.places)
    visits: list[Visit] = []
    earlier: list[tuple[int, int, int]] = []
    for use, start in zip(streamed, lay_out(streamed, placement.ring_bytes), strict=True):
        stop = start + use.nbytes
        free_after = max((last for low, high, last in earlier if low < stop and start < high), default=-1)
        assert free_after < use.steps[0], "weights that are live together lie apart"
        visits.append(Visit(use, ring + start, free_after))
        earlier.append((start, stop, use.steps[-1]))
    return visits


class _Writer:
    def __init__(self) -> None:
        self.segments = [Segment()]
        self._fences = 0
        self._followed: int | None = None  # the copy track has waited for the steps up to this one
        self._arrivals: deque[tuple[int, int]] = deque()  # not yet waited for: the first reader, and the fence

    def add(self, *commands: Command) -> None:
        self.segments[-1].commands += commands

    def _record(self, track: Track) -> int:
        self._fences += 1
        self.add(Record(track, self._fences))
        return self._fences

    def upload(self, visit: Visit, source: int, at: int) -> None:
        """Just before step `at`. Even the first waits, since the ring is shared with the runs before."""
        if self._followed is None or self._followed < visit.free_after:
            self.add(Wait(Track.COPY, self._record(Track.COMPUTE)))
            self._followed = at - 1
        self.add(Upload(visit.address, source + visit.use.span.start, len(visit.use.span)))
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
    steps: Sequence[Step], visits: Sequence[Visit], placement: Placement, pinned: Callable[[Weight], int]
) -> list[Segment]:
    """One segment, unless weights are on disk. `pinned` gives the host's address of a streamed weight."""
    if not visits:
        return [Segment(commands=list(steps))]
    uploads, fetches = deque[Visit](), deque[Visit]()
    for visit in visits:
        (fetches if placement.places[visit.use.weight] is Place.DISK else uploads).append(visit)
    firsts = {visit.use.steps[0] for visit in visits}
    readers = {at for visit in visits for at in visit.use.steps}
    writer = _Writer()
    for at, step in enumerate(steps):
        while uploads and uploads[0].free_after < at:
            visit = uploads.popleft()
            writer.upload(visit, pinned(visit.use.weight), at)
        if at == 0:
            writer.add(READINGS[Moment.START])
        if at in firsts:
            writer.add(READINGS[Moment.NEEDED])
            if fetches and fetches[0].use.steps[0] == at:
                writer.await_uploads(len(steps))
                batch = []
                while fetches and fetches[0].free_after < at:
                    batch.append(fetches.popleft())
                writer.cut(batch)
            writer.await_uploads(at)
            writer.add(READINGS[Moment.LAST_ARRIVED if at == visits[-1].use.steps[0] else Moment.ARRIVED])
        # Our kernels read weights before they wait for their inputs, which only a constant weight allows.
        writer.add(replace(step, overlaps=False) if at in readers and isinstance(step, Launch) else step)
    return writer.segments
