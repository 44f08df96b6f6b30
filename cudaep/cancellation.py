"""Lets long loops anywhere below a call notice that its caller has given up."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from cudaep.errors import CancelledError

POLL_SECONDS = 0.02  # the longest that a wait goes without a checkpoint

_cancel: ContextVar[threading.Event | None] = ContextVar("cancel", default=None)
_interrupts: list[int] = []  # those that are being held back


def _hold_interrupt(number: int, _: object) -> None:
    _deliver_interrupt()  # a second Ctrl-C does not wait
    _interrupts.append(number)


def _deliver_interrupt() -> None:
    if _interrupts and threading.current_thread() is threading.main_thread():
        _interrupts.clear()
        raise KeyboardInterrupt


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Ctrl-C waits for a checkpoint or for the end, so that it cannot part a driver call from its bookkeeping.

    A program's own handler for it is left alone.
    """
    on_main_thread = threading.current_thread() is threading.main_thread()
    if not on_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, _hold_interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
        _deliver_interrupt()


def checkpoint() -> None:
    _deliver_interrupt()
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
