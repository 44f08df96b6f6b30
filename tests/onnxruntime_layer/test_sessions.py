import pickle
import queue
import subprocess
import sys

import numpy as np
import pytest

import cudaep
import cudaep.onnxruntime as ort
from cudaep.onnxruntime.capi.onnxruntime_pybind11_state import Fail, InvalidArgument, NoSuchFile
from tests.models import draw, model
from tests.observe import layers

CUDA, CPU = "CUDAExecutionProvider", "CPUExecutionProvider"
FEED = {"x": draw(2, 4), "rows": np.array([2, 0])}
Y, PICKED = FEED["x"] * draw(4), draw(3, 4)[[2, 0]]
OF_TEXT = model("(string[N] x) => (string[N] y) { y = StringConcat(x, x) }")


def assert_arrays(found, expected):
    assert type(found) is list and all(type(array) is np.ndarray for array in found)
    np.testing.assert_equal(found, expected)


def test_outputs_come_in_the_order_asked_for(path):
    for source in path, str(path), path.read_bytes():
        session = ort.InferenceSession(source, providers=ort.get_available_providers())
        assert_arrays(session.run(None, FEED), [Y, PICKED])
    assert_arrays(session.run([], FEED), [Y, PICKED])
    assert_arrays(session.run(["picked", "y", "picked"], FEED, ort.RunOptions()), [PICKED, Y, PICKED])
    assert session.get_providers() == [CUDA, CPU] and session.cudaep_session.metrics().replays


def test_an_output_that_is_listed_twice_comes_twice():
    graph = model("(float[2] x) => (y, y, z) { y = Neg(x) z = Abs(x) }").SerializeToString()
    assert_arrays(ort.InferenceSession(graph).run(None, {"x": [1, -2]}), [[-1, 2], [-1, 2], [1, 2]])


def test_names_may_be_any_iterable_and_none_stands_for_no_input(path):
    session = ort.InferenceSession(path, providers=[(CUDA, {"gpu_mem_limit": 0})])
    for names in iter(["picked", "y"]), np.array(["picked", "y"]):
        assert_arrays(session.run(names, FEED | {"token_type_ids": None}), [PICKED, Y])
    with pytest.raises(InvalidArgument, match="'x'"):
        session.run(None, FEED | {"x": None, "token_type_ids": None})


def test_a_model_is_described_as_onnx_runtime_describes_it(real, path):
    def description(session):
        args, meta = (*session.get_inputs(), *session.get_outputs()), session.get_modelmeta()
        return (
            [(arg.name, arg.type, arg.shape) for arg in args],
            session._model_path,
            [getattr(meta, name) for name in ort.ModelMetadata.__annotations__],
        )

    for source in path, path.read_bytes():
        assert description(ort.InferenceSession(source)) == description(real.InferenceSession(source, None, [CPU]))


def test_sequences_and_defaults_are_as_in_onnx_runtime(real):
    text = "(seq(float[N]) s, float[2] w) => (seq(float[N]) t) { t = SequenceInsert(s, w) }"
    graph = model(text, w=draw(2)).SerializeToString()
    ours, theirs = ort.InferenceSession(graph), real.InferenceSession(graph, None, [CPU])
    for describe in "get_inputs", "get_outputs", "get_overridable_initializers":
        found, expected = ([(a.name, a.type, a.shape) for a in getattr(each, describe)()] for each in (ours, theirs))
        assert found == expected
    for feed in {"s": [draw(3)]}, {"s": [draw(3)], "w": draw(2, seed=1)}:
        np.testing.assert_equal(ours.run(None, feed), theirs.run(None, feed))
    assert ours.cudaep_session


@pytest.mark.parametrize("as_pair", [True, False])
def test_gpu_mem_limit_is_a_ceiling(as_pair):
    graph, options = (
        layers.layers().SerializeToString(),
        {"gpu_mem_limit": 6 << 20, "cudnn_conv_algo_search": "DEFAULT"},
    )
    arguments = ([(CUDA, options), CPU],) if as_pair else ([CUDA, CPU], [options, {}])
    session = ort.InferenceSession(graph, None, *arguments)
    unlimited = ort.InferenceSession(graph, providers=[(CUDA, {"gpu_mem_limit": 2**64 - 1})])
    assert_arrays(session.run(None, layers.X), unlimited.run(None, layers.X))
    metrics = session.cudaep_session.metrics()
    assert metrics.streamed_bytes and metrics.peak_device_bytes <= 6 << 20
    assert session.get_provider_options()[CUDA] == {
        "gpu_mem_limit": "6291456", "cudnn_conv_algo_search": "DEFAULT", "device_id": "0",
    }  # fmt: skip


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"providers": [(CUDA, {"gpu_mem_limt": 1})]}, "'gpu_mem_limt'. Did you mean 'gpu_mem_limit'"),
        ({"providers": [(CUDA, {"gpu_mem_limit": "lots"})]}, "'lots'"),
        ({"providers": [(CUDA, {"device_id": -1})]}, "device_id='-1'"),
        ({"providers": CUDA}, "in a list"),
        ({"providers": [CUDA, CPU], "provider_options": [{}]}, "a dict for each"),
        ({"providers": [7]}, "provider 7"),
        ({"memory_limt": 1}, "Did you mean 'memory_limit'"),
    ],
)
def test_bad_options_are_named(path, arguments, named):
    with pytest.raises(cudaep.OptionError, match=named):
        ort.InferenceSession(path, **arguments)


def test_errors_are_caught_by_either_package_s_names(real, path):
    theirs = real.capi.onnxruntime_pybind11_state
    session = ort.InferenceSession(path)
    for feed in FEED | {"x": draw(2, 5)}, FEED | {"rows": np.array([3, 0])}, {"x": FEED["x"]}:
        with pytest.raises(theirs.InvalidArgument) as caught:
            session.run(None, feed)
        assert isinstance(caught.value, ValueError) and isinstance(
            pickle.loads(pickle.dumps(caught.value)), InvalidArgument
        )
    with pytest.raises(theirs.NoSuchFile, match=r"absent\.onnx") as caught:
        ort.InferenceSession("absent.onnx")
    assert isinstance(caught.value, NoSuchFile)
    with pytest.raises(Fail, match="terminate"):
        session.run(None, FEED, ort.RunOptions(terminate=True))
    assert_arrays(session.run(None, FEED), [Y, PICKED])


@pytest.mark.parametrize("provider", [CUDA, CPU])
def test_initializers_of_the_session_options_replace_the_model_s(real, path, provider):
    options = ort.SessionOptions()
    options.graph_optimization_level, options.intra_op_num_threads = ort.GraphOptimizationLevel.ORT_DISABLE_ALL, 1
    options.add_initializer("w", ort.OrtValue.ortvalue_from_numpy(np.full(4, 2, np.float32)))
    options.add_free_dimension_override_by_name("batch", 2)
    session = ort.InferenceSession(path, options, [provider])
    assert_arrays(session.run(["y"], FEED), [2 * FEED["x"]])
    assert session.get_inputs()[0].shape == [2, 4]


def test_the_cpu_is_left_to_the_real_package_until_the_providers_change(real, path):
    session = ort.InferenceSession(path, providers=[CPU])
    for providers in [CUDA], [CPU], [(CUDA, {"device_id": 0})]:
        assert_arrays(session.run(None, FEED | {"x": ort.OrtValue.ortvalue_from_numpy(FEED["x"])}), [Y, PICKED])
        session.set_providers(providers)
        assert (session.cudaep_session is None) == (session.get_providers() == [CPU]) == (providers == [CPU])
    with pytest.raises(cudaep.OutOfMemoryError):
        session.set_providers([(CUDA, {"gpu_mem_limit": 1})])
    assert_arrays(session.run(None, FEED), [Y, PICKED])


def test_a_model_that_cudaep_cannot_run_goes_to_the_real_package_with_a_warning(real):
    with pytest.warns(RuntimeWarning, match="cudaep cannot"):
        session = ort.InferenceSession(OF_TEXT.SerializeToString(), providers=[CUDA, CPU])
    assert session.cudaep_session is None and session.run(None, {"x": np.array(["ab"])})[0].tolist() == ["abab"]
    with pytest.raises(cudaep.UnsupportedError):
        ort.InferenceSession(OF_TEXT.SerializeToString(), enable_fallback=0)


class Reopening(ort.InferenceSession):
    """As insightface makes its sessions picklable."""

    def __init__(self, model_path, **keywords):
        super().__init__(model_path, **keywords)
        self.model_path = model_path

    def __getstate__(self):
        return {"model_path": self.model_path}

    def __setstate__(self, state):
        self.__init__(state["model_path"])


@pytest.mark.parametrize(
    ("kind", "provider"), [(ort.InferenceSession, CUDA), (ort.InferenceSession, CPU), (Reopening, CUDA)]
)
def test_sessions_and_their_subclasses_pickle(real, path, kind, provider):
    copy = pickle.loads(pickle.dumps(kind(path, providers=[provider])))
    assert type(copy) is kind and copy.get_providers()[0] == provider
    assert_arrays(copy.run(None, FEED), [Y, PICKED])


def test_run_async_calls_back_with_outputs_or_the_error(path):
    session, calls = ort.InferenceSession(path), queue.Queue()
    session.run_async(["y"], FEED, lambda *arguments: calls.put(arguments), "first")
    np.testing.assert_equal(calls.get(timeout=60), ([Y], "first", ""))
    session.run_async(["z"], FEED, lambda *arguments: calls.put(arguments), None)
    assert "no output 'z'" in calls.get(timeout=60)[2]


def test_install_takes_over_the_real_package_and_leaves_the_rest_of_it(real, path):
    before = real.InferenceSession
    ort.install(capture="off")
    try:
        from onnxruntime import InferenceSession, quantization

        assert (real.get_available_providers()[0], real.get_device()) == (CUDA, "GPU")
        assert "capture='off'" in InferenceSession(path, real.SessionOptions()).cudaep_session.explain()
        assert quantization.QuantType and ort.OrtArenaCfg is real.OrtArenaCfg
    finally:
        ort.uninstall()
    assert real.InferenceSession is before
    assert "capture='off'" not in ort.InferenceSession(path).cudaep_session.explain()


WITHOUT_THE_REAL_PACKAGE = """
import importlib.util, sys
import numpy as np
find = importlib.util.find_spec
importlib.util.find_spec = lambda name: find(name) if name != "onnxruntime" or name in sys.modules else None
import cudaep.onnxruntime
cudaep.onnxruntime.install()
import onnxruntime as ort
from onnxruntime.capi.onnxruntime_pybind11_state import InvalidArgument
assert ort is cudaep.onnxruntime and issubclass(InvalidArgument, cudaep.InputError)
ort.set_default_logger_severity(3)
print(ort.InferenceSession(sys.argv[1]).run(["y"], {"x": np.zeros((1, 4), "f"), "rows": [0]})[0].shape)
try:
    ort.InferenceSession(sys.argv[1], providers=["CPUExecutionProvider"])
except cudaep.OptionError as error:
    print(error)
"""


def test_install_stands_in_for_a_package_that_is_not_installed(path):
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_THE_REAL_PACKAGE, path], text=True)
    assert printed.startswith("(1, 4)\n") and "not installed" in printed


def test_a_model_in_the_ort_format_goes_to_the_real_package(real, path, tmp_path):
    settings = real.SessionOptions()
    settings.optimized_model_filepath = str(converted := tmp_path / "model.ort")
    real.InferenceSession(path, settings, [CPU])
    for source in converted, converted.read_bytes():
        with pytest.warns(RuntimeWarning, match="ORT format"):
            assert_arrays(ort.InferenceSession(source).run(None, FEED), [Y, PICKED])


def test_one_name_in_the_place_of_a_list(path):
    with pytest.raises(InvalidArgument, match="must be a list"):
        ort.InferenceSession(path).run("picked", FEED)
