"""The head start's memory gives way to the weights as they are laid out."""

import pytest

from cudaep.residency import landing
from tests.residency.paged import MIB


@pytest.mark.parametrize("lead", [0, 5 * MIB, 1 << 30])
def test_it_adds_one_heap_to_the_peak_however_much_has_landed(lead, opened, saved, monkeypatch):
    for name, value in ("LEAST_MODEL_BYTES", 0), ("_AREA_BYTES", 2 * MIB), ("_LEAD_BYTES", lead):
        monkeypatch.setattr(landing, name, value)
    session = opened(saved[0], weight_load="required")
    metrics = session.metrics()
    assert metrics.device_bytes == 12 * MIB < metrics.peak_device_bytes <= 16 * MIB
    saved[0].check(session)
    session.set_memory_limit(18 * MIB)
    assert saved[0].check(session).streamed_bytes
