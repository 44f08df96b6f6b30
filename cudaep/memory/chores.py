"""A lock that finalizers can leave work with, since they run anywhere and so may never wait for it."""

import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from cudaep.cancellation import uninterrupted


class ChoreLock:
    """Reentrant. Chores run within it, but only as a thread leaves or waits. Ctrl-C does not break in."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()  # threads, waiting ones too
        self._chores: deque[Callable[[], None]] = deque()

    @property
    def inside_here(self) -> bool:
        return threading.get_ident() in self._inside

    @contextmanager
    def __call__(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._inside:
            yield
            return
        with uninterrupted():
            self._inside.add(thread)
            try:
                with self._changed:
                    yield
            finally:
                self._inside.discard(thread)
                self._do_chores_if_free()

    @uninterrupted()
    def soon(self, chore: Callable[[], None]) -> None:
        self._chores.append(chore)
        self._do_chores_if_free()

    def wait(self, seconds: float) -> None:
        """From within: lets others in, until `notify` or for so long."""
        self._do_chores()
        self._changed.wait(seconds)

    def notify(self) -> None:
        self._changed.notify_all()

    def _do_chores_if_free(self) -> None:
        thread = threading.get_ident()
        while self._chores and thread not in self._inside and self._changed.acquire(blocking=False):
            self._inside.add(thread)
            try:
                self._do_chores()
            finally:
                self._changed.release()
                self._inside.discard(thread)

    def _do_chores(self) -> None:
        while self._chores:
            self._chores.popleft()()
