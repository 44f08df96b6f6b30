"""A stream as native threads see it. This form serves any device, through the GIL; a GPU's does without."""

from libc.stdint cimport int64_t, uintptr_t

import numpy as np


cdef class Lane:
    """It owns nothing: the stream and the events are the caller's, and stay open while it is used."""

    def __init__(self, device, stream, list events not None):
        self.device, self.stream, self.events = device, stream, events
        self.programs = []

    def prepare(self, step):
        """The number by which `launch` queues `step`. Its blocks and its arguments are the numbers 0, 1, 2..."""
        self.programs.append(self.device.program([step], int))
        return len(self.programs) - 1

    cdef int upload(self, uintptr_t target, uintptr_t source, size_t nbytes) except -1 nogil:
        with gil:
            self.stream.upload(target, source, nbytes)
        return 0

    cdef int launch(self, size_t step, const int64_t* values, size_t count) except -1 nogil:
        """`values` are the blocks, and then the arguments."""
        with gil:
            self.programs[step].launch(self.stream, np.array([values[index] for index in range(count)], np.int64))
        return 0

    cdef int record(self, size_t event) except -1 nogil:
        with gil:
            self.stream.record(self.events[event])
        return 0

    cdef int wait(self, size_t event) except -1 nogil:
        with gil:
            self.events[event].wait()
        return 0
