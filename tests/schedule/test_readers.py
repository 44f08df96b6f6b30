"""A kernel that takes in its result's reader gives what the two would have given."""

import numpy as np
import pytest

from tests.models import compute, draw


def whole(*shape, dtype=np.float32):
    """Small integers, whose sums are exact in any order."""
    return np.abs(draw(*shape) * 2).round().astype(dtype)


@pytest.mark.parametrize(
    ("tokens", "ending"),
    [(3, "y = Add(c, one)"), (20, "y = Add(c, one)"), (20, "m = ReduceMin(c, one) y = Sub(c, m)")],
    ids=["few tokens", "split sums", "split sums before a reduction"],
)
def test_a_bit_cast_of_a_product_gives_its_bits(tokens, ending):
    x, w = whole(tokens, 512), whole(512, 64)
    body = f"p = MatMul(x, w) b = BitCast<to=6>(p) c = Cast<to=7>(b) {ending}"
    bits = (x @ w).view(np.int32)
    wanted = bits + 1 if "Add" in ending else bits - bits.min(1, keepdims=True)
    np.testing.assert_array_equal(compute(body, {"x": x}, 26, w=w, one=[1]), wanted)


def test_a_bit_cast_of_a_convolution_gives_its_bits():
    x, w = whole(2, 8, 1, 1), whole(8, 8, 1, 1)
    body = "p = Conv<pads=[0, 0, 0, 0], strides=[2, 2]>(x, w) b = BitCast<to=6>(p) y = Add(b, one)"
    y = compute(body, {"x": x}, 26, w=w, one=np.int32(1))
    np.testing.assert_array_equal(y[..., 0, 0], (x[..., 0, 0] @ w[..., 0, 0].T).view(np.int32) + 1)


def test_a_bit_cast_of_an_integer_product_gives_its_bits():
    x, w = whole(20, 64, dtype=np.int8), whole(64, 32, dtype=np.int8)
    y = compute("p = MatMulInteger(x, w) s = BitCast<to=1>(p) y = Neg(s)", {"x": x}, 26, w=w)
    np.testing.assert_array_equal(y, -(x.astype(np.int32) @ w).view(np.float32))
