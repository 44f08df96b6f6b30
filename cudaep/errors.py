"""Every error that cudaep raises on purpose."""

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, ParamSpec

P = ParamSpec("P")


class Error(Exception):
    """The base of all cudaep errors."""

    produced: Any = None  # where it cut a generator's output short: the output so far


class OptionError(Error, ValueError):
    """An option is unknown, or has a value that is not accepted."""


class ModelError(Error, ValueError):
    """The model cannot be read, or breaks the rules of ONNX."""


class UnsupportedError(Error):
    """The model is valid, but asks for something that cudaep cannot run."""


class InputError(Error, ValueError):
    """The arrays of one call do not fit the model. The session stays usable."""


class CancelledError(Error):
    """The `cancel` event was set while loading."""


class OutOfMemoryError(Error, MemoryError):
    """A lease would pass a limit, or the device has no room."""


class DeviceError(Error, RuntimeError):
    """The driver, a CUDA library or the emulator is missing, or a call to it failed."""


class CompileError(DeviceError):
    """A kernel did not compile. The message holds the compiler's log."""


class CaptureError(DeviceError):
    """Steps could not be recorded as a CUDA graph. Nothing ran, and they can still be launched."""


def did_you_mean(name: object, names: Iterable[str]) -> str:
    """A sentence to append to a message, or nothing if no name is close."""
    from difflib import get_close_matches

    return "".join(f" Did you mean {close!r}?" for close in get_close_matches(str(name), names, 1))


def not_accepted(name: str, value: object, wanted: str) -> OptionError:
    return OptionError(f"{name}={value!r} is not accepted: use {wanted}.")


def insisting(free: Callable[P, None]) -> Callable[P, None]:
    """For cleaning up, which nobody will ask for again. It gets a second try, and goes on from where it failed."""

    @functools.wraps(free)
    def twice(*arguments: P.args, **named: P.kwargs) -> None:
        try:
            free(*arguments, **named)
        except Error:
            with suppress(Error):
                free(*arguments, **named)
            raise

    return twice
