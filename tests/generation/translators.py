"""A small encoder-decoder with drawn weights, in the files that Optimum exports, and ONNX Runtime's opinion of it."""

import json

import numpy as np
import onnx
import onnxruntime as ort
from onnx import helper

from tests.models import model

VOCABULARY, WIDTH, FEATURES, START = 200, 32, 12, 1
NEAR_TIE = 1e-3

_rng = np.random.default_rng(0)
_CONSTANTS = {
    **{name: _rng.standard_normal((VOCABULARY, WIDTH), np.float32) for name in ("words", "table", "places")},
    **{f"w_{name}": _rng.standard_normal((WIDTH, WIDTH), np.float32) / 4 for name in ("q", "k", "v", "cq", "ck", "cv")},
    "w_features": _rng.standard_normal((FEATURES, WIDTH), np.float32),
    "head": _rng.standard_normal((WIDTH, VOCABULARY), np.float32) / 4,
    "by_heads": [0, 0, 2, 16],
    "by_tokens": [0, 0, -1],
    "one_and_two": [1, 2],
    "lowest": np.float32(-1e30),
    "nothing": np.float32(0),
    "two": 2,
}
_CACHE = [f"{kind}.{part}" for kind in ("decoder", "encoder") for part in ("key", "value")]


def _heads(name, x):
    return f"""{name}_flat = MatMul({x}, w_{name})  {name}_split = Reshape({name}_flat, by_heads)
        {name} = Transpose<perm=[0, 2, 1, 3]>({name}_split) """


def _attend(out, x, q, k, v, bias):
    return f"""{out}_t = Transpose<perm=[0, 1, 3, 2]>({k})  {out}_s = MatMul({q}, {out}_t)
        {out}_m = Add({out}_s, {bias})  {out}_p = Softmax({out}_m)  {out}_o = MatMul({out}_p, {v})
        {out}_u = Transpose<perm=[0, 2, 1, 3]>({out}_o)  {out}_j = Reshape({out}_u, by_tokens)
        {out} = Add({x}, {out}_j) """


def _graph(inputs, outputs, body):
    used = {name: value for name, value in _CONSTANTS.items() if f"{name})" in body or f"({name}," in body}
    return model(f"({', '.join(inputs)}) => ({', '.join(outputs)}) {{ {body} }}", **used)


def _decoder(with_past):
    """Neither form masks its new tokens, as if it had been traced with one."""
    pasts, presents = ([f'"{side}.0.{name}"' for name in _CACHE] for side in ("past_key_values", "present"))
    inputs = ["int64[batch, source] encoder_attention_mask", "int64[batch, new] input_ids"]
    if with_past:
        lengths = "past", "past", "source", "source"
        inputs += [f"float[batch, 2, {length}, 16] {name}" for length, name in zip(lengths, pasts, strict=True)]
        start = f"sizes = Shape({pasts[0]})  held = Gather(sizes, two)"
        grown = [f"{presents[i]} = Concat<axis=2>({pasts[i]}, {name})" for i, name in enumerate("kv")]
    else:
        inputs.append(f"float[batch, source, {WIDTH}] encoder_hidden_states")
        start = "held = Sub(two, two) " + _heads("ck", "encoder_hidden_states") + _heads("cv", "encoder_hidden_states")
        grown = [f"{out} = Identity({name})" for out, name in zip(presents, ("k", "v", "ck", "cv"), strict=True)]
    body = f"""{start}  embedded = Gather(table, input_ids)  placed = Gather(places, held)  x = Add(embedded, placed)
        {"".join(_heads(name, "x") for name in "qkv")}  {"  ".join(grown)}
        {_attend("y", "x", "q", *presents[:2], "nothing")}  {_heads("cq", "y")}
        flags = Cast<to=9>(encoder_attention_mask)  real = Unsqueeze(flags, one_and_two)
        low = Identity(lowest)  bias = Where(real, nothing, low)
        {_attend("z", "y", "cq", *(pasts if with_past else presents)[2:], "bias")}  logits = MatMul(z, head)"""
    return _graph(inputs, ["logits", *presents[: 2 if with_past else 4]], body)


def _merged():
    first, step = _decoder(False), _decoder(True)
    inputs = {info.name: info for info in (*first.graph.input, *step.graph.input)}
    weights = {tensor.name: tensor for tensor in (*first.graph.initializer, *step.graph.initializer)}
    empty = helper.make_tensor("empty", onnx.TensorProto.FLOAT, (0, 2, 1, 16), [])
    for info in first.graph.output[3:]:
        step.graph.node.append(helper.make_node("Constant", [], [info.name], value=empty))
    branches = {
        name: helper.make_graph(part.graph.node, name, [], first.graph.output)
        for name, part in (("then_branch", step), ("else_branch", first))
    }
    choice = helper.make_node("If", ["use_cache_branch"], [info.name for info in first.graph.output], **branches)
    flag = helper.make_tensor_value_info("use_cache_branch", onnx.TensorProto.BOOL, [1])
    graph = helper.make_graph([choice], "merged", [*inputs.values(), flag], first.graph.output, weights.values())
    return helper.make_model(graph, opset_imports=first.opset_import, ir_version=first.ir_version)


def _encoder(features):
    if features:
        inputs, body = [f"float[batch, frames, {FEATURES}] features"], "x = MatMul(features, w_features)"
    else:
        inputs = ["int64[batch, source] input_ids", "int64[batch, source] attention_mask"]
        body = "x = Gather(words, input_ids)"
    return _graph(inputs, ["last_hidden_state"], f"{body}  last_hidden_state = Tanh(x)")


def export(folder, features=False, parts=("decoder_model", "decoder_with_past_model"), variant="", **config):
    graphs = {"decoder_model": _decoder(False), "decoder_with_past_model": _decoder(True)}
    graphs |= {"decoder_model_merged": _merged(), "encoder_model": _encoder(features)}
    folder.mkdir(parents=True, exist_ok=True)
    for part in "encoder_model", *parts:
        onnx.save(graphs[part], folder / f"{part}{variant}.onnx")
    (folder / "generation_config.json").write_text(json.dumps({"decoder_start_token_id": START, **config}))
    return folder


class Reference:
    """ONNX Runtime, looping over an export's three files as Optimum does."""

    def __init__(self, folder):
        self._encoder, self._first, self._step = (
            ort.InferenceSession(folder / f"{part}_model.onnx", providers=["CPUExecutionProvider"])
            for part in ("encoder", "decoder", "decoder_with_past")
        )

    def logits(self, source, tokens):
        """Those after each of the decoder's tokens."""

        def run(session):
            outputs = session.run(None, {each.name: values[each.name] for each in session.get_inputs()})
            names = (each.name.replace("present", "past_key_values") for each in session.get_outputs())
            values.update(zip(names, outputs, strict=True))
            return outputs[0]

        batch = np.asarray(source)[None]
        values = {self._encoder.get_inputs()[0].name: batch, "attention_mask": np.ones(batch.shape[:2], np.int64)}
        states = values["encoder_hidden_states"] = run(self._encoder)
        values["encoder_attention_mask"] = np.ones(states.shape[:2], np.int64)
        found = []
        for token in tokens:
            values["input_ids"] = np.array([[token]])
            found.append(run(self._step if found else self._first)[0, -1])
        return np.array(found)

    def assert_greedy(self, source, prompt, tokens, count, near_tie=NEAR_TIE):
        assert len(tokens) == count
        logits = self.logits(source, [*prompt, *tokens[:-1]])[-count:]
        np.testing.assert_allclose(logits[range(count), tokens], logits.max(1), atol=near_tie, rtol=0)
