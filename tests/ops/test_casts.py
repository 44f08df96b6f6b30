"""Casts of the types of a byte or less, and of bits."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import cudaep
from cudaep import dtypes
from tests.models import compute, model_for

REALS = sorted(dtypes.TINY_FLOATS - {dtypes.EXPONENT}, key=str)


def code(dtype):
    return onnx.helper.np_dtype_to_tensor_dtype(np.dtype(dtype))


def every(dtype):
    return np.arange(1 << dtypes.bits(dtype), dtype=np.uint8).view(dtype)


def both_ways(body, x):
    """By a kernel, and folded on the host."""
    found = compute(body, {"x": x}, 25)
    with cudaep.Session(model_for(body, {"unused": np.zeros(1)}, 25, x=x)) as session:
        folded = session.run({"unused": np.zeros(1)})["y"]
    np.testing.assert_array_equal(folded.astype(float), found.astype(float))
    return found


@pytest.mark.parametrize("dtype", sorted(dtypes.TINY, key=str), ids=str)
def test_every_code_decodes(dtype):
    np.testing.assert_array_equal(both_ways("y = Cast<to=1>(x)", every(dtype)), every(dtype).astype(np.float32))


@pytest.mark.parametrize("saturate", [0, 1])
@pytest.mark.parametrize("dtype", REALS, ids=str)
def test_floats_round_to_nearest_even(dtype, saturate):
    grid = np.unique(every(dtype).astype(np.float32))
    grid = grid[np.isfinite(grid)]
    grid = np.concatenate([grid, [2 * grid[-1] - grid[-2]]])
    ties = (grid[1:] + grid[:-1]) / 2
    x = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), np.float32([np.inf, 1e30, 1e-40])])
    x, largest = np.concatenate([x, -x]), np.float32(ml_dtypes.finfo(dtype).max)
    found = both_ways(f"y = Cast<to={code(dtype)}, saturate={saturate}>(x)", x)
    expected = (np.clip(x, -largest, largest) if saturate else x).astype(dtype)
    np.testing.assert_array_equal(found.astype(np.float32), expected.astype(np.float32))


def test_a_double_is_rounded_once():
    found = both_ways("y = Cast<to=17>(x)", np.array([1.0625 + 1e-12, 1.1875 - 1e-12, np.nan]))
    np.testing.assert_array_equal(found.astype(float), [1.125, 1.125, np.nan])


@pytest.mark.parametrize(
    ("mode", "saturate", "codes"),
    [
        ("up", 1, [0, 0, 0, 1, 127, 128, 128, 254, 254, 254, 255]),
        ("down", 1, [0, 0, 0, 0, 127, 127, 127, 254, 254, 254, 255]),
        ("nearest", 0, [255, 255, 0, 1, 127, 127, 128, 254, 255, 255, 255]),
    ],
)
def test_exponents_follow_their_rounding_mode(mode, saturate, codes):
    x = np.float32([0, 2.0**-130, 2.0**-127, 1.5 * 2.0**-127, 1, 1.25, 1.5, 2.0**127, 3e38, np.inf, np.nan])
    assert both_ways(f'y = Cast<to=24, saturate={saturate}, round_mode="{mode}">(x)', x).view("u1").tolist() == codes


def test_tiny_integers_wrap():
    assert both_ways("y = Cast<to=22>(x)", np.float32([-9, -8, -1.9, 7.9, 8, 17])).tolist() == [7, -8, -1, 7, -8, 1]
    assert both_ways("y = Cast<to=25>(x)", np.int64([-1, 3, 6])).tolist() == [3, 3, 2]


@pytest.mark.parametrize("name", ["int4", "uint2", "float4_e2m1fn", "float6_e3m2fn", "float8_e5m2"])
def test_a_large_packed_constant_is_read_where_it_lies(name):
    dtype = np.dtype(getattr(ml_dtypes, name))
    table = np.random.default_rng(0).choice(every(dtype), (67, 101))
    rows = np.int64([66, 0, 13])
    found = compute("t = Transpose(w) g = Gather<axis=1>(t, i) y = Cast<to=1>(g)", {"i": rows}, 25, w=table)
    np.testing.assert_array_equal(found, table[rows].T.astype(np.float32))
    assert compute("y = Identity(w)", {"i": rows}, 25, w=table).tobytes() == table.tobytes()


def test_a_bit_cast_keeps_the_payloads_of_nans():
    bits = np.arange(0x7C00, 0x8000, dtype=np.uint16)
    assert compute("y = BitCast<to=10>(x)", {"x": bits}, 26).tobytes() == bits.tobytes()
    assert compute("o = BitwiseOr(x, x) y = BitCast<to=10>(o)", {"x": bits}, 26).tobytes() == bits.tobytes()
    assert compute("b = BitCast<to=4>(x) y = BitwiseOr(b, b)", {"x": bits.view("f2")}, 26).tobytes() == bits.tobytes()
