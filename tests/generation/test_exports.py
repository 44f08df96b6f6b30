"""Exports whose nodes hold for fewer shapes than a generator would feed them."""

import onnx
import pytest

import cudaep
from tests.generation.decoders import VOCABULARY, assert_greedy, decoder, prompt_of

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
