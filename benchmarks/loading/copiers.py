"""Times the loaders that only move bytes, over the same safetensors shards, and prints the outcome as JSON."""

import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch

import cudaep

TENSOR_BYTES = 64 << 20
HEADER_BYTES = 8192
SHARDS = THREADS = 16


class Range(NamedTuple):
    path: str
    offset: int
    nbytes: int
    place: int  # in the original file, and on the device


def write_shards(data: str, folder: Path, expected: torch.Tensor) -> list[Range]:
    """Also fills `expected`, by a way that shares nothing with those that are timed."""
    places = range(0, len(expected), TENSOR_BYTES)

    def write(number: int) -> list[Range]:
        own, path = places[number::SHARDS], str(folder / f"{number:02}.safetensors")
        ranges = [
            Range(path, HEADER_BYTES + index * TENSOR_BYTES, min(TENSOR_BYTES, len(expected) - place), place)
            for index, place in enumerate(own)
        ]
        header = {
            str(place): {"dtype": "U8", "shape": [n], "data_offsets": [at - HEADER_BYTES, at - HEADER_BYTES + n]}
            for _, at, n, place in ranges
        }
        staged = torch.empty(TENSOR_BYTES, dtype=torch.uint8, pin_memory=True)
        with open(data, "rb") as source, open(path, "wb") as shard:
            shard.write((HEADER_BYTES - 8).to_bytes(8, "little") + json.dumps(header).ljust(HEADER_BYTES - 8).encode())
            for _, _, nbytes, place in ranges:
                os.preadv(source.fileno(), [staged.numpy()[:nbytes]], place)
                shard.write(staged.numpy()[:nbytes])
                expected[place : place + nbytes].copy_(staged[:nbytes])
        return ranges

    with ThreadPoolExecutor(THREADS) as threads:
        return [each for ranges in threads.map(write, range(min(SHARDS, len(places)))) for each in ranges]


def _cudaep(ranges: list[Range], target: torch.Tensor) -> None:
    cudaep.load_ranges((path, offset, nbytes, target.data_ptr() + place) for path, offset, nbytes, place in ranges)


def _instanttensor(backend: str | None, ranges: list[Range], target: torch.Tensor) -> None:
    from instanttensor import Backend, safe_open

    with safe_open(
        sorted({each.path for each in ranges}), "pt", 0, copy=False, backend=backend and Backend[backend]
    ) as shards:
        for name, tensor in shards.tensors():
            target[int(name) : int(name) + len(tensor)].copy_(tensor)


def _cufile(ranges: list[Range], target: torch.Tensor) -> None:
    from cuda.bindings import cufile

    def read(path: str) -> None:
        torch.cuda.synchronize()  # makes the context current in this thread
        with open(path, "rb") as file:
            description = cufile.Descr()
            description.type, description.handle["fd"] = cufile.FileHandleType.OPAQUE_FD, file.fileno()
            handle = cufile.handle_register(description.ptr)
            try:
                for _, offset, nbytes, place in (each for each in ranges if each.path == path):
                    cufile.read(handle, target.data_ptr() + place, nbytes, offset, 0)
            finally:
                cufile.handle_deregister(handle)

    if not cufile.use_count():
        cufile.driver_open()
    with ThreadPoolExecutor(THREADS) as threads:
        list(threads.map(read, {each.path for each in ranges}))


WAYS: dict[str, Callable[[list[Range], torch.Tensor], None]] = {
    "cudaep": _cudaep,
    "instanttensor": partial(_instanttensor, None),
    "instanttensor-mmap": partial(_instanttensor, "MMAP"),
    "cufile": _cufile,
}


def _timed(way: str, ranges: list[Range], expected: torch.Tensor, repeats: int) -> dict[str, Any]:
    target, times = torch.empty_like(expected), []
    for _ in range(repeats):
        target.fill_(0xA5)
        torch.cuda.synchronize()
        start = time.perf_counter()
        WAYS[way](ranges, target)
        torch.cuda.synchronize()
        times.append((time.perf_counter() - start) * 1e3)
        if not all(map(torch.equal, target.split(1 << 30), expected.split(1 << 30))):
            raise ArithmeticError("the bytes on the device are not the file's")
    return {"times_ms": times}


def measure(data: str, ways: list[str], repeats: int, scratch: str | None) -> None:
    """A line after each way, so that one which ends the process loses only itself."""
    expected, found = torch.empty(os.path.getsize(data), dtype=torch.uint8, device="cuda"), {}
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        ranges = write_shards(data, Path(folder), expected)
        for way in ways:
            try:
                found[way] = _timed(way, ranges, expected, repeats)
            except Exception as error:
                found[way] = {"failure": f"{type(error).__name__}: {error}"}
            print(json.dumps(found), flush=True)


if __name__ == "__main__":
    measure(**json.loads(sys.argv[1]))
