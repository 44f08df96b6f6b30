"""Which weights to stream, and through how large a ring, where those choices decide a run's time.

That is so where the streamed bytes are a few rings' worth, or take about as long as the steps. The link must then be
busy from the first step to the last, with few copies and a small ring.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from cudaep.residency.forecast import Forecast
from cudaep.residency.ring import least_ring
from cudaep.residency.uses import Use, aligned

RING_SHARES = (1.15, 1.5, 2, 3)  # of the largest streamed weight
SIZE_CLASSES = 5
BISECTIONS = 12


class Paced(NamedTuple):
    microseconds: float
    streamed: list[Use]
    ring_bytes: int


def _at_rate(timed: Sequence[tuple[float, Use]], rate: float, depth: int) -> list[Use]:
    """Those that a link of that rate, which can be `depth` bytes ahead, would bring in time."""
    chosen, ahead, before = [], 0.0, 0.0
    for start, use in timed:
        ahead, before = min(ahead + (start - before) * rate, depth), start
        if ahead >= use.nbytes:
            chosen.append(use)
            ahead -= use.nbytes
    return chosen


def _nbytes(uses: Sequence[Use]) -> int:
    return sum(use.nbytes for use in uses)


def _spread(timed: Sequence[tuple[float, Use]], nbytes: int, depth: int) -> list[Use] | None:
    """At least so many bytes, at the lowest rate. The last ones go if they are too many."""
    best = [use for _, use in timed]
    if _nbytes(best) < nbytes:
        return None
    low, high = 0.0, 4 * _nbytes(best) / (timed[-1][0] + 1)
    for _ in range(BISECTIONS):
        rate = (low + high) / 2
        if _nbytes(chosen := _at_rate(timed, rate, depth)) >= nbytes:
            best, high = chosen, rate
        else:
            low = rate
    surplus = _nbytes(best) - nbytes
    for use in best[::-1]:
        if use.nbytes <= surplus:
            best.remove(use)
            surplus -= use.nbytes
    return best


def _sizes(uses: Sequence[Use]) -> list[int]:
    """The largest few that differ by a fifth or more."""
    sizes: list[int] = []
    for nbytes in sorted({use.nbytes for use in uses}, reverse=True):
        if not sizes or nbytes <= 0.8 * sizes[-1]:
            sizes.append(nbytes)
    return sizes[:SIZE_CLASSES]


def paced(forecast: Forecast, uses: Sequence[Use], lacking: int) -> Iterator[Paced]:
    """Ways to stream some of the uses, which frees `lacking` bytes beyond the ring's."""
    for widest in _sizes(uses):
        for narrowest in 0, widest // 2:
            timed = [(forecast.start(use), use) for use in uses if narrowest < use.nbytes <= widest]
            most = _nbytes([use for _, use in timed]) - lacking
            for ring in {min(aligned(int(share * widest)), most) for share in RING_SHARES}:
                streamed = _spread(timed, lacking + ring, ring) if ring >= widest else None
                if streamed is not None and least_ring(streamed) <= (ring := _nbytes(streamed) - lacking):
                    yield Paced(forecast.paged(streamed, ring), streamed, ring)
