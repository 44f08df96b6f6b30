"""The caches on disks that fail, and among processes. tests/kernels/test_cache.py has their own rules."""

import errno
import os

import pytest

from cudaep.kernels.nvrtc import compile_kernels
from cudaep.kernels.transfer import restride
from tests.reliability.processes import python, start, words_of

KERNELS = [restride(size).kernel for size in (1, 2)]
COMPILE = f"""
        import hashlib
        from {__name__} import KERNELS, compile_kernels
        cubins, compiled = compile_kernels(KERNELS, 90)
        print(hashlib.sha256(b"".join(cubins)).hexdigest(), compiled)
"""


@pytest.fixture(autouse=True)
def entries(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDAEP_CACHE_DIR", str(tmp_path))
    return lambda: [path for path in tmp_path.rglob("*") if path.is_file()]


def test_a_disk_that_fills_in_the_middle_of_a_write_only_costs_time(entries):
    full = "\n        import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"
    cubins, compiled = python(full + COMPILE)
    assert (compiled, entries()) == ("2", [])
    assert python(COMPILE) == [cubins, "2"]


def test_a_read_only_disk_serves_what_it_has(entries, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, os.strerror(errno.EROFS))

    compile_kernels(KERNELS[:1], 90)
    for name in "open", "mkdir", "utime", "replace", "unlink":
        monkeypatch.setattr(os, name, refuse)
    assert [compile_kernels(KERNELS, 90)[1] for _ in range(2)] == [1, 1]
    monkeypatch.undo()
    assert len(entries()) == 1


def test_processes_that_write_the_same_entries_agree(entries):
    assert len({words_of(process)[0] for process in [start(COMPILE) for _ in range(3)]}) == 1
    assert (len(entries()), compile_kernels(KERNELS, 90)[1]) == (2, 0)
