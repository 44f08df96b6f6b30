"""The life of what a user opens: calls take turns, a forked child is refused, and closing frees everything."""

import threading
import weakref
from contextlib import ExitStack
from typing import Generic, Self, TypeVar

from cudaep.errors import Error
from cudaep.runtime import process

E = TypeVar("E")


class Handle(Generic[E]):
    def __init__(self, noun: str, engine: E, resources: ExitStack, lock: "threading.Lock | threading.RLock") -> None:
        self._noun, self._engine, self._lock = noun, engine, lock
        self._closed = False
        self._finalizer = weakref.finalize(self, process.release, resources)
        self._finalizer.atexit = False  # other threads and exit handlers may still be running it

    def _turn(self) -> "threading.Lock | threading.RLock":
        if process.forked:
            process.refuse_if_forked()  # before the lock, which a thread of the parent may have held
        return self._lock

    def _open(self) -> E:
        if self._closed:
            raise Error(f"the {self._noun} is closed. Open a new one.")
        return self._engine

    def close(self) -> None:
        """Give back all device memory. Arrays that were returned stay valid."""
        if not process.forked:
            with self._lock:
                self._closed = True
                self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
