import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudaep import disk_cache
from cudaep.errors import CompileError
from cudaep.kernels import cache, sources
from cudaep.kernels.compilers import compilers
from cudaep.plan.steps import Kernel

A, B = Kernel("a", "first"), Kernel("b", "second")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path))
    return tmp_path


def build(*kernels, toolchain=("v1",)):
    return cache.KernelCache(toolchain, lambda kernel: kernel.source.encode()).build(kernels)


def entries(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def test_binaries_come_in_order_and_each_is_compiled_once():
    assert build(A) == ([b"first"], 1)
    assert build(B, A, B) == ([b"second", b"first", b"second"], 1)
    assert build() == ([], 0)


def test_another_source_toolchain_or_header_is_another_entry(monkeypatch):
    build(A)
    assert build(Kernel("a", "changed")) == ([b"changed"], 1)
    assert build(A, toolchain=("v2",))[1] == 1
    monkeypatch.setattr(sources, "headers", lambda: {"primitives.cuh": "changed"})
    assert build(A)[1] == 1


@pytest.mark.parametrize("length", [0, 10, -1])
def test_a_truncated_entry_is_replaced(folder, length):
    build(A)
    (entry,) = entries(folder)
    entry.write_bytes(entry.read_bytes()[:length])
    assert [build(A), build(A)] == [([b"first"], 1), ([b"first"], 0)]


def test_a_folder_that_cannot_be_made_only_costs_time(folder):
    (folder / "kernels").touch()
    assert [build(A), build(A)] == [([b"first"], 1)] * 2


def test_a_write_that_fails_leaves_nothing_behind(folder, monkeypatch):
    def full(*_):
        raise OSError("No space left on device")

    monkeypatch.setattr(os, "replace", full)
    assert build(A) == ([b"first"], 1)
    assert entries(folder) == []


def test_a_full_folder_loses_the_entry_that_was_used_longest_ago(folder, monkeypatch):
    digest = disk_cache.digest
    monkeypatch.setattr(disk_cache, "digest", lambda *parts: "00" + digest(*parts))  # all in one folder
    monkeypatch.setattr(cache, "FOLDER_BYTES", 100)  # two entries
    build(A, B)
    for entry in entries(folder):
        os.utime(entry, (0, 0))
    build(A)
    build(Kernel("c", "third"))
    assert len(entries(folder)) == 2
    assert [build(A)[1], build(B)[1]] == [0, 1]


def test_racing_writers_agree(folder):
    (path,) = cache.KernelCache(("v1",), bytes).absent([A]).values()
    together = threading.Barrier(4)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (together.wait(10), disk_cache.write(path, b"first", 100)), range(4)))
    assert len(entries(folder)) == 1
    assert build(A) == ([b"first"], 0)


def test_a_failure_is_raised_and_not_kept():
    def refuse(kernel):
        raise CompileError(kernel.name)

    with pytest.raises(CompileError, match="a"):
        cache.KernelCache(("v1",), refuse).build([A])
    assert build(A) == ([b"first"], 1)


class HeldCompiler:
    """On one core, and busy with the first of `behind` until it is released."""

    def __init__(self, monkeypatch, behind):
        monkeypatch.setattr(os, "sched_getaffinity", lambda _: {0})
        self.order, self._started, self._release = [], threading.Event(), threading.Event()
        self.cache = cache.KernelCache(("v1",), self._compile)
        assert self.cache.build_behind(behind) == len(behind) and self._started.wait(10)
        threading.Timer(0.1, self._release.set).start()

    def _compile(self, kernel):
        self.order.append(kernel.name)
        self._started.set()
        self._release.wait(10)
        return kernel.source.encode()


def test_what_a_call_needs_goes_ahead_of_the_work_behind_and_nothing_is_compiled_twice(monkeypatch):
    compilers.stop()
    c, d = Kernel("c", "third"), Kernel("d", "fourth")
    held = HeldCompiler(monkeypatch, [A, B, c])
    assert held.cache.build([A, c, d]) == ([b"first", b"third", b"fourth"], 1)
    assert held.cache.build([B]) == ([b"second"], 0)
    assert held.order == ["a", "c", "d", "b"]


def test_a_process_that_ends_finishes_the_running_compile_and_drops_the_others(monkeypatch):
    compilers.stop()
    held = HeldCompiler(monkeypatch, [A, B])
    compilers.stop()
    assert list(held.cache.absent([A, B])) == [B]
    assert held.cache.build([B]) == ([b"second"], 1)
