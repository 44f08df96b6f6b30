"""CUDA does not survive a fork, and neither do locks that other threads held."""

import functools
import os
from collections.abc import Callable
from contextlib import ExitStack

from cudaep.errors import DeviceError

forked = False  # from a process that had used a device. It is a flag, since getpid is a system call on every run


def _note_fork() -> None:
    global forked
    forked = True


@functools.cache
def _watch() -> None:
    os.register_at_fork(after_in_child=_note_fork)


def claim() -> None:
    """This process is about to use a device."""
    refuse_if_forked()
    _watch()


def release(soon: Callable[[Callable[[], None]], None], resources: ExitStack) -> None:
    """A forked child leaves them to its parent."""
    if not forked:
        soon(resources.close)


def refuse_if_forked() -> None:
    if forked:
        raise DeviceError(
            "this process was forked from one that had used cudaep, and a device cannot be used across a fork. "
            "Start workers with spawn, as in multiprocessing.get_context('spawn')."
        )
