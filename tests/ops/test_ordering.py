"""Scans, sorts and scatters, at the sizes where their kernels change course. Each session meets many shapes."""

import numpy as np
import pytest

import cudaep
from cudaep.dtypes import BFLOAT16
from tests.models import compute, draw, explained, model

RNG = np.random.default_rng(0)


@pytest.mark.parametrize(("exclusive", "reverse"), [(0, 0), (1, 1)])
@pytest.mark.parametrize("axis", [0, 1])
def test_running_sums_are_exact_at_any_length(axis, exclusive, reverse):
    graph = model(f"(int64[A, B] x) => (y) {{ y = CumSum<exclusive={exclusive}, reverse={reverse}>(x, a) }}", a=axis)
    with cudaep.Session(graph) as session:
        for lines, length in (3, 1), (2, 0), (9, 37), (2, 1024), (3, 1025), (1, 4096), (2, 20001), (300, 130):
            x = RNG.integers(-(2**55), 2**55, (length, lines) if axis == 0 else (lines, length))
            expected = np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)
            np.testing.assert_array_equal(session.run({"x": x})["y"], expected - x * exclusive)


def test_a_running_sum_of_halves_does_not_stall():
    found = compute("y = CumSum(x, a)", {"x": np.ones(24000, np.float16)}, a=0)
    np.testing.assert_array_equal(found, np.arange(1, 24001).astype(np.float16))


def test_a_running_sum_of_a_constant_is_folded():
    found = compute("c = CumSum<exclusive=1>(w, a) y = Add(x, c)", {"x": np.int32([0])}, a=0, w=np.int32([1, 2, 3]))
    assert found.tolist() == [0, 1, 3]


@pytest.mark.parametrize(("kind", "dtype", "largest"), [("float", np.float32, 1), ("int64", np.int64, 0)])
def test_the_top_of_any_row_is_in_stable_order(kind, dtype, largest):
    graph = model(f"({kind}[R, N] x, int64[1] k) => (v, i) {{ v, i = TopK<largest={largest}>(x, k) }}")
    cases = (70, 1, 1), (33, 13, 5), (3, 256, 256), (2, 300, 0), (2, 2049, 7), (2, 4100, 2500), (1, 70000, 3), (0, 5, 2)
    with cudaep.Session(graph) as session:
        for rows, length, k in (*cases, (1, 16500, 16500), (2, 5000, 1024), (1, 65537, 40)):
            x = RNG.integers(-500, 500, (rows, length)).astype(dtype)
            found = session.run({"x": x, "k": np.int64([k])})
            order = np.argsort(-x if largest else x, kind="stable")[:, :k]
            np.testing.assert_array_equal(found["i"], order)
            np.testing.assert_array_equal(found["v"], np.take_along_axis(x, order, 1))


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float64], ids=str)
def test_nan_is_the_largest_and_zeros_tie(dtype):
    x = np.array([-0.0, -np.nan, -np.inf, 0.0, np.inf, np.nan, -1, -0.0]).astype(dtype)[:, None]
    assert compute("v, y = TopK<axis=0>(x, k)", {"x": x}, 24, k=[8])[:, 0].tolist() == [1, 5, 4, 0, 3, 7, 6, 2]


@pytest.mark.parametrize("reduction", ["none", "add", "max"])
def test_updates_of_one_row_apply_in_their_order(reduction):
    graph = model(
        f'(float[R, W] x, int64[N, 1] i, float[N, W] u) => (y) {{ y = ScatterND<reduction="{reduction}">(x, i, u) }}'
    )
    combine = {"none": lambda a, b: b, "add": np.add, "max": np.maximum}[reduction]
    with cudaep.Session(graph) as session:
        for rows, width, count in (5, 3, 40), (1, 1, 1), (4, 8, 0), (2, 70, 1024), (3000, 1, 1000), (700, 4, 2500):
            x, u, i = draw(rows, width), draw(count, width, seed=1), RNG.integers(-rows, rows, (count, 1))
            expected = x.copy()
            for (row,), update in zip(i, u, strict=True):
                expected[row] = combine(expected[row], update)
            np.testing.assert_array_equal(session.run({"x": x, "i": i, "u": u})["y"], expected)


@pytest.mark.parametrize("reduction", ["none", "add"])
@pytest.mark.parametrize("shape", [(700, 1), (37, 30), (3, 300), (2, 1030)])
def test_each_row_of_elements_keeps_its_updates_in_order(reduction, shape):
    x, u, i = draw(shape[0], 50), draw(*shape, seed=1), RNG.integers(-50, 50, shape)
    found = compute(f'y = ScatterElements<axis=1, reduction="{reduction}">(x, i, u)', {"x": x, "i": i, "u": u})
    for (row, column), update in np.ndenumerate(u):
        x[row, i[row, column]] = update + (x[row, i[row, column]] if reduction == "add" else 0)
    np.testing.assert_array_equal(found, x)


def test_an_expanded_index_scatters_whole_rows():
    x, u, i = draw(2, 6, 8), draw(2, 9, 8), RNG.integers(0, 6, (2, 9, 1))
    found = compute(
        'e = Expand(i, s) y = ScatterElements<axis=1, reduction="add">(x, e, u)', {"x": x, "i": i, "u": u}, s=[2, 9, 8]
    )
    np.add.at(x, (np.arange(2)[:, None], i[..., 0]), u)
    np.testing.assert_array_equal(found, x)


def test_a_scatter_leaves_what_others_read_of_its_data():
    x = draw(100)
    feeds = {"x": x, "i": np.int32([3]), "u": np.float32([7])}
    expected = np.where(np.arange(100) == 3, 7, -x)
    np.testing.assert_array_equal(compute("n = Neg(x) y = ScatterElements(n, i, u)", feeds), expected)
    np.testing.assert_array_equal(compute("n = Neg(x) s = ScatterElements(n, i, u) y = Add(s, n)", feeds), expected - x)


def test_a_bad_index_of_a_scatter_is_named_and_the_next_run_works():
    with cudaep.Session(
        model("(float[3] x, int64[1] i, float[1] u) => (y) { y = ScatterElements(x, i, u) }")
    ) as session:
        feeds = {"x": np.zeros(3, np.float32), "u": np.float32([1])}
        with pytest.raises(cudaep.InputError, match=r"'y' \(ScatterElements\): index -4 is out of range"):
            session.run({**feeds, "i": np.int64([-4])})
        assert session.run({**feeds, "i": np.int64([-3])})["y"].tolist() == [1, 0, 0]


def test_scatters_of_a_computed_tensor_copy_nothing():
    feeds = {"x": draw(100), "i": np.int32([3]), "j": np.int32([5]), "u": np.float32([7])}
    found, steps = explained("n = Neg(x) s = ScatterElements(n, i, u) y = ScatterElements(s, j, u)", feeds)
    np.testing.assert_array_equal(found, np.where(np.isin(np.arange(100), [3, 5]), 7, -feeds["x"]))
    assert not any("copy" in step for step in steps)


def test_a_cache_that_is_bound_to_its_output_is_updated_in_place():
    graph = model(
        "(float[2, 3, 9, 4] past, float[2, 3, S, 4] u, int64[2] at) => (y) { y = TensorScatter(past, u, at) }", 24
    )
    expected = draw(2, 3, 9, 4)
    cache = cudaep.DeviceArray.from_numpy(expected)
    with cudaep.Session(graph) as session:
        for step in range(4):
            rows, at = draw(2, 3, 2, 4, seed=step), np.int64([step, 7 - step])
            session.run({"past": cache, "u": rows, "at": at}, out={"y": cache})
            for batch, start in enumerate(at):
                expected[batch, :, start : start + 2] = rows[batch]
        assert "then updated" not in session.explain()
        with pytest.raises(cudaep.InputError, match="out of range"):
            session.run({"past": cache, "u": rows, "at": np.int64([9, 50])}, out={"y": cache})
    np.testing.assert_array_equal(cache.numpy(), expected)


def test_a_reduction_takes_in_every_repeat_of_an_index():
    feeds = {"x": np.float32([0, 0]), "i": np.int64([0, 0, 1, 1, 1]), "u": np.float32([1, 2, 3, 4, 5])}
    assert compute('y = ScatterElements<reduction="add">(x, i, u)', feeds).tolist() == [3, 12]


def test_ties_go_to_the_lower_index_on_every_run():
    with cudaep.Session(model("(float[4] x) => (y) { v, y = TopK(x, k) }", k=[2])) as session:
        assert [session.run({"x": np.float32([1, 3, 3, 3])})["y"].tolist() for _ in range(4)] == [[1, 2]] * 4


@pytest.mark.parametrize("dtype", [np.float32, np.int64])
def test_the_top_of_a_long_row_of_ties(dtype):
    x = np.zeros((1, 9000), dtype)
    x[0, 8999] = 1
    assert compute("v, y = TopK(x, k)", {"x": x}, k=[4]).tolist() == [[8999, 0, 1, 2]]
