"""Checking what a call was given against what the model declares."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Device
from cudaep.dtypes import Array, DType
from cudaep.errors import InputError, did_you_mean
from cudaep.graph.model import Model
from cudaep.runtime.conversion import converted

Feed: TypeAlias = Array | Borrowed

_HOST_DEVICES = (1, 3)  # DLPack's kDLCPU and kDLCUDAHost
_PLACEHOLDERS = frozenset({"", "?", "*", "-1", "None", "none", "unk", "dynamic"})  # names that tie no two axes


def shared_name(dimension: int | str | None) -> str | None:
    return dimension if isinstance(dimension, str) and dimension not in _PLACEHOLDERS else None


def unknown_name(kind: str, name: object, names: Collection[str]) -> str:
    listed = ", ".join(map(repr, names)) or "none"
    return f"the model has no {kind} {name!r}.{did_you_mean(name, names)} Its {kind}s are {listed}."


def spelled_shape(shape: Sequence[object]) -> str:
    return f"[{', '.join('?' if size is None else str(size) for size in shape)}]"


class FeedReader:
    def __init__(self, model: Model, device: Device) -> None:
        self._model, self._device = model, device
        self._names = [info.name for info in model.inputs]
        self.roles = [*(f"input {name!r}" for name in self._names), *(f"out[{info.name!r}]" for info in model.outputs)]

    def read(self, inputs: Mapping[str, Any]) -> list[Any]:
        """What was given, in the model's order."""
        try:
            given = [inputs[name] for name in self._names]
            if len(inputs) == len(given):
                return given
        except (LookupError, TypeError, ValueError):
            pass
        raise InputError(self._naming_problem(inputs))

    def _naming_problem(self, inputs: object) -> str:
        if not isinstance(inputs, Mapping):
            return f"inputs must be a dict of arrays, by the names {self._names}, and not a {type(inputs).__name__}."
        problems = [f"input {name!r} is missing." for name in self._names if name not in inputs]
        for name in inputs:
            if name in self._names or any(name == info.name for info in self._model.optional_inputs):
                continue
            if name in self._model.constants:
                problems.append(f"{name!r} is a constant of the model, and cannot be fed.")
            else:
                problems.append(unknown_name("input", name, self._names))
        return " ".join(problems)

    def on_host(self, index: int, given: Any) -> Array:
        """For an argument that is not on the device. Only an input may be so."""
        role, is_input = self.roles[index], index < len(self._names)
        if isinstance(given, Borrowed):
            on_host = given.device[0] in _HOST_DEVICES
            if on_host and is_input:
                return _host_view(given)
            place = "the host" if on_host else f"DLPack device {given.device}"
            raise InputError(f"{role} is on {place}, but the session runs on {self._device.name}. Move it there.")
        if not is_input:
            raise InputError(f"{role} is a {type(given).__name__}, and not an array. Pass one that has __dlpack__.")
        if isinstance(given, np.ndarray | np.generic):
            return np.asarray(given)
        return converted(given, self._model.inputs[index])  # Python's numbers have no width of their own

    def check(self, feeds: Sequence[Feed]) -> None:
        for info, feed in zip(self._model.inputs, feeds, strict=True):
            assert info.dtype is not None
            if feed.dtype != info.dtype and feed.dtype != info.dtype.newbyteorder():
                raise InputError(
                    f"input {info.name!r} is {feed.dtype}, but the model takes {info.dtype}. Convert it with astype."
                )
            if info.shape is None:
                continue
            shape = feed.shape
            if len(shape) != len(info.shape):
                raise InputError(
                    f"input {info.name!r} has rank {len(shape)}, with shape {list(shape)}, "
                    f"but the model takes rank {len(info.shape)}: {spelled_shape(info.shape)}."
                )
            for axis, (size, wanted) in enumerate(zip(shape, info.shape, strict=True)):
                if isinstance(wanted, int) and size != wanted:
                    raise InputError(
                        f"input {info.name!r} has shape {list(shape)}, but the model takes "
                        f"{spelled_shape(info.shape)}: axis {axis} must be {wanted}."
                    )

    def _disagreement(self, feeds: Sequence[Feed]) -> str:
        seen: dict[str, tuple[str, int]] = {}
        for info, feed in zip(self._model.inputs, feeds, strict=True):
            for size, wanted in zip(feed.shape, info.shape or (), strict=False):
                if (name := shared_name(wanted)) and seen.setdefault(name, (info.name, size))[1] != size:
                    return (
                        f"the dimension {name!r} is {seen[name][1]} in input {seen[name][0]!r}, but {size} in input "
                        f"{info.name!r}. The model says that they are equal."
                    )
        return ""

    def blame(self, feeds: Sequence[Feed], error: InputError) -> InputError:
        """For an error of the nodes, whose cause may be axes of one name that differ.

        Those are no error by themselves, since published models use one name for unrelated axes.
        """
        problem = self._disagreement(feeds)
        return InputError(f"{problem} {error}") if problem else error


def check_target(role: str, target: Borrowed, shape: tuple[int, ...], dtype: DType) -> None:
    """Of an array of `out`, against its output."""
    if target.shape != shape or target.dtype != dtype:
        raise InputError(f"{role} is {target.dtype} {list(target.shape)}, but the output is {dtype} {list(shape)}.")
    if target.read_only or (
        target.strides and any(n > 1 and not s for n, s in zip(shape, target.strides, strict=True))
    ):
        raise InputError(f"{role} is read-only or broadcast, and cannot be written.")


def check_sharing(roles: Sequence[str], spans: list[tuple[int, int, int]], arrays: list[Any]) -> None:
    """Arrays of `out` may only interleave."""
    spans.sort()
    for position, (_, high, index) in enumerate(spans, 1):
        for low, _, other in spans[position:]:
            if low >= high:
                break
            first, second = arrays[index], arrays[other]
            if not (first.strides and second.strides and first.address != second.address):
                raise InputError(f"{roles[index]} shares memory with another array of out.")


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
