"""What ONNX's own cases leave out of the operators that are lowered to others."""

import numpy as np
import pytest

import cudaep
from tests.models import compute, draw, explained, model


@pytest.mark.parametrize(
    ("equation", "shapes"),
    [
        ("bij,bjk", [(2, 3, 4), (2, 4, 5)]),
        ("...ij,...jk->...ik", [(6, 1, 3, 4), (2, 4, 5)]),
        ("ij,ij->j", [(1, 4), (3, 4)]),
        ("iji->j", [(3, 2, 3)]),
        ("ab,cd,bc->da", [(2, 3), (4, 5), (3, 4)]),
        ("aB,Ba", [(2, 3), (3, 2)]),
        ("b,A", [(2,), (3,)]),
        (",i->i", [(), (3,)]),
        ("ik,kj->ij", [(2, 0), (0, 3)]),
        ("i...->...", [(2, 1, 3)]),
    ],
)
def test_einsum_agrees_with_numpy(equation, shapes):
    feeds = {f"x{i}": draw(*shape, seed=i) for i, shape in enumerate(shapes)}
    found = compute(f'y = Einsum<equation="{equation}">({", ".join(feeds)})', feeds)
    np.testing.assert_allclose(found, np.einsum(equation, *feeds.values()), 1e-4, 1e-5, strict=True)


def test_attention_that_is_spelled_with_einsum_is_fused():
    feeds = {name: draw(2, 16, 4, 32, dtype=np.float16, seed=i) for i, name in enumerate("qkv")}
    body = (
        """s = Einsum<equation="bqhd,bkhd->bhqk">(q, k) p = Softmax(s) y = Einsum<equation="bhqk,bkhd->bqhd">(p, v)"""
    )
    found, steps = explained(body, feeds)
    q, k, v = (x.astype(float) for x in feeds.values())
    powers = np.exp(np.einsum("bqhd,bkhd->bhqk", q, k))
    np.testing.assert_allclose(found, np.einsum("bhqk,bkhd->bqhd", powers / powers.sum(3, keepdims=True), v), atol=2e-2)
    assert sum("attention" in step for step in steps) == 1


@pytest.mark.parametrize("side", [1, 5, 40])
def test_determinants_pivot(side):
    x = draw(4, side, side, dtype=np.float64)
    x[0, 0, 0], x[1, -1], x[2, 0, 0] = 0, 0, np.nan
    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(compute("y = Det(x)", {"x": x}), np.linalg.det(x), 1e-9)


@pytest.mark.parametrize("mode", ["edge", "reflect", "wrap"])
def test_borders_may_be_wider_than_the_tensor(mode):
    with cudaep.Session(model(f'(int32[2, N] x) => (y) {{ y = Pad<mode="{mode}">(x, p) }}', p=[0, 7, 0, 3])) as session:
        for length in 20, 8, 7, 3, 2, 1:
            x = np.arange(2 * length, dtype=np.int32).reshape(2, length)
            np.testing.assert_array_equal(session.run({"x": x})["y"], np.pad(x, [(0, 0), (7, 3)], mode))
        with pytest.raises(cudaep.InputError, match="nothing is left"):
            session.run({"x": np.zeros((2, 0), np.int32)})


def test_old_opsets_keep_their_meaning():
    x = np.float32([[[1, 5], [5, 2]]])
    assert compute("y = Hardmax(x)", {"x": x}, 11).tolist() == [[[0, 1], [0, 0]]]
    assert compute("y = Hardmax(x)", {"x": x}, 13).tolist() == [[[0, 1], [1, 0]]]
    one_hot = {opset: compute("y = OneHot(i, d, v)", {"i": np.int64([-1])}, opset, d=2, v=[0, 1]) for opset in (9, 11)}
    assert (one_hot[9].tolist(), one_hot[11].tolist()) == ([[0, 0]], [[0, 1]])
    assert compute("y = Pad<pads=[1, 0], value=3.0>(x)", {"x": np.float32([1])}, 7).tolist() == [3, 1]
    assert compute("y = Slice<starts=[1], ends=[9]>(x)", {"x": np.float32([1, 2])}, 7).tolist() == [2]
    assert compute("v, y = TopK<k=1>(x)", {"x": np.float32([1, 2])}, 7).tolist() == [1]


def test_log_softmax_keeps_a_probability_near_one():
    found = compute("y = LogSoftmax(x)", {"x": np.float32([[0, -40, -np.inf], [3, 3, -np.inf]])})
    np.testing.assert_allclose(found, [[-np.exp(-40), -40, -np.inf], [-np.log(2), -np.log(2), -np.inf]], 1e-6)


@pytest.mark.parametrize("dtype", ["i1", "u1", "i4", "u4", "u8", "f2"])
@pytest.mark.parametrize("op", ["ArgMax", "ArgMin"])
def test_extremes_at_the_limits_of_a_type(op, dtype):
    limits = np.finfo(dtype) if dtype == "f2" else np.iinfo(dtype)
    x = np.array([1, limits.max, limits.min, limits.max, limits.min, 1], dtype)
    first = 1 if op == "ArgMax" else 2
    assert compute(f"y = {op}(x)", {"x": x}).tolist() == [first]
    assert compute(f"y = {op}<select_last_index=1>(w)", {"x": x}, w=x).tolist() == [first + 2]
