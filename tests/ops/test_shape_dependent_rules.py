"""Rules that turn on a size: one that is only guessed at load, one that is 1, and one that is huge beside a 0."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

import cudaep
from tests.models import compute, draw, model
from tests.ops.peer import agree


def test_unique_slices_are_measured_by_the_call():
    x = draw(2, 5, 2)[[0, 1, 0]]
    agree("y = Unique<axis=0>(x)", {"x": x}, shapes={"x": "ABC"})
    proto = model("(float[A, B] x) => (y) { y = Unique<axis=0>(x) }")
    with cudaep.Session(proto) as session, pytest.raises(cudaep.InputError, match="300 elements"):
        session.run({"x": draw(2, 300)})


def test_scales_that_are_fed_empty_leave_the_sizes_to_decide():
    feed = {"x": draw(1, 1, 3, 3), "scales": np.empty(0, np.float32), "sizes": np.array([1, 1, 6, 6])}
    agree("y = Resize(x, roi, scales, sizes)", feed, opset=11, shapes={"scales": "N"}, roi=feed["scales"])


@pytest.mark.parametrize(("opset", "keys"), [(23, 3), (24, 1)])
def test_a_mask_of_one_column_is_broadcast_in_opset_23_and_padded_later(opset, keys):
    q, k, v = draw(1, 1, 2, 8), draw(1, 1, 3, 8), draw(1, 1, 3, 8, seed=1)
    y = compute("y = Attention<scale=1.0>(q, k, v, m)", {"q": q, "k": k, "v": v, "m": np.ones((2, 1), bool)}, opset)
    weights = np.exp(q @ k[0, 0, :keys].T)
    assert_allclose(y, weights / weights.sum(-1, keepdims=True) @ v[:, :, :keys], 1e-5, 1e-5)


@pytest.mark.parametrize(
    "body",
    [
        f"y = AveragePool<kernel_shape=[3, 3], pads=[{2**63 - 1}, 1, 1, 1], strides=[3, 3], ceil_mode=1>(x)",
        "y = Expand(x, huge)",
    ],
    ids=["pool", "expand"],
)
def test_huge_sizes_beside_an_empty_one_are_refused(body):
    with pytest.raises(cudaep.Error, match="too large"):
        compute(body, {"x": draw(1, 3, 2, 2)}, huge=np.array([2**40, 2**40, 0, 1, 1, 1, 1]))
