"""CUDA does not survive a fork, and neither do locks that other threads held."""

import os

from cudaep.errors import DeviceError

_owner: list[int] = []  # the process that first opened a session


def claim() -> None:
    refuse_if_forked()
    _owner[:] = [os.getpid()]


def forked() -> bool:
    return bool(_owner) and _owner[0] != os.getpid()


def refuse_if_forked() -> None:
    if forked():
        raise DeviceError(
            "this process was forked from one that had used cudaep, and a device cannot be used across a fork. "
            "Start workers with spawn, as in multiprocessing.get_context('spawn')."
        )
