"""Products of weights alone are computed once, on the host."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cudaep
from cudaep.fusion import constant_products
from tests.models import draw, explained, model

N = 96
TABLE, B, X = draw(N, N), draw(N), draw(5, N, seed=1)
Q, K = (draw(N, N, seed=seed) / 8 for seed in (2, 3))
RELATIVE = """r = Relu(table) rq = Gemm<alpha=0.5>(r, q, b) rk = MatMul(rq, k) xq = MatMul(x, q) xk = MatMul(x, k)
    s = Max(xq, xk) y = MatMul(s, rk)"""


def relative(x):
    return np.maximum(x @ Q, x @ K) @ ((np.maximum(TABLE, 0) @ Q / 2 + B) @ K)


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 2e-6), (np.float16, 2e-3)])
def test_they_leave_no_step_and_free_their_weights_to_merge(dtype, tolerance):
    weights = {name: array.astype(dtype) for name, array in {"table": TABLE, "q": Q, "k": K, "b": B}.items()}
    y, steps = explained(RELATIVE, {"x": X.astype(dtype)}, **weights)
    assert len(steps) == 2 and not any("Gemm" in step for step in steps)
    assert_allclose(y, relative(X), atol=tolerance * abs(relative(X)).max())


@pytest.mark.parametrize("limit", ["MOST_BYTES", "MOST_WORK", "MOST_ELEMENTS", "MOST_PARTS"])
def test_past_a_limit_the_device_computes_them(limit, monkeypatch):
    monkeypatch.setattr(constant_products, limit, 1)
    y, steps = explained(RELATIVE, {"x": X}, table=TABLE, q=Q, k=K, b=B)
    assert any("Gemm" in step for step in steps)
    assert_allclose(y, relative(X), atol=5e-4)


def test_a_product_that_is_larger_than_its_weights_is_not_held():
    down, up = draw(600, 8), draw(8, 600, seed=1)
    with cudaep.Session(
        model("(float[1, 600] x) => (y) { w = MatMul(d, u) y = MatMul(x, w) }", d=down, u=up)
    ) as session:
        assert_allclose(session.run({"x": draw(1, 600)})["y"], draw(1, 600) @ down @ up, atol=1e-3)
        assert session.metrics().resident_bytes < 600 * 600
