"""The process's limit changes while another thread loads."""

import threading
import time

import pytest

import cudaep
from cudaep.residency import landing
from cudaep.residency.loader import Loader
from cudaep.runtime.planner import Planner
from tests.residency.crowd import in_threads
from tests.residency.paged import MIB


@pytest.mark.parametrize("moment", [(Planner, "try_out"), (Loader, "load")], ids=["planning", "reading"])
def test_a_lower_limit_waits_for_a_load_and_fails_neither(moment, emulator, opened, saved, monkeypatch):
    emulator()
    monkeypatch.setattr(landing, "LEAST_MODEL_BYTES", 0)
    halfway, resume = threading.Event(), getattr(*moment)

    def pause(*arguments, **named):
        if not halfway.is_set():
            halfway.set()
            time.sleep(0.2)
            assert cudaep.memory_usage().limit is None  # the load's next leases would not fit
        return resume(*arguments, **named)

    def lower():
        assert halfway.wait(60)
        cudaep.set_memory_limit(14 * MIB)

    monkeypatch.setattr(*moment, pause)
    session, _ = in_threads(lambda: opened(saved[0], weight_load="required"), lower)
    assert saved[0].check(session).streamed_bytes and cudaep.memory_usage().peak_device_bytes <= 14 * MIB
