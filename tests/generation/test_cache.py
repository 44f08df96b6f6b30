"""The KV cache commits what it uses, holds a common prefix once, and gives all of it back."""

import itertools
import os
import random

import pytest

import cudaep
import cudaep.device
from cudaep.memory.governor import Tier, governor_for
from tests.generation.decoders import assert_greedy, decoder, prompt_of

ON_GPU = os.environ["CUDAEP_DEVICE"] != "emulator"
# Either way a page holds 28.4 tokens, so that rows straddle pages. The emulator is slow, and gets small ones.
PAGE, HEADS, HEAD = (2 << 20, 24, 128) if ON_GPU else (32 << 10, 3, 16)
TOKEN_BYTES = 3 * 2 * HEADS * HEAD * 4

emulated = pytest.mark.skipif(ON_GPU, reason="it counts, fails or shuffles the emulator's calls")


@pytest.fixture(autouse=True)
def small_pages(monkeypatch, emulator):
    if not ON_GPU:
        cudaep.device.open_device("emulator")  # the shared one must not be made with these pages
        monkeypatch.setattr("cudaep.device.emulator.memory.GRANULE", PAGE)
        monkeypatch.setattr("cudaep.device.emulator.device.GRANULE", PAGE)
        emulator()


def wide(form="grouped"):
    return decoder(form, head=HEAD, kv=HEADS, layers=3)


@emulated
def test_growth_maps_pages_and_nothing_else(opened, emulator):
    device = emulator()
    generator = opened(wide())
    output = generator.generate(prompt_of(24), 36)
    for length, _ in zip(itertools.count(24), output):
        metrics = generator.metrics()
        assert metrics.kv_used_bytes == length * TOKEN_BYTES <= metrics.kv_bytes < (length + 2) * TOKEN_BYTES + PAGE
    assert_greedy(wide(), prompt_of(24), output.tokens, 36)
    assert (metrics.kv_bytes, metrics.captures, metrics.invalidations) == (3 * PAGE, 1, 0)
    assert device.calls["copy"] == device.calls["unmap"] == 0


@pytest.mark.parametrize("form", ["grouped", "concat"])
def test_a_common_prefix_is_computed_and_held_once(opened, form):
    generator = opened(wide(form))
    prompts = [prompt_of(60) + [index] * index for index in range(1, 5)]
    for prompt, tokens in zip(prompts, generator.generate_batch(prompts, 3), strict=True):
        assert_greedy(wide(form), prompt, tokens, 3)
    metrics = generator.metrics()
    assert (metrics.kv_bytes, metrics.reused_tokens) == ((2 + 4) * PAGE, 3 * 60)
    assert metrics.kv_used_bytes == sum(len(prompt) + 2 for prompt in prompts) * TOKEN_BYTES - 3 * 2 * PAGE


def test_rewinding_into_a_shared_page_leaves_the_others_alone(opened):
    generator, stem = opened(wide()), prompt_of(60)
    generator.generate_batch([[*stem, 1], [*stem, 2]], 1)
    before = generator.metrics().reused_tokens
    prompts = [[*stem[:40], 5, 5, 5], [*stem, 2, 3]]
    for prompt, tokens in zip(prompts, generator.generate_batch(prompts, 3), strict=True):
        assert_greedy(wide(), prompt, tokens, 3)
    metrics = generator.metrics()
    assert (metrics.kv_bytes, metrics.reused_tokens - before) == (4 * PAGE, 40 + 61)


def test_a_sequence_that_has_stopped_does_not_grow(opened):
    generator, prompts = opened(wide()), [prompt_of(20), prompt_of(1)]
    (stop,) = generator.generate(prompts[0], 1)
    assert list(map(len, generator.generate_batch(prompts, 14, stop_tokens=[stop]))) == [1, 14]
    assert generator.metrics().kv_bytes == 2 * PAGE


@emulated
@pytest.mark.parametrize("seed", range(3))
def test_calls_of_any_kind_may_follow_each_other(opened, emulator, seed):
    device, chance, graph = emulator(seed=seed), random.Random(seed), wide()
    generator, texts = opened(graph), [prompt_of(64)]
    for _ in range(5):
        stems = chance.choices(texts, k=chance.randint(1, 4))
        prompts = [stem[: chance.randint(25, 70)] + prompt_of(chance.randint(0, 2), seed) for stem in stems]
        outputs = generator.generate_batch(prompts, 2)
        for prompt, tokens in zip(prompts, outputs, strict=True):
            assert_greedy(graph, prompt, tokens, 2)
        texts = [prompt + tokens for prompt, tokens in zip(prompts, outputs, strict=True)]
        metrics = generator.metrics()
        assert (
            metrics.kv_used_bytes <= metrics.kv_bytes <= metrics.kv_used_bytes + len(prompts) * (PAGE + 2 * TOKEN_BYTES)
        )
    generator.forget()
    assert generator.metrics().kv_bytes == 0
    next(generator.generate(prompt_of(3)))
    generator.close()
    assert governor_for(device).held(Tier.DEVICE) == 0 and len(set(device.memory_info())) == 1


def test_a_cache_that_cannot_grow_keeps_its_tokens(opened):
    probe = opened(wide(), memory_limit="1GiB")
    list(probe.generate(prompt_of(24), 2))
    generator = opened(wide(), memory_limit=probe.metrics().device_bytes, paging=False)
    output = generator.generate(prompt_of(24), 30)
    with pytest.raises(cudaep.OutOfMemoryError, match=r"past 29 tokens.*KV cache.*Raise memory_limit") as caught:
        list(output)
    assert caught.value.produced == output.tokens
    assert_greedy(wide(), prompt_of(24), output.tokens, 5)

    assert list(generator.generate(prompt_of(24), 30, stop_tokens=output.tokens[-1:]))[-1] == output.tokens[-1]
    with pytest.raises(cudaep.OutOfMemoryError, match="KV cache"):
        generator.generate_batch([[1], [2]])
    assert_greedy(wide(), [3], list(generator.generate([3], 3)), 3)


@emulated
@pytest.mark.parametrize("call", ["map_page", "copy", "upload", "program_launch", "graph_launch", "event_wait"])
def test_a_failure_of_the_device_spoils_no_later_call(opened, emulator, call):
    device, graph = emulator(), wide()
    generator, prompts = opened(graph), [prompt_of(9), prompt_of(9)[:5], prompt_of(9)[:7]]
    device.fail(call, 2, cudaep.DeviceError("lost"))
    with pytest.raises(cudaep.DeviceError, match="lost"):
        generator.generate_batch(prompts, 5)
    for prompt, tokens in zip(prompts, generator.generate_batch(prompts, 5), strict=True):
        assert_greedy(graph, prompt, tokens, 5)
    generator.close()
    assert len(set(device.memory_info())) == 1


def long():
    return decoder("grouped", head=128, kv=4, layers=6, context=8192)


@pytest.mark.gpu
def test_growing_to_8000_tokens_never_recaptures(opened):
    generator = opened(long())
    output = generator.generate([1], 7999)
    while len(list(itertools.islice(output, 500))):
        metrics = generator.metrics()
        assert metrics.kv_used_bytes <= metrics.kv_bytes <= metrics.kv_used_bytes + 2 * PAGE
    assert (metrics.captures, metrics.invalidations, metrics.replays) == (1, 0, 7998)
    assert_greedy(long(), [1], output.tokens, 7999)


@pytest.mark.gpu
def test_eight_sequences_hold_a_prefix_of_4000_tokens_once(opened):
    generator = opened(long())
    prompts = [[*prompt_of(4000), index] for index in range(8)]
    outputs = generator.generate_batch(prompts, 4)
    assert generator.metrics().kv_bytes == (4000 * 6 * 2 * 4 * 128 * 4 // PAGE + 8) * PAGE
    for index in 0, 7:
        assert_greedy(long(), prompts[index], outputs[index], 4)
