"""Random operators: their distributions, and when their numbers repeat."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cudaep
from tests.models import compute, model

ZEROS = np.zeros((100, 200), np.float32)


def runs(body, count=4):
    with cudaep.Session(model(f"(float[N, M] x) => (y) {{ {body} }}")) as session:
        results = [session.run({"x": ZEROS})["y"] for _ in range(count)]
        assert count < 3 or session.metrics().as_dict()["replays"] > 0
    return results


@pytest.mark.parametrize("seed", ["", "<seed=3.0>"])
def test_every_replay_draws_afresh(seed):
    correlations = np.corrcoef([y.ravel() for y in runs(f"y = RandomNormalLike{seed}(x)")])
    assert_allclose(correlations, np.eye(4), atol=0.04)


def test_only_a_seed_repeats_a_session():
    first, again, other = (runs(f"y = RandomUniformLike<seed={seed}>(x)", 2) for seed in (1.0, 1.0, 1.5))
    assert_array_equal(first, again)
    assert (first[0] != other[0]).mean() > 0.99
    assert (runs("y = RandomUniformLike(x)", 1)[0] != runs("y = RandomUniformLike(x)", 1)[0]).mean() > 0.99


@pytest.mark.parametrize("seed", ["", "<seed=3.0>"])
def test_equal_nodes_are_independent(seed):
    (y,) = runs(f"a = RandomNormalLike{seed}(x) b = RandomNormalLike{seed}(x) y = Sub(a, b)", 1)
    assert_allclose(y.var(), 2, rtol=0.05)


def test_all_readers_of_a_node_see_the_same_numbers():
    (y,) = runs("a = RandomNormalLike(x) t = Transpose(a) n = Neg(t) b = Transpose(n) y = Add(a, b)", 1)
    assert not y.any()


@pytest.mark.parametrize(("code", "dtype"), [(1, np.float32), (10, np.float16), (11, float), (16, ml_dtypes.bfloat16)])
def test_distributions(code, dtype):
    normal = compute(f"y = RandomNormal<shape=[200, 200], dtype={code}, mean=3.0, scale=2.0, seed=1.0>()", {})
    uniform = compute(f"y = RandomUniform<shape=[200, 200], dtype={code}, seed=1.0>()", {})
    assert normal.dtype == uniform.dtype == dtype
    z = (normal.astype(float) - 3) / 2
    assert_allclose([z.mean(), z.var(), (z**4).mean() / 3, (z[1:] * z[:-1]).mean()], [0, 1, 1, 0], atol=0.05)
    assert uniform.astype(float).min() >= 0 and uniform.astype(float).max() < 1
    assert_allclose(np.histogram(uniform.astype(float), 8, (0, 1))[0], 5000, rtol=0.06)


def test_classes_are_drawn_in_proportion():
    shares = np.array([[0.1, 0.2, 0.7, 0], [0, 0, 0, 1]], np.float32)
    with np.errstate(divide="ignore"):
        y = compute("y = Multinomial<sample_size=5000, seed=2.0>(x)", {"x": np.log(shares) + 50})
    assert y.dtype == np.int32
    counts = np.array([np.bincount(row, minlength=4) for row in y])
    assert_allclose(counts / 5000, shares, atol=0.02)
    assert not counts[shares == 0].any()


def test_bernoulli_follows_each_probability():
    y = compute("y = Bernoulli<dtype=9, seed=1.0>(x)", {"x": np.tile(np.float32([0, 0.25, 1]), (5000, 1))})
    assert_allclose(y.mean(0), [0, 0.25, 1], rtol=0.08)


def test_dropout_in_training_scales_what_it_keeps():
    feeds = {"x": np.ones((100, 200), "f"), "t": np.array(True)}
    with cudaep.Session(
        model("(float[100, 200] x, bool t) => (y, m) { y, m = Dropout(x, r, t) }", r=np.float32(0.2))
    ) as s:
        y, mask = s.run(feeds).values()
        assert_allclose(mask.mean(), 0.8, atol=0.02)
        assert_allclose(y, mask * 1.25, 1e-6)
        y, mask = s.run(feeds | {"t": np.array(False)}).values()
        assert mask.all() and (y == 1).all()


def test_dropout_has_one_mask_on_both_sides_of_a_seam():
    proto = model("(float[N] x) => (y, z) { y, m = Dropout(x, r, t) z = NonZero(m) }", r=np.float32(0.5), t=True)
    found = cudaep.run(proto, {"x": np.ones(99, np.float32)})
    assert 0 < found["z"].size < 99 and found["z"][0].tolist() == np.flatnonzero(found["y"]).tolist()
