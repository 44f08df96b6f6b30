"""Where in the ring each streamed weight lies. Uses come in order of their first steps."""

import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudaep.residency.uses import Use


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
    cursor = 0
    for group, nbytes, following in _groups(uses):
        live = [entry for entry in live if entry[1].steps[-1] >= group[0].steps[0]]
        if cursor + nbytes > ring_bytes:
            cursor = 0
        if cursor < following <= ring_bytes - nbytes < cursor + following:
            cursor = ring_bytes - nbytes  # or what follows would have room on neither side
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
