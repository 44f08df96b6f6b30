import itertools
import json
import logging

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.observe import trace as tracing
from tests.models import draw, model
from tests.observe.layers import LAYERS, LIMIT, WIDTH, X, layers

WEIGHT_BYTES = 4 * WIDTH * WIDTH


def lane(trace, name):
    return [span for span in trace.spans() if span.lane == name]


def test_a_profile_counts_the_work_of_the_steps_that_run(resident):
    profile = cudaep.profile(resident, X, runs=2)
    products = [step for step in profile.steps if "MatMul" in step.label]
    assert [(step.calls, step.flops) for step in products] == [(1, 2 * 2 * WIDTH * WIDTH)] * LAYERS
    assert {step.bytes for step in products} == {WEIGHT_BYTES + 2 * X["x"].nbytes}
    assert all(f"'p{n}'" in step.label and step.microseconds > 0 for n, step in enumerate(products))
    costliest = profile.grouped()[0]
    assert (costliest.calls, costliest.kernel) == (LAYERS - 1, products[0].kernel)  # the last Tanh joins Softmax
    assert costliest.label in str(profile).splitlines()[1]


def test_a_profile_follows_the_shapes_of_each_call():
    with cudaep.Session(model("(float16[B, M, 32] a, float16[B, 32, 16] b) => (y) { y = MatMul(a, b) }")) as session:
        for batch, rows in (2, 24), (3, 40):
            inputs = {"a": draw(batch, rows, 32, dtype=np.float16), "b": draw(batch, 32, 16, dtype=np.float16)}
            [step] = (step for step in cudaep.profile(session, inputs, 1).steps if step.flops)
            assert (step.kernel, step.flops) == ("cuBLASLt", 2 * batch * rows * 32 * 16)
            assert step.bytes == 2 * batch * (rows * 32 + 32 * 16 + rows * 16)


def test_tracing_changes_no_answer_and_leaves_nothing_behind(paged):
    expected = paged.run(X)["y"]
    with cudaep.Trace() as trace:
        answers = [paged.run(X)["y"] for _ in range(3)]
    recorded = len(trace.spans())
    answers += [paged.run(X)["y"] for _ in range(3)]
    assert all(np.array_equal(answer, expected) for answer in answers)
    assert len(trace.spans()) == recorded
    metrics = paged.metrics()
    assert (metrics.replays, metrics.fallbacks) == (6, 0) and metrics.peak_device_bytes <= 6 << 20


def test_copies_lie_between_the_launch_and_the_steps_that_read_them(paged):
    trace = tracing.traced(paged, X, 1)
    copies, steps = lane(trace, "copy"), lane(trace, "compute")
    assert sum(span.nbytes for span in copies) == paged.metrics().streamed_bytes > 0
    [launch] = lane(trace, "host")
    assert launch.start - 1_000_000 < copies[0].start <= copies[-1].stop <= steps[-1].start
    for spans in copies, steps:
        assert all(a.start <= a.stop <= b.start for a, b in itertools.pairwise(spans))


def test_a_saved_trace_has_a_lane_for_each_resource_and_keeps_names_as_text(tmp_path):
    path = tmp_path / 'a "model"\\.onnx'
    onnx.save(layers(), path)
    with cudaep.Trace() as trace, cudaep.Session(path, memory_limit=LIMIT, host_memory_limit="3MiB") as session:
        session.run(X)
    trace.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    assert {event["cat"] for event in events if event["ph"] == "X"} == {"compute", "wait", "copy", "disk", "host"}
    assert 'a "model"\\' in [event["args"]["name"] for event in events if event["name"] == "process_name"]
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert named == {(event["pid"], event["tid"]) for event in events if event["ph"] == "X"}


def test_a_full_trace_says_so_and_the_calls_go_on(resident, monkeypatch):
    monkeypatch.setattr(tracing, "MOST_SPANS", 20)
    with pytest.warns(RuntimeWarning, match="records no more"), cudaep.Trace() as trace:
        answers = [resident.run(X)["y"] for _ in range(6)]
    assert 0 < len(trace.spans()) < 40 and np.array_equal(answers[0], answers[-1])


def test_one_trace_at_a_time(resident):
    with cudaep.Trace() as trace:
        with pytest.raises(cudaep.Error, match="already open"):
            cudaep.profile(resident, X)
        resident.run(X)
    assert lane(trace, "compute")


def test_the_log_tells_of_opening_and_loading_and_not_of_calls(caplog):
    with caplog.at_level(logging.DEBUG, "cudaep"), cudaep.Session(layers()) as session:
        assert "opened the session 'model'" in caplog.text and "load weights" in caplog.text
        session.warm_up(X)
        caplog.clear()
        session.run(X)
        assert not caplog.records


def test_a_profile_has_every_segment_of_a_model_with_seams():
    graph = model("(float[N] x) => (y) { e = Exp(x)  f = Floor(e)  i = NonZero(f)  c = Cast <to = 1> (i)  y = Sin(c) }")
    with cudaep.Session(graph) as session:
        labels = [step.label for step in cudaep.profile(session, {"x": draw(50)}, 2).steps if step.calls == 1]
    assert all(any(op in label for label in labels) for op in ("Exp", "NonZero", "Sin"))


def test_a_trace_lets_a_session_sleep_and_follows_it_when_it_wakes(resident):
    expected = resident.run(X)["y"]
    resident.sleep()
    with cudaep.Trace() as trace:
        assert resident.metrics().device_bytes == 0
        assert np.array_equal(resident.run(X)["y"], expected)
    assert sum("MatMul" in span.name for span in lane(trace, "compute")) == LAYERS
