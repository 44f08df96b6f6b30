"""A single token against quantized weights, whose kernel scales sums and keeps what fits in shared memory."""

import numpy as np
import pytest

from tests.kernels.test_product import BFLOAT16, check, n_bits, open_session, quantized
from tests.models import draw


@pytest.mark.parametrize("zeros", [None, "packed"])
@pytest.mark.parametrize("depth", [16352, 16416], ids=["no room for the scales", "no room for the token"])
def test_deep_weights(depth, zeros):
    inputs, w = quantized(depth, 24, np.float16, zeros=zeros)
    body, initializers = n_bits("y", depth, 24, inputs)
    with open_session(body, depth, np.float16, **initializers) as session:
        check(session, depth, np.float16, lambda x: x @ w, [(1, 1), (1, 2)])


@pytest.mark.parametrize(("dtype", "bits"), [(np.float16, 4), (BFLOAT16, 8)])
def test_infinity_keeps_its_sign_and_makes_nan_only_with_zero(dtype, bits):
    inputs, w = quantized(256, 64, dtype, bits)
    body, initializers = n_bits("y", 256, 64, inputs, bits)
    x = draw(1, 1, 256, dtype=dtype)
    x[..., 77] = np.inf
    with open_session(body, 256, dtype, **initializers) as session, np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(session.run({"x": x})["y"].astype(np.float64).ravel(), np.inf * w[77])
