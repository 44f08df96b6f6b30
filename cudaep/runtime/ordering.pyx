"""Ordering a session's stream against its callers'."""

cimport cython

from collections import deque

from cudaep.errors import InputError
from cudaep.runtime.exportable import DEFAULT_STREAM

cdef int CACHED_STREAMS = 16


def stream_handle(stream):
    """Of a number, or of a stream of cuda.core, PyTorch or CuPy."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 1 << 64:
        raise InputError(f"stream={stream!r} is not accepted: pass a PyTorch, CuPy or cuda.core stream, or its handle.")
    return handle or DEFAULT_STREAM


@cython.final
cdef class Ordering:
    cdef object _device, _stream, _event
    cdef dict _streams
    cdef readonly object in_flight  # calls that returned early: each one's event, and the arrays that it uses

    def __init__(self, device, stream):
        self._device, self._stream, self._event = device, stream, device.event()
        self._streams, self.in_flight = {}, deque()

    cpdef borrowed(self, handle):
        if (stream := self._streams.get(handle)) is None:
            if len(self._streams) == CACHED_STREAMS:
                self._streams.clear()
            stream = self._streams[handle] = self._device.borrow_stream(handle)
        return stream

    def follow(self, set handles not None):
        """Our next work waits for all that those streams hold now."""
        for handle in handles:
            other = self.borrowed(handle)
            if not other.idle():  # asking is far cheaper than a fence, which the GPU itself has to pass along
                other.record(self._event)
                self._stream.wait_for(self._event)

    def hand_over(self, handle, done, arrays):
        """That stream's next work waits for all that ours holds now."""
        while self.in_flight and self.in_flight[0][0].passed():
            self.in_flight.popleft()
        self._stream.record(done)
        self.in_flight.append((done, arrays))
        self.borrowed(handle).wait_for(done)

    def wait(self):
        self._stream.wait()
        self.in_flight.clear()
