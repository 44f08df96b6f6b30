"""Where in the ring each streamed weight lies. Uses come in order of their first steps."""

from collections.abc import Sequence

from cudaep.residency.uses import Use, aligned


def _first_gap(live: list[tuple[int, Use]], start: int, nbytes: int) -> int:
    for offset, use in sorted(live, key=lambda entry: entry[0]):
        if offset < start + nbytes:
            start = max(start, offset + use.nbytes)
    return start


def _offsets(uses: Sequence[Use], ring_bytes: int) -> list[int]:
    """Each goes behind the one before, or else to the first gap, which may lie past the ring's end."""
    offsets: list[int] = []
    live: list[tuple[int, Use]] = []
    cursor, middle = 0, aligned(ring_bytes // 2)
    for use in uses:
        live = [entry for entry in live if entry[1].steps[-1] >= use.steps[0]]
        # Whatever lay across the middle would hold up the next large copy, wherever that went.
        if cursor < middle < cursor + use.nbytes <= ring_bytes - middle + cursor:
            cursor = middle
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


def lay_out(uses: Sequence[Use], ring_bytes: int) -> list[int]:
    """Uses that are live together never overlap. The ring is no smaller than `least_ring`."""
    offsets = _offsets(uses, ring_bytes)
    if _end(uses, offsets) > ring_bytes:
        offsets = _offsets(uses, 0)
    assert _end(uses, offsets) <= ring_bytes
    return offsets
