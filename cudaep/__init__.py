"""cudaep runs ONNX models on NVIDIA GPUs."""

import importlib
from typing import TYPE_CHECKING

from cudaep.errors import (
    CancelledError,
    CaptureError,
    CompileError,
    DeviceError,
    Error,
    InputError,
    ModelError,
    OptionError,
    OutOfMemoryError,
    UnsupportedError,
)

if TYPE_CHECKING:
    from cudaep.generation.generator import Generator
    from cudaep.observe.snapshot import metrics
    from cudaep.observe.trace import Trace, profile, report
    from cudaep.oneshot import clear_sessions, run
    from cudaep.residency.ranges import load_ranges
    from cudaep.runtime.arrays import DeviceArray
    from cudaep.runtime.sharing import memory_usage, set_memory_limit
    from cudaep.session import Session

__all__ = [
    "CancelledError",
    "CaptureError",
    "CompileError",
    "DeviceArray",
    "DeviceError",
    "Error",
    "Generator",
    "InputError",
    "ModelError",
    "OptionError",
    "OutOfMemoryError",
    "Session",
    "Trace",
    "UnsupportedError",
    "clear_sessions",
    "load_ranges",
    "memory_usage",
    "metrics",
    "profile",
    "report",
    "run",
    "set_memory_limit",
]
__version__ = "0.1.0"

# These bring in NumPy and ONNX, which take most of a second.
_ON_FIRST_USE = {
    "DeviceArray": "runtime.arrays",
    "Generator": "generation.generator",
    "Session": "session",
    "Trace": "observe.trace",
    "clear_sessions": "oneshot",
    "load_ranges": "residency.ranges",
    "memory_usage": "runtime.sharing",
    "metrics": "observe.snapshot",
    "profile": "observe.trace",
    "report": "observe.trace",
    "run": "oneshot",
    "set_memory_limit": "runtime.sharing",
}


def __getattr__(name: str) -> object:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'cudaep' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"cudaep.{_ON_FIRST_USE[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return __all__
