import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaep
from tests.models import model
from tests.runtime.cases import DOUBLE, host, on_device, ramp


def python(script):
    prelude = f"import numpy as np, cudaep\nGRAPH = {model(DOUBLE).SerializeToString()!r}\nif True:"
    return subprocess.check_output([sys.executable, "-c", prelude + script], text=True, timeout=120).splitlines()


@pytest.mark.parametrize("shared", [True, False])
def test_threads_get_their_own_answers(session, shared):
    sessions = [session(DOUBLE)] * 6 if shared else [session(DOUBLE) for _ in range(6)]

    def work(thread):
        place = (np.asarray, on_device)[thread % 2]
        inputs = [ramp((5, 9, 9000)[call % 3], 100 * thread + call) for call in range(15)]
        outputs = [sessions[thread].run({"x": place(x)})["y"] for x in inputs]
        return all(np.array_equal(host(y), 2 * x) for x, y in zip(inputs, outputs, strict=True))

    with ThreadPoolExecutor(6) as pool:
        assert all(pool.map(work, range(6)))


def test_closing_under_a_running_thread(session):
    s, running = session(DOUBLE), threading.Event()

    def work():
        while s.run({"x": ramp(2)})["y"].tolist() == [0, 2]:
            running.set()

    with ThreadPoolExecutor(1) as pool:
        outcome = pool.submit(work)
        running.wait(60)
        s.close()
        with pytest.raises(cudaep.Error, match="closed"):
            outcome.result()


def test_a_forked_child_is_told_to_spawn():
    lines = python("""
        import os
        session, x = cudaep.Session(GRAPH), np.ones(20_000, np.float32)
        kept, array = session.run({"x": x})["y"], cudaep.DeviceArray.from_numpy(x)
        if os.fork() == 0:
            for call in (lambda: session.run({"x": x}), lambda: cudaep.Session(GRAPH),
                         lambda: cudaep.run(GRAPH, {"x": x}), array.numpy, array.__dlpack__):
                try:
                    call()
                except cudaep.DeviceError as error:
                    print("spawn" in str(error))
            session.close()
            print(kept.sum(), flush=True)
            del session, array, kept
            os._exit(0)
        print(os.wait()[1], session.run({"x": x})["y"].sum())
    """)
    assert lines == [*["True"] * 5, "40000.0", "0 40000.0"]


def test_a_session_serves_late_threads_and_exit_handlers():
    lines = python("""
        import atexit, threading
        def work():
            print(int(session.run({"x": x})["y"].sum()))
        atexit.register(work)
        session, x = cudaep.Session(GRAPH), np.ones(600_000, np.float32)
        session.warm_up({"x": x})
        threading.Thread(target=lambda: threading.main_thread().join() or work()).start()
    """)
    assert lines == ["1200000"] * 2
