"""The GPU and the emulator, behind one interface."""

import re
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from cudaep.errors import DeviceError, not_accepted

if TYPE_CHECKING:
    from cudaep.device.cuda.context import Context
    from cudaep.device.interface import Device

_contexts: dict[int, "Context"] = {}
_opened: dict[str, "Device"] = {}
_lock = threading.RLock()


def _ordinal(name: str) -> int | None:
    """None is the emulator."""
    found = re.fullmatch(r"emulator|cuda(?::([0-9]{1,4}))?", name.strip().lower())
    if found is None:
        raise not_accepted("device", name, "'cuda:0', another 'cuda:N', or 'emulator'")
    return None if found[0] == "emulator" else int(found[1] or 0)


def start_driver(name: str) -> None:
    """The slow part of `open_device`. It needs neither NumPy nor the GIL, so it can run beside the imports."""
    if (ordinal := _ordinal(name)) is not None:
        from cudaep.device.cuda.context import Context

        with _lock:
            if ordinal not in _contexts:
                _contexts[ordinal] = Context(ordinal)


def load_libraries(name: str) -> None:
    """What every model on that device needs, and which can be loaded while the driver starts."""
    if _ordinal(name) is not None:
        import cudaep.device.cuda.device  # noqa: F401
        from cudaep.kernels import nvrtc

        with suppress(DeviceError):  # a missing driver is reported first
            nvrtc.library()


def open_device(name: str) -> "Device":
    """The process's one instance of "cuda", "cuda:N" or "emulator"."""
    ordinal = _ordinal(name)
    name = "emulator" if ordinal is None else f"cuda:{ordinal}"
    with _lock:
        if name not in _opened:
            if ordinal is None:
                from cudaep.device.emulator.device import Emulator

                _opened[name] = Emulator()
            else:
                from cudaep.device.cuda.device import CudaDevice

                start_driver(name)
                _opened[name] = CudaDevice(_contexts[ordinal])
        return _opened[name]


def opened_devices() -> list["Device"]:
    return list(_opened.values())
