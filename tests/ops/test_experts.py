"""MoE and QMoE, against a plain loop over tokens. That loop is held to ONNX Runtime where its CPU provider runs."""

import numpy as np
import pytest

import cudaep
from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.contrib import assert_close, node_model, ours, theirs, typed

PLAIN = "x logits w1 b1 w2 b2 w3 b3"
QUANTIZED = "x logits w1 s1 b1 w2 s2 b2 w3 s3 b3 z1 z2 z3 shares"
WEIGHTS = [f"{kind}{number}" for kind in "wsbz" for number in "123"]
SWIGLU = {"activation_type": "swiglu", "activation_alpha": 1.702, "activation_beta": 1.0, "swiglu_limit": 1.5}


def drawn(tokens, hidden, inner, experts, fused=False, third=False, seed=0):
    rng = np.random.default_rng(seed)
    shapes = {"1": (inner * (1 + fused), hidden), "2": (hidden, inner)} | ({"3": (inner, hidden)} if third else {})
    given = {"x": rng.normal(size=(tokens, hidden)), "logits": rng.normal(size=(tokens, experts))}
    for number, (features, depth) in shapes.items():
        given[f"w{number}"] = rng.normal(size=(experts, features, depth)) / depth**0.5
        given[f"b{number}"] = rng.normal(size=(experts, features)) / 4
    return typed(given, FLOAT32)


def softmax(x):
    return np.exp(x - x.max()) / np.exp(x - x.max()).sum()


def looped(given, k=1, activation_type="relu", swiglu_fusion=0, normalize_routing_weights=0, **more):
    given, limit = typed(given, np.float64), more.get("swiglu_limit", np.inf)
    y = np.zeros_like(given["x"])

    def layer(number, expert, x):
        return given[f"w{number}"][expert] @ x + given[f"b{number}"][expert]

    for token, (x, logits) in enumerate(zip(given["x"], given["logits"], strict=True)):
        chosen = np.argsort(-logits, kind="stable")[:k]
        shares = (given["shares"][token] if "shares" in given else softmax(logits))[chosen]
        shares /= shares.sum() if normalize_routing_weights else 1
        for rank, expert in enumerate(chosen):
            if more.get("use_sparse_mixer"):
                near = (logits[expert] - logits) / np.maximum(abs(logits), logits[expert]) <= 0.02
                near[chosen[:rank]] = False
                shares[rank] = softmax(logits[near]).max()
            gate, up = layer(1, expert, x), layer(3, expert, x) if "w3" in given else 1
            if swiglu_fusion:
                gate, up = (gate[::2], gate[1::2]) if swiglu_fusion == 1 else np.split(gate, 2)
            if activation_type == "swiglu":
                gate, up = np.minimum(gate, limit), np.clip(up, -limit, limit) + more["activation_beta"]
            if activation_type in ("silu", "swiglu"):
                gate = gate / (1 + np.exp(-more.get("activation_alpha", 1) * gate))
            elif activation_type in ("gelu", "geglu"):
                gate = gate / 2 * (1 + np.tanh((2 / np.pi) ** 0.5 * (gate + 0.044715 * gate**3)))
            else:
                gate = np.maximum(gate, 0)
            y[token] += shares[rank] * layer(2, expert, gate * up)
    return y


def quantized(given, bits, block, zeros):
    """The inputs of QMoE, and those of the MoE that they stand for."""
    rng, codes, plain = np.random.default_rng(bits), dict(given), dict(given)

    def packed(x):
        x = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, -x.shape[-1] % (8 // bits))])
        return (x.reshape(*x.shape[:-1], -1, 8 // bits) << np.arange(0, 8, bits)).sum(-1).astype(np.uint8)

    for number in (name[1] for name in given if name[0] == "w"):
        *lines, depth = shape = given[f"w{number}"].shape
        each = (*lines, depth // block) if block else lines
        whole, zero = rng.integers(0, 2**bits, shape), rng.integers(0, 2**bits, each) if zeros else 2 ** (bits - 1)
        scale = (rng.uniform(1, 2, each) / 2**bits / depth**0.5).astype(given["x"].dtype)
        codes |= {f"w{number}": packed(whole), f"s{number}": scale} | ({f"z{number}": packed(zero)} if zeros else {})
        zero, scale = (np.broadcast_to(x, each).reshape(*lines, -1, 1).astype(float) for x in (zero, scale))
        plain[f"w{number}"] = ((whole.reshape(*lines, -1, block or depth) - zero) * scale).reshape(shape)
    return codes, plain


@pytest.mark.parametrize(
    ("dtype", "sizes", "attributes"),
    [
        (FLOAT32, (3, 20, 36, 5), {}),
        (FLOAT16, (45, 136, 24, 3, True), {"k": 2, "swiglu_fusion": 1, "normalize_routing_weights": 1, **SWIGLU}),
        (BFLOAT16, (1, 16, 16, 600, True), {"k": 4, "swiglu_fusion": 2, "activation_type": "geglu"}),
        (FLOAT32, (9, 8, 8, 200, False, True), {"k": 2, "activation_type": "silu", "use_sparse_mixer": 1}),
    ],
)
def test_each_token_gets_the_mix_of_its_experts(dtype, sizes, attributes):
    given = typed(drawn(*sizes), dtype)
    (found,) = ours("MoE", PLAIN, given, 1, WEIGHTS, **attributes)
    assert_close(found, looped(given, **attributes))
    if attributes.get("swiglu_fusion") != 2 and "w3" not in given:
        assert_close(found, theirs("MoE", PLAIN, given, 1, **attributes)[0])


@pytest.mark.parametrize(
    ("dtype", "tokens", "bits", "block", "zeros"),
    [(FLOAT16, 20, 8, 0, True), (FLOAT32, 3, 4, 32, True), (BFLOAT16, 20, 2, 16, True)],
)
def test_quantized_experts_give_what_their_values_would(dtype, tokens, bits, block, zeros):
    codes, plain = quantized(typed(drawn(tokens, 96, 32, 4, True), dtype), bits, block, zeros)
    if bits == 8:
        codes["shares"] = plain["shares"] = abs(plain["logits"][::-1])
    attributes = {"k": 2, "swiglu_fusion": 1, "normalize_routing_weights": int(zeros), **SWIGLU}
    storage = {"expert_weight_bits": bits, "weights_prepacked": 0} | ({"block_size": block} if block else {})
    (found,) = ours("QMoE", QUANTIZED, codes, 1, WEIGHTS, **attributes, **storage)
    assert_close(found, looped(plain, **attributes))
    if dtype == FLOAT32 and bits == 4:
        assert_close(found, theirs("QMoE", QUANTIZED, codes, 1, **attributes, **storage)[0])


def test_any_number_of_tokens_shares_a_plan_and_a_limit_changes_no_bit():
    given = typed(drawn(66, 256, 256, 32), FLOAT16)
    graph = node_model("MoE", PLAIN, given, 1, WEIGHTS, k=4)
    for value in graph.graph.input:
        value.type.tensor_type.shape.dim[0].dim_param = "tokens"
    with cudaep.Session(graph) as session, cudaep.Session(graph, memory_limit="6MiB") as limited:
        for tokens in 1, 0, 66, 2:
            feed = {name: given[name][:tokens] for name in ("x", "logits")}
            assert_close(found := session.run(feed)["y0"], looped(given | feed, k=4))
        np.testing.assert_array_equal(limited.run(feed)["y0"], found)
        assert session.metrics().plans <= 2 and limited.metrics().mapped_bytes


def test_what_cannot_be_read_is_refused_with_its_cause():
    given = drawn(2, 32, 32, 4)
    with pytest.raises(cudaep.UnsupportedError, match="weights_prepacked=-1"):
        ours("QMoE", QUANTIZED, quantized(given, 4, 0, False)[0], 1, WEIGHTS)
    with pytest.raises(cudaep.ModelError, match=r"fc1 must have \[4, 64, 32\] weights"):
        ours("MoE", PLAIN, given, 1, WEIGHTS, swiglu_fusion=1, **SWIGLU)
    with pytest.raises(cudaep.ModelError, match="k=5"):
        ours("MoE", PLAIN, given, 1, WEIGHTS, k=5)
