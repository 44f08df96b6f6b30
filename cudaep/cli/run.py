"""`cudaep run`."""

import argparse
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.cli.inputs import inputs_of
from cudaep.cli.models import locate, options_of
from cudaep.cli.output import OK, as_json, print_table, writable
from cudaep.dtypes import Array
from cudaep.errors import OptionError
from cudaep.session import Session

_SHOWN_VALUES = 6


def flattened(outputs: dict[str, Any]) -> dict[str, Any]:
    """Each element of a sequence is an output of its own, and an empty optional is none."""
    arrays: dict[str, Any] = {}
    for name, value in outputs.items():
        if isinstance(value, list):
            arrays |= {f"{name}[{index}]": array for index, array in enumerate(value)}
        elif value is not None:
            arrays[name] = value
    return arrays


def _for_numpy(array: Any) -> Any:
    """Its files cannot name the types of ml_dtypes. These wider ones hold all their values."""
    return array if array.dtype.isbuiltin == 1 else array.astype(dtypes.widened(dtypes.decoded(array.dtype)))


def _save(path: Path, outputs: dict[str, Any]) -> None:
    if path.suffix.lower() == ".json":
        path.write_text(as_json(outputs))
    elif path.suffix.lower() == ".npy" and len(outputs) == 1:
        with path.open("wb") as file:
            np.save(file, _for_numpy(*outputs.values()))
    elif path.suffix.lower() == ".npy":
        raise OptionError(f"{path} can hold one array, and there are {len(outputs)}. Use .npz.")
    else:  # numpy.savez would take an output named "file" for its own argument
        with zipfile.ZipFile(path, "w") as archive:
            for name, array in outputs.items():
                with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                    np.save(member, _for_numpy(array))


def _glimpse(array: Array) -> str:
    values = [
        f"{value:.5g}" if isinstance(value, float) else str(value) for value in array.flat[:_SHOWN_VALUES].tolist()
    ]
    return " ".join(values) + " ..." * (array.size > _SHOWN_VALUES)


def command(arguments: argparse.Namespace) -> int:
    path = writable(arguments.output, ".npz", ".npy", ".json")
    with Session(locate(arguments), **options_of(arguments)) as session:
        if path and path.suffix.lower() == ".npy" and len(arguments.only or session.outputs) > 1:
            raise OptionError(f"{path} can hold one output. Choose it with --only, or use .npz.")
        outputs = flattened(session.run(inputs_of(arguments, session), arguments.only))
    if path:
        _save(path, outputs)
    if arguments.json:
        described = {
            name: {"dtype": str(array.dtype), "shape": array.shape} | ({} if path else {"values": array})
            for name, array in outputs.items()
        }
        print(as_json({"outputs": described}))
    else:
        print_table((name, array.dtype, list(array.shape), _glimpse(array)) for name, array in outputs.items())
    return OK
