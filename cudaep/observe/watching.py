"""Putting a watcher in place, for every session of the process."""

import threading
from types import TracebackType
from typing import Self

from cudaep import watch
from cudaep.errors import Error
from cudaep.observe.opened import opened

_one_at_a_time = threading.Lock()


def _rebind() -> None:
    """Each session makes its programs again, and captures again, on its next calls."""
    for observed in opened():
        with observed._paused() as is_open:
            if is_open:
                observed._holder.rebind()


class Watching(watch.Watcher):
    """Watches inside a `with` block."""

    def __enter__(self) -> Self:
        if not _one_at_a_time.acquire(blocking=False):
            raise Error("a trace or profile is already open in this process. End that one first.")
        watch.watcher = self
        try:
            _rebind()
        except BaseException:
            self.__exit__(None, None, None)
            raise
        return self

    def __exit__(self, kind: object, error: object, traceback: TracebackType | None) -> None:
        watch.watcher = None
        try:
            _rebind()
        finally:
            _one_at_a_time.release()
