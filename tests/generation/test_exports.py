"""Exports that a generator cannot run just as they are."""

import numpy as np
import onnx
import pytest

import cudaep
from tests.generation.decoders import VOCABULARY, assert_greedy, decoder, logits_for, prompt_of

PROMPT = prompt_of(5)


def without_causal_mask():
    """As tracing with one new token leaves it."""
    proto = onnx.load_from_string(decoder("concat"))
    [both] = (node for node in proto.graph.node if node.op_type == "And")
    both.op_type = "Identity"
    del both.input[0]
    return proto


def with_a_batch_of_one():
    proto = onnx.load_from_string(decoder("grouped"))
    proto.graph.node[-1].output[0] = "rows"
    ending = f"g () => () {{ shape = Constant<value_ints=[1, -1, {VOCABULARY}]>() logits = Reshape(rows, shape) }}"
    proto.graph.node.extend(onnx.parser.parse_graph(ending).node)
    return proto


@pytest.mark.parametrize("form", ["concat", "grouped"])
def test_a_decoder_that_declares_one_token_gets_one_at_a_time(opened, form):
    proto = without_causal_mask() if form == "concat" else onnx.load_from_string(decoder(form))
    proto.graph.input[0].type.tensor_type.shape.dim[1].dim_value = 1
    assert_greedy(decoder(form), PROMPT, list(opened(proto).generate(PROMPT, 3)), 3)


@pytest.mark.parametrize("path", ["", "decoder_with_past_model.onnx"])
def test_so_does_optimums_decoder_with_a_past(opened, tmp_path, path):
    onnx.save(without_causal_mask(), tmp_path / "decoder_with_past_model.onnx")
    (tmp_path / "decoder_model.onnx").touch()
    assert_greedy(decoder("concat"), PROMPT, list(opened(tmp_path / path).generate(PROMPT, 3)), 3)


def test_a_decoder_for_a_batch_of_one_takes_a_batch_in_turns(opened):
    proto, prompts = with_a_batch_of_one(), [PROMPT, PROMPT[:2]]
    with pytest.raises(cudaep.UnsupportedError, match=r"shape \[1, 2, 300\] for 2 sequences"):
        opened(proto).generate_batch(prompts, 3)
    proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value = 1
    for prompt, tokens in zip(prompts, opened(proto).generate_batch(prompts, 3), strict=True):
        assert_greedy(decoder("grouped"), prompt, tokens, 3)


def cast(source, result, to):
    return onnx.helper.make_node("Cast", [source], [result], to=to)


@pytest.mark.parametrize("form", ["concat", "grouped"])
@pytest.mark.parametrize("inner", [onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16])
def test_a_cache_may_pass_through_casts_that_lose_nothing(opened, form, inner):
    bare = onnx.load_from_string(decoder(form, layers=1))
    caches = [info for info in bare.graph.input if info.name.startswith("old")]
    for info in caches:
        info.type.tensor_type.elem_type = inner
    for tensor in bare.graph.initializer:
        if tensor.data_type == onnx.TensorProto.FLOAT:
            array = onnx.numpy_helper.to_array(tensor).clip(-6e4).astype(onnx.helper.tensor_dtype_to_np_dtype(inner))
            tensor.CopyFrom(onnx.numpy_helper.from_array(array, tensor.name))
    expected = list(opened(bare.SerializeToString()).generate(PROMPT, 3, logprobs=True))
    for info in caches:
        bare.graph.node.append(cast(f"wide {info.name}", info.name, inner))
        info.name, info.type.tensor_type.elem_type = f"wide {info.name}", onnx.TensorProto.FLOAT
    for info in bare.graph.output[1:]:
        bare.graph.node.append(cast(info.name, f"wide {info.name}", onnx.TensorProto.FLOAT))
        info.name = f"wide {info.name}"
    assert list(opened(bare).generate(PROMPT, 3, logprobs=True)) == expected


def with_long_tables(form, switch):
    """As the onnxruntime-genai builder writes LongRoPE."""
    proto = onnx.load_from_string(decoder(form))
    for tensor in proto.graph.initializer[:]:
        if tensor.name in ("cos", "sin"):
            table, name = onnx.numpy_helper.to_array(tensor), tensor.name
            tensor.CopyFrom(onnx.numpy_helper.from_array(table[:switch], f"short_{name}"))
            proto.graph.initializer.append(
                onnx.numpy_helper.from_array(table[np.arange(len(table)) // 3], f"long_{name}")
            )
    choice = f"""g () => () {{
        switch = Constant<value_int={switch}>()
        past_it = Greater(wide_total, switch)
        cos, sin = If(past_it) <
            then_branch = long () => (a, b) {{ a = Identity(long_cos) b = Identity(long_sin) }},
            else_branch = short () => (c, d) {{ c = Identity(short_cos) d = Identity(short_sin) }}>
    }}"""
    proto.graph.node.extend(onnx.parser.parse_graph(choice).node)
    return proto.SerializeToString()


@pytest.mark.parametrize("form", ["grouped", "grouped, measured"])
def test_a_long_sequence_has_the_long_rotary_tables_in_all_its_keys(opened, monkeypatch, form):
    monkeypatch.setattr("cudaep.generation.stepper.CHUNK", 4)
    graph, whole = with_long_tables(form, 7), prompt_of(10)
    generator, prompts = opened(graph), [whole[:6], whole, whole[:3], whole[:7]]
    alone = [list(generator.generate(prompt, 4, logprobs=True)) for prompt in prompts]
    for prompt, found in zip(prompts * 2, alone + generator.generate_batch(prompts, 4, logprobs=True), strict=True):
        tokens = list(prompt)
        for token, logprob in found:
            [logits] = logits_for(graph, tokens, [token])
            assert logprob == pytest.approx(logits.max() - np.logaddexp.reduce(logits), abs=1e-3)
            tokens.append(token)
        assert len(found) == 4
    assert form != "grouped" or "one for each size of batch" in generator.explain()
