"""The kernel that times a paged run from inside its graph."""

from enum import IntEnum

import numpy as np

from cudaep.kernels import sources
from cudaep.plan.steps import Given, Kernel, Launch

RUN = Given("the run's clock readings")  # RUN_BYTES of device memory
TOTALS = Given("the clock's totals")  # a TOTAL in pinned memory
STREAMED = Given("bytes streamed in a run")
RUN_BYTES = 256
# The times are in nanoseconds. The host sets `runs`: how many runs' waiting the next timed one stands for.
TOTAL = np.dtype([(name, np.int64) for name in ("nbytes", "streaming", "waited", "runs")])


class Moment(IntEnum):
    START = 0
    NEEDED = 1  # the steps have come to a streamed weight
    ARRIVED = 2
    LAST_ARRIVED = 3


_KERNEL = Kernel("read_clock", sources.read("clock.cu"))
READINGS = {
    moment: Launch(
        _KERNEL, 1, 32, (int(moment), RUN, TOTALS, STREAMED), overlaps=moment is Moment.NEEDED, label="read the clock"
    )
    for moment in Moment
}
