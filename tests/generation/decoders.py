"""Small decoders with drawn weights, in the forms that exporters give them, and ONNX Runtime's opinion of them."""

import functools
import re

import numpy as np
import onnx

from tests.models import model

VOCABULARY, CONTEXT, LAYERS, WIDTH = 300, 96, 2, 32
NEAR_TIE = 1e-3

# For each form: the layer from `n{i}` to `a{i}`, and what comes before the layers.
_GROUPED = """
    qkv{i} = MatMul(n{i}, qkv_weights{i})
    a{i}, new_k{i}, new_v{i} = com.microsoft.GroupQueryAttention<num_heads={heads}, kv_num_heads={kv}, do_rotary=1>(
        qkv{i}, "", "", old_k{i}, old_v{i}, last, total, cos, sin)"""
_LENGTHS = """
    count = ReduceSum<keepdims=0>(attention_mask, one)
    wide_last = Sub(count, one)
    last = Cast<to=6>(wide_last)
    mask_shape = Shape(attention_mask)
    wide_total = Gather(mask_shape, scalar_one)
    total = Cast<to=6>(wide_total)"""
_MULTI_HEAD = """
    qkv{i} = MatMul(n{i}, qkv_weights{i})
    q{i}, k{i}, v{i} = Split<axis=2, num_outputs=3>(qkv{i})
    a{i}, new_k{i}, new_v{i} = com.microsoft.MultiHeadAttention<num_heads={heads}, unidirectional=1>(
        q{i}, k{i}, v{i}, "", "", "", old_k{i}, old_v{i})"""
_CONCAT = """
    qkv{i} = MatMul(n{i}, qkv_weights{i})
    split{i} = Reshape(qkv{i}, by_heads)
    heads{i} = Transpose<perm=[0, 2, 1, 3]>(split{i})
    q{i}, k{i}, v{i} = Split<axis=1, num_outputs=3>(heads{i})
    new_k{i} = Concat<axis=-2>(old_k{i}, k{i})
    new_v{i} = Concat<axis=-2>(old_v{i}, v{i})
    kt{i} = Transpose<perm=[0, 1, 3, 2]>(new_k{i})
    scores{i} = MatMul(q{i}, kt{i})
    scaled{i} = Mul(scores{i}, quarter)
    masked{i} = Add(scaled{i}, bias)
    p{i} = Softmax(masked{i})
    o{i} = MatMul(p{i}, new_v{i})
    ot{i} = Transpose<perm=[0, 2, 1, 3]>(o{i})
    a{i} = Reshape(ot{i}, by_tokens)"""
_POSITIONS = """
    placed = Gather(places, position_ids)
    x0 = Add(embedded, placed)"""
_CAUSAL = """
    running = Shape<start=1>(attention_mask)
    length = Squeeze(running)
    keys = Range(scalar_zero, length, scalar_one)
    own = Unsqueeze(position_ids, one_and_three)
    earlier = LessOrEqual(keys, own)
    flags = Cast<to=9>(attention_mask)
    real = Unsqueeze(flags, one_and_two)
    seen = And(earlier, real)
    bias = Where(seen, nothing, lowest)"""
_POSITIONS_FROM_SHAPES = """
    past_shape = Shape(old_k0)
    held = Gather(past_shape, scalar_two)
    position_ids = Range(held, wide_total, scalar_one)"""
_NO_POSITIONS = "\nx0 = Identity(embedded)"
_FORMS = {
    "grouped, given lengths": (_GROUPED, _NO_POSITIONS),
    "grouped, measured": (_GROUPED, _LENGTHS + _POSITIONS_FROM_SHAPES + _POSITIONS),
    "grouped": (_GROUPED, _LENGTHS + _NO_POSITIONS),
    "multi-head": (_MULTI_HEAD, _POSITIONS),
    "concat": (_CONCAT, _POSITIONS + _CAUSAL),
}


@functools.cache
def decoder(form, head=16, kv=None, context=CONTEXT, layers=LAYERS, poisoned=None):
    """Nothing in its cache's names says what they are. The token `poisoned` has NaN for an embedding."""
    layer, start = _FORMS[form]
    grouped = form.startswith("grouped")
    kv = kv or (1 if grouped else 2)
    heads = max(kv, 2)
    rng = np.random.default_rng(0)

    def drawn(rows, columns, gain=1.0):
        return (gain * rng.standard_normal((rows, columns)) / np.sqrt(rows)).astype(np.float32)

    angles = np.arange(context)[:, None] * 1000.0 ** -np.linspace(0, 1, head // 2)
    constants = {
        "table": drawn(VOCABULARY, WIDTH, VOCABULARY**0.5),
        "places": drawn(context, WIDTH, context**0.5),
        "head": drawn(WIDTH, VOCABULARY, 2),
        "cos": np.cos(angles).astype(np.float32),
        "sin": np.sin(angles).astype(np.float32),
        "gains": np.ones(WIDTH, np.float32),
        "one": [1],
        "scalar_one": 1,
        "scalar_two": 2,
        "scalar_zero": 0,
        "one_and_two": [1, 2],
        "one_and_three": [1, 3],
        "by_heads": [0, 0, -1, head],
        "by_tokens": [0, 0, -1],
        "quarter": np.float32(0.25),
        "nothing": np.float32(0),
        "lowest": np.float32(-1e30),
    }
    if poisoned is not None:
        constants["table"][poisoned] = np.nan
    body = ["embedded = Gather(table, input_ids)", start]
    inputs = ["int64[batch, new] input_ids"]
    inputs += ["int64[batch, total] attention_mask"] * ("attention_mask" in start)
    inputs += ["int32[batch] last", "int32 total"] * ("given lengths" in form)
    inputs += ["int64[batch, new] position_ids"] * (not grouped)
    outputs = ["logits"]
    for i in range(layers):
        constants[f"qkv_weights{i}"] = drawn(WIDTH, (heads + 2 * kv) * head, 1.5)
        constants[f"out_weights{i}"] = drawn(heads * head, WIDTH, 3)
        inputs += [f"float[batch, {kv}, past, {'size' if grouped else head}] old_{part}{i}" for part in "kv"]
        outputs += [f"new_v{i}", f"new_k{i}"]
        body += [
            f"n{i} = LayerNormalization(x{i}, gains)",
            layer.format(i=i, heads=heads, kv=kv),
            f"y{i} = MatMul(a{i}, out_weights{i})",
            f"x{i + 1} = Add(x{i}, y{i})",
        ]
    body += [f"final = LayerNormalization(x{layers}, gains)", "logits = MatMul(final, head)"]
    text = "\n".join(body)
    used = {name: value for name, value in constants.items() if re.search(rf"\b{name}[,)]", text)}
    proto = model(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {text} }}", **used)
    if form != "concat":
        proto.opset_import.add(domain="com.microsoft", version=1)
    return proto.SerializeToString()


def feeds(graph, tokens, cached=0):
    """For the tokens after the first `cached`, with an empty cache."""
    known = {
        "input_ids": np.array([tokens[cached:]]),
        "attention_mask": np.ones((1, len(tokens)), np.int64),
        "position_ids": np.arange(cached, len(tokens))[None],
        "last": np.array([len(tokens) - 1], np.int32),
        "total": np.array(len(tokens), np.int32),
    }
    body = onnx.load_from_string(graph).graph
    half = next((tensor.dims[1] for tensor in body.initializer if tensor.name.endswith("cos")), 0)
    for info in body.input:
        if info.name not in known:
            _, kv, _, head = (size.dim_value for size in info.type.tensor_type.shape.dim)
            known[info.name] = np.zeros((1, kv, 0, head or 2 * half), np.float32)
    return {info.name: known[info.name] for info in body.input}


@functools.cache
def _reference(graph):
    import onnxruntime as ort

    return ort.InferenceSession(graph, providers=["CPUExecutionProvider"])


def logits_for(graph, prompt, tokens):
    """ONNX Runtime's logits for each of `tokens`, after the ones before it, with no cache."""
    return _reference(graph).run(["logits"], feeds(graph, [*prompt, *tokens[:-1]]))[0][0, -len(tokens) :]


def assert_greedy(graph, prompt, tokens, count):
    assert len(tokens) == count and all(type(token) is int for token in tokens)
    logits = logits_for(graph, prompt, tokens)
    np.testing.assert_allclose(logits[range(count), tokens], logits.max(1), atol=NEAR_TIE, rtol=0)


def prompt_of(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, VOCABULARY, length).tolist()
