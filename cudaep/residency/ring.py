"""Where in the ring each streamed weight lies. Uses come in order of their first steps."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudaep.residency.uses import Use

LEAST_PART_BYTES = 256 << 10  # starting a smaller copy takes about as long as the copy


class Part(NamedTuple):
    """Of a use, and copied by itself."""

    start: int
    stop: int
    free_after: int  # the last step that reads an earlier weight there, or -1


class Visit(NamedTuple):
    use: Use
    address: int
    parts: list[Part]  # in the order in which they are copied

    @property
    def free_after(self) -> int:
        return self.parts[-1].free_after


class _Group(NamedTuple):
    """The uses that one step is the first to need."""

    uses: list[Use]
    nbytes: int
    following: int  # the bytes to copy while they are read: the next groups', up to a quarter of their own or more


def _groups(uses: Sequence[Use]) -> Iterator[_Group]:
    groups = [list(group) for _, group in itertools.groupby(uses, lambda use: use.steps[0])]
    sizes = [sum(use.nbytes for use in group) for group in groups]
    for index, (group, nbytes) in enumerate(zip(groups, sizes, strict=True), 1):
        following = 0
        for size in sizes[index:]:
            following += size
            if 4 * following >= nbytes:
                break
        yield _Group(group, nbytes, following)


def _first_gap(live: list[tuple[int, Use]], start: int, nbytes: int) -> int:
    for offset, use in sorted(live, key=lambda entry: entry[0]):
        if offset < start + nbytes:
            start = max(start, offset + use.nbytes)
    return start


def _offsets(uses: Sequence[Use], ring_bytes: int) -> list[int]:
    """Each goes behind the one before, or else to the first gap, which may lie past the ring's end."""
    offsets: list[int] = []
    live: list[tuple[int, Use]] = []
    cursor = start = 0
    for group, nbytes, following in _groups(uses):
        live = [entry for entry in live if entry[1].steps[-1] >= group[0].steps[0]]
        end = max(ring_bytes - nbytes, 0)
        if cursor > end:  # at whichever end has more room beside the group before
            cursor = 0 if start >= min(nbytes, ring_bytes - cursor) else end
        if 0 < cursor < following and end < cursor + following:
            cursor = end  # or what follows would have room on neither side
        start = cursor
        for use in group:
            offset = _first_gap(live, cursor, use.nbytes)
            if offset + use.nbytes > ring_bytes:
                offset = _first_gap(live, 0, use.nbytes)
            offsets.append(offset)
            live.append((offset, use))
            cursor = offset + use.nbytes
    return offsets


def _end(uses: Sequence[Use], offsets: list[int]) -> int:
    return max((offset + use.nbytes for offset, use in zip(offsets, uses, strict=True)), default=0)


def least_ring(uses: Sequence[Use]) -> int:
    return _end(uses, _offsets(uses, 0))


def ample_ring(uses: Sequence[Use]) -> int:
    """The least in which the link has something to copy while any weight is read."""
    return max((group.nbytes + group.following for group in _groups(uses)), default=0)


def lay_out(uses: Sequence[Use], ring_bytes: int) -> list[int]:
    """Uses that are live together never overlap. The ring is aligned, and no smaller than `least_ring`."""
    offsets = _offsets(uses, ring_bytes)
    if _end(uses, offsets) > ring_bytes:
        offsets = _offsets(uses, 0)
    assert _end(uses, offsets) <= ring_bytes
    return offsets


def _parts(nbytes: int, beneath: list[Part], latest: int) -> list[Part]:
    """Where it must wait for the weight just before, what lies beside that one goes ahead and keeps the link busy."""

    def part(start: int, stop: int) -> Part:
        return Part(start, stop, max((each[2] for each in beneath if each[0] < stop and start < each[1]), default=-1))

    late = [each for each in beneath if each.free_after >= latest]
    if not late:
        return [part(0, nbytes)]
    low, high = min(each.start for each in late), max(each.stop for each in late)
    low, high = low * (low >= LEAST_PART_BYTES), high if nbytes - high >= LEAST_PART_BYTES else nbytes
    spans = [(start, stop) for start, stop in ((0, low), (high, nbytes), (low, high)) if start < stop]
    return sorted((part(*span) for span in spans), key=lambda each: each.free_after)


def visits_in(uses: Sequence[Use], ring_bytes: int) -> list[Visit]:
    visits: list[Visit] = []
    taken: list[tuple[int, int, int]] = []  # with the last step of each
    latest = 0
    for use, at in zip(uses, lay_out(uses, ring_bytes), strict=True):
        stop = at + use.nbytes
        if visits and visits[-1].use.steps[0] < use.steps[0]:
            latest = visits[-1].use.steps[0]
        beneath = [Part(low - at, high - at, last) for low, high, last in taken if low < stop and at < high]
        visits.append(Visit(use, at, _parts(len(use.span), beneath, latest)))
        assert visits[-1].free_after < use.steps[0], "weights that are live together lie apart"
        # What this one covers whole is done with before it arrives.
        taken = [each for each in taken if not at <= each[0] < each[1] <= at + len(use.span)]
        taken.append((at, stop, use.steps[-1]))
    return visits
