"""A model's first plans, kept on disk for the next time that the same files are opened.

An entry's name follows from the code, the card, the options and the identity of the files. It also lists every range
of the files that was read to make it, and serves only if those hold the same bytes, whatever their timestamps say.
"""

import hashlib
import os
import pickle
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import onnx

from cudaep import disk_cache, watch
from cudaep.graph.files import File
from cudaep.graph.model import all_nodes
from cudaep.graph.read import OpenModel
from cudaep.residency.packer import Packer
from cudaep.runtime.plan_format import from_bytes, to_bytes
from cudaep.runtime.planner import Planner

T = TypeVar("T")

LEAST_NODES = 100  # fewer are planned in a few milliseconds
FOLDER_BYTES = 1 << 30
enabled = True  # until code from outside the package has a say in plans


def _stamps(folder: str) -> Iterator[str]:
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if entry.name.endswith((".py", ".so", ".cu", ".cuh")):
            status = entry.stat()
            yield f"{entry.path} {status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
        elif entry.is_dir() and entry.name != "__pycache__":
            yield from _stamps(entry.path)


def _code() -> str:
    libraries = (library.__version__ for library in (np, ml_dtypes, onnx))
    return disk_cache.digest(sys.version, *libraries, *_stamps(os.path.dirname(disk_cache.__file__)))


_CODE = _code()


def _contents(files: Sequence[File], ranges: Sequence[Sequence[tuple[int, int]]]) -> bytes:
    digest = hashlib.sha256()
    for file, own in zip(files, ranges, strict=True):
        for position, nbytes in own:
            file.read_into(data := memoryview(bytearray(nbytes)), position)
            digest.update(data)
    return digest.digest()


class StoredPlans:
    """A plan also follows from those before it, which gave codes to faults and chose what is packed.

    So entries form a chain, and none serves once the planner has made a plan outside it.
    """

    def __init__(
        self, source: OpenModel, planner: Planner, packer: Packer, before_planning: Callable[[], None]
    ) -> None:
        self._before_planning = before_planning
        self._files, self._planner, self._packer = source.files, planner, packer
        large = sum(1 for _ in all_nodes(source.model.nodes)) >= LEAST_NODES
        self._usable = large and source.only_files and all(file.stamp_tells for file in source.files)
        self._chain = [_CODE, repr((planner.settings, packer.policy, [file.stamp for file in source.files]))]
        self._finished = 0

    def recall(self, request: str, make: Callable[[], T]) -> T:
        """What `make` returns. `request` must spell all that decides it, besides the model and the planner."""
        planner, packer = self._planner, self._packer
        if not (enabled and self._usable and planner.finished == self._finished):
            self._before_planning()
            return make()
        self._usable = False  # if this is interrupted
        self._chain.append(request)
        path = disk_cache.folder("plans") / disk_cache.digest(*self._chain)
        made: T
        if found := self._read(path):
            made, planner.faults.codes, packer.forms, packer.decided = found
        else:
            self._before_planning()
            made = make()
            self._write(path, (made, planner.faults.codes, packer.forms, packer.decided))
        self._usable, self._finished = True, planner.finished
        return made

    def _read(self, path: Path) -> Any:
        if (data := disk_cache.read(path)) is not None:
            with suppress(Exception), watch.span("host", "read a stored plan"):  # an unreadable entry is a missing one
                ranges, contents, state = from_bytes(data, self._files)
                if _contents(self._files, ranges) == contents:
                    return state
        return None

    def _write(self, path: Path, state: object) -> None:
        ranges = [sorted(file.ranges_read.copy()) for file in self._files]
        with suppress(pickle.PicklingError):
            data = to_bytes((ranges, _contents(self._files, ranges), state), self._files)
            if _code() == _CODE:  # or the package has been upgraded beneath this process
                disk_cache.write(path, data, FOLDER_BYTES)
