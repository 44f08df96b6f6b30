"""Bad input gets an error that names its cause, and the generator stays usable."""

import numpy as np
import pytest

import cudaep
from tests.generation.decoders import CONTEXT, assert_greedy, decoder, prompt_of
from tests.models import model

GRAPH = decoder("grouped")


@pytest.fixture(scope="module")
def generator():
    with cudaep.Generator(GRAPH) as generator:
        yield generator
        assert_greedy(GRAPH, [1, 2], list(generator.generate([1, 2], 3)), 3)


@pytest.mark.parametrize(
    ("prompt", "message"),
    [
        ([], "is empty"),
        (np.zeros((1, 0), np.int64), "is empty"),
        ([1, 300], "token id 300 at position 1, outside the model's vocabulary of 0 to 299"),
        ([-1], "token id -1"),
        ([1] * 97, "97 tokens, past the model's context of 96"),
        ([1.0], "list of token ids"),
        ([True], "list of token ids"),
        ([2**70], "list of token ids"),
        (b"text", "list of token ids"),
        (5, "list of token ids"),
        (None, "list of token ids"),
        ([[1], [2, 3]], "use generate_batch"),
        ("text", "needs a tokenizer.json"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_prompt_is_refused_at_the_call(generator, prompt, message):
    with pytest.raises(cudaep.InputError, match=message):
        generator.generate(prompt)


def test_a_batch_names_its_bad_prompt(generator):
    with pytest.raises(cudaep.InputError, match="prompt 1 is empty"):
        generator.generate_batch([[1], []])
    for prompts in "text", {"input_ids": [[1]]}:
        with pytest.raises(cudaep.InputError, match="use generate"):
            generator.generate_batch(prompts)


@pytest.mark.parametrize(
    ("name", "values"),
    [
        ("max_new_tokens", [-1, 2.5, None, True]),
        ("temperature", [-0.1, float("nan"), float("inf"), "hot"]),
        ("top_k", [-1, 0.5]),
        ("top_p", [0, 1.01, float("nan")]),
        ("repetition_penalty", [0, -1]),
        ("seed", [0.5, "1"]),
        ("stop_tokens", [[300], [-1], "end", [[1]]]),
        ("stop", ["", [3], ["end", ""]]),
        ("logprobs", [5]),
    ],
)
def test_a_bad_setting_is_refused_at_the_call(generator, name, values):
    for value in values:
        with pytest.raises(cudaep.OptionError, match=f"{name}=.* is not accepted: use"):
            generator.generate([1], **{name: value})


def test_a_misspelt_setting_is_named(generator):
    with pytest.raises(cudaep.OptionError, match="Did you mean 'temperature'"):
        generator.generate([1], temprature=1)


@pytest.mark.parametrize("form", ["grouped", "concat"])
def test_a_full_context_keeps_its_tokens(opened, form):
    graph, prompt = decoder(form), prompt_of(CONTEXT - 3)
    generator = opened(graph)
    output, delivered = generator.generate(prompt, 10), []
    with pytest.raises(cudaep.InputError, match="filled the model's context of 96") as caught:
        delivered.extend(output)
    assert delivered == output.tokens == caught.value.produced
    assert_greedy(graph, prompt, delivered, 4)
    assert list(generator.generate(prompt, 4)) == delivered

    prompts = [prompt_of(CONTEXT), prompt, [1]]
    with pytest.raises(cudaep.InputError, match="filled the model's context") as caught:
        generator.generate_batch(prompts, 8)
    for prompt, tokens, count in zip(prompts, caught.value.produced, (1, 4, 8), strict=True):
        assert_greedy(graph, prompt, tokens, count)


def test_the_context_can_be_lowered_but_not_raised(opened):
    with pytest.raises(cudaep.InputError, match="context of 8"):
        list(opened(GRAPH, context_length=8).generate([1]))
    with pytest.raises(cudaep.OptionError, match="from 2 to 96"):
        opened(GRAPH, context_length=97)


def test_logits_that_are_nan_end_the_output(generator, opened):
    tokens = list(generator.generate([1], 3))
    poisoned = opened(decoder("grouped", poisoned=tokens[-1]))
    output = poisoned.generate([1], 9)
    with pytest.raises(cudaep.InputError, match="logits after 4 tokens hold NaN"):
        list(output)
    assert output.tokens == tokens == list(poisoned.generate([1], 9, stop_tokens=tokens[-1:]))


def _tiny(inputs, body, outputs="logits, present"):
    tables = {"table": np.eye(8, dtype=np.float32), "few": np.zeros((3, 8), np.float32), "half": [2]}
    return model(f"({inputs}) => ({outputs}) {{ {body} }}", **{n: v for n, v in tables.items() if n in body})


_CACHE = "int64[b, n] ids, float[b, p, 8] past"
_EMBEDS = "logits = Gather(table, ids) present = Concat<axis=1>(past, logits)"


def test_a_limit_that_only_the_kernels_know_is_met_at_its_token(opened):
    body = """x = Gather(table, ids) slower = Div(position_ids, half) y = Gather(few, slower)
        logits = Add(x, y) present = Concat<axis=1>(past, logits)"""
    generator = opened(_tiny(f"{_CACHE}, int64[b, n] position_ids", body))
    with pytest.raises(cudaep.InputError, match=r"Gather.*index 3 is out of range") as caught:
        list(generator.generate([5]))
    assert caught.value.produced == [5] * 6 == list(generator.generate([5], 6))


@pytest.mark.parametrize(
    ("graph", "message"),
    [
        (_tiny("int64[b, n] ids", "logits = Gather(table, ids)", "logits"), "no key-value cache"),
        (_tiny(_CACHE, _EMBEDS, "present"), "no logits"),
        (_tiny(_CACHE, f"{_EMBEDS} hidden_states = Neg(logits)", "hidden_states, present"), "no logits"),
        (_tiny(f"{_CACHE}, float[b, n, 8] image", _EMBEDS), "input 'image' is not token ids"),
        (_tiny(f"{_CACHE}, int64[b, n] types", _EMBEDS), r"candidates are \['ids', 'types'\]"),
        (_tiny("int64[b, n] ids, float[b, p, d] past", _EMBEDS), "does not declare"),
        (_tiny("int64[1, 1] ids, float[1, 5, 8] past", _EMBEDS), "holds exactly 5 tokens"),
        (_tiny("int64[b, 7] ids, float[b, p, 8] past", _EMBEDS), r"fixed shape \['b', 7\]"),
        (_tiny(_CACHE, f"{_EMBEDS} best = Shape(logits)", "best, present"), "not one row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_model_that_is_no_decoder_is_refused(graph, message):
    with pytest.raises(cudaep.UnsupportedError, match=message):
        cudaep.Generator(graph)


def test_host_fallback_is_refused():
    with pytest.raises(cudaep.OptionError, match="no host_fallback"):
        cudaep.Generator(GRAPH, host_fallback=True)


def test_a_device_without_virtual_memory_is_refused(emulator):
    emulator(vmm=False)
    with pytest.raises(cudaep.UnsupportedError, match="virtual memory management"):
        cudaep.Generator(GRAPH)


def test_a_closed_generator_says_so(opened):
    generator = opened(GRAPH)
    output = generator.generate([1])
    next(output), next(output)
    generator.close()
    for use in (lambda: next(output), lambda: generator.generate([1]), generator.explain):
        with pytest.raises(cudaep.Error, match="closed"):
            use()
    assert generator.metrics().device_bytes == 0
