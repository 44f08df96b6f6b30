"""A call's inputs, from files or at random."""

import argparse
import io
import json
import math
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.cli.output import note
from cudaep.dtypes import Array
from cudaep.errors import InputError
from cudaep.graph.model import TensorInfo
from cudaep.runtime.conversion import converted
from cudaep.runtime.feeds import shared_name, unknown_name
from cudaep.runtime.planner import nominal_shape
from cudaep.session import Session

MOST_RANDOM_BYTES = 16 << 30
_ADVICE = " The inputs were made up: give their sizes with --shape or --dim, or their values with --input."
_NUMPY_MAGIC = b"\x93NUMPY", b"PK"
_SMALLEST_VOCABULARY = 100
# A decoder's mask, as the onnxruntime-genai builder and Optimum name its length.
_TOTAL_LENGTHS = "total_sequence_length", "past_sequence_length + sequence_length", "past_sequence_length + 1"


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    for name, count in Counter(name for name, _ in pairs).most_common(1):
        if count > 1:
            raise ValueError(f"{name!r} is given twice")
    return dict(pairs)


def _read(name: str) -> Any:
    """An array, nested lists, or a dict of those. Its contents tell the format."""
    try:
        contents = Path(name).expanduser().read_bytes()  # at once, since it may be a pipe
        if not contents.startswith(_NUMPY_MAGIC):
            return json.loads(contents, object_pairs_hook=_without_repeats)
        found = np.load(io.BytesIO(contents), allow_pickle=False)
        return found if isinstance(found, np.ndarray) else dict(found)
    except OSError as error:
        raise InputError(f"{name} cannot be read: {error.strerror or error}.") from error
    except Exception as error:  # zipfile, zlib and NumPy's parser of headers share no narrower base
        raise InputError(f"{name} is not a .npy, .npz or JSON file of numbers: {str(error).rstrip('.')}.") from error


def _from_files(entries: Sequence[str], infos: Mapping[str, TensorInfo]) -> dict[str, Array]:
    arrays: dict[str, Array] = {}
    for entry in entries:
        named = max((name for name in infos if entry.startswith(f"{name}=")), key=len, default=None)
        if named is None and "=" in entry and not Path(entry).exists():
            raise InputError(unknown_name("input", entry.partition("=")[0], infos))
        file = entry if named is None else entry[len(named) + 1 :]
        found = _read(file)
        if named is not None and isinstance(found, dict):
            if named not in found and len(found) != 1:
                raise InputError(f"{file} holds {len(found)} arrays, and none of them is named {named!r}.")
            found = found.get(named, next(iter(found.values())))
        if not isinstance(found, dict):
            if named is None and len(infos) != 1:
                raise InputError(f"say which input {file} is, as in --input NAME={file}. The inputs are {list(infos)}.")
            found = {named or next(iter(infos)): found}
        elif list(found) == ["arr_0"] and len(infos) == 1:  # as numpy.savez names an array that was given no name
            found = dict(zip(infos, found.values(), strict=True))
        for name, values in found.items():
            if name not in infos:
                raise InputError(f"{file}: {unknown_name('input', name, infos)}")
            if name in arrays:
                raise InputError(f"input {name!r} is given twice.")
            try:
                arrays[name] = converted(values, infos[name], from_json=True)
            except InputError as error:
                raise InputError(f"{file}: {error}") from None
    return arrays


def _assignments(entries: Sequence[str], option: str, example: str) -> dict[str, tuple[int, ...]]:
    found = {}
    for entry in entries:
        name, _, text = entry.rpartition("=")
        sizes = [size for size in re.split(r"[\s,x]+", text.strip("[]() ")) if size]
        if (
            not name
            or not all(re.fullmatch(r"[0-9]{1,12}", size) for size in sizes)
            or (option == "--dim" and len(sizes) != 1)
        ):
            raise InputError(f"{option} {entry!r} is not accepted: write it like {example}.")
        found[name.strip()] = tuple(map(int, sizes))
    return found


def _sizes_in(info: TensorInfo, shape: tuple[int, ...]) -> dict[str, int]:
    """Of its open axes, by the names that `nominal_shape` knows them under."""
    axes = enumerate(zip(info.shape or (), shape, strict=False))
    return {
        shared_name(declared) or f"{info.name}.shape[{axis}]": size
        for axis, (declared, size) in axes
        if not isinstance(declared, int)
    }


def shapes_of(
    arguments: argparse.Namespace,
    infos: Sequence[TensorInfo],
    known: Mapping[str, tuple[int, ...]],
    nominal: Sequence[tuple[int, ...]],
) -> dict[str, tuple[int, ...]]:
    """For every input. `nominal` are shapes that the model took, and so have the sizes that only its nodes fix."""
    shapes = {**_assignments(arguments.shape, "--shape", "x=1,3,224,224"), **known}
    asked = {name: size for name, (size,) in _assignments(arguments.dim, "--dim", "batch_size=8").items()}
    dimensions = dict.fromkeys(filter(None, (shared_name(each) for info in infos for each in info.shape or ())))
    for kind, given, names in ("input", shapes, [info.name for info in infos]), ("dimension", asked, dimensions):
        for name in given.keys() - names:
            raise InputError(unknown_name(kind, name, names))
    sizes: dict[str, int] = {}  # later ones count for more
    for info, shape in zip(infos, nominal, strict=False):
        sizes |= _sizes_in(info, shape)
    for info in infos:
        sizes |= _sizes_in(info, (1,))  # the batch
    sizes |= {name: 0 for name in dimensions if re.fullmatch(r"past_\w+", name)}
    for info in infos:
        asked = _sizes_in(info, shapes.get(info.name, ())) | asked
    sizes |= asked
    if "sequence_length" in sizes:
        total = sizes.get("past_sequence_length", 0) + sizes["sequence_length"]
        sizes |= {name: total for name in _TOTAL_LENGTHS if name not in asked}
    return {info.name: shapes[info.name] if info.name in shapes else nominal_shape(info, sizes) for info in infos}


def _random(info: TensorInfo, shape: tuple[int, ...], longest: int, generator: np.random.Generator) -> Array:
    """Integers follow the input's name, since few models take just any."""
    if info.dtype not in dtypes.STORED or math.prod(shape) * 4 > MOST_RANDOM_BYTES:
        raise InputError(f"input {info.name!r} cannot be made up, as {info.dtype} {list(shape)}. Give it in a file.")
    name = info.name.lower()
    values: Any = 0
    if "mask" in name:
        values = 1
    elif info.dtype not in dtypes.INTEGERS:
        values = generator.standard_normal(shape, np.float32) if info.dtype != dtypes.BOOL else 0
    elif "position" in name and shape:
        values = np.arange(shape[-1])
    elif "len" in name:
        values = longest
    elif "type" not in name and len(shape) > 1:
        values = generator.integers(0, _SMALLEST_VOCABULARY, shape)
    return np.broadcast_to(values, shape).astype(info.dtype)


def inputs_of(arguments: argparse.Namespace, session: Session) -> dict[str, Array]:
    infos = session.inputs
    arrays = _from_files(arguments.input, {info.name: info for info in infos})
    missing = [info for info in infos if info.name not in arrays]
    if missing and arguments.input and not arguments.random:
        raise InputError(f"input {missing[0].name!r} is in no file. Add --input {missing[0].name}=FILE, or --random.")
    known = {name: np.shape(array) for name, array in arrays.items()}
    shapes = shapes_of(arguments, infos, known, session._engine.nominal_shapes)
    longest = max((shape[-1] for shape in shapes.values() if shape), default=1)
    generator = np.random.default_rng(arguments.seed)
    arrays |= {info.name: _random(info, shapes[info.name], longest, generator) for info in missing}
    if missing:
        arguments.advice = _ADVICE
        named = ", ".join(f"{info.name} {list(shapes[info.name])}" for info in missing[:4])
        note(f"Random inputs: {named}{f' and {len(missing) - 4} more' if missing[4:] else ''}.")
    return arrays
