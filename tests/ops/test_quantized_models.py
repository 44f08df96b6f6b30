"""Small models as ONNX Runtime's quantizer leaves them, against its CPU provider."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization
from onnxruntime.quantization import QuantFormat, QuantType

import cudaep
from benchmarks.quantize import Calibration
from tests.models import draw, model

SEPARABLE = """(float[N, 3, 16, 16] x) => (float[N, 10] y) {
    a = Conv<pads=[1, 1, 1, 1]>(x, stem, stem_bias)
    r = Relu(a)
    p = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(r)
    d = Conv<pads=[1, 1, 1, 1], group=16>(p, depthwise, depthwise_bias)
    l = LeakyRelu(d)
    e = Conv(l, pointwise)
    s = Add(e, p)
    g = Sigmoid(s)
    m = Mul(s, g)
    c = Concat<axis=1>(m, p)
    v = AveragePool<kernel_shape=[2, 2], strides=[2, 2]>(c)
    o = GlobalAveragePool(v)
    f = Flatten(o)
    y = Gemm<transB=1>(f, head, head_bias)
}"""
WEIGHTS = {
    "stem": (16, 3, 3, 3), "stem_bias": (16,), "depthwise": (16, 1, 3, 3), "depthwise_bias": (16,),
    "pointwise": (16, 16, 1, 1), "head": (10, 32), "head_bias": (10,),
}  # fmt: skip
FEED = {"x": draw(2, 3, 16, 16)}


def reference(path):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or processors without VNNI saturate
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"]).run(None, FEED)[0]


@pytest.fixture
def plain(tmp_path):
    onnx.save(model(SEPARABLE, **{name: draw(*shape) / 4 for name, shape in WEIGHTS.items()}), tmp_path / "plain.onnx")
    return tmp_path / "plain.onnx"


def steps_if_it_agrees(path):
    """Within two of the output's codes, since a tie that rounds the other way moves what follows."""
    want = reference(path)
    with cudaep.Session(path) as session:
        np.testing.assert_allclose(session.run(FEED)["y"], want, atol=2.1 * np.ptp(want) / 255)
        steps = re.findall(r"^ +\d+  (.*)$", session.explain(), re.MULTILINE)
    return [step for step in steps if not step.endswith("(for other sizes)")]


@pytest.mark.parametrize(
    ("form", "activations", "per_channel"),
    [
        (QuantFormat.QDQ, QuantType.QInt8, True),
        (QuantFormat.QDQ, QuantType.QUInt8, False),
        (QuantFormat.QOperator, QuantType.QUInt8, True),
    ],
)
def test_static_quantization(plain, form, activations, per_channel):
    path = plain.with_name("static.onnx")
    quantization.quantize_static(
        plain, path, Calibration(FEED), form, per_channel=per_channel, activation_type=activations
    )
    steps = steps_if_it_agrees(path)
    assert sum("integer product" in step and "; then " in step for step in steps) == 3
    assert len(steps) <= 11


def test_dynamic_quantization(plain):
    path = plain.with_name("dynamic.onnx")
    quantization.quantize_dynamic(plain, path, weight_type=QuantType.QUInt8)
    assert sum("integer product" in step for step in steps_if_it_agrees(path)) == 3


def test_after_the_graph_optimizer(plain):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = path = str(plain.with_name("optimized.onnx"))
    (want,) = onnxruntime.InferenceSession(plain, options, ["CPUExecutionProvider"]).run(None, FEED)
    assert {"FusedConv", "QuickGelu"} <= {node.op_type for node in onnx.load(path).graph.node}
    np.testing.assert_allclose(cudaep.run(path, FEED)["y"], want, atol=1e-5)
