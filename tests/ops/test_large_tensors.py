"""Sizes beyond a grid's second dimension, and beyond 32-bit offsets."""

import numpy as np
import pytest

import cudaep
from tests.models import compute, model

pytestmark = pytest.mark.gpu


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    yield torch
    torch.cuda.empty_cache()


def on_device(torch, text, inputs, **constants):
    with cudaep.Session(model(text, **constants)) as session:
        return torch.from_dlpack(session.run(inputs)["y"])


@pytest.mark.parametrize("order", [[0, 3, 1, 2], [0, 2, 1, 3]])
def test_transpose_of_a_4k_image(order):
    x = (np.arange(2160 * 3840 * 3, dtype=np.int32) % 2039).astype(np.float16).reshape(1, 2160, 3840, 3)
    y = compute(f"y = Transpose<perm={order}>(x)", {"x": x})
    assert np.array_equal(y.view(np.uint16), x.transpose(order).view(np.uint16))


def test_cast_of_more_than_2_to_the_31_values(torch):
    x = torch.randint(0, 256, (2**31 + 1024,), dtype=torch.uint8, device="cuda")
    assert torch.equal(on_device(torch, "(uint8[N] x) => (y) { y = Cast<to=10>(x) }", {"x": x}), x.half())


def test_softmax_of_more_than_2_to_the_31_values(torch):
    x = torch.randn(2097153, 1024, dtype=torch.float16, device="cuda")
    y = on_device(torch, "(float16[N, 1024] x) => (y) { y = Softmax(x) }", {"x": x})
    for rows in slice(0, None, 4099), slice(-64, None):
        torch.testing.assert_close(y[rows].float(), x[rows].float().softmax(-1), rtol=2e-3, atol=1e-6)


def test_gather_from_more_than_2_to_the_31_values(torch):
    x = torch.randn(262144, 8960, dtype=torch.float16, device="cuda")
    i = torch.tensor([0, 262143, 239675, -1], device="cuda")
    y = on_device(torch, "(float16[262144, 8960] x, int64[N] i) => (y) { y = Gather(x, i) }", {"x": x, "i": i})
    assert torch.equal(y, x[i])


def test_transpose_of_more_than_2_to_the_31_values(torch):
    x = torch.randint(0, 256, (65537, 32771), dtype=torch.uint8, device="cuda")
    assert torch.equal(on_device(torch, "(uint8[M, N] x) => (y) { y = Transpose(x) }", {"x": x}), x.T)


def test_reduction_of_more_than_2_to_the_31_values(torch):
    x = torch.ones(2**31 + 1025, dtype=torch.uint8, device="cuda")
    x[-1] = 7
    y = on_device(torch, "(uint8[N] x) => (y) { wide = Cast<to=7>(x) y = ReduceSum(wide) }", {"x": x})
    assert y.tolist() == [2**31 + 1031]
