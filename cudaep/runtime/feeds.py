"""Checking what a call was given against what the model declares."""

from collections.abc import Collection, Mapping, Sequence
from difflib import get_close_matches
from typing import Any, TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.device.dlpack import Borrowed, borrow
from cudaep.device.interface import Device
from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.graph.model import Model, TensorInfo

Feed: TypeAlias = Array | Borrowed

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost
_PLACEHOLDERS = frozenset({"", "?", "*", "-1", "None", "none", "unk", "dynamic"})  # names that tie no two axes


def shared_name(dimension: int | str | None) -> str | None:
    return dimension if isinstance(dimension, str) and dimension not in _PLACEHOLDERS else None


def unknown_name(kind: str, name: object, names: Collection[str]) -> str:
    close = get_close_matches(str(name), names, 1)
    advice = f" Did you mean {close[0]!r}?" if close else ""
    return f"the model has no {kind} {name!r}.{advice} Its {kind}s are {', '.join(map(repr, names)) or 'none'}."


class FeedReader:
    def __init__(self, model: Model, device: Device, stream_handle: int) -> None:
        self._model = model
        self._names = [info.name for info in model.inputs]
        self._device = device
        self._stream_handle = stream_handle

    def read(self, inputs: Mapping[str, Any]) -> tuple[list[Feed], bool]:
        """The arrays in the model's order, and whether any is on the device."""
        try:
            feeds = [inputs[name] for name in self._names]
            complete = len(inputs) == len(feeds)
        except (LookupError, TypeError, ValueError):
            complete = False
        if not complete:
            raise InputError(self._naming_problem(inputs))
        for feed in feeds:
            if type(feed) is not np.ndarray:
                feeds = list(map(self._convert, self._model.inputs, feeds))
                return feeds, Borrowed in map(type, feeds)
        return feeds, False

    def _naming_problem(self, inputs: object) -> str:
        if not isinstance(inputs, Mapping):
            return f"inputs must be a dict of arrays, by the names {self._names}, and not a {type(inputs).__name__}."
        problems = [f"input {name!r} is missing." for name in self._names if name not in inputs]
        for name in inputs:
            if name in self._model.constants:
                problems.append(f"{name!r} is a constant of the model, and cannot be fed.")
            elif name not in self._names:
                problems.append(unknown_name("input", name, self._names))
        return " ".join(problems)

    def _convert(self, info: TensorInfo, given: Any) -> Feed:
        if isinstance(given, np.ndarray | np.generic):
            return np.asarray(given)
        if hasattr(given, "__dlpack__"):
            found = self.on_device(f"input {info.name!r}", given, host=True)
            return found if found.device == self._device.dlpack_device else _host_view(found)
        try:
            array = np.asarray(given)
        except (ValueError, TypeError, RuntimeError) as error:
            raise InputError(
                f"input {info.name!r} is a {type(given).__name__} that does not make one array of numbers. "
                "Pad rows of unequal length, and stack a list of arrays."
            ) from error
        if array.dtype.kind not in "biuf":
            raise InputError(f"input {info.name!r} is a {type(given).__name__}, and not an array of numbers.")
        # Python's numbers have no width of their own, so they take the model's where they fit it.
        with np.errstate(all="ignore"):
            typed = array.astype(info.dtype)
        return typed if info.dtype in dtypes.FLOATS or np.array_equal(typed, array) else array

    def on_device(self, role: str, given: object, host: bool = False) -> Borrowed:
        try:
            found = borrow(given, self._stream_handle)
        except InputError as error:
            raise InputError(f"{role}: {error}") from error
        if found.device != self._device.dlpack_device and not (host and found.device[0] in _HOST_DEVICES):
            place = "the host" if found.device[0] in _HOST_DEVICES else f"DLPack device {found.device}"
            raise InputError(f"{role} is on {place}, but the session runs on {self._device.name}. Move it there.")
        if found.address % found.dtype.itemsize and found.device[0] not in _HOST_DEVICES:
            raise InputError(f"{role} is not aligned to its {found.dtype.itemsize}-byte elements. Copy it first.")
        return found

    def check(self, feeds: Sequence[Feed]) -> None:
        seen: dict[str, tuple[str, int]] = {}
        for info, feed in zip(self._model.inputs, feeds, strict=True):
            assert info.dtype is not None
            if feed.dtype not in (info.dtype, info.dtype.newbyteorder()):
                raise InputError(
                    f"input {info.name!r} is {feed.dtype}, but the model takes {info.dtype}. Convert it with astype."
                )
            if info.shape is None:
                continue
            declared = f"[{', '.join('?' if size is None else str(size) for size in info.shape)}]"
            if len(feed.shape) != len(info.shape):
                raise InputError(
                    f"input {info.name!r} has rank {len(feed.shape)}, with shape {list(feed.shape)}, "
                    f"but the model takes rank {len(info.shape)}: {declared}."
                )
            for axis, (size, wanted) in enumerate(zip(feed.shape, info.shape, strict=True)):
                if isinstance(wanted, int) and size != wanted:
                    raise InputError(
                        f"input {info.name!r} has shape {list(feed.shape)}, but the model takes {declared}: "
                        f"axis {axis} must be {wanted}."
                    )
                if (name := shared_name(wanted)) and seen.setdefault(name, (info.name, size))[1] != size:
                    raise InputError(
                        f"the dimension {name!r} is {seen[name][1]} in input {seen[name][0]!r}, but {size} in input "
                        f"{info.name!r}. The model says that they are equal."
                    )


class _HostMemory:
    def __init__(self, tensor: Borrowed) -> None:
        self._tensor = tensor
        itemsize = tensor.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "typestr": f"<u{itemsize}",
            "shape": tensor.shape,
            "strides": tensor.strides and tuple(stride * itemsize for stride in tensor.strides),
            "data": (tensor.address, True),
        }


def _host_view(tensor: Borrowed) -> Array:
    """`numpy.from_dlpack` would refuse bfloat16."""
    return np.asarray(_HostMemory(tensor)).view(tensor.dtype) if tensor.nbytes else np.empty(tensor.shape, tensor.dtype)
