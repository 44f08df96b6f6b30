import os
import subprocess
import sys

import numpy as np
import pytest

import cudaep
from tests.models import model
from tests.runtime.cases import DOUBLE, GATHER, PAIR, RESHAPE, View, host, on_device, ramp

SUM = "(float[batch, 2] left, float[batch, 2] right) => (total) { total = Add(left, right) }"
GOOD = np.ones((3, 2), np.float32)


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"left": GOOD}, "input 'right' is missing"),
        ({"left": GOOD, "right": GOOD, "other": GOOD}, "no input 'other'.*'left', 'right'"),
        ({"left": GOOD, "rigth": GOOD}, "Did you mean 'right'"),
        ({"left": GOOD, 1: GOOD}, "no input 1"),
        ([GOOD, GOOD], "must be a dict"),
        (GOOD, "must be a dict"),
        (np.zeros(2, [("a", "f4")]), "must be a dict"),
        (None, "must be a dict"),
    ],
)
def test_wrong_names(session, inputs, message):
    s = session(SUM)
    with pytest.raises(cudaep.InputError, match=message):
        s.run(inputs)
    assert np.array_equal(s.run({"left": GOOD, "right": GOOD})["total"], 2 * GOOD)


@pytest.mark.parametrize(
    ("right", "message"),
    [
        (GOOD.astype(np.float64), "'right' is float64, but the model takes float32"),
        (GOOD.astype(np.int32), "'right' is int32"),
        (GOOD.astype(object), "'right' is object"),
        (GOOD.astype(np.dtypes.StringDType()), "'right' is String"),
        (GOOD[0], "'right' has rank 1.*takes rank 2"),
        (np.ones((3, 5), np.float32), "axis 1 must be 2"),
        (GOOD[:2], "'batch' is 3 in input 'left', but 2 in input 'right'"),
        (GOOD[:0], "'batch' is 3 in input 'left', but 0"),
        ([[1, 2], [3]], "'right'.*unequal length"),
        ("text", "'right' is a str"),
        (None, "'right' is a NoneType"),
    ],
)
@pytest.mark.parametrize("calls_before", [0, 2])
def test_wrong_arrays(session, right, message, calls_before):
    s = session(SUM)
    for _ in range(calls_before):
        s.run({"left": GOOD, "right": GOOD})
    with pytest.raises(cudaep.InputError, match=message):
        s.run({"left": GOOD, "right": right})
    assert np.array_equal(s.run({"left": GOOD, "right": GOOD})["total"], 2 * GOOD)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda: {"outputs": ["w"]}, "no output 'w'"),
        (lambda: {"outputs": [["y"]]}, "no output"),
        (lambda: {"outputs": 0}, "list of output names"),
        (lambda: {"out": ramp(4)}, "out must be a dict"),
        (lambda: {"out": {"w": on_device(ramp(4))}}, "no output 'w'"),
        (lambda: {"out": {"y": ramp(4)}}, r"out\['y'\] is on the host"),
        (lambda: {"out": {"y": None}}, "not an array"),
        (lambda: {"out": {"y": on_device(ramp(5))}}, r"float32 \[5\], but the output is float32 \[4\]"),
        (lambda: {"out": {"y": on_device(np.arange(4))}}, "is int64"),
        (lambda: {"out": {"y": View(ramp(4), lambda a: a, read_only=True)}}, "read-only"),
        (lambda: {"out": {"y": View(ramp(4), lambda a: np.broadcast_to(a[:1], 4))}}, "broadcast"),
        (lambda: {"out": dict.fromkeys("yz", on_device(ramp(4)))}, "shares memory"),
        (lambda: {"out": dict.fromkeys("yz", View(ramp(8), lambda a: a[::2]))}, "shares memory"),
        (lambda: {"stream": "default"}, "stream='default' is not accepted"),
        (lambda: {"stream": -1}, "not accepted"),
        (lambda: {"stream": 1 << 64}, "not accepted"),
    ],
)
@pytest.mark.parametrize("place", [np.asarray, on_device])
def test_wrong_arguments(session, arguments, message, place):
    s = session(PAIR)
    with pytest.raises(cudaep.InputError, match=message):
        s.run({"x": place(ramp(4))}, **arguments())
    assert host(s.run({"x": place(ramp(4))})["y"]).tolist() == [0, 2, 4, 6]


def test_a_list_of_device_arrays(session):
    with pytest.raises(cudaep.InputError, match="stack a list"):
        session(SUM).run({"left": GOOD, "right": [on_device(row) for row in GOOD]})


def test_fractions_are_not_truncated_to_fit(session):
    with pytest.raises(cudaep.InputError, match=r"'rows' holds 0\.5"):
        session(GATHER).run({"table": GOOD, "rows": [0.5]})


def test_shapes_that_only_a_node_rejects(session):
    s = session("(float[N] a, float[M] b) => (y) { [join] y = Add(a, b) }")
    s.warm_up({"a": ramp(3), "b": ramp(3)})
    with pytest.raises(cudaep.InputError, match="join"):
        s.run({"a": ramp(3), "b": ramp(4)})
    assert s.run({"a": ramp(3), "b": ramp(1, 1)})["y"].tolist() == [1, 2, 3]


@pytest.mark.parametrize("shape", [[5, 2], [-1, -1], [-2, -3], [1 << 62, 1 << 62], [4, -1]])
def test_a_shape_giving_input_that_does_not_fit(session, shape):
    s = session(RESHAPE)
    s.run({"x": ramp(6), "shape": np.array([2, 3])})
    with pytest.raises(cudaep.InputError, match="Reshape"):
        s.run({"x": ramp(6), "shape": np.array(shape)})
    assert s.run({"x": ramp(6), "shape": np.array([3, 2])})["y"].shape == (3, 2)


@pytest.mark.parametrize("place", [np.asarray, on_device])
@pytest.mark.parametrize("size", [1 << 21, 1 << 31, 1 << 39, 1 << 62])
def test_an_absurd_size(session, place, size):
    s = session("(float[1] x, int64[2] shape) => (y) { y = Expand(x, shape) }", allocator="plain")
    s.run({"x": place(ramp(1)), "shape": np.array([2, 3])})
    with pytest.raises(cudaep.Error):
        s.run({"x": place(ramp(1)), "shape": np.array([size, size])})
    assert host(s.run({"x": place(ramp(1, 7)), "shape": np.array([1, 2])})["y"]).tolist() == [[7, 7]]


@pytest.mark.parametrize("place", [np.asarray, on_device])
@pytest.mark.parametrize("row", [3, -4, 1 << 40, np.iinfo(np.int64).min])
def test_a_bad_index_names_the_node_and_the_next_run_works(session, place, row):
    s, table = session(GATHER), ramp(6).reshape(3, 2)
    for _ in range(2):  # launched, then replayed
        with pytest.raises(cudaep.InputError, match=r"lookup.*out of range"):
            s.run({"table": table, "rows": place([0, row])})
        assert np.array_equal(host(s.run({"table": table, "rows": place([2, -3])})["y"]), table[[2, 0]])


def test_a_bad_index_on_a_stream_raises_at_the_next_wait(session, stream):
    s, table = session(GATHER), on_device(GOOD)
    s.run({"table": table, "rows": on_device([3])}, stream=stream.handle)
    with pytest.raises(cudaep.InputError, match="index 3 is out of range"):
        s.synchronize()
    s.run({"table": table, "rows": on_device([4])}, stream=stream.handle)
    with pytest.raises(cudaep.InputError, match="index 4 is out of range"):
        s.run({"table": GOOD, "rows": [0]})
    assert s.run({"table": GOOD, "rows": [0]})["y"].tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("contents", "message"),
    [
        (b"<html>Not found</html>", "ONNX"),
        (b"", "empty|ONNX"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 9\n", "LFS"),
        (model(DOUBLE).SerializeToString()[:30], "ONNX"),
        (None, "does not exist"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, contents, message):
    path = tmp_path / "model.onnx"
    if contents is not None:
        path.write_bytes(contents)
    with pytest.raises(cudaep.ModelError, match=message):
        cudaep.run(path, {})


def test_a_missing_gpu_names_the_remedy():
    script = f"""if True:
        import cudaep
        try:
            cudaep.Session({model(DOUBLE).SerializeToString()!r})
        except cudaep.DeviceError as error:
            print(error)
    """
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "CUDAEP_DEVICE": ""}
    assert "emulator" in subprocess.check_output([sys.executable, "-c", script], env=environment, text=True)


def test_a_closed_session(session):
    s = session(DOUBLE)
    s.close()
    for call in (lambda: s.run({"x": ramp(1)}), lambda: s.warm_up({"x": ramp(1)}), s.explain, s.synchronize):
        with pytest.raises(cudaep.Error, match="closed"):
            call()


@pytest.mark.parametrize("array", [[1.0], np.zeros(2, np.complex64), np.array(["a"])])
def test_what_a_device_array_cannot_hold(array):
    with pytest.raises(cudaep.InputError):
        cudaep.DeviceArray.from_numpy(array)


@pytest.mark.parametrize("seam", ["", "i = NonZero(a) unused = Size(i)"])
def test_axes_of_one_name_may_differ(session, seam):
    outputs = "y, unused" if seam else "y"
    s = session(f"(float[dyn, dyn] a, float[dyn, dyn] b) => ({outputs}) {{ y = MatMul(a, b) {seam} }}")
    for m, k, n in (3, 3, 3), (2, 3, 4), (4, 4, 2), (3, 3, 3):
        a, b = np.arange(m * k, dtype=np.float32).reshape(m, k), np.ones((k, n), np.float32)
        assert np.array_equal(s.run({"a": a, "b": b})["y"], a @ b)


@pytest.mark.parametrize(
    ("kind", "values", "held"),
    [("float16", [1, 1e5], "100000"), ("int64", [1.5], "1.5"), ("int64", [2**53 + 1, 1.0], "9007199254740993")],
)
def test_python_numbers_that_the_models_type_would_lose(session, kind, values, held):
    with pytest.raises(cudaep.InputError, match=f"'x' holds {held}.* does not fit {kind}"):
        session(f"({kind}[N] x) => (y) {{ y = Neg(x) }}").run({"x": values})


def test_arguments_in_onnx_runtimes_order(session):
    with pytest.raises(cudaep.InputError, match="inputs first"):
        session("(float[N] x) => (y) { y = Neg(x) }").run(None, {"x": ramp(1)})
