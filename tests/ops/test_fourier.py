"""Fourier transforms of every kind of length, against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from tests.models import compute, draw
from tests.ops.peer import agree


def pairs(z):
    return np.stack([z.real, z.imag], -1)


# Radices of 4, 2, 3 and 5; a prime, by a chirp; and one that no block holds.
@pytest.mark.parametrize(("n", "dtype"), [(1, "f4"), (600, "f4"), (67, "f4"), (1100, "f8")])
@pytest.mark.parametrize("inverse", [0, 1])
def test_complex_transforms(n, dtype, inverse):
    x = draw(n, 3, 2, dtype=dtype)
    want = (np.fft.ifft if inverse else np.fft.fft)(x.astype(float) @ [1, 1j], axis=0)
    y = compute(f"y = DFT<inverse={inverse}>(x, , axis)", {"x": x}, axis=0)
    assert_allclose(y, pairs(want), 0, np.finfo(dtype).eps * 10 * abs(want).max())


@pytest.mark.parametrize("n", [7, 12, 20])
def test_one_sided_transforms_cut_or_pad_their_signal(n):
    x, z = draw(2, 12, 1, dtype=np.float16), draw(2, 7, 2)
    y = compute("y = DFT<onesided=1>(x, n)", {"x": x}, n=n)
    assert_allclose(y, pairs(np.fft.rfft(x[..., 0].astype(float), n)), 1e-3, 1e-3)
    y = compute("y = DFT<onesided=1, inverse=1>(z, n)", {"z": z}, n=n)
    assert_allclose(y[..., 0], np.fft.irfft(z @ [1, 1j], n), 0, 1e-6)


def test_one_plan_serves_signals_of_any_length():
    feeds = [{"x": draw(batch, length, 1)} for batch, length in [(2, 64), (1, 40), (3, 333)]]
    window = np.hanning(40).astype("f")
    metrics = agree("y = STFT(x, hop, w)", *feeds, shapes={"x": ["N", "L", 1]}, tolerance=1e-4, hop=16, w=window)
    assert metrics["plans"] == 1


def test_every_frequency_has_a_phase():
    """As exporters spell it, in Kokoro for one, whose source is constant wherever its voice is silent."""
    body = """s = STFT(x, hop, , hop) re = Gather<axis=3>(s, first) im = Gather<axis=3>(s, second)
        ratio = Div(im, re) a = Atan(ratio) up = Add(a, pi) down = Sub(a, pi) above = Greater(im, zero)
        turned = Where(above, up, down) left = Less(re, zero) y = Where(left, turned, a)"""
    x = np.concatenate([np.ones((1, 8), "f4"), draw(1, 8) - 2], axis=1)
    numbers = {"hop": np.array(8), "first": np.array(0), "second": np.array(1)}
    y = compute(body, {"x": x}, pi=np.float32(np.pi), zero=np.float32(0), **numbers)
    assert np.isfinite(y).all()
    assert_allclose(y[0, 1], np.angle(np.fft.rfft(x[0, 8:]) + 1e-30j), atol=1e-5)
