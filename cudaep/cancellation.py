"""Lets long loops anywhere below a call notice that its caller has given up."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cudaep.errors import CancelledError

POLL_SECONDS = 0.02  # the longest that a wait goes without a checkpoint

_cancel: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)


def checkpoint() -> None:
    if (cancel := _cancel.get()) is not None and cancel.is_set():
        raise CancelledError("loading was cancelled, and its memory was given back. Clear the event to load again.")


@contextmanager
def cancellable(cancel: threading.Event | None) -> Iterator[None]:
    """Checks on the way in and on the way out too, so that a cancelled call never succeeds."""
    token = _cancel.set(cancel)
    try:
        checkpoint()
        yield
        checkpoint()
    finally:
        _cancel.reset(token)
