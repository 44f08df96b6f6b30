"""Elementwise chains and reductions that share a kernel."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.models import draw, explained

TOLERANCE = {FLOAT32: 1e-5, FLOAT16: 2e-3, BFLOAT16: 2e-2}
NORM = """m = ReduceMean(s, last) d = Sub(s, m) p = Pow(d, two) v = ReduceMean(p, last) e = Add(v, epsilon)
    r = Sqrt(e) n = Div(d, r) t = Mul(n, g) y = Add(t, b)"""


def layer_norm(x, g, b):
    return (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-5) * g + b


def gelu(x, g, b):
    return x / 2 * (1 + np.vectorize(math.erf)(x / math.sqrt(2)))


def softmax(x, g, b):
    return np.exp(x + b) / np.exp(x + b).sum(-1, keepdims=True)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("y = LayerNormalization(x, g, b)", layer_norm),
        (f"s = Identity(x) {NORM}", layer_norm),
        ("s = Add(x, b) y = LayerNormalization(s, g, b)", lambda x, g, b: layer_norm(x + b, g, b)),
        (f"s = Add(x, b) {NORM}", lambda x, g, b: layer_norm(x + b, g, b)),
        (
            "p = Pow(x, two) v = ReduceMean(p, last) r = Sqrt(v) i = Reciprocal(r) n = Mul(x, i) y = Mul(g, n)",
            lambda x, g, b: x / np.sqrt((x * x).mean(-1, keepdims=True)) * g,
        ),
        ("y = Gelu(x)", gelu),
        ("d = Div(x, root) e = Erf(d) a = Add(e, one) m = Mul(x, a) y = Div(m, two)", gelu),
        ("s = Add(x, b) y = Softmax(s)", softmax),
    ],
    ids=["norm", "decomposed norm", "add norm", "add decomposed norm", "rms", "gelu", "decomposed gelu", "softmax"],
)
def test_a_chain_is_one_kernel(body, reference, dtype):
    x, g, b = draw(2, 5, 768, dtype=dtype), draw(768, dtype=dtype), draw(768, dtype=dtype, seed=1)
    numbers = {"one": 1, "two": 2, "root": math.sqrt(2), "epsilon": 1e-5}
    y, steps = explained(body, {"x": x}, g=g, b=b, last=[-1], **{k: np.array(v, dtype) for k, v in numbers.items()})
    assert len(steps) == 1
    assert_allclose(y.astype(float), reference(*(a.astype(float) for a in (x, g, b))), *[TOLERANCE[dtype]] * 2)


@pytest.mark.parametrize(
    "body", ["y = Gelu(x)", "d = Div(x, root) e = Erf(d) a = Add(one, e) m = Mul(x, a) y = Div(m, two)"]
)
def test_gelu_has_the_accuracy_of_float32_everywhere(body):
    x = np.float32([*np.linspace(-9, 9, 20000), *np.geomspace(1e-30, 1e30, 500), *-np.geomspace(1e-30, 1e30, 500)])
    x = np.append(x, np.float32([np.inf, np.nan]))
    y, _ = explained(body, {"x": x}, one=np.float32(1), two=np.float32(2), root=np.float32(2**0.5))
    expected = np.array([value / 2 * math.erfc(-value / 2**0.5) for value in x.tolist()])
    assert_allclose(y[:-2] / x[:-2], expected[:-2] / x[:-2], 0, 2e-7)
    assert_allclose(y[x > -7], expected[x > -7], 0.01)
    assert y[-2] == np.inf and np.isnan(y[-1])


def test_a_residual_joins_the_norm():
    x, r, g = draw(7, 384), draw(7, 384, seed=1), draw(384)
    y, steps = explained("s = Add(x, r) y = LayerNormalization(s, g, g)", {"x": x, "r": r}, g=g)
    assert steps == ["generated: Add + LayerNormalization, ending at 'y'"]
    assert_allclose(y, layer_norm(x + r, g, g), atol=1e-5)


def test_shape_arithmetic_and_views_leave_no_step():
    body = """s = Shape<end=1>(x) t = Concat<axis=0>(s, rest) r = Reshape(x, t) p = Transpose(r) y = Relu(p)"""
    x = draw(3, 4, 5)
    y, steps = explained(body, {"x": x}, rest=[-1])
    assert len(steps) == 1
    assert_allclose(y, np.maximum(x.reshape(3, -1).T, 0))


def test_reductions_along_different_axes_stay_apart():
    x = draw(6, 6)
    y, _ = explained("a = ReduceSum(x, zero) b = ReduceSum(x, one) y = Add(a, b)", {"x": x}, zero=[0], one=[1])
    assert_allclose(y, x.sum(0) + x.sum(1)[:, None], atol=1e-5)


@pytest.mark.parametrize("link", ["Add(v{0}, x)", "Concat<axis=0>(v{0}, x)"])
def test_a_very_long_chain_is_cut_into_kernels(link):
    body = " ".join(f"v{i + 1} = {link.format(i)}" for i in range(300))
    y, steps = explained(f"v0 = Identity(x) {body} y = Identity(v300)", {"x": np.ones(1, FLOAT32)})
    assert y.sum() == 301 and 1 < len(steps) < 20


def test_repeated_doubling_does_not_double_the_kernel():
    body = " ".join(f"v{i + 1} = Concat<axis=0>(v{i}, v{i})" for i in range(12))
    y, _ = explained(f"v0 = Identity(x) {body} y = Identity(v12)", {"x": draw(3)})
    assert_allclose(y, np.tile(draw(3), 4096))


@pytest.mark.parametrize(("functions", "kernels"), [(2, 1), (10, 2)])
def test_a_lookup_by_costly_indices_is_made_once_for_the_whole_batch(functions, kernels):
    chain = " ".join(f"i{n + 1} = {'Abs' if n % 2 else 'Neg'}(i{n})" for n in range(functions))
    inputs, table = {"i0": np.arange(6) - 3, "x": draw(4, 6)}, draw(5)
    y, steps = explained(f"{chain} g = Gather(table, i{functions}) y = Add(x, g)", inputs, table=table)
    assert len(steps) == kernels
    assert_allclose(y, inputs["x"] + table[abs(inputs["i0"])])
