"""Generators choose the tokens that the model means, however they are asked."""

import itertools
import threading

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.generation import stepper
from tests.generation.decoders import CONTEXT, VOCABULARY, assert_greedy, decoder, feeds, logits_for, prompt_of
from tests.models import model

FORMS = ["grouped", "concat", "multi-head"]
SAMPLING = {"temperature": 1.5, "top_k": 40, "top_p": 0.95, "repetition_penalty": 1.2}


@pytest.fixture(scope="module", params=FORMS)
def graph(request):
    return decoder(request.param)


@pytest.fixture(scope="module")
def shared(graph):
    with cudaep.Generator(graph) as generator:
        yield generator


@pytest.fixture
def generator(shared):
    shared.forget()
    return shared


def test_limits_come_from_the_graph(generator):
    assert (generator.vocabulary, generator.context_length) == (VOCABULARY, CONTEXT)


@pytest.mark.parametrize("length", [1, 2, 21])
def test_greedy_tokens_are_onnx_runtimes(graph, generator, length):
    output = generator.generate(np.array([prompt_of(length)]), 10)
    assert output.finish_reason is None
    assert_greedy(graph, prompt_of(length), list(output), 10)
    assert output.finish_reason == "length"
    assert list(generator.generate(prompt_of(length), 0)) == []


def test_a_model_whose_cache_evicts_gives_the_tokens_of_its_window(opened):
    def with_attributes(**attributes):
        proto = onnx.load_from_string(decoder("grouped"))
        node = next(node for node in proto.graph.node if node.op_type == "GroupQueryAttention")
        node.attribute.extend(itertools.starmap(onnx.helper.make_attribute, attributes.items()))
        return proto.SerializeToString()

    generator = opened(with_attributes(local_window_size=4, sliding_window_cache=1))
    assert_greedy(with_attributes(local_window_size=4), prompt_of(7), list(generator.generate(prompt_of(7), 10)), 10)
    assert generator.metrics().replays


def test_a_model_that_asks_how_many_logits_to_keep(opened, graph):
    proto = onnx.load_from_string(graph)
    proto.graph.input.append(onnx.helper.make_tensor_value_info("num_logits_to_keep", onnx.TensorProto.INT64, []))
    proto.graph.node[-1].input[0] = "kept"
    cut = "n = Neg(num_logits_to_keep) first = Unsqueeze(n, front) kept = Slice(final, first, end, axis)"
    extra = model(f"() => (kept) {{ {cut} }}", front=[0], end=[2**63 - 1], axis=[1]).graph
    proto.graph.node.extend([*extra.node, proto.graph.node.pop()])
    proto.graph.initializer.extend(extra.initializer)
    assert_greedy(graph, prompt_of(7), list(opened(proto).generate(prompt_of(7), 4)), 4)


def test_stop_tokens_may_be_an_array(generator):
    tokens = list(generator.generate([1], 4))
    for stop in np.array(tokens[0]), np.array(tokens[:1]):
        assert list(generator.generate([1], 4, stop_tokens=stop)) == tokens[:1]


def test_greedy_tokens_are_those_of_a_session_in_a_loop(graph, generator):
    tokens, cached, cache = prompt_of(5), 0, {}
    with cudaep.Session(graph) as session:
        for _ in range(6):
            outputs = session.run(feeds(graph, tokens, cached) | cache)
            cached = len(tokens)
            tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
            cache = {name.replace("new", "old"): array for name, array in outputs.items()}
    assert list(generator.generate(tokens[:5], 6)) == tokens[5:]


def test_a_prompt_is_fed_in_chunks(graph, generator, monkeypatch):
    monkeypatch.setattr(stepper, "CHUNK", 10)
    before = generator.metrics().launches
    output = generator.generate(prompt_of(31), 4)
    next(output)
    assert generator.metrics().launches == before + 4
    assert_greedy(graph, prompt_of(31), output.tokens + list(output), 4)


def test_a_batch_of_unequal_prompts(graph, generator, monkeypatch):
    monkeypatch.setattr(stepper, "SLOTS", 4)
    stem = prompt_of(20)
    prompts = [stem, prompt_of(1), stem[:9], stem, prompt_of(3), [*stem, 1, 2]]
    for prompt, tokens in zip(prompts, generator.generate_batch(prompts, 7), strict=True):
        assert_greedy(graph, prompt, tokens, 7)
    assert generator.generate_batch([]) == []


def test_sequences_stop_apart_and_go_on_from_their_cache(graph, generator):
    prompts = [prompt_of(length) for length in (4, 9, 6)]
    whole = generator.generate_batch(prompts, 12)
    stops = {whole[0][0], whole[1][4]}
    expected = [tokens[: next((i + 1 for i, token in enumerate(tokens) if token in stops), 12)] for tokens in whole]
    assert generator.generate_batch(prompts, 12, stop_tokens=stops) == expected

    before = generator.metrics()
    longer = [prompt + tokens + [7] for prompt, tokens in zip(prompts, expected, strict=True)][::-1]
    for prompt, tokens in zip(longer, generator.generate_batch(longer, 3), strict=True):
        assert_greedy(graph, prompt, tokens, 3)
    assert generator.metrics().reused_tokens - before.reused_tokens == sum(len(prompt) - 2 for prompt in longer)


def test_log_probabilities_are_the_models_own(graph, generator):
    tokens, logprobs = zip(*generator.generate(prompt_of(5), 8, logprobs=True, seed=1, **SAMPLING), strict=True)
    logits = logits_for(graph, prompt_of(5), tokens)
    np.testing.assert_allclose(logprobs, logits[range(8), tokens] - np.log(np.exp(logits).sum(1)), atol=1e-3)


def test_the_penalty_covers_the_prompt_and_the_output(graph, generator):
    prompt = prompt_of(30)
    tokens = list(generator.generate(prompt, 25, repetition_penalty=3))
    for step, logits in enumerate(logits_for(graph, prompt, tokens)):
        seen = list(set(prompt + tokens[:step]))
        logits[seen] *= np.where(logits[seen] > 0, 1 / 3, 3)
        assert logits[tokens[step]] > logits.max() - 1e-3


def test_a_seed_repeats_its_draws_alone_and_in_a_batch(generator):
    alone = [list(generator.generate(prompt_of(5), 8, seed=seed, **SAMPLING)) for seed in (-1, 0, 1)]
    assert generator.generate_batch([prompt_of(5)] * 3, 8, seed=-1, **SAMPLING) == alone
    unseeded = [list(generator.generate(prompt_of(5), 12, temperature=9)) for _ in range(2)]
    assert len(set(map(tuple, alone + unseeded))) == 5


@pytest.mark.parametrize("extreme", [{"temperature": 1e-300}, {"top_p": 1e-300}, {"top_k": 1}], ids=str)
def test_extreme_settings_are_greedy(graph, generator, extreme):
    tokens = list(generator.generate(prompt_of(5), 4, **{"temperature": 1e4, "top_k": 10**20} | extreme))
    assert_greedy(graph, prompt_of(5), tokens, 4)


def test_outputs_can_be_dropped_and_interleaved(generator):
    settings = {"seed": 3, **SAMPLING}
    expected = [list(generator.generate(prompt_of(length), 6, **settings)) for length in (4, 8)]
    next(generator.generate(prompt_of(2)))
    first, second = (generator.generate(prompt_of(length), 6, **settings) for length in (4, 8))
    pieces = [list(itertools.islice(output, 3)) for output in (first, second, first, second)]
    assert [pieces[0] + pieces[2], pieces[1] + pieces[3]] == expected


def test_threads_take_turns(graph, generator):
    found = {}

    def work(length):
        found[length] = list(generator.generate(prompt_of(length), 4))

    threads = [threading.Thread(target=work, args=[length]) for length in (3, 5, 7)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for length in 3, 5, 7:
        assert_greedy(graph, prompt_of(length), found[length], 4)


@pytest.mark.parametrize(
    ("form", "head", "captures"),
    [("grouped, given lengths", 16, 1), ("grouped, measured", 16, 0), ("grouped", 528, 0)],
    ids=["lengths as inputs", "positions from the cache's shape", "a head that no kernel takes"],
)
def test_other_uses_of_grouped_attention(opened, form, head, captures):
    graph, prompts = decoder(form, head=head, layers=1), [prompt_of(4), [1]]
    generator = opened(graph)
    for prompt, tokens in zip(prompts, generator.generate_batch(prompts, 4), strict=True):
        assert_greedy(graph, prompt, tokens, 4)
    assert generator.metrics().captures == captures


def test_one_graph_serves_all_lengths_and_settings(opened):
    generator = opened(decoder("grouped"), capture="required")
    list(generator.generate(prompt_of(3), 20))
    list(generator.generate(prompt_of(9), 11, logprobs=True, **SAMPLING))
    metrics = generator.metrics()
    assert (metrics.captures, metrics.replays, metrics.launches, metrics.generated_tokens) == (1, 29, 2, 31)
    assert "1 captured" in generator.explain()


def test_steps_are_queued_ahead_of_the_caller(opened):
    generator = opened(decoder("grouped"))
    output = generator.generate(prompt_of(3), 20)
    assert len(list(itertools.islice(output, 5))) == 5
    assert generator.metrics().replays == 4 + 2


@pytest.mark.parametrize("options", [{"capture": "off"}, {"allocator": "plain"}, {"memory_limit": "64MiB"}], ids=str)
def test_options_change_no_bit(opened, options):
    def outputs(generator):
        return [list(generator.generate(prompt_of(n), 5, logprobs=True, seed=0, **SAMPLING)) for n in (2, 60)]

    assert outputs(opened(decoder("grouped"), **options)) == outputs(opened(decoder("grouped")))


def test_a_failed_capture_is_reported(opened, emulator):
    device = emulator()
    generator = opened(decoder("grouped"))
    device.fail("capture")
    assert_greedy(decoder("grouped"), [1], list(generator.generate([1], 4)), 4)
    assert generator.metrics().fallbacks == 3 and "Not captured: capture failed" in generator.explain()


@pytest.mark.parametrize(("most_kernels", "captures"), [(1, 1), (10**6, 4)])
def test_lengths_that_come_back_are_captured_up_to_a_limit(opened, monkeypatch, most_kernels, captures):
    monkeypatch.setattr("cudaep.generation.stepper.MOST_CAPTURED", most_kernels)
    graph = decoder("concat")
    generator = opened(graph)
    for first in range(1, 6):
        assert_greedy(graph, [first, 2], list(generator.generate([first, 2], 5)), 5)
    assert (generator.metrics().captures, generator.metrics().replays) == (captures, 3 * captures)


def test_a_growing_cache_says_that_it_is_not_captured(opened):
    generator = opened(decoder("concat"))
    list(generator.generate(prompt_of(3), 12))
    metrics = generator.metrics()
    assert (metrics.captures, metrics.launches, metrics.plans) == (0, 12, 2)
    assert "new shape on every step" in generator.explain()
    with pytest.raises(cudaep.CaptureError, match="new shape on every step"):
        opened(decoder("concat"), capture="required")


@pytest.mark.parametrize("form", FORMS)
def test_a_prompt_computes_only_the_last_tokens_logits(opened, form):
    generator = opened(decoder(form))
    next(generator.generate(prompt_of(50)))
    (head,) = (line for line in generator.explain().splitlines() if "'logits'" in line)
    assert "own product" in head and "other sizes" not in head
