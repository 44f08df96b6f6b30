import weakref

import numpy as np
import pytest

import cudaep
from cudaep.runtime.device_calls import LEAST_REPEATS
from cudaep.runtime.route import IN_PLACE_BYTES
from tests.models import draw
from tests.runtime.cases import DOUBLE, GATHER, RESHAPE, View, host, on_device, ramp

LAYER = "(float[N, 16] x) => (y) { product = MatMul(x, w)  y = Softmax(product) }"
REVERSAL = {"last": np.array([-1]), "before": np.array([-(2**62)]), "axis": np.array([0])}
SETTLED = 2 * LEAST_REPEATS


def counts(s):
    metrics = s.metrics()
    return metrics.launches, metrics.captures, metrics.replays, metrics.fallbacks


def test_a_shape_is_launched_then_captured_then_replayed(session):
    s, seen = session(DOUBLE), []
    for call in range(3):
        assert np.array_equal(s.run({"x": ramp(4, call)})["y"], 2 * ramp(4, call))
        seen.append(counts(s))
    assert seen == [(1, 0, 0, 0), (1, 1, 1, 0), (1, 1, 2, 0)]


@pytest.mark.parametrize("rows", [2, 1024])
def test_a_repeated_call_is_one_graph_launch_and_one_wait(emulator, session, rows):
    s = session(LAYER, {"w": draw(16, 16)})
    s.warm_up({"x": draw(rows, 16)})
    before = emulator.calls.copy()
    s.run({"x": draw(rows, 16, seed=1)})
    assert emulator.calls - before == {"graph_launch": 1, "stream_wait": 1}


def test_a_repeated_device_call_adds_only_a_fence(emulator, session):
    s = session(DOUBLE)
    s.warm_up({"x": on_device(ramp(4))})
    x, before = on_device(ramp(4, 1)), emulator.calls.copy()
    s.run({"x": x})
    assert set(emulator.calls - before) <= {"graph_launch", "stream_wait", "stream_idle", "wait_for", "allocate"}
    assert counts(s) == (1, 1, 1, 0)


def test_large_device_arrays_key_the_graph(session):
    s, count = session(DOUBLE), IN_PLACE_BYTES // 4
    first, second, out = (on_device(ramp(count, start)) for start in range(3))
    for x in (first, first, second):
        s.run({"x": x}, out={"y": out})
        assert np.array_equal(out.numpy(), 2 * x.numpy())
    assert counts(s) == (2, 1, 1, 0)


def test_options_change_no_bit(session):
    answers = set()
    for options in ({}, {"capture": "off"}, {"capture": "required"}, {"allocator": "plain"}, {"memory_limit": "8MiB"}):
        s = session(LAYER, {"w": draw(16, 16)}, **options)
        answers |= {host(s.run({"x": place(draw(9, 16))})["y"]).tobytes() for place in (np.asarray, on_device) * 2}
    assert len(answers) == 1


def test_capture_off(session):
    s = session(DOUBLE, capture="off")
    s.warm_up({"x": ramp(4)})
    s.run({"x": ramp(4)})
    assert counts(s) == (2, 0, 0, 0)
    assert "capture='off'" in s.explain()


def test_a_failed_capture_falls_back_and_says_why(emulator, session):
    s = session(DOUBLE)
    emulator.fail("capture", error=cudaep.CaptureError("the driver said no."))
    for call in range(3):
        assert np.array_equal(s.run({"x": ramp(4, call)})["y"], 2 * ramp(4, call))
    assert counts(s) == (3, 0, 0, 2)
    assert emulator.calls["capture"] == 1
    assert "Not captured: the driver said no." in s.explain()


def test_a_required_capture_that_fails_raises_and_is_tried_again(emulator, session):
    s = session(DOUBLE, capture="required")
    emulator.fail("capture", error=cudaep.CaptureError("the driver said no."))
    with pytest.raises(cudaep.CaptureError, match=r"said no.*capture='preferred'"):
        s.warm_up({"x": ramp(2)})
    assert s.run({"x": ramp(2)})["y"].tolist() == [0, 2]
    assert counts(s) == (1, 1, 1, 0)


@pytest.mark.parametrize(("allocator", "invalidations"), [("plain", 1), ("vmm", 0)])
def test_graphs_are_dropped_when_their_memory_moves(session, allocator, invalidations):
    s = session(DOUBLE, allocator=allocator)
    s.warm_up({"x": ramp(4)})
    for x in (ramp(300_000), ramp(4, 1), ramp(4, 2)):
        assert np.array_equal(s.run({"x": x})["y"], 2 * x)
    assert s.metrics().invalidations == invalidations


@pytest.mark.parametrize("place", [np.asarray, on_device])
def test_a_shape_giving_input_is_followed(session, place):
    s = session(RESHAPE)
    for shape in [(2, 6), (2, 6), (2, 6), (3, 4), (-1, 2), (2, 6), (12, 1)]:
        assert np.array_equal(host(s.run({"x": ramp(12), "shape": place(shape)})["y"]), ramp(12).reshape(shape))
    assert "The host reads input 'shape'" in s.explain()


def test_a_shape_giving_array_that_is_changed_in_place(session):
    s, shape = session(RESHAPE), np.array([2, 6])
    s.warm_up({"x": ramp(12), "shape": shape})
    shape[:] = 4, 3
    assert s.run({"x": ramp(12), "shape": shape})["y"].shape == (4, 3)


def test_new_shapes_need_no_new_plan_or_kernel(emulator, session):
    s = session(LAYER, {"w": draw(16, 16)})
    s.run({"x": draw(40, 16)})
    plans, loads = s.metrics().plans, emulator.calls["load"]
    for rows in range(41, 60):
        s.run({"x": draw(rows, 16)})
    assert (s.metrics().plans, emulator.calls["load"]) == (plans, loads)


def test_a_session_describes_itself(session):
    s = session(LAYER, {"w": draw(16, 16)})
    s.run({"x": draw(3, 16)})
    assert [(info.name, info.dtype, info.shape) for info in s.inputs] == [("x", np.float32, ("N", 16))]
    assert [info.name for info in s.outputs] == ["y"]
    assert "Softmax" in s.explain()
    metrics = s.metrics().as_dict()
    assert (metrics["resident_bytes"], metrics["htod_bytes"]) == (1024, 1024 + 192)
    assert metrics["peak_device_bytes"] >= metrics["device_bytes"] > 0


def test_small_arrays_that_keep_their_addresses_get_a_graph_of_their_own(session):
    s, x, y = session(DOUBLE), on_device(ramp(5)), on_device(ramp(5))
    others = [(on_device(ramp(5, 7)), y), (x, on_device(ramp(5)))]
    for call, (source, target) in enumerate([*[(x, y)] * SETTLED, *others, *[(x, y)] * SETTLED]):
        source.write(ramp(5, call))
        s.run({"x": source}, out={"y": target})
        assert np.array_equal(target.numpy(), 2 * ramp(5, call))
    assert s.metrics().captures == 2


def test_a_repeated_call_notices_whatever_is_different(session):
    s, values = session("(float[N, M] x) => (y, z) { y = Add(x, x)  z = Neg(x) }"), draw(4, 4)
    x, y, z = (on_device(values) for _ in range(3))
    inputs, out = {"x": x}, {"y": y, "z": z}

    def after_repeats(given, targets, names=None):
        for _ in range(5):
            s.run(inputs, out=out)
        y.write(values)
        return s.run(given, names, targets)

    for given, targets, named in (
        (inputs | {"w": x}, out, "no input 'w'"),
        ({"w": x}, out, "'x' is missing"),
        (inputs, {"y": y, "w": z}, "no output 'w'"),
        (inputs, {"y": y, "z": y}, "shares memory"),
        ({"x": View(values, lambda a: a.view(np.int32), x)}, out, "int32"),
        ({"x": View(values, lambda a: a.reshape(2, 8), x)}, out, r"\[2, 8\]"),
        (inputs, out | {"y": View(values, np.asarray, y, read_only=True)}, "read-only"),
    ):
        with pytest.raises(cudaep.InputError, match=named):
            after_repeats(given, targets)
    for given, seen in (View(values, np.transpose, x), values.T), (-values, -values), (on_device(-values), -values):
        assert np.array_equal(after_repeats({"x": given}, out)["y"].numpy(), 2 * seen)
    assert list(after_repeats(inputs, out, ["z"])) == ["z"]
    assert after_repeats(inputs, {"z": z})["y"] is not y and np.array_equal(y.numpy(), values)


@pytest.mark.parametrize("allocator", ["plain", "vmm"])
def test_a_repeated_call_follows_memory_that_has_moved(session, allocator):
    s, x, y = session(LAYER, {"w": draw(16, 16)}, allocator=allocator), on_device(draw(2, 16)), on_device(draw(2, 16))
    expected = s.run({"x": draw(2, 16)})["y"]
    for move in (s.sleep, lambda: s.run({"x": draw(40_000, 16)}), s.sleep):
        for _ in range(5):
            s.run({"x": x}, out={"y": y})
        move()
        y.write(0 * expected)
        assert np.array_equal(s.run({"x": x}, out={"y": y})["y"].numpy(), expected)


def test_a_repeated_call_holds_no_array_and_still_reports_bad_indices(session):
    s, rows, y = session(GATHER), on_device([0]), on_device(draw(1, 2))
    table = View(draw(3, 2), np.asarray)
    for _ in range(SETTLED):
        s.run({"table": table, "rows": rows}, out={"y": y})
    rows.write(np.array([3]))
    with pytest.raises(cudaep.InputError, match="index 3"):
        s.run({"table": table, "rows": rows}, out={"y": y})
    rows.write(np.array([2]))
    for _ in range(3):
        assert np.array_equal(s.run({"table": table, "rows": rows}, out={"y": y})["y"].numpy(), draw(3, 2)[2:])
    table = weakref.ref(table)
    assert table() is None


def test_arrays_that_move_share_one_graph(session):
    s, sources = session(DOUBLE), [on_device(ramp(5, start)) for start in range(2)]
    for call in range(2 * SETTLED):
        assert s.run({"x": sources[call % 2]})["y"].numpy()[0] == 2 * (call % 2)
    assert s.metrics().captures == 1


@pytest.mark.parametrize("shift", [0, 4, 1])
def test_an_output_that_lies_over_its_input_never_settles(session, shift):
    s = session("(float[N] x) => (y) { y = Slice(x, last, before, axis, last) }", REVERSAL)
    values = ramp(3004)
    base = on_device(values)
    x, y = (View(values, lambda a, at=at: a[at : at + 3000], base) for at in (0, shift))
    for _ in range(SETTLED):
        s.run({"x": x}, out={"y": y})
        values[shift : shift + 3000] = values[2999::-1].copy()
    assert np.array_equal(base.numpy(), values)
