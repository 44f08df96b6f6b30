"""Each way in which a generated kernel spreads its points over threads."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import cudaep
from tests.models import compute, draw, explained, model

# On both sides of every length at which the size of a team changes.
LENGTHS = [2, 3, 16, 17, 31, 33, 127, 129, 255, 257, 512, 516, 1024, 1025, 2052, 4095, 4097, 8200, 16384, 16388, 32776]
CENTRE = "total = ReduceSum(x, axes) y = Sub(x, total)"


def whole(*shape, dtype="f4"):
    """Their sums are exact in any order."""
    return np.random.default_rng(shape).integers(-2, 3, shape).astype(dtype)


@pytest.mark.parametrize("length", LENGTHS)
@pytest.mark.parametrize("dtype", ["f4", "f2"])
def test_rows_of_a_fixed_length(length, dtype):
    x = whole(5, length, dtype=dtype)
    assert_array_equal(compute(CENTRE, {"x": x}, axes=[1]), x - x.sum(1, float, keepdims=True))


@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize(("dtype", "name"), [("f4", "float"), ("f2", "float16"), ("i8", "int64")])
def test_rows_of_any_length_share_a_few_plans(axis, dtype, name):
    with cudaep.Session(model(f"({name}[M, N] x) => (y) {{ {CENTRE} }}", axes=[axis])) as session:
        for length in [1, *LENGTHS]:
            for rows in 1, 8, 19:
                x = whole(*((rows, length) if axis else (length, rows)), dtype=dtype)
                assert_array_equal(session.run({"x": x})["y"], x - x.sum(axis, float, keepdims=True))
        assert session.metrics().plans <= 10


@pytest.mark.parametrize(
    ("shape", "axes"),
    [
        ((65536,), (0,)),
        ((2, 70001), (1,)),
        ((70001, 3), (0,)),
        ((300, 2, 301), (0, 2)),
        ((9, 8193), (0, 1)),
        ((5, 3, 2, 2999), (0, 1, 2, 3)),
    ],
)
def test_a_few_long_rows_are_summed_in_two_stages(shape, axes):
    x = whole(*shape)
    y, steps = explained("y = ReduceSum(x, axes)", {"x": x}, axes=axes)
    assert len(steps) == 2
    assert_array_equal(y, x.sum(axes, keepdims=True))


@pytest.mark.parametrize(
    ("op", "reference"),
    [
        ("ReduceMax", np.max),
        ("ReduceMin", np.min),
        ("ReduceProd", np.prod),
        ("ArgMin<axis=1>", lambda x: x.argmin(1)),
    ],
)
def test_long_rows_of_any_length_share_a_plan(op, reference):
    with cudaep.Session(model(f"(float[1, N] x) => (y) {{ y = {op}(x) }}")) as session:
        for length in 65536, 65537, 73727, 81920, 100_003:
            x = np.full((1, length), 1 if op == "ReduceMin" else -1, np.float32)
            x[0, -1] *= 3
            assert session.run({"x": x})["y"].item() == reference(x)
        assert session.metrics().plans <= 3  # the one made at load, and those with and without vectors


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "i8"])
@pytest.mark.parametrize(
    ("shape", "order"),
    [((40, 56), [1, 0]), ((67, 35), [1, 0]), ((2, 48, 5, 7), [0, 2, 3, 1]), ((2, 9, 8, 40), [0, 3, 1, 2])],
)
def test_transposes_of_a_fixed_shape(shape, order, dtype):
    x = np.random.default_rng(0).integers(0, 256, shape).astype(dtype)
    assert_array_equal(compute(f"y = Transpose<perm={order}>(x)", {"x": x}), x.transpose(order))


def test_transposes_of_any_shape_share_a_few_plans():
    text = "(float16[A, B, C] x, float16[C, B, A] r) => (y) { t = Transpose(x) y = Add(t, r) }"
    with cudaep.Session(model(text)) as session:
        for shape in (1, 1, 1), (17, 3, 5), (16, 1, 33), (1, 9, 64), (72, 16, 61), (65, 17, 64):
            x, r = whole(*shape, dtype="f2"), whole(*shape[::-1], dtype="f2")
            assert_array_equal(session.run({"x": x, "r": r})["y"], x.T + r)
        assert session.metrics().plans <= 3


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((2, 20001), 1),
        ((2, 50257), 1),
        ((3, 21, 40), 1),
        ((2, 200, 24), 1),
        ((2000, 5), 0),
        ((2100, 1000), 0),
        ((70, 3), 1),
    ],
)
def test_rows_that_stay_in_registers_and_long_columns(shape, axis):
    x = whole(*shape)
    assert_array_equal(compute(CENTRE, {"x": x}, axes=[axis]), x - x.sum(axis, keepdims=True))


@pytest.mark.parametrize("shape", [(70001,), (300, 515), (37, 701, 3), (5, 130, 130)])
@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
def test_narrow_accesses_are_unrolled_up_to_the_last_point(shape, dtype):
    x = abs(whole(*shape, dtype="i4")).astype(dtype)
    found = compute("y = Pad(x, p)", {"x": x}, p=[1] * len(shape) + [3] * len(shape))
    assert_array_equal(found, np.pad(x, (1, 3)))


@pytest.mark.parametrize(("rows", "length"), [(1, 16385), (17, 24575), (257, 16385), (257, 24577)])
def test_the_first_maximum_of_a_long_row_wherever_it_lies(rows, length):
    x = whole(rows, length)
    x[np.arange(rows), length - 1 - 60 * np.arange(rows)] = x[:, -1] = 3
    assert_array_equal(compute("y = ArgMax<axis=1, keepdims=0>(x)", {"x": x}), x.argmax(1))


@pytest.mark.parametrize(("length", "kernels"), [(1000, 1), (1500, 2)])
def test_long_channels_after_a_convolution_are_shared_by_blocks(length, kernels):
    x, w = draw(2, 8, length), draw(8, 8, 1)
    y, steps = explained("c = Conv(x, w) y = GlobalAveragePool(c)", {"x": x}, w=w)
    assert sum("GlobalAveragePool" in step for step in steps) == kernels
    np.testing.assert_allclose(y, (w[..., 0] @ x).mean(2, keepdims=True), atol=1e-5)


def test_a_norm_of_transposed_channels_stays_one_kernel():
    body = "c = Conv(x, w) t = Transpose<perm=[0, 2, 1]>(c) r = Relu(t) y = LayerNormalization(r, g)"
    _, steps = explained(body, {"x": draw(1, 8, 5)}, w=draw(1024, 8, 1), g=draw(1024))
    assert sum("LayerNormalization" in step for step in steps) == 1
