"""The real `onnxruntime` package, which is imported only when something is left to it."""

import functools
import importlib
import importlib.util
import sys
from typing import Any

from cudaep import errors
from cudaep.onnxruntime.capi import onnxruntime_pybind11_state as ours

STATE = "onnxruntime.capi.onnxruntime_pybind11_state"


def is_installed() -> bool:
    spec = importlib.util.find_spec("onnxruntime")
    return spec is not None and spec.name == "onnxruntime"  # `install` may have put this layer under that name


def original(name: str) -> Any:
    """A class or function of the real package, from modules that `install` leaves alone."""
    wrappers = importlib.import_module("onnxruntime.capi.onnxruntime_inference_collection")
    return getattr(wrappers, name, None) or getattr(importlib.import_module(STATE), name)


@functools.cache
def _error_type(named: Any, kind: Any, real: Any) -> type[errors.Error]:
    bases = (named, *(base for base in (kind, real) if not issubclass(named, base)))
    # A type that is made here cannot be found by its name, so another process gets the named one.
    return type(named.__name__, bases, {"__module__": named.__module__, "__reduce__": lambda self: (named, self.args)})


def translated(error: errors.Error, named: type[errors.Error] | None = None) -> errors.Error:
    """The same error, which handlers for ONNX Runtime's catch too: those of this layer, and of the real package."""
    if named is None:
        kinds = (
            (errors.InputError, ours.InvalidArgument),
            (errors.ModelError, ours.InvalidProtobuf),
            (errors.UnsupportedError, ours.NotImplemented),
        )
        named = next((name for kind, name in kinds if isinstance(error, kind)), ours.Fail)
    if isinstance(error, named):
        return error
    real = getattr(sys.modules.get(STATE), named.__name__, named)
    return _error_type(named, type(error), real)(*error.args)  # type: ignore[arg-type]


def invalid(message: str) -> errors.Error:
    return translated(errors.InputError(message))
