"""com.microsoft's MultiHeadAttention, Attention and RotaryEmbedding, against ONNX Runtime."""

import numpy as np
import pytest

import cudaep
from cudaep.dtypes import FLOAT16, FLOAT32
from tests.contrib import assert_close, node_model, ours, theirs, typed
from tests.models import draw

SLOTS = {
    "MultiHeadAttention": "q k v bias padding scores past_k past_v past_length indirection",
    "Attention": "x weights bias padding past scores past_length",
    "RotaryEmbedding": "x positions cos sin",
}
KEPT = (draw(2, 5, 5) > -0.5) | np.eye(5, dtype=bool)[0]
PADDING = {"lengths": [5, 2], "keys": KEPT[:, 0], "pairs": KEPT, "offsets": [5, 2, 0, 5, 10, 0, 5, 10]}


def check(op, given, outputs=1, dtype=FLOAT32, reference=None, **attributes):
    given = typed(given, dtype)
    wanted = theirs(op, SLOTS[op], reference or given, outputs, **attributes)
    for got, want in zip(ours(op, SLOTS[op], given, outputs, ("weights", "bias"), **attributes), wanted, strict=True):
        assert_close(got, want)


def qkv(queries=5, keys=5, size=8, value_size=8):
    return {
        "q": draw(2, queries, 3 * size),
        "k": draw(2, keys, 3 * size, seed=1),
        "v": draw(2, keys, 3 * value_size, seed=2),
    }


def past(length):
    return {"past_k": draw(2, 3, length, 8), "past_v": draw(2, 3, length, 8, seed=1)}


def projected(width=72, tokens=5):
    return {"x": draw(2, tokens, 16), "weights": draw(16, width) / 4, "bias": draw(width)}


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(("size", "value_size"), [(8, 16), (5, 3)])
def test_cross_attention_with_biases(dtype, size, value_size):
    biases = {"bias": draw(6 * size + 3 * value_size), "scores": draw(1, 3, 11, 20)}
    check("MultiHeadAttention", qkv(11, 20, size, value_size) | biases, dtype=dtype, num_heads=3, scale=0.2)


@pytest.mark.parametrize("form", PADDING)
def test_padding_masks(form):
    padding = {"padding": np.array(PADDING[form], np.int32)}
    same = {"padding": np.array(PADDING["lengths"], np.int32)} if form == "offsets" else padding
    check("MultiHeadAttention", qkv() | padding, reference=qkv() | same, num_heads=3, mask_filter_value=-3.0)
    check("Attention", projected() | padding, reference=projected() | same, num_heads=3)


def test_padding_on_both_sides():
    check("Attention", projected() | {"padding": np.array([5, 4, 2, 1], np.int32)}, num_heads=3)


@pytest.mark.parametrize("tokens", [1, 10])
def test_causal_steps_after_a_past(tokens):
    check("MultiHeadAttention", qkv(tokens, tokens) | past(6) | {"bias": draw(72)}, 3, num_heads=3, unidirectional=1)
    check("Attention", projected(tokens=tokens) | {"past": draw(2, 2, 3, 6, 8)}, 2, num_heads=3, unidirectional=1)


@pytest.mark.parametrize("tokens", [1, 3, 10])
def test_causal_queries_are_the_last_tokens_where_the_graph_joins_the_cache_itself(tokens):
    op, given = "MultiHeadAttention", qkv(tokens, tokens)
    want, keys, values = theirs(op, SLOTS[op], given | past(6), 3, num_heads=3, unidirectional=1)
    (got,) = ours(op, SLOTS[op], given | {"k": keys, "v": values}, 1, num_heads=3, unidirectional=1)
    assert_close(got, want)


def test_causal_queries_without_keys_of_their_own_are_refused():
    with pytest.raises(cudaep.Error, match="5 queries for 3 keys"):
        ours("MultiHeadAttention", SLOTS["MultiHeadAttention"], qkv(5, 3), 1, num_heads=3, unidirectional=1)


def test_scores_as_an_output():
    check("MultiHeadAttention", qkv() | past(2) | {"scores": draw(2, 1, 5, 7)}, 4, num_heads=3)


def test_a_shared_past_buffer():
    op, buffers = "MultiHeadAttention", past(20)
    given = qkv(2, 2) | {name: array[:, :, :6] for name, array in buffers.items()}
    want = theirs(op, SLOTS[op], given, 3, num_heads=3, unidirectional=1)
    got = ours(
        op, SLOTS[op], given | buffers | {"past_length": np.array([6], np.int32)}, 3, num_heads=3, unidirectional=1
    )
    assert_close(got[0], want[0])
    for part, old in enumerate(buffers.values(), 1):
        assert_close(got[part], np.concatenate([want[part], old[:, :, 8:]], 2))


def test_packed_and_projected_keys_and_values():
    apart = qkv()
    q, k, v = (array.reshape(2, 5, 3, 8) for array in apart.values())
    for given in (
        {"q": np.stack([q, k, v], 3)},
        {"q": apart["q"], "k": np.stack([k, v], 3)},
        {"q": apart["q"], "k": k.swapaxes(1, 2), "v": v.swapaxes(1, 2)},
    ):
        check("MultiHeadAttention", given, reference=apart, num_heads=3)


def test_values_of_another_width():
    check("Attention", projected(96) | {"scores": draw(2, 3, 5, 5)}, num_heads=3, qkv_hidden_sizes=[24, 24, 48])


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[3], [[0, 1, 2, 3, 4], [9, 2, 2, 0, 7]]], ids=["first", "each"])
def test_rotary_embedding(positions, interleaved):
    given = {"positions": np.array(positions), "cos": draw(10, 4), "sin": draw(10, 4, seed=1)}
    check("RotaryEmbedding", given | {"x": draw(2, 5, 24)}, interleaved=interleaved)
    check(
        "RotaryEmbedding",
        given | {"x": draw(2, 3, 5, 12)},
        interleaved=interleaved,
        rotary_embedding_dim=8,
        num_heads=3,
    )


def test_beam_search_and_built_in_rotary_are_refused_at_load():
    beams = qkv() | past(9) | {"past_length": np.array([1], np.int32), "indirection": np.zeros((2, 1, 9), np.int32)}
    with pytest.raises(cudaep.UnsupportedError, match="cache_indirection"):
        cudaep.Session(node_model("MultiHeadAttention", SLOTS["MultiHeadAttention"], beams, 1, num_heads=3))
    with pytest.raises(cudaep.UnsupportedError, match="do_rotary"):
        cudaep.Session(node_model("Attention", SLOTS["Attention"], projected(), 1, num_heads=3, do_rotary=1))
