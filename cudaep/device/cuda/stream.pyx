"""Streams, and the events that order them."""

cimport cython
from cuda.bindings cimport cydriver
from libc.stdint cimport uintptr_t

from cudaep.device.cuda.context cimport Context, check

from cudaep.errors import DeviceError


cdef bint finished(cydriver.CUresult status, const char* action) except -1:
    if status == cydriver.CUDA_ERROR_NOT_READY:
        return False
    check(status, action)
    return True


@cython.final
@cython.no_gc
cdef class Event:
    def __init__(self, Context context not None):
        self.context = context
        with nogil:
            previous = context.enter()
            context.finish(
                previous, cydriver.cuEventCreate(&self.event, cydriver.CU_EVENT_DISABLE_TIMING), "create an event"
            )

    def __dealloc__(self):
        self.destroy()

    @property
    def handle(self):
        return <uintptr_t>self.opened()

    def passed(self):
        event = self.opened()
        with nogil:
            previous = self.context.enter()
            status = cydriver.cuEventQuery(event)
            self.context.leave(previous)
        return finished(status, "query an event")

    def wait(self):
        event = self.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuEventSynchronize(event), "finish the work before an event")

    def close(self):
        self.destroy()

    cdef cydriver.CUevent opened(self) except NULL:
        if self.event == NULL:
            raise DeviceError("The event is closed.")
        return self.event

    cdef void destroy(self) noexcept:
        event = self.event
        self.event = NULL
        if event != NULL and self.context.alive():
            with nogil:
                previous = self.context.enter()
                cydriver.cuEventDestroy(event)
                self.context.leave(previous)


@cython.final
@cython.no_gc
cdef class Stream:
    """A new non-blocking stream, or the caller's if `handle` is given."""

    def __init__(self, Context context not None, handle=None):
        self.context = context
        if handle is not None:
            # Libraries disagree on which default stream 0 means, and DLPack forbids it.
            self.stream = <cydriver.CUstream><uintptr_t>(handle or cydriver.CU_STREAM_LEGACY)
            return
        self.owned = True
        with nogil:
            previous = context.enter()
            context.finish(
                previous, cydriver.cuStreamCreate(&self.stream, cydriver.CU_STREAM_NON_BLOCKING), "create a stream"
            )

    def __dealloc__(self):
        self.destroy()

    @property
    def handle(self):
        return <uintptr_t>self.opened()

    def record(self, Event event not None):
        stream, fence = self.opened(), event.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuEventRecord(fence, stream), "record an event")

    def wait_for(self, Event event not None):
        stream, fence = self.opened(), event.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuStreamWaitEvent(stream, fence, 0), "order two streams")

    def upload(self, uintptr_t target, uintptr_t source, size_t nbytes):
        stream = self.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(
                previous, cydriver.cuMemcpyHtoDAsync(target, <void*>source, nbytes, stream), "copy to the GPU"
            )

    def download(self, uintptr_t target, uintptr_t source, size_t nbytes):
        stream = self.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(
                previous, cydriver.cuMemcpyDtoHAsync(<void*>target, source, nbytes, stream), "copy from the GPU"
            )

    def copy(self, uintptr_t target, uintptr_t source, size_t nbytes):
        stream = self.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuMemcpyAsync(target, source, nbytes, stream), "copy on the GPU")

    def zero(self, uintptr_t target, size_t nbytes):
        stream = self.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuMemsetD8Async(target, 0, nbytes, stream), "clear memory")

    def idle(self):
        stream = self.opened()
        with nogil:
            previous = self.context.enter()
            status = cydriver.cuStreamQuery(stream)
            self.context.leave(previous)
        return finished(status, "query a stream")

    def wait(self):
        stream = self.opened()
        with nogil:
            previous = self.context.enter()
            self.context.finish(previous, cydriver.cuStreamSynchronize(stream), "finish a stream's work")

    def close(self):
        self.destroy()

    cdef cydriver.CUstream opened(self) except NULL:
        if self.stream == NULL:
            raise DeviceError("The stream is closed.")
        return self.stream

    cdef void destroy(self) noexcept:
        if not self.owned:
            return
        stream = self.stream
        self.stream = NULL
        if stream != NULL and self.context.alive():
            with nogil:
                previous = self.context.enter()
                cydriver.cuStreamDestroy(stream)
                self.context.leave(previous)
