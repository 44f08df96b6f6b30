"""The GPU and the emulator, behind one interface."""

import re
import threading

from cudaep.device.interface import Device
from cudaep.errors import OptionError

_opened: dict[str, Device] = {}
_lock = threading.Lock()


def open_device(name: str) -> Device:
    """The process's one instance of "cuda", "cuda:N" or "emulator"."""
    found = re.fullmatch(r"emulator|cuda(?::([0-9]{1,4}))?", name.strip().lower())
    if found is None:
        raise OptionError(f"device={name!r} is not accepted: use 'cuda:0', another 'cuda:N', or 'emulator'.")
    ordinal = int(found[1] or 0)
    name = "emulator" if found[0] == "emulator" else f"cuda:{ordinal}"
    with _lock:
        if name not in _opened:
            if name == "emulator":
                from cudaep.device.emulator.device import Emulator

                _opened[name] = Emulator()
            else:
                from cudaep.device.cuda.device import CudaDevice

                _opened[name] = CudaDevice(ordinal)
        return _opened[name]
