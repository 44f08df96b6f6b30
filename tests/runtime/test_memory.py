import gc
import weakref

import numpy as np
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.memory.governor import Role, Tier, governor_for
from cudaep.runtime import plans
from cudaep.runtime.linked import Linked, Shaped
from cudaep.runtime.route import CACHED_ROUTES, Route
from tests.models import draw, model
from tests.runtime.cases import DOUBLE, RESHAPE, host, on_device, ramp

PRODUCT = model("(float[N, 64] x) => (y) { y = MatMul(x, w) }", w=draw(64, 64))
ALLOCATORS = pytest.mark.parametrize("allocator", ["vmm", "plain"])


def leased(device):
    governor = governor_for(open_device(device))
    return governor.held(Tier.DEVICE, Role.WEIGHTS) + governor.held(Tier.DEVICE, Role.ACTIVATIONS)


def alive(kind):
    return sum(type(each) is kind for each in gc.get_objects())


@ALLOCATORS
@pytest.mark.parametrize("close", [True, False])
def test_closing_or_dropping_a_session_gives_everything_back_at_once(no_collector, device, allocator, close):
    before, linked = leased(device), alive(Linked)
    s = cudaep.Session(PRODUCT, allocator=allocator)
    for x in (draw(2, 64), draw(2, 64), on_device(draw(3, 64))):
        s.run({"x": x})
    assert leased(device) == before + s.metrics().device_bytes > before
    engine = weakref.ref(s._engine)
    if close:
        s.close()
        assert (s.metrics().device_bytes, leased(device), alive(Linked)) == (0, before, linked)
    del s
    assert (leased(device), alive(Linked), engine()) == (before, linked, None)


def test_sessions_reuse_pinned_memory(emulator):
    pins = []
    for _ in range(3):
        with cudaep.Session(PRODUCT) as s:
            s.run({"x": draw(5000, 64)})
        pins.append(governor_for(emulator).held(Tier.PINNED))
    assert pins[0] == pins[2]
    assert s.metrics().pinned_allocations == 0 < s.metrics().pinned_reuses


@ALLOCATORS
def test_a_failure_of_any_device_call_leaks_nothing(emulator, allocator):
    def use():
        with cudaep.Session(PRODUCT, allocator=allocator, capture="required", weight_load="required") as s:
            s.warm_up({"x": draw(2, 64)})
            return s.run({"x": draw(2, 64)})["y"]

    expected = use()
    before = emulator.calls.copy()
    use()
    for name, count in (emulator.calls - before).items():
        if name in ("free", "unmap", "unreserve", "stream_wait"):
            continue  # after a failed wait the device may still be using the memory, so it is kept
        for nth in range(1, count + 1):
            emulator.fail(name, nth, cudaep.DeviceError("asked to fail."))
            with pytest.raises(cudaep.DeviceError, match="asked to fail"):
                use()
            assert leased("emulator") == 0, (name, nth)
    assert np.array_equal(use(), expected)


@ALLOCATORS
@pytest.mark.parametrize("place", [np.asarray, on_device])
def test_a_call_past_the_limit_is_refused_and_the_next_works(session, allocator, place):
    s = session(DOUBLE, memory_limit="2MiB", allocator=allocator)
    s.warm_up({"x": place(ramp(3))})
    with pytest.raises(cudaep.OutOfMemoryError, match=r"limit of 2\.0 MiB"):
        s.run({"x": place(ramp(400_000))})
    assert host(s.run({"x": place(ramp(3))})["y"]).tolist() == [0, 2, 4]
    assert s.metrics().peak_device_bytes <= 2 << 20


def test_weights_past_the_limit_are_refused_at_load(no_collector, device):
    before = leased(device)
    with pytest.raises(cudaep.OutOfMemoryError, match=r"weights.*memory_limit"):
        cudaep.Session(PRODUCT, memory_limit=1000)
    assert leased(device) == before


def test_memory_is_flat_over_many_shapes(no_collector, session):
    routes, shapes = alive(Route), alive(Shaped)
    s = session(DOUBLE)
    s.run({"x": ramp(1000)})
    held = s.metrics().device_bytes
    for count in range(1, 2 * plans.CACHED_SHAPES):
        for _ in range(2):
            assert s.run({"x": ramp(count)})["y"][-1] == 2 * (count - 1)
    assert alive(Route) - routes == CACHED_ROUTES
    assert alive(Shaped) - shapes == plans.CACHED_SHAPES
    assert s.metrics().device_bytes == held
    assert s.metrics().plans <= 3


def test_plans_are_bounded_and_a_dropped_one_is_made_again(session, monkeypatch):
    monkeypatch.setattr(plans, "CACHED_PLANS", 2)
    monkeypatch.setattr(plans, "CACHED_SHAPES", 1)
    s = session(RESHAPE)
    for shape in [(-1, 2), (2, -1), (3, 2)] * 2:
        assert np.array_equal(s.run({"x": ramp(6), "shape": np.array(shape)})["y"], ramp(6).reshape(shape))
    assert "2 kept of 6 made" in s.explain()


def test_results_that_pass_through_another_session_are_reused(emulator, session):
    first, second, x = session(DOUBLE), session(DOUBLE), on_device(ramp(3))
    for _ in range(20):
        assert second.run({"x": first.run({"x": x})["y"]})["y"].numpy().tolist() == [0, 4, 8]
    assert emulator.calls["allocate"] <= 4


def test_run_drops_idle_sessions_to_make_room(emulator):
    for body in ("Identity(x)", "Dropout(x)"):  # each takes over half of the device
        graph = model(f"(float[N] x, float[M] ballast) => (y) {{ y = {body} }}")
        assert cudaep.run(graph, {"x": ramp(2), "ballast": np.zeros(35 << 20, np.float32)})["y"].tolist() == [0, 1]
