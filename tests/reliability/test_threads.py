"""Answers while threads, the garbage collector and the end of the process get in each other's way."""

import functools
import gc
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import numpy as np
import pytest

import cudaep
from tests.models import draw, model
from tests.reliability.processes import python
from tests.residency.conftest import opened, saved  # noqa: F401 - fixtures
from tests.residency.crowd import in_threads, rows
from tests.residency.paged import MIB, at_random, resident
from tests.runtime.cases import host, on_device


@contextmanager
def repeating(work):
    """In another thread, from before the body begins until it has ended."""
    started, stop = threading.Event(), threading.Event()

    def repeat():
        while not stop.is_set():
            try:
                work()
            finally:
                started.set()

    with ThreadPoolExecutor(1) as pool:
        other = pool.submit(repeat)
        try:
            started.wait(120)
            yield
        finally:
            stop.set()
        other.result()


def torch_work():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")

    def work():
        ones = torch.ones(256, 256, device="cuda")
        total = (ones @ ones).sum()
        torch.cuda.synchronize()
        assert total.item() == 256**3
        del ones, total
        torch.cuda.empty_cache()  # so that every turn allocates and frees in the driver

    return work


def collecting():
    return lambda: gc.collect(0) or threading.Event().wait(0.001)


@pytest.mark.parametrize("models", [1, 3])
@pytest.mark.parametrize("beside", [collecting, pytest.param(torch_work, marks=pytest.mark.gpu)])
def test_eight_threads_get_the_bits_of_one(models, beside, opened, saved):  # noqa: F811
    """Shapes are new, captured and replayed, while sessions evict each other, sleep, and are closed and replaced."""
    feeds, limit = [rows(count) for count in (1, 2, 5, 17, 40, 90)], 30 * MIB
    expected = [resident(each.path, *feeds) for each in saved[:models]]
    cudaep.set_memory_limit(limit)

    def reopened(which):
        return opened(saved[which], placement=at_random(1) if which == 2 else None)

    sessions, kept, retired = list(map(reopened, range(models))), [], []

    def work(thread):
        rng = np.random.default_rng(thread)
        for call in range(16):
            which, shape = rng.integers(models), rng.integers(len(feeds))
            x = on_device(feeds[shape]["x"]) if thread % 3 == 2 else feeds[shape]["x"]
            if thread == 0 and call % 6 == 5:
                retired.append(sessions[which])
                sessions[which] = reopened(which)
                retired[-1].close()
            try:
                kept.append((which, shape, sessions[which].run({"x": x})["y"]))
                if thread == 1 and call % 4 == 0:
                    sessions[which].sleep()
            except cudaep.Error as error:
                assert "closed" in str(error)

    with repeating(beside()):
        in_threads(*(functools.partial(work, thread) for thread in range(8)))
    metrics = [session.close() or session.metrics() for session in sessions + retired]
    assert len(kept) > 64 and all(np.array_equal(host(y), expected[which][shape]) for which, shape, y in kept)
    assert all(sum(getattr(each, name) for each in metrics) for name in ("captures", "replays", "evicted_bytes"))
    assert not any(each.fallbacks for each in metrics) and cudaep.memory_usage().peak_device_bytes <= limit


def test_sessions_and_results_may_be_collected_during_a_capture():
    """A convolution runs Python code within the capture, and there the collector could start in the same thread."""
    text = "(double[N, 2, 3, 3] x) => (y) { c = Conv(x, w) y = Tanh(c) }"
    graph, thresholds = model(text, w=draw(2, 2, 3, 3, dtype="f8")), gc.get_threshold()
    feeds = [{"x": draw(count, 2, 3, 3, dtype="f8")} for count in range(1, 9)]
    expected = resident(graph, *feeds)
    with cudaep.Session(graph, capture="required") as session, repeating(collecting()):
        for feed, want in zip(feeds, expected, strict=True):
            session.run(feed)
            other = cudaep.Session(graph, allocator="plain")
            garbage = [other, other.run({"x": on_device(feed["x"])})]
            garbage.append(garbage)
            try:
                gc.set_threshold(1, 1, 1 << 30)
                del garbage, other
                assert np.array_equal(session.run(feed)["y"], want)
            finally:
                gc.set_threshold(*thresholds)
        assert session.metrics().captures == len(feeds)


def test_a_session_may_be_collected_by_a_thread_that_compiles(tmp_path):
    words = python(f"""
        import faulthandler, gc, os
        os.environ["CUDAEP_CACHE_DIR"] = {str(tmp_path)!r}
        faulthandler.dump_traceback_later(100, exit=True)
        import cudaep
        from cudaep.kernels.cache import KernelCache
        from tests.models import model
        gc.disable()
        garbage = cudaep.Session(model("(float[N] x) => (y) {{ y = Neg(x) }}"))
        garbage.run({{"x": [1]}})
        garbage.cycle, garbage, make = garbage, None, KernelCache._make
        KernelCache._make = lambda *arguments: (gc.collect(), make(*arguments))[1]
        print(cudaep.run(model("(float[N] x) => (y) {{ y = Abs(x) }}"), {{"x": [-2]}})["y"][0])
    """)
    assert words == ["2.0"]


def test_a_process_may_end_with_live_sessions_results_and_running_threads():
    words = python("""
        import threading, numpy as np
        from tests.residency.paged import at_random
        sessions = [cudaep.Session(GRAPH), cudaep.Session(GRAPH, placement=at_random(1))]
        running = threading.Semaphore(0)
        kept = sessions[0].run({"ids": cudaep.DeviceArray.from_numpy(ids(3)["ids"])})["y"].__dlpack__()
        def work(session):
            while True:
                session.run(ids(3))
                running.release()
        for session in sessions:
            threading.Thread(target=work, args=(session,), daemon=True).start()
        print(all(running.acquire() for _ in range(8)))
    """)
    assert words == ["True"]


def test_a_fork_leaves_each_side_its_own_results():
    """Before Linux 5.9, a page that the parent writes after a fork is no longer the one that the device has locked."""
    words = python("""
        import os, numpy as np
        from tests.models import model
        session, x = cudaep.Session(model("(float[N] x) => (y) { y = Neg(x) }")), np.ones(100_000, np.float32)
        kept = session.run({"x": x})["y"]
        address, (reading, writing) = kept.ctypes.data, os.pipe()
        if not os.fork():
            os.read(reading, 1)
            os._exit(int(kept.sum() != -len(x)))
        kept[:] = 7
        del kept
        later = [session.run({"x": 2 * x})["y"] for _ in range(3)]
        os.write(writing, b".")
        print(os.wait()[1], all((y == -2).all() and y.ctypes.data != address for y in later))
    """)
    assert words == ["0", "True"]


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
        for call in (*(lambda n=n: session.run(ids(n)) for n in (3, 3, 50)), lambda: digest()):
            try:
                print(call() and "data", flush=True)
            except cudaep.DeviceError:
                print("refused", flush=True)
        os._exit(0)
    """)
    assert words == ["refused"] * 4
