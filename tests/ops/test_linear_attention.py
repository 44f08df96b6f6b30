"""The operators of decoders with a state of fixed size, against ONNX Runtime's CPU provider."""

import numpy as np
import pytest

import cudaep
from cudaep.dtypes import FLOAT16, FLOAT32
from tests.contrib import assert_close, ours, theirs, typed
from tests.models import draw

ATTENTION = "query key value past decay beta"


def agree(op, slots, given, outputs, **attributes):
    found = ours(op, slots, given, outputs, **attributes)
    for got, want in zip(found, theirs(op, slots, given, outputs, **attributes), strict=True):
        assert_close(got, want)


@pytest.mark.parametrize(
    ("dtype", "rule", "heads", "size", "decays", "rates"),
    [
        (FLOAT16, "gated_delta", (2, 2, 4), 128, 4, 4),
        (FLOAT32, "gated_delta", (4, 2, 2), 21, 42, 1),
        (FLOAT32, "gated", (1, 1, 1), 8, 8, 0),
        (FLOAT32, "delta", (3, 3, 3), 48, 0, 3),
        (FLOAT32, "linear", (2, 1, 1), 5, 0, 0),
    ],
)
def test_each_update_rule(dtype, rule, heads, size, decays, rates):
    widths = {"query": heads[0] * size, "key": heads[1] * size, "value": heads[2] * 7, "decay": decays, "beta": rates}
    given = {name: draw(2, 9, width, seed=i) for i, (name, width) in enumerate(widths.items()) if width}
    given["key"] /= size**0.5
    given |= {name: abs(given[name]) * factor for name, factor in (("decay", -0.2), ("beta", 0.4)) if name in given}
    given |= {"past": draw(2, heads[2], size, 7)} if decays else {}
    attributes = {"update_rule": rule, "q_num_heads": heads[0], "kv_num_heads": heads[2]}
    agree("LinearAttention", ATTENTION, typed(given, dtype), 2, **attributes)


def test_heads_that_do_not_divide_are_refused():
    given = {"query": draw(1, 2, 24), "key": draw(1, 2, 16), "value": draw(1, 2, 16)}
    with pytest.raises(cudaep.ModelError, match="do not fit"):
        ours("LinearAttention", ATTENTION, given, 2, update_rule="linear", q_num_heads=3, kv_num_heads=2)


@pytest.mark.parametrize(("length", "dilation", "extras"), [(1, 1, True), (11, 2, True), (2, 1, False)])
def test_a_causal_convolution_hands_on_its_history(length, dilation, extras):
    given = {"x": draw(2, 6, length), "w": draw(6, 1, 4)}
    given |= {"b": draw(6), "past": draw(2, 6, 3 * dilation, seed=1)} if extras else {}
    agree("CausalConvWithState", "x w b past", given, 2, dilation=dilation, activation="silu" if extras else "none")


def test_the_gates():
    given = {"a": draw(2, 3, 4), "bias": draw(4), "scale": draw(4, seed=1), "b": draw(2, 3, 4, seed=1)}
    agree("LinearAttentionGate", "a bias scale b", given, 2)
    agree("GatedAdd", "x y gate", {"x": given["a"], "y": given["b"], "gate": draw(2, 3, 1)}, 1)


@pytest.mark.parametrize("layout", [0, 1])
def test_each_pair_turns_by_the_position_of_its_section(layout):
    positions = np.random.default_rng(0).integers(0, 9, (3, 2, 5))
    given = {"x": draw(2, 5, 48), "positions": positions, "cos": draw(9, 8), "sin": draw(9, 8, seed=1)}
    attributes = {"mrope_section": [4, 3, 1], "mrope_layout": layout, "num_heads": 2, "rotary_embedding_dim": 16}
    agree("MRotaryEmbedding", "x positions cos sin", given, 1, **attributes)
