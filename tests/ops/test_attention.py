"""ONNX's Attention at sizes that reach every kernel, which its own node tests are too small for."""

import numpy as np
import onnx.reference
import pytest

import cudaep
from cudaep.dtypes import FLOAT16, FLOAT32, FLOAT64
from tests.contrib import assert_close, typed
from tests.models import draw, model_for


def check(node, inputs, dtype):
    inputs = typed(inputs, dtype)
    exact = typed(inputs, FLOAT64)
    (want,) = onnx.reference.ReferenceEvaluator(model_for(f"y = {node}", exact, 25)).run(None, exact)
    with cudaep.Session(model_for(f"y = {node}", inputs, 25)) as session:
        got = session.run(inputs)["y"]
    assert_close(got, want)
    return got


def qkv(queries, keys):
    return {"q": draw(2, 4, queries, 16), "k": draw(2, 2, keys, 16, seed=1), "v": draw(2, 2, keys, 24, seed=2)}


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32, FLOAT64], ids=str)
@pytest.mark.parametrize("queries", [3, 21])
def test_a_row_that_is_all_false_gives_zeros(queries, dtype):
    mask = draw(queries, 150) > 0
    mask[1] = False
    assert not check("Attention<softcap=2.0>(q, k, v, mask)", qkv(queries, 150) | {"mask": mask}, dtype)[:, :, 1].any()


@pytest.mark.parametrize("limits", ["is_causal=1", "left_window_size=20, right_window_size=3"])
@pytest.mark.parametrize("queries", [3, 70])
def test_the_last_query_stands_at_each_sequences_last_key(queries, limits):
    inputs = qkv(queries, 200) | {"lengths": np.array([190, 2])}
    check(f'Attention<{limits}>(q, k, v, "", "", "", lengths)', inputs, FLOAT16)


@pytest.mark.parametrize("queries", [1, 40])
def test_causality_counts_from_the_end_of_the_past(queries):
    past = {"past_k": draw(2, 2, 1300, 16), "past_v": draw(2, 2, 1300, 24)}
    check('Attention<is_causal=1>(q, k, v, "", past_k, past_v)', qkv(queries, queries) | past, FLOAT16)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (5, 0)])
def test_no_queries_or_no_keys(queries, keys):
    inputs = qkv(queries, keys)
    with cudaep.Session(model_for("y = Attention(q, k, v)", inputs, 25)) as session:
        np.testing.assert_array_equal(session.run(inputs)["y"], np.zeros((2, 4, queries, 24)))
