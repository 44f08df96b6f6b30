"""How long a paged run would take, closely enough to compare placements. The figures are a Hopper card's on PCIe 5."""

import bisect
import itertools
from collections.abc import Sequence

from cudaep.residency.ring import visits_in
from cudaep.residency.uses import Use

# In microseconds, and bytes in one.
LINK_RATE, MEMORY_RATE = 50e3, 2.5e6
COPY_GAP = 2.0  # between two copies
FENCE = 5.0  # from one track to the other
LEAST_STEP = 4.0  # with the steps up to the next that has weights
STEP_SCRATCH_BYTES = 11 << 20  # of the run's scratch, for each further LEAST_STEP
MOST_STEP = 36.0


class Forecast:
    """Steps with weights are taken to last alike, and longer where the run has more scratch, as with a large batch."""

    def __init__(self, run: Sequence[Use], scratch_bytes: int) -> None:
        step = min(LEAST_STEP * max(scratch_bytes / STEP_SCRATCH_BYTES, 1), MOST_STEP)
        groups = [list(group) for _, group in itertools.groupby(run, lambda use: use.steps[0])]
        self._firsts = [group[0].steps[0] for group in groups]
        durations = (step + sum(use.nbytes for use in group if not use.looked_up) / MEMORY_RATE for group in groups)
        self._starts = list(itertools.accumulate(durations, initial=0.0))
        self.resident = self._starts[-1]

    def start(self, use: Use) -> float:
        """When its first step begins, if nothing is waited for."""
        return self._starts[bisect.bisect_left(self._firsts, use.steps[0])]

    def paged(self, streamed: Sequence[Use], ring_bytes: int) -> float:
        link, steps, delays = 0.0, [-1], [0.0]  # how late the run is, from each of those steps on
        for visit in visits_in(streamed, ring_bytes):
            for start, stop, free_after in visit.parts:
                done = self._starts[bisect.bisect_right(self._firsts, free_after)]
                free = done + delays[bisect.bisect_right(steps, free_after) - 1] + FENCE * (free_after >= 0)
                link = max(link + COPY_GAP, free) + (stop - start) / LINK_RATE
            steps.append(visit.use.steps[0])
            delays.append(max(delays[-1] + FENCE, link + FENCE - self.start(visit.use)))
        return self.resident + delays[-1]
