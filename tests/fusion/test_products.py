"""What joins a matrix product or a convolution, and what must not."""

import re

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cudaep.device import open_device
from cudaep.fusion.epilogue import RELU_KEEPS_NAN
from tests.models import draw, explained
from tests.random_graphs import convolve

N = 272
X, R, B, BIAS = draw(N, N), draw(N, N, seed=1), draw(N), draw(16)
W, U, V = (draw(N, N, seed=seed) / 16 for seed in (2, 3, 4))


def products(steps):
    """The operators that each product stands for."""
    return re.findall(r"(?:cuBLASLt|cuDNN|own product|own convolution)[^:]*: (.*?), ending", "\n".join(steps))


@pytest.mark.parametrize(
    ("body", "expected", "fused"),
    [
        ("p = MatMul(x, w) y = Add(b, p)", X @ W + B, ["MatMul + Add"]),
        ("p = MatMul(x, w) q = Add(p, b) y = Add(r, q)", X @ W + B + R, ["MatMul + Add + Add"]),
        ("y = Gemm<alpha=0.5, beta=2.0, transB=1>(x, w, b)", X @ W.T / 2 + 2 * B, ["Gemm"]),
        ("y = Gemm<transA=1>(x, w, r)", X.T @ W + R, ["Gemm"]),
        ("p = MatMul(x, w) y = Add(p, x)", X @ W + X, ["MatMul + Add"]),
        ("p = MatMul(x, w) y = Add(p, column)", X @ W + B[:, None], ["MatMul"]),
        ("p = MatMul(x, w) y = Add(p, p)", X @ W * 2, ["MatMul"]),
        ("p = MatMul(x, w) q = Add(p, b) y = Mul(p, q)", (X @ W) * (X @ W + B), ["MatMul"]),
        ("p = MatMul(x, w) t = Transpose(p) y = Add(t, b)", (X @ W).T + B, ["MatMul"]),
        ("p = MatMul(x, w) q = Relu(p) y = Add(q, b)", np.maximum(X @ W, 0) + B, ["MatMul"]),
        ("p = MatMul(x, w) y = Sub(b, p)", B - X @ W, ["MatMul"]),
    ],
)
@pytest.mark.parametrize(("fed", "weights"), [({"w": W}, {}), ({}, {"w": W})], ids=["input", "weight"])
def test_epilogues_of_a_matrix_product(body, expected, fused, fed, weights):
    y, steps = explained(body, {"x": X, "r": R, **fed}, b=B, column=B[:, None], **weights)
    assert products(steps) == fused
    assert_allclose(y, expected, 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("body", "expected", "count"),
    [
        ("q = Gemm(x, w, b) k = MatMul(x, u) j = Gemm<transB=1>(x, v, b)", [X @ W + B, X @ U, X @ V.T + B], 1),
        ("q = MatMul(x, w) k = Gemm<alpha=2.0>(x, u) j = MatMul(x, v)", [X @ W, X @ U * 2, X @ V], 2),
        ("q = MatMul(x, w) k = MatMul(x, u) j = MatMul(r, u)", [X @ W, X @ U, R @ U], 3),
    ],
    ids=["merged", "another alpha", "a shared weight"],
)
def test_products_of_one_input_merge(body, expected, count):
    y, steps = explained(f"{body} y = Concat<axis=0>(q, k, j)", {"x": X, "r": R}, w=W, u=U, v=V, b=B)
    assert len(products(steps)) == count
    assert_allclose(y, np.concatenate(expected), 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("rest", "reference", "fused"),
    [
        ("y = Relu(c)", lambda c, x: np.maximum(c, 0), "Conv + Relu"),
        ("s = Add(c, x) y = Relu(s)", lambda c, x: np.maximum(c + x, 0), "Conv + Add + Relu"),
        ("s = Relu(c) y = Add(s, x)", lambda c, x: np.maximum(c, 0) + x, "Conv + Relu"),
        ("s = Relu(c) y = Add(s, c)", lambda c, x: np.maximum(c, 0) + c, "Conv"),
        ("y = Add(c, b)", lambda c, x: c + BIAS, "Conv"),
    ],
    ids=["relu", "residual", "residual after relu", "two readers", "a vector along the width"],
)
def test_epilogues_of_a_convolution(rest, reference, fused, device):
    x, w = draw(2, 16, 4, 16), draw(16, 16, 3, 3)
    y, steps = explained(f"c = Conv<pads=[1, 1, 1, 1]>(x, w, b) {rest}", {"x": x}, w=w, b=BIAS)
    keeps_nan = open_device(device).traits.arch in RELU_KEEPS_NAN
    assert products(steps) == [fused if keeps_nan else fused.removesuffix(" + Relu")]
    assert_allclose(y, reference(convolve(x, w, 1, [1, 1], [1, 1], [1] * 4) + BIAS[:, None, None], x), 1e-4, 1e-4)


@pytest.mark.parametrize("size", [8, 9])
def test_patches_are_a_matrix_product(size):
    x, w = draw(2, 3, size, 12), draw(16, 3, 4, 4)
    y, steps = explained("y = Conv<strides=[4, 4]>(x, w, b)", {"x": x}, w=w, b=BIAS)
    assert len(products(steps)) == 1 and not any("cuDNN" in step for step in steps)
    assert_allclose(y, convolve(x, w, 1, [4, 4], [1, 1], [0] * 4) + BIAS[:, None, None], 1e-4, 1e-4)


@pytest.mark.parametrize("pixels", [2, 9])
@pytest.mark.parametrize("ending", ["y = Transpose<perm=[0, 2, 3, 1]>(s)", "y = Identity(s)"])
def test_a_product_takes_in_a_reader_whose_axes_are_in_another_order(ending, pixels):
    """As ConvNeXt, which scales a product over the channels and adds it to an image that has them first."""
    x, image = draw(1, pixels, pixels, N), draw(1, N, pixels, pixels, seed=1)
    body = f"p = MatMul(x, w) m = Mul(p, b) t = Transpose<perm=[0, 3, 1, 2]>(m) s = Add(t, image) {ending}"
    y, steps = explained(body, {"x": x, "image": image}, w=W, b=B)
    expected = (x @ W * B).transpose(0, 3, 1, 2) + image
    assert all("own product" in step for step in steps)
    assert_allclose(y, expected if "Identity" in ending else expected.transpose(0, 2, 3, 1), atol=1e-4)


@pytest.mark.parametrize(("dtype", "tolerance"), [("f4", 1e-5), ("f2", 1e-2)])
@pytest.mark.parametrize("transposed", [False, True])
def test_an_odd_depth_is_padded_for_our_own_kernels(transposed, dtype, tolerance):
    x, w, b = X[:5, :67].astype(dtype), W[:67].astype(dtype), B.astype(dtype)
    x[1, 0] = np.inf  # which must not reach the row before it
    body = f"p = Gemm<transB={int(transposed)}>(x, w, b) y = Relu(p)"
    y, steps = explained(body, {"x": x}, w=w.T.copy() if transposed else w, b=b)
    assert any("own product" in step for step in steps)
    assert_allclose(y, np.maximum(x.astype("f8") @ w + b, 0), atol=tolerance)
