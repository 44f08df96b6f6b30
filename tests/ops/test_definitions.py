"""Nodes that run as other nodes: ONNX's definitions, the model's own functions, and old opsets."""

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.ops import registry
from tests.models import compute, draw, model


@pytest.fixture
def without(monkeypatch):
    return lambda op: monkeypatch.delitem(registry.OPERATORS, ("", op), raising=False)


def test_a_definition_gets_the_attributes_and_their_defaults(without):
    without("Elu")
    x = draw(3, 4)
    np.testing.assert_allclose(compute("y = Elu(x)", {"x": x}), np.where(x < 0, np.expm1(x), x), atol=1e-6)
    np.testing.assert_allclose(
        compute("y = Elu<alpha=3.0>(x)", {"x": x}), np.where(x < 0, 3 * np.expm1(x), x), atol=1e-6
    )


def test_a_definition_that_depends_on_types_serves_many_shapes(without):
    without("LayerNormalization")
    text = "(float[N, 8] x) => (y) { y = LayerNormalization(x, gain) }"
    with cudaep.Session(model(text, gain=draw(8))) as session:
        for x in (draw(2, 8), draw(5, 8)):
            expected = (x - x.mean(1, keepdims=True)) / np.sqrt(x.var(1, keepdims=True) + 1e-5) * draw(8)
            np.testing.assert_allclose(session.run({"x": x})["y"], expected, atol=1e-5)
        assert session.metrics().plans == 1


def test_a_refusal_within_a_definition_names_the_models_node(without):
    without("Elu")
    without("Exp")
    with pytest.raises(cudaep.UnsupportedError, match=r"node 'y' \(Elu\): ONNX defines it by Exp"):
        compute("y = Elu(x)", {"x": draw(2)})


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("y = Clip<min=1.5>(x)", [1.5, 2, 3]),
        ("y = Clip<min=1.5, max=2.5>(x)", [1.5, 2, 2.5]),
        ("y = Slice<starts=[1], ends=[9]>(x)", [2, 3]),
        ("y = Pad<pads=[1, 0], value=7.0>(x)", [7, 1, 2, 3]),
    ],
)
def test_attributes_that_later_became_inputs(body, expected):
    assert compute(body, {"x": np.float32([1, 2, 3])}, 7).tolist() == expected


def test_a_local_function_keeps_its_default_attributes():
    proto = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["" : 21, "own" : 1]>
        test (float[2] x) => (y) { t = own.Leak(x) y = own.Leak<slope=0.25>(t) }
        <domain: "own", opset_import: ["" : 21]>
        Leak <slope: float = 0.5> (a) => (b) { b = LeakyRelu<alpha: float = @slope>(a) }
    """)
    assert cudaep.run(proto, {"x": np.float32([-8, 1])})["y"].tolist() == [-1, 1]


def test_a_host_input_chooses_a_branch_and_both_share_their_weights():
    text = """(float[N, 256] x, bool[1] cached) => (y) {
        y = If(cached) <
            then_branch = a () => (r) { t = MatMul(x, w) r = Relu(t) },
            else_branch = b () => (r) { t = MatMul(x, w) r = Neg(t) }>
    }"""
    w, x = draw(256, 256), draw(2, 256)
    with cudaep.Session(model(text, w=w)) as session:
        for cached in (False, True, False, True):
            y = session.run({"x": x, "cached": np.array([cached])})["y"]
            np.testing.assert_allclose(y, np.maximum(x @ w, 0) if cached else -(x @ w), atol=1e-4)
        metrics = session.metrics()
        assert (metrics.plans, metrics.captures, metrics.resident_bytes) == (2, 2, w.nbytes)


def test_a_branch_may_leave_a_placeholder_unread_whose_axis_has_anothers_name():
    text = """(float[N] fresh, float[N] past, bool[1] cached) => (y) {
        y = If(cached) <then_branch = a () => (r) { r = Add(fresh, past) },
                        else_branch = b () => (r) { r = Neg(fresh) }>
    }"""
    with cudaep.Session(model(text)) as session:
        for past in (draw(3), draw(0), draw(2)):
            assert session.run({"fresh": draw(3), "past": past, "cached": [False]})["y"].tolist() == list(-draw(3))
        with pytest.raises(cudaep.InputError, match="the dimension 'N' is 3 in input 'fresh', but 2"):
            session.run({"fresh": draw(3), "past": draw(2), "cached": [True]})


@pytest.mark.parametrize(("last", "cause"), [("own.F0(a)", "calls itself"), ("Neg(a)", "over 1,000,000 nodes")])
def test_functions_that_would_never_finish_inlining_are_refused(last, cause):
    header = '<domain: "own", opset_import: ["" : 21, "own" : 1]>'
    chain = "".join(f"{header} F{i} (a) => (b) {{ t = own.F{i + 1}(a) b = own.F{i + 1}(t) }}" for i in range(30))
    proto = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["" : 21, "own" : 1]> test (float[2] x) => (y) {{ y = own.F0(x) }}
        {chain} {header} F30 (a) => (b) {{ b = {last} }}
    """)
    with pytest.raises(cudaep.ModelError, match=cause):
        cudaep.Session(proto)
