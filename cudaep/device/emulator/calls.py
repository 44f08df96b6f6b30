"""The way into every emulator call: the lock, the counts and the failures that tests ask for."""

import contextlib
import threading
from collections import Counter
from collections.abc import Callable, Iterator

from cudaep.errors import CaptureError, DeviceError, Error, OptionError, OutOfMemoryError

# One lock serves all emulators, since they share the kernels' runtime. It is reentrant for the sake of finalizers.
LOCK = threading.RLock()

# Every call, and the error that it is most likely to meet on a GPU.
_FAILURES: dict[str, type[Error]] = {
    **dict.fromkeys(("allocate", "reserve", "map", "create_page", "map_page", "pin"), OutOfMemoryError),
    "release_page": DeviceError,
    **dict.fromkeys(("memory_info", "free", "unreserve", "unmap", "unpin", "wait", "load", "program"), DeviceError),
    **dict.fromkeys(("event", "event_passed", "event_wait", "event_close"), DeviceError),
    **dict.fromkeys(("stream", "borrow_stream", "stream_idle", "stream_wait", "stream_close"), DeviceError),
    **dict.fromkeys(("record", "wait_for", "upload", "download", "copy", "zero"), DeviceError),
    **dict.fromkeys(("program_launch", "program_close", "graph_launch", "graph_close"), DeviceError),
    "capture": CaptureError,
}


class Calls:
    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._planned: dict[str, dict[int, Error]] = {name: {} for name in _FAILURES}  # by the calls left to pass

    def fail(self, name: str, nth: int, error: Error | None) -> None:
        if name not in _FAILURES or nth < 1:
            raise OptionError(f"call {nth} of {name!r} cannot fail: count from 1, and name one of {sorted(_FAILURES)}.")
        with LOCK:
            self._planned[name][nth - 1] = error or _FAILURES[name](f"{name} failed, as the emulator was asked to.")

    def heal(self) -> None:
        with LOCK:
            self._planned = {name: {} for name in _FAILURES}

    @contextlib.contextmanager
    def enter(self, name: str) -> Iterator[None]:
        with LOCK:
            self.counts[name] += 1
            planned = self._planned[name]
            self._planned[name] = {left - 1: error for left, error in planned.items() if left}
            if 0 in planned:
                raise planned[0]
            yield


class Handle:
    """What the emulator hands out, and refuses to use once it is closed."""

    def __init__(self, calls: Calls, kind: str) -> None:
        self._calls = calls
        self._kind = kind
        self._closed = False

    def require_open(self) -> None:
        if self._closed:
            raise DeviceError(f"this {self._kind} is closed.")

    def close(self) -> None:
        with LOCK:
            if not self._closed:
                with self._calls.enter(f"{self._kind}_close"):
                    self._closed = True

    def _wait(self, name: str, wait: Callable[[], None]) -> None:
        """On a GPU, a wait that fails tells of work that has ended badly. None of it is still to come."""
        with LOCK:
            self.require_open()
            wait()
            with self._calls.enter(name):
                pass

    @contextlib.contextmanager
    def _call(self, name: str) -> Iterator[None]:
        with self._calls.enter(name):
            self.require_open()
            yield
