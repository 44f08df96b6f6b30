"""The options that steer loading, as a user meets them."""

import gc
import io
import os
import signal
import sys
import threading
import time

import ml_dtypes
import numpy as np
import onnx
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.graph.files import File
from cudaep.graph.model import MemorySource
from cudaep.graph.read import open_model
from cudaep.memory.governor import Tier, governor_for
from cudaep.memory.pinned import pinned_pool
from cudaep.residency import landing, loader, progress
from tests.models import draw, model

TEXT = "(float[N, 300] x) => (y) { h = MatMul(x, w) y = Add(h, b) }"
W, B, X = draw(300, 240), draw(240), {"x": draw(3, 300)}
WAYS = ["off", "preferred", "required"]


@pytest.fixture(params=["external", "embedded"])
def path(request, tmp_path):
    onnx.save(
        model(TEXT, w=W, b=B),
        tmp_path / "model.onnx",
        save_as_external_data=request.param == "external",
        all_tensors_to_one_file=False,
    )
    return tmp_path / "model.onnx"


@pytest.fixture
def head_start(monkeypatch):
    monkeypatch.setattr(landing, "LEAST_MODEL_BYTES", 0)


def answer(graph, **options):
    with cudaep.Session(graph, **options) as session:
        return session.run(X)["y"]


def held(device):
    """Device bytes, pinned bytes that are in use, threads and descriptors."""
    opened = open_device(device)
    gc.collect()
    pinned_pool(opened)._shelf.clear()
    ledger = governor_for(opened)
    threads = len(os.listdir("/proc/self/task")) if device == "emulator" else 0  # the driver starts some of its own
    return ledger.held(Tier.DEVICE), ledger.held(Tier.PINNED), threads, len(os.listdir("/proc/self/fd"))


def assert_nothing_more_is_held(device, before):
    deadline = time.monotonic() + 2  # the thread that starts the device is not joined
    while any(now > then for now, then in zip(held(device), before, strict=True)):
        assert time.monotonic() < deadline, (held(device), before)


def test_every_way_gives_the_same_bits(path, monkeypatch):
    expected = answer(path, weight_load="off")
    np.testing.assert_allclose(expected, X["x"] @ W + B, atol=1e-4)
    assert np.array_equal(answer(path, weight_load="required"), expected)
    monkeypatch.setattr(landing, "LEAST_MODEL_BYTES", 0)
    with cudaep.Session(path, weight_load="required") as session:
        assert session.metrics().peak_device_bytes > session.metrics().device_bytes
        assert np.array_equal(session.run(X)["y"], expected)


@pytest.mark.parametrize("call", ["pin", "program", "program_launch", "upload", "record"])
def test_preferred_falls_back_and_says_why_where_required_raises(call, path, emulator, monkeypatch):
    expected, load = answer(path, weight_load="off"), loader.Loader.load

    def failing(*arguments, **named):
        pinned_pool(emulator)._shelf.clear()
        emulator.fail(call, error=cudaep.DeviceError("refused here."))
        return load(*arguments, **named)

    monkeypatch.setattr(loader.Loader, "load", failing)
    with pytest.raises(cudaep.DeviceError, match="refused here"):
        cudaep.Session(path, weight_load="required")
    with cudaep.Session(path) as session:
        assert np.array_equal(session.run(X)["y"], expected)
        assert session.metrics().load_fallbacks == 1
        assert "Loaded ordinarily instead: refused here." in session.explain()


@pytest.mark.parametrize("kind", [onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE])
def test_typed_data_in_the_models_file_is_a_range_too(kind, tmp_path):
    graph = model("(int64[N] i) => (y) { y = Gather(w, i) }")
    graph.graph.initializer.append(onnx.helper.make_tensor("w", kind, W.shape, W.ravel().tolist()))
    onnx.save(graph, tmp_path / "model.onnx")
    assert isinstance(open_model(tmp_path).model.constants["w"].source, File)
    with cudaep.Session(tmp_path) as session:
        assert np.array_equal(session.run({"i": np.arange(300)})["y"], W)
    graph.graph.initializer[0].data_type = onnx.TensorProto.INT32
    with pytest.raises(cudaep.ModelError, match="another element type"):
        cudaep.Session(graph.SerializeToString())


def test_off_needs_no_pinned_memory_and_no_kernel(path, emulator):
    before = emulator.calls.copy()
    with cudaep.Session(model(TEXT, w=W[:, :1], b=B[:1]), weight_load="off"):
        small = emulator.calls - before
    with cudaep.Session(path, weight_load="off") as session:
        assert session.metrics().loaded_bytes == W.nbytes + B.nbytes
    assert emulator.calls["pin"] == before["pin"] + small["pin"]
    assert emulator.calls["program_launch"] == 0


def test_a_head_start_gives_way_when_the_device_is_full(path, emulator, head_start):
    expected = answer(path)
    emulator.fail("map")
    before = emulator.calls["free"]
    with cudaep.Session(path, weight_load="required") as session:
        assert emulator.calls["free"] == before + 1
        assert np.array_equal(session.run(X)["y"], expected)


@pytest.mark.parametrize("weight_load", WAYS)
@pytest.mark.parametrize("moment", ["before", "first report", "last report"])
@pytest.mark.parametrize("interruption", [cudaep.CancelledError, KeyboardInterrupt])
@pytest.mark.usefixtures("interruptible")
def test_cancelling_is_never_a_fallback_or_a_success(interruption, moment, weight_load, path, device, head_start):
    answer(path)
    before, cancel = held(device), threading.Event()

    def report(done, total):
        if moment != "last report" or done == total:
            cancel.set() if interruption is cudaep.CancelledError else signal.raise_signal(signal.SIGINT)

    if moment == "before" and interruption is cudaep.CancelledError:
        cancel.set()
    with pytest.raises(interruption):
        cudaep.Session(path, weight_load=weight_load, cancel=cancel, progress=report)
    assert_nothing_more_is_held(device, before)


def test_cancelling_holds_with_nothing_to_read():
    empty, cancel = model("(float[N, 300] x) => (y) { y = Relu(x) }"), threading.Event()
    cudaep.run(empty, X, cancel=cancel)
    with cudaep.Session(empty, cancel=cancel) as opened:
        cancel.set()
        assert opened.run(X)["y"].shape == (3, 300)  # loading is over
    for call in lambda: cudaep.Session(empty, cancel=cancel), lambda: cudaep.run(empty, X, cancel=cancel):
        with pytest.raises(cudaep.CancelledError):
            call()
    cudaep.clear_sessions()


@pytest.mark.parametrize("weight_load", WAYS)
def test_a_slow_load_stops_within_a_tenth_of_a_second(weight_load, monkeypatch):
    cancel, read_into, cancelled = threading.Event(), MemorySource.read_into, []

    def slowly(source, target, position):
        if len(target) > 2000:
            cancelled.append(time.monotonic())
            cancel.set()
            time.sleep(0.01)
        read_into(source, target, position)

    graph = model("(int64[N] i) => (y) { y = Gather(w, i) }", w=np.ones((1 << 14, 1 << 10), np.float32))
    monkeypatch.setattr(MemorySource, "read_into", slowly)
    monkeypatch.setattr(loader, "RING_BYTES", 1 << 20)
    with pytest.raises(cudaep.CancelledError):
        cudaep.Session(graph, weight_load=weight_load, cancel=cancel)
    assert cancelled[-1] - cancelled[0] < 0.1


def test_weights_that_wait_for_the_first_call_can_be_cancelled_too():
    graph = model("(float[N, 300] x, int64[2] s) => (y) { h = MatMul(x, w) y = Reshape(h, s) }", w=W)
    feed, cancel = {**X, "s": np.array([6, 120])}, threading.Event()
    with pytest.raises(cudaep.CancelledError):
        cudaep.run(graph, feed, cancel=cancel, progress=lambda *_: cancel.set())
    assert cudaep.run(graph, feed, cancel=threading.Event())["y"].shape == (6, 120)
    cudaep.clear_sessions()


@pytest.mark.parametrize("weight_load", WAYS)
def test_a_failed_read_frees_everything(weight_load, path, device, head_start, monkeypatch):
    answer(path)
    before, load = held(device), loader.Loader.load

    def truncating(*arguments, **named):
        os.truncate(max(path.parent.iterdir(), key=os.path.getsize), 5000)
        return load(*arguments, **named)

    monkeypatch.setattr(loader.Loader, "load", truncating)
    with pytest.raises(cudaep.ModelError, match="changed or truncated"):
        cudaep.Session(path, weight_load=weight_load)
    assert_nothing_more_is_held(device, before)


@pytest.mark.parametrize("weight_load", WAYS)
def test_progress_rises_to_the_total(weight_load, path):
    reports = []
    answer(path, weight_load=weight_load, progress=lambda *report: reports.append(report))
    assert reports == sorted(reports)
    assert reports[-1] == (W.nbytes + B.nbytes,) * 2


def test_the_callbacks_own_error_is_no_reason_to_fall_back(path):
    errors = [cudaep.DeviceError("the caller's")]

    def report(*_):
        if errors:
            raise errors.pop()

    with pytest.raises(cudaep.DeviceError, match="the caller's"):
        cudaep.Session(path, progress=report)


@pytest.mark.parametrize(
    ("terminal", "long", "options", "drawn"),
    [
        (True, True, {}, True),
        (False, True, {}, False),
        (True, False, {}, False),
        (True, True, {"progress": False}, False),
    ],
)
def test_only_a_long_load_on_a_terminal_draws_a_bar(terminal, long, options, drawn, monkeypatch):
    screen = type("Screen", (io.StringIO,), {"isatty": lambda _: terminal})()
    monkeypatch.setattr(sys, "stderr", screen)
    monkeypatch.setattr(progress, "PATIENCE_SECONDS", 0 if long else 1000)
    answer(model(TEXT, w=W, b=B), **options)
    assert ("Loading weights" in screen.getvalue()) == drawn


@pytest.mark.parametrize("weight_load", WAYS)
@pytest.mark.parametrize("form", ["path", "bytes", "proto"])
def test_initializers_replace_the_models_own_unread(form, weight_load, path, head_start):
    other = np.asfortranarray(draw(300, 240, seed=1))
    expected = answer(model(TEXT, w=other, b=B))
    (path.parent / "w").unlink(missing_ok=True)
    graph = {"path": path, "bytes": path.read_bytes(), "proto": onnx.load(path, load_external_data=False)}[form]
    with cudaep.Session(graph, data_folder=path.parent, weight_load=weight_load, initializers={"w": other}) as session:
        other[:] = 0
        assert np.array_equal(session.run(X)["y"], expected)


def test_initializers_can_decide_shapes_and_hold_nibbles():
    reshape = model("(float[N, 300] x) => (y) { y = Reshape(x, s) }", s=np.array([-1, 300]))
    assert answer(reshape, initializers={"s": np.array([-1, 100])}).shape == (9, 100)
    codes = np.arange(4 * 32).reshape(4, 32).astype(ml_dtypes.int4)
    text = "(int64[N] i) => (y) { y = com.microsoft.GatherBlockQuantized<block_size=32>(q, i, s) }"
    table = model(text, q=np.zeros_like(codes), s=np.ones((4, 1), np.float32))
    with cudaep.Session(table, initializers={"q": codes}) as session:
        assert np.array_equal(session.run({"i": np.arange(4)})["y"], codes.astype(np.float32))


def test_run_never_serves_stale_initializers(path):
    bias = B.copy()
    first = cudaep.run(path, X, initializers={"b": bias})["y"]
    bias += 1
    np.testing.assert_allclose(cudaep.run(path, X, initializers={"b": bias})["y"], first + 1, atol=1e-4)
    assert np.array_equal(cudaep.run(path, X)["y"], first)
    reports = []
    cudaep.run(path, X, initializers={"b": bias.copy()}, progress=lambda *report: reports.append(report))
    assert not reports  # equal arrays find the kept session
    cudaep.clear_sessions()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initializers": {"ww": W}}, "Did you mean 'w'"),
        ({"initializers": {"x": X["x"]}}, "none of the model's initializers"),
        ({"initializers": {"w": W.T}}, r"shape \[240, 300\], where"),
        ({"initializers": {"w": W.astype("f8")}}, "float64"),
        ({"initializers": {"w": W.astype(">f4")}}, "where the model's is float32"),
        ({"initializers": {"b": [1.0]}}, "is a list"),
        ({"initializers": [W]}, "a dict"),
        ({"weight_load": "fast"}, "one of"),
        ({"cancel": True}, "threading.Event"),
        ({"progress": "yes"}, "a function"),
    ],
)
@pytest.mark.parametrize("call", [cudaep.Session, lambda graph, **options: cudaep.run(graph, X, **options)])
def test_bad_options_are_refused(call, options, message):
    with pytest.raises(cudaep.OptionError, match=message):
        call(model(TEXT, w=W, b=B), **options)
