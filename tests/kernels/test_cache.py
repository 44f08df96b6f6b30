import os
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from cudaep.errors import CompileError
from cudaep.kernels import cache, sources
from cudaep.plan.steps import Kernel

A, B = Kernel("a", "first"), Kernel("b", "second")


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path))
    return tmp_path


def build(*kernels, toolchain=("v1",)):
    return cache.build(kernels, toolchain, lambda kernel: kernel.source.encode())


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
    digest = cache._digest
    monkeypatch.setattr(cache, "_digest", lambda *parts: "00" + digest(*parts))  # all in one folder
    monkeypatch.setattr(cache, "FOLDER_BYTES", 100)  # two entries
    build(A, B)
    for entry in entries(folder):
        os.utime(entry, (0, 0))
    build(A)
    build(Kernel("c", "third"))
    assert len(entries(folder)) == 2
    assert [build(A)[1], build(B)[1]] == [0, 1]


def test_racing_writers_agree(folder):
    all_compiling = threading.Barrier(4)

    def compile_one(kernel):
        all_compiling.wait(10)
        return kernel.source.encode()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda _: cache.build([A], ("v1",), compile_one), range(4))) == [([b"first"], 1)] * 4
    assert len(entries(folder)) == 1
    assert build(A) == ([b"first"], 0)


def test_a_failure_is_raised_and_not_kept():
    def refuse(kernel):
        raise CompileError(kernel.name)

    with pytest.raises(CompileError, match="a"):
        cache.build([A], ("v1",), refuse)
    assert build(A) == ([b"first"], 1)
