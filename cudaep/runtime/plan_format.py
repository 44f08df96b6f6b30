"""Plans as bytes. They are pickles that can name nothing but plain data, so reading one runs no code of its own."""

import copyreg
import dataclasses
import io
import pickle
from collections.abc import Sequence
from types import SimpleNamespace
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.graph import model
from cudaep.graph.files import File
from cudaep.kernels import packing
from cudaep.plan import plan, sizes, steps, weights
from cudaep.runtime import planner

_FIELDS = {
    kind: {field.name for field in dataclasses.fields(kind)}
    for module in (plan, sizes, steps, weights, model, packing, planner)
    for kind in vars(module).values()
    if isinstance(kind, type) and dataclasses.is_dataclass(kind) and kind.__module__ == module.__name__
}
_FIELDS[steps.Launch] -= {"packed", "job"}  # only planning reads them
_OUTSIDE = File, steps.Track, np.dtype


def _array(dtype: dtypes.DType, shape: tuple[int, ...], data: bytes) -> dtypes.Array:
    return np.frombuffer(data, dtype).reshape(shape)


def _placed(place: int) -> object:
    """Stands for `_outside(files)[place]`, which the reader looks up. `persistent_id` is asked of every integer."""
    raise NotImplementedError


_MAKERS: tuple[Any, ...] = *_FIELDS, sizes.Size, range, _array, _placed
_NAMED = {(each.__module__, each.__name__): each for each in _MAKERS}


def _outside(files: Sequence[File]) -> list[object]:
    """What a pickle refers to by its place in this list."""
    return [*files, *steps.Track, *sorted(dtypes.STORED, key=str)]


class _Writer(pickle.Pickler):
    def __init__(self, target: Any, files: Sequence[File]) -> None:
        super().__init__(target, protocol=5)
        self._places = {each: place for place, each in enumerate(_outside(files))}
        self._sources: dict[str, str] = {}

    def reducer_override(self, obj: Any) -> Any:
        kind = type(obj)
        if kind in _FIELDS:  # without what they have cached, such as hashes, which differ between processes
            state = {name: value for name, value in vars(obj).items() if name in _FIELDS[kind]}
            if kind is steps.Kernel:
                state["source"] = self._sources.setdefault(obj.source, obj.source)
            elif kind is sizes.Trace:
                state |= {"_results": {}, "_bounds": {}}
            return copyreg.__newobj__, (kind,), state  # type: ignore[attr-defined]
        if isinstance(obj, _OUTSIDE) and obj in self._places:
            return _placed, (self._places[obj],)
        if kind is np.ndarray:
            return _array, (obj.dtype, obj.shape, obj.tobytes())
        if kind in (sizes.Size, range) or any(obj is each for each in _MAKERS):
            return NotImplemented
        raise pickle.PicklingError(f"a {kind.__name__} is no plain data")


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes, files: Sequence[File]) -> None:
        super().__init__(io.BytesIO(data))
        self._named = _NAMED | {(__name__, _placed.__name__): _outside(files).__getitem__}

    def find_class(self, module: str, name: str) -> Any:
        return self._named[module, name]


def to_bytes(data: object, files: Sequence[File]) -> list[bytes]:
    """In parts, so that large constants are not copied.

    Raises `pickle.PicklingError` where there is more than plain data, such as a size that a function computes.
    """
    parts: list[bytes] = []
    _Writer(SimpleNamespace(write=parts.append), files).dump(data)
    return parts


def from_bytes(data: bytes, files: Sequence[File]) -> Any:
    return _Reader(data, files).load()
