"""Answers under faults, threads and a long life."""

import gc
import hashlib
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import cudaep
from cudaep.kernels import cache
from tests.residency.paged import at_random, ids, layers, resident
from tests.runtime.conftest import emulator  # noqa: F401 - a fixture
from tests.runtime.test_memory import leased

GRAPH = layers((32, 64, 16))
ROOT = Path(__file__).parents[2]


def python(script):
    prelude = "import cudaep\nfrom tests.reliability.test_load import *\nif True:"
    return subprocess.check_output([sys.executable, "-c", prelude + script], text=True, timeout=120, cwd=ROOT).split()


@pytest.mark.parametrize("policy", [None, at_random(1)], ids=["resident", "paged"])
def test_a_session_is_right_after_any_call_of_a_run_has_failed(emulator, policy):  # noqa: F811
    feeds = [ids(3), ids(3, seed=1), ids(3, seed=2), ids(70)]  # launched, captured, replayed, and with more scratch
    expected = resident(GRAPH, *feeds)

    def life(arm):
        with cudaep.Session(GRAPH, **({"placement": policy} if policy else {})) as session:
            arm()
            before = emulator.calls.copy()
            for feed, want in zip(feeds, expected, strict=True):
                try:
                    got = session.run(feed)
                except cudaep.Error:
                    got = session.run(feed)
                np.testing.assert_array_equal(got["y"], want)
            return emulator.calls - before

    life(lambda: None)  # pools fill
    for name, count in life(lambda: None).items():
        for nth in range(1, count + 1):
            life(lambda name=name, nth=nth: emulator.fail(name, nth))
            assert leased("emulator") == 0 or name in ("free", "unmap", "unreserve"), (name, nth)


def test_a_failed_compile_is_tried_again(emulator, monkeypatch):  # noqa: F811
    def fails(*_):
        raise cudaep.CompileError("asked to fail.")

    graph = layers((24, 40))
    with monkeypatch.context() as patch:
        patch.setattr(cache, "build", fails)
        with pytest.raises(cudaep.CompileError, match="asked to fail"):
            resident(graph, ids(2))
    assert leased("emulator") == 0
    assert np.isfinite(resident(graph, ids(2))[0]).all()


def test_threads_with_new_shapes_collections_and_closes_get_the_single_threaded_bits():
    feeds = [ids(count, count) for count in (1, 2, 5, 9, 17, 33, 40)]
    expected = resident(GRAPH, *feeds)

    def opened(which):
        return cudaep.Session(GRAPH, **({"placement": at_random(which)} if which else {}))

    sessions, kept = [opened(which) for which in range(3)], []

    def work(thread):
        rng = np.random.default_rng(thread)
        for call in range(20):
            which, shape = rng.integers(3), rng.integers(len(feeds))
            if thread == 0 and call % 4 == 0:
                old, sessions[which] = sessions[which], opened(which)
                old.close()
            if thread == 1:
                gc.collect(0)
            try:
                kept.append((shape, sessions[which].run(feeds[shape])["y"]))
            except cudaep.Error as error:
                assert "closed" in str(error)

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(8)))
    for session in sessions:
        session.close()
    assert len(kept) > 40 and all(np.array_equal(got, expected[shape]) for shape, got in kept)


def digest(**options):
    with cudaep.Session(GRAPH, **options) as session:
        return hashlib.sha256(b"".join(session.run(ids(n))["y"].tobytes() for n in (1, 9, 9, 9, 40))).hexdigest()


def test_another_process_gets_the_same_bits():
    assert python("\n  print(digest(capture='off'))") == [digest()]


def holdings(device):
    gc.collect()
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    threads, descriptors = threading.active_count(), len(list(Path("/proc/self/fd").iterdir()))
    return leased(device), threads, descriptors, int(status["VmRSS"].split()[0]) << 10


@pytest.mark.parametrize(
    ("calls", "cycles"), [(100, 5), pytest.param(100_000, 200, marks=[pytest.mark.gpu, pytest.mark.real])]
)
def test_a_long_life_holds_no_more_than_a_short_one(device, tmp_path, calls, cycles):
    path, feeds = tmp_path / "model.onnx", [ids(count) for count in range(1, min(calls // 10, 300))]
    path.write_bytes(GRAPH.SerializeToString())
    expected = resident(path, *feeds)

    def live(calls, cycles):
        for _ in range(cycles):
            assert np.array_equal(resident(path, feeds[0])[0], expected[0])
        with cudaep.Session(path) as session:
            for shape in np.random.default_rng(calls).zipf(1.3, calls) % len(feeds):
                assert np.array_equal(session.run(feeds[shape])["y"], expected[shape])
        return holdings(device)

    *before, resident_before = live(calls // 5, cycles // 5)
    *after, resident_after = live(calls, cycles)
    assert after == before and resident_after - resident_before < 16 << 20


@pytest.mark.gpu
def test_after_a_fatal_error_of_the_context_no_call_returns_data():
    pytest.importorskip("cupy")
    words = python("""
        import os, cupy
        session = cudaep.Session(GRAPH)
        session.warm_up(ids(3))
        try:
            cupy.RawKernel('extern "C" __global__ void stop() { __trap(); }', "stop")((1,), (1,), ())
            cupy.cuda.Device().synchronize()
        except Exception:
            pass
        for call in (*(lambda n=n: session.run(ids(n)) for n in (3, 3, 50)), lambda: resident(GRAPH, ids(3))):
            try:
                print(call() and "data", flush=True)
            except cudaep.DeviceError:
                print("refused", flush=True)
        os._exit(0)
    """)
    assert words == ["refused"] * 4
