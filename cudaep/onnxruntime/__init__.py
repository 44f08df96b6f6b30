"""cudaep under ONNX Runtime's names: `import cudaep.onnxruntime as ort`, or `install()` for other libraries.

Names that are not here are those of the real package, if that is installed.
"""

import importlib
import sys
from contextlib import ExitStack
from typing import Any

from cudaep.onnxruntime import capi, native, session
from cudaep.onnxruntime.binding import IOBinding
from cudaep.onnxruntime.capi import onnxruntime_pybind11_state
from cudaep.onnxruntime.description import ModelMetadata, NodeArg
from cudaep.onnxruntime.providers import CPU, CUDA
from cudaep.onnxruntime.session import InferenceSession
from cudaep.onnxruntime.settings import (
    ExecutionMode,
    ExecutionOrder,
    GraphOptimizationLevel,
    RunOptions,
    SessionOptions,
)
from cudaep.onnxruntime.values import OrtValue
from cudaep.options import Options

__all__ = [
    "ExecutionMode",
    "ExecutionOrder",
    "GraphOptimizationLevel",
    "IOBinding",
    "InferenceSession",
    "ModelMetadata",
    "NodeArg",
    "OrtValue",
    "RunOptions",
    "SessionOptions",
    "disable_telemetry_events",
    "get_available_providers",
    "get_device",
    "install",
    "preload_dlls",
    "set_default_logger_severity",
    "set_default_logger_verbosity",
    "uninstall",
]
__version__ = "1.32.0"  # the release of ONNX Runtime whose interface this follows

_REPLACED = (
    *("InferenceSession", "IOBinding", "OrtValue", "RunOptions", "SessionOptions"),
    *("get_available_providers", "get_device", "preload_dlls"),
)
_installed = ExitStack()


def get_available_providers() -> list[str]:
    return [CUDA, CPU]


def get_device() -> str:
    return "GPU"


def preload_dlls(cuda: bool = True, cudnn: bool = True, msvc: bool = True, directory: str | None = None) -> None:
    """cudaep finds its libraries by itself."""


def set_default_logger_severity(severity: int) -> None:
    """Of the real package. cudaep logs through `logging`."""
    _tell_native("set_default_logger_severity", severity)


def set_default_logger_verbosity(verbosity: int) -> None:
    _tell_native("set_default_logger_verbosity", verbosity)


def disable_telemetry_events() -> None:
    """Of the real package. cudaep has no telemetry."""
    _tell_native("disable_telemetry_events")


def _tell_native(function: str, *arguments: object) -> None:
    if native.is_installed():
        native.original(function)(*arguments)


def install(**options: Any) -> None:
    """Make `import onnxruntime` give this layer, in this process. `options` are defaults for its sessions."""
    Options.of(options)
    uninstall()
    session.default_options.update(options)
    _installed.callback(session.default_options.clear)
    if native.is_installed():
        real = vars(importlib.import_module("onnxruntime"))
        _installed.callback(real.update, {name: real[name] for name in _REPLACED if name in real})
        real.update({name: globals()[name] for name in _REPLACED})
    else:
        for name in __name__, capi.__name__, onnxruntime_pybind11_state.__name__:
            alias = name.removeprefix("cudaep.")
            sys.modules[alias] = sys.modules[name]
            _installed.callback(sys.modules.pop, alias)


def uninstall() -> None:
    """Undo `install`. Sessions that are open, and names that were imported meanwhile, stay cudaep's."""
    _installed.close()


def __getattr__(name: str) -> Any:
    if name.startswith("__") or not native.is_installed():
        raise AttributeError(f"cudaep.onnxruntime has no {name!r}. Names that it lacks need the onnxruntime package.")
    return getattr(importlib.import_module("onnxruntime"), name)
