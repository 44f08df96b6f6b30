"""A model's first plans, kept on disk for the next time that the same files are opened.

An entry's name follows from the code, the card, the options and the identity of the files. It also lists every range
of the files that was read to make it, and serves only if those hold the same bytes, whatever their timestamps say.
"""

import hashlib
import os
import pickle
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import ml_dtypes
import numpy as np
import onnx

from cudaep import disk_cache, watch
from cudaep.errors import ModelError
from cudaep.graph.files import File
from cudaep.graph.model import all_nodes
from cudaep.graph.read import OpenModel
from cudaep.plan.plan import Plan
from cudaep.plan.tape import Tape
from cudaep.residency.packer import Packer
from cudaep.runtime.plan_format import from_bytes, to_bytes
from cudaep.runtime.planner import Example, Planner

T = TypeVar("T")

LEAST_NODES = 20  # fewer are planned in a few milliseconds
MOST_PLANS = 4  # of a session. Later ones seldom come in the same order twice
RIVALS = 4  # entries for one request, whose guards differ
MOST_AWAITED_BYTES = 4 << 20  # a larger entry, which holds computed weights, is written behind the session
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


def _save(path: Path, parts: list[bytes]) -> None:
    def write() -> None:
        disk_cache.write(path, b"".join(parts), FOLDER_BYTES)

    if sum(map(len, parts)) <= MOST_AWAITED_BYTES:
        write()
    else:
        with suppress(RuntimeError):  # no thread starts while Python exits
            threading.Thread(target=write, name="cudaep-store-plan", daemon=False).start()


def _serves(plan: Plan, symbols: Sequence[int]) -> bool:
    """Whether its guards pass."""
    tape = Tape(lambda address: address)
    given, guarded = list(map(tape.register, plan.symbols)), [tape.register(guard.size) for guard in plan.guards]
    arithmetic = tape.finish()
    registers = arithmetic.registers()
    registers[given] = symbols
    arithmetic.run(registers)
    sizes = zip(registers[guarded].tolist(), plan.guards, strict=True)
    return all((size == 0 if guard.test == "==" else size >= 0) == guard.holds for size, guard in sizes)


class StoredPlans:
    """A plan also follows from those before it, which gave codes to faults and chose what is packed.

    So each entry has a random name, from which its successors' files take theirs. None serves once the planner has
    made a plan outside that chain.
    """

    def __init__(
        self, source: OpenModel, planner: Planner, packer: Packer, before_planning: Callable[[], None]
    ) -> None:
        self._before_planning = before_planning
        self._files, self._planner, self._packer = source.files, planner, packer
        self._latest = repr((_CODE, planner.settings, packer.policy, [file.stamp for file in source.files]))
        large = sum(1 for _ in all_nodes(source.model.nodes)) >= LEAST_NODES
        usable = large and source.only_files and all(file.stamp_tells for file in source.files)
        self._finished = 0 if usable else None  # the planner's count as of the latest entry
        self._entries = 0

    def plan(self, examples: Sequence[Example]) -> Plan:
        """For a call that no earlier plan serves. A stored one may have been made for other sizes."""
        if self._entries >= MOST_PLANS:
            self._finished = None
        pattern, symbols = self._planner.pattern(examples)
        return self.recall(repr(pattern), lambda: self._planner.plan(examples), lambda plan: _serves(plan, symbols))

    def recall(self, request: str, make: Callable[[], T], fits: Callable[[T], bool] = lambda _: True) -> T:
        """What `make` returns. All that decides it, besides the model, is spelled by `request` or tested by `fits`."""
        planner, packer = self._planner, self._packer
        if not (enabled and planner.finished == self._finished):
            self._before_planning()
            return make()
        for file in self._files if self._entries else ():
            file.ranges_read.clear()  # by the loader, or listed by an earlier entry
        made: T
        for rival in range(RIVALS):
            path = disk_cache.folder("plans") / disk_cache.digest(self._latest, request, str(rival))
            if (entry := self._read(path)) is None or fits(entry[1]):
                break
        else:
            entry = None
        if entry is None:
            self._before_planning()
            made = make()
            entry = os.urandom(16).hex(), made, planner.faults.codes, packer.forms, packer.decided
            if not self._write(path, entry):
                self._finished = None
                return made
        self._latest, made, planner.faults.codes, packer.forms, packer.decided = entry
        self._finished, self._entries = planner.finished, self._entries + 1
        return made

    def _read(self, path: Path) -> Any:
        if (data := disk_cache.read(path)) is not None:
            with suppress(Exception), watch.span("host", "read a stored plan"):  # an unreadable entry is a missing one
                ranges, contents, entry = from_bytes(data, self._files)
                if _contents(self._files, ranges) == contents:
                    return entry
        return None

    def _write(self, path: Path, entry: object) -> bool:
        ranges = [sorted(file.ranges_read.copy()) for file in self._files]
        with suppress(pickle.PicklingError, ModelError):
            parts = to_bytes((ranges, _contents(self._files, ranges), entry), self._files)
            if _code() == _CODE:  # or the package has been upgraded beneath this process
                _save(path, parts)
                return True
        return False
