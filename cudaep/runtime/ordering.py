"""Ordering a session's stream against its callers'."""

from collections import deque
from collections.abc import Iterable
from typing import Any

from cudaep.device.interface import Device, Event, Stream
from cudaep.errors import InputError
from cudaep.runtime.arrays import DEFAULT_STREAM
from cudaep.runtime.recent import Recent


def stream_handle(stream: Any) -> int:
    """Of a number, or of a stream of cuda.core, PyTorch or CuPy."""
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or not 0 <= handle < 1 << 64:
        raise InputError(f"stream={stream!r} is not accepted: pass a PyTorch, CuPy or cuda.core stream, or its handle.")
    return handle or DEFAULT_STREAM


class Ordering:
    def __init__(self, device: Device, stream: Stream) -> None:
        self._device, self._stream = device, stream
        self._event = device.event()
        self._streams: Recent[int, Stream] = Recent(16)
        self.in_flight: deque[tuple[Event, object]] = deque()  # calls that returned early, and the arrays that they use

    def _borrowed(self, handle: int) -> Stream:
        return self._streams.get(handle) or self._streams.put(handle, self._device.borrow_stream(handle))

    def follow(self, handles: Iterable[int]) -> None:
        """Our next work waits for all that those streams hold now."""
        for handle in handles:
            other = self._borrowed(handle)
            if not other.idle():  # asking is far cheaper than a fence, which the GPU itself has to pass along
                other.record(self._event)
                self._stream.wait_for(self._event)

    def hand_over(self, handle: int, done: Event, arrays: object) -> None:
        """That stream's next work waits for all that ours holds now."""
        while self.in_flight and self.in_flight[0][0].passed():
            self.in_flight.popleft()
        self._stream.record(done)
        self.in_flight.append((done, arrays))
        self._borrowed(handle).wait_for(done)

    def wait(self) -> None:
        self._stream.wait()
        self.in_flight.clear()
