import numpy as np
import onnx
import pytest

import cudaep
from cudaep import backend
from tests.models import draw, model

TEXT = "(float[N] a, float[N] b) => (sum, difference) { sum = Add(a, b) difference = Sub(a, b) }"


def test_inputs_and_outputs_go_by_position_or_by_name():
    a, b = draw(3), draw(3, seed=1)
    prepared = backend.prepare(model(TEXT), capture="off")
    with prepared.session:
        np.testing.assert_array_equal(prepared.run([a, onnx.numpy_helper.from_array(b)]), [a + b, a - b])
        np.testing.assert_array_equal(prepared.run({"b": b, "a": a})["difference"], a - b)
        with pytest.raises(cudaep.InputError, match=r"1 inputs were given.*\['a', 'b'\]"):
            prepared.run(a)


def test_a_single_node_runs_at_its_opset():
    x = np.float32([-2, 2])
    clip = onnx.helper.make_node("Clip", ["x", "", "high"], ["y"])
    assert backend.run_node(clip, [x, np.float32(1)]).y.tolist() == [-2, 1]
    assert backend.run_node(onnx.helper.make_node("Clip", ["x"], ["y"], min=0.0), [x], opset_version=9)[0].tolist() == [
        0,
        2,
    ]


def test_what_cannot_run_is_not_compatible():
    assert backend.supports_device("CUDA") and backend.is_compatible(model(TEXT))
    assert not backend.supports_device("CPU") and not backend.supports_device("CUDA:99")
    assert not backend.is_compatible(model("(float[1] x) => (y) { y = Guess(x) }"))
    with pytest.raises(cudaep.OptionError, match="'CPU' is not accepted"):
        backend.prepare(model(TEXT), "CPU")
