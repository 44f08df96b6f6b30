import ml_dtypes
import numpy as np
import onnx
import pytest

import cudaep
import cudaep.onnxruntime as ort
from cudaep.onnxruntime.binding import UPLOADED_BYTES
from tests.models import draw, model

W, TABLE = draw(4), draw(3, 4)
COUNT = model("(float[N] state) => (float[N] next) { next = Add(state, one) }", one=np.float32(1)).SerializeToString()


def on_gpu(array):
    return ort.OrtValue.ortvalue_from_numpy(array, "cuda", 0)


def place(value):
    return value.device_name(), 0, value.element_type(), value.shape(), value.data_ptr()


@pytest.fixture(params=["CUDAExecutionProvider", "CPUExecutionProvider"])
def session(request, path):
    if request.param == "CPUExecutionProvider":
        request.getfixturevalue("real")
    return ort.InferenceSession(path, providers=[request.param])


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_new_pointers_on_every_call(session, device_type):
    """As Optimum binds them."""
    binding, kept = ort.IOBinding(session), []
    for call, batch in enumerate((2, 2, 2, 3, 2)):
        x, rows = draw(batch, 4, seed=call), np.arange(batch)
        values = [ort.OrtValue.ortvalue_from_numpy(array, device_type) for array in (x, rows)]
        y = ort.OrtValue.ortvalue_from_shape_and_type([batch, 4], np.float32, device_type)
        for name, value in zip(("x", "rows"), values, strict=True):
            binding.bind_input(name, *place(value))
        binding.bind_output("y", *place(y))
        binding.synchronize_inputs()
        session.run_with_iobinding(binding)
        binding.synchronize_outputs()
        assert binding.get_outputs()[0].data_ptr() == y.data_ptr()
        kept.append((y, x * W, values))
    for y, expected, _ in kept:
        np.testing.assert_array_equal(y.numpy(), expected)


def test_outputs_lie_where_they_were_bound_in_the_order_of_binding(session):
    binding, x = session.io_binding(), draw(2, 4)
    binding.bind_cpu_input("rows", np.array([1, 0]))
    binding.bind_output("picked", "cuda")
    binding.bind_output("y")
    for bind in lambda: binding.bind_cpu_input("x", x), lambda: binding.bind_ortvalue_input("x", on_gpu(x)):
        bind()
        session.run_with_iobinding(binding)
        assert [value.device_name() for value in binding.get_outputs()] == ["cuda", "cpu"]
        np.testing.assert_equal(binding.copy_outputs_to_cpu(), [TABLE[[1, 0]], x * W])


def test_an_empty_input_may_have_any_pointer(path):
    session, dummy = ort.InferenceSession(path), on_gpu(np.zeros(1, np.int64))
    binding = session.io_binding()
    binding.bind_input("x", "cuda", 0, np.float32, (0, 4), dummy.data_ptr())
    binding.bind_input("rows", "cuda", 0, np.int64, (0,), 0)
    binding.bind_output("y", "cuda")
    session.run_with_iobinding(binding)
    assert binding.copy_outputs_to_cpu()[0].shape == (0, 4)


def test_outputs_feed_later_runs_and_other_sessions():
    """As onnx-asr feeds them."""
    sessions, states = [ort.InferenceSession(COUNT) for _ in range(2)], [on_gpu(np.zeros(3, np.float32))]
    bindings = [session.io_binding() for session in sessions]
    for call in range(6):
        session, binding = sessions[call % 2], bindings[call % 2]
        binding.bind_ortvalue_input("state", states[-1])
        binding.bind_output("next", "cuda")
        session.run_with_iobinding(binding)
        states += binding.get_outputs()
    assert [state.numpy().tolist() for state in states] == [[call] * 3 for call in range(7)]
    assert sessions[0].run(None, {"state": states[-1]})[0].tolist() == [7] * 3
    assert sessions[0].run_with_ort_values(None, {"state": states[1]})[0].numpy().tolist() == [2] * 3


def test_a_value_that_is_bound_once_is_updated_in_place_and_replayed():
    session = ort.InferenceSession(COUNT, providers=[("CUDAExecutionProvider", {"enable_cuda_graph": True})])
    binding, state = session.io_binding(), on_gpu(np.zeros(3, np.float32))
    binding.bind_ortvalue_input("state", state)
    binding.bind_ortvalue_output("next", state)
    for start in 0, 10:
        state.update_inplace(np.full(3, start, np.float32))
        for _ in range(3):
            session.run_with_iobinding(binding)
        assert state.numpy().tolist() == [start + 3] * 3
    assert session.cudaep_session.metrics().replays == 5


@pytest.mark.parametrize("count", [3, UPLOADED_BYTES // 4])
def test_a_host_input_is_copied_when_it_is_bound(count):
    session, state = ort.InferenceSession(COUNT), np.zeros(count, np.float32)
    binding = session.io_binding()
    binding.bind_cpu_input("state", state)
    binding.bind_output("next")
    state += 5
    session.run_with_iobinding(binding)
    assert (binding.copy_outputs_to_cpu()[0] == 1).all()


@pytest.mark.parametrize("waits", [True, False])
def test_a_run_follows_the_user_s_stream(device, waits):
    stream, options = cudaep.device.open_device(device).stream(), ort.RunOptions()
    options.add_run_config_entry("disable_synchronize_execution_providers", str(int(not waits)))
    session = ort.InferenceSession(COUNT, None, ["CUDAExecutionProvider"], [{"user_compute_stream": stream.handle}])
    binding, state = session.io_binding(), on_gpu(np.ones(3, np.float32))
    binding.bind_ortvalue_input("state", state)
    binding.bind_output("next", "cuda")
    stream.zero(state.data_ptr(), 12)
    session.run_with_iobinding(binding, options)
    assert binding.copy_outputs_to_cpu()[0].tolist() == [1] * 3


@pytest.mark.parametrize("device_type", ["cuda", "cpu"])
def test_values_describe_themselves_and_pass_through_dlpack(device_type):
    array = draw(2, 3, dtype=ml_dtypes.bfloat16)
    value = ort.OrtValue.ortvalue_from_numpy(array, device_type)
    twin = ort.OrtValue.from_dlpack(value)
    assert place(twin) == (device_type, 0, onnx.TensorProto.BFLOAT16, [2, 3], value.data_ptr())
    del value
    assert (twin.data_type(), twin.tensor_size_in_bytes()) == ("tensor(bfloat16)", 12)
    np.testing.assert_array_equal(np.asarray(twin), array)


def test_bad_bindings_are_named(session):
    binding = session.io_binding()
    with pytest.raises(cudaep.InputError, match=r"no input 'row'\. Did you mean 'rows'"):
        binding.bind_cpu_input("row", np.zeros(1))
    with pytest.raises(cudaep.InputError, match="no output 'z'"):
        binding.bind_output("z")
    with pytest.raises(cudaep.InputError, match="'npu'"):
        binding.bind_output("y", "npu")
    with pytest.raises(cudaep.InputError, match="not a shape"):
        binding.bind_input("x", "cuda", 0, np.float32, [-1, 4], 256)
    with pytest.raises(cudaep.InputError, match="no output is bound"):
        session.run_with_iobinding(binding)
    binding.bind_cpu_input("x", draw(2, 4))
    binding.bind_cpu_input("rows", np.array([1, 0]))
    for device_type in "cuda", "cpu":
        binding.bind_ortvalue_output("y", ort.OrtValue.ortvalue_from_shape_and_type([4, 2], np.float32, device_type))
        with pytest.raises(cudaep.InputError, match=r"'y'.*\[4, 2\].*\[2, 4\]"):
            session.run_with_iobinding(binding)
