"""A GPU's stream for native threads, which call the driver without the GIL."""

cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport int64_t, uintptr_t
from libcpp.vector cimport vector

from cudaep.device cimport lane
from cudaep.device.cuda.context cimport Context
from cudaep.device.cuda.function cimport Function
from cudaep.device.cuda.launch cimport MOST_ARGUMENTS
from cudaep.device.cuda.stream cimport Stream

cdef enum:
    MOST_STEPS = 8


@cython.final
cdef class Lane(lane.Lane):
    cdef Context context
    cdef object loader
    cdef cydriver.CUfunction functions[MOST_STEPS]  # fixed, since threads launch while more are prepared
    cdef unsigned threads[MOST_STEPS]
    cdef cydriver.CUstream queue
    cdef vector[cydriver.CUevent] fences

    def __init__(self, Context context not None, loader, Stream stream not None, list events not None):
        self.context, self.loader, self.stream, self.events = context, loader, stream, events
        self.programs = []
        self.queue = stream.opened()
        for event in events:
            self.fences.push_back(<cydriver.CUevent><uintptr_t>event.handle)

    def prepare(self, step):
        cdef Function function = self.loader.load([step.kernel])[0][step.kernel]
        cdef size_t number = len(self.programs)
        if number == MOST_STEPS:
            raise ValueError(f"a lane launches {MOST_STEPS} kernels at most")
        self.functions[number], self.threads[number] = function.handle, step.threads
        self.programs.append(function)
        return number

    cdef int upload(self, uintptr_t target, uintptr_t source, size_t nbytes) except -1 nogil:
        previous = self.context.enter()
        status = cydriver.cuMemcpyHtoDAsync(target, <void*>source, nbytes, self.queue)
        return self.context.finish(previous, status, "copy to the GPU")

    cdef int launch(self, size_t step, const int64_t* values, size_t count) except -1 nogil:
        cdef void* parameters[MOST_ARGUMENTS]
        cdef size_t index
        for index in range(1, count):
            parameters[index - 1] = <void*>&values[index]
        previous = self.context.enter()
        status = cydriver.cuLaunchKernel(
            self.functions[step], values[0], 1, 1, self.threads[step], 1, 1, 0, self.queue, parameters, NULL
        )
        return self.context.finish(previous, status, "launch a kernel")

    cdef int record(self, size_t event) except -1 nogil:
        previous = self.context.enter()
        return self.context.finish(previous, cydriver.cuEventRecord(self.fences[event], self.queue), "record an event")

    cdef int wait(self, size_t event) except -1 nogil:
        previous = self.context.enter()
        status = cydriver.cuEventSynchronize(self.fences[event])
        return self.context.finish(previous, status, "finish the work before an event")
