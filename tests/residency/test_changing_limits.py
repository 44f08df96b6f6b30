"""The process's limit changes while another thread loads."""

import threading
import time

import pytest

import cudaep
from cudaep.residency import landing
from cudaep.runtime.planner import Planner
from tests.residency.crowd import in_threads
from tests.residency.paged import MIB


@pytest.mark.parametrize("moment", ["planning", "reading"])
@pytest.mark.parametrize("head_start", [False, True])
def test_a_lower_limit_waits_for_a_load_and_fails_neither(moment, head_start, emulator, opened, saved, monkeypatch):
    emulator()
    monkeypatch.setattr(landing, "LEAST_MODEL_BYTES", 0 if head_start else 1 << 40)
    halfway, try_out = threading.Event(), Planner.try_out

    def pause(now):
        if now == moment and not halfway.is_set():
            halfway.set()
            time.sleep(0.1)

    def load():
        return opened(saved[0], weight_load="required", progress=lambda *_: pause("reading"))

    def lower():
        assert halfway.wait(60)
        cudaep.set_memory_limit(14 * MIB)

    monkeypatch.setattr(Planner, "try_out", lambda planner: pause("planning") or try_out(planner))
    session, _ = in_threads(load, lower)
    assert saved[0].check(session).streamed_bytes and cudaep.memory_usage().peak_device_bytes <= 14 * MIB
