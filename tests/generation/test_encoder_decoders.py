import pickle
import re

import numpy as np
import pytest

import cudaep
from tests.generation.translators import FEATURES, START, VOCABULARY, Reference, export

MERGED = ("decoder_model_merged",)


def text(length, seed=0):
    return np.random.default_rng([length, seed]).integers(0, VOCABULARY, length).tolist()


def frames(length):
    return np.random.default_rng(length).standard_normal((length, FEATURES), np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return export(tmp_path_factory.mktemp("translator"))


@pytest.fixture(scope="module")
def reference(folder):
    return Reference(folder)


@pytest.fixture(scope="module")
def generator(folder):
    with cudaep.Generator(folder) as generator:
        yield generator


def test_each_source_is_encoded_once_and_a_new_length_costs_no_plan(generator, reference):
    list(generator.generate(text(5), 3))
    before, answers = generator.metrics(), set()
    for source in text(9), text(9, 1), text(1), text(40):
        tokens = list(generator.generate(source, 6))
        reference.assert_greedy(source, [START], tokens, 6)
        answers.add(tuple(tokens))
    after = generator.metrics()
    assert len(answers) == 4
    assert (after.launches - before.launches, after.plans - before.plans, after.reused_tokens) == (4 * (1 + 6), 0, 0)


def test_captured_steps_follow_each_source_and_slot(opened, folder, reference):
    generator = opened(folder)
    for seed in range(4):
        sources = [text(length, seed) for length in ((8, 13) if seed < 3 else (8, 8))]
        for source, tokens in zip(sources, generator.generate_batch(sources, 4), strict=True):
            reference.assert_greedy(source, [START], tokens, 4)
    assert (generator.metrics().captures, generator.metrics().replays) == (6, 9)


@pytest.mark.parametrize("path", ["", "onnx/encoder_model.onnx", "onnx/decoder_model_merged.onnx"])
def test_a_merged_export_as_the_hub_has_it(tmp_path, opened, reference, path):
    export(tmp_path / "onnx", parts=MERGED)
    reference.assert_greedy(text(7), [START], list(opened(tmp_path / path).generate(text(7), 5)), 5)


def test_a_file_goes_with_those_of_its_variant(tmp_path, opened, reference):
    export(tmp_path, features=True)
    export(tmp_path, parts=MERGED, variant="_other")
    tokens = list(opened(tmp_path / "decoder_model_merged_other.onnx").generate(text(7), 5))
    reference.assert_greedy(text(7), [START], tokens, 5)


def test_graphs_given_as_bytes_need_a_decoder_prompt_and_can_be_pickled(tmp_path, opened, reference):
    export(tmp_path, parts=MERGED)
    decoder, encoder = ((tmp_path / f"{name}.onnx").read_bytes() for name in (*MERGED, "encoder_model"))
    with pickle.loads(pickle.dumps(opened(decoder, encoder=encoder))) as copy:
        with pytest.raises(cudaep.InputError, match="Pass the decoder's first tokens as decoder_prompt"):
            copy.generate(text(7))
        reference.assert_greedy(text(7), [4, 5, 6], list(copy.generate(text(7), 5, decoder_prompt=[4, 5, 6])), 5)


def test_a_batch_of_unequal_sources_and_the_memory_that_it_holds(generator, reference):
    sources = [text(3), text(17), text(8)]
    for source, tokens in zip(sources, generator.generate_batch(sources, 5), strict=True):
        reference.assert_greedy(source, [START], tokens, 5)
    held = generator.metrics().kv_bytes
    list(generator.generate(text(3), 2))
    assert generator.metrics().kv_bytes == held // 3
    generator.forget()
    assert generator.metrics().kv_bytes == generator.metrics().kv_used_bytes == 0


def test_interleaved_iterators_keep_their_own_sources(generator, reference):
    sources = text(6), text(11)
    pairs = list(zip(*(generator.generate(source, 4) for source in sources), strict=True))
    for source, tokens in zip(sources, zip(*pairs, strict=True), strict=True):
        reference.assert_greedy(source, [START], list(tokens), 4)


def test_the_penalty_counts_the_prompt_and_nothing_drawn_within_it(generator, reference):
    prompt, source = text(6, 2), text(5)
    tokens = list(generator.generate(source, 8, decoder_prompt=prompt, repetition_penalty=50))
    for count, (token, logits) in enumerate(zip(tokens, reference.logits(source, prompt + tokens)[5:], strict=False)):
        seen = list({*prompt, *tokens[:count]})
        logits[seen] = np.where(logits[seen] > 0, logits[seen] / 50, logits[seen] * 50)
        assert token == logits.argmax()


def test_features_and_a_language_that_the_model_picks(tmp_path, opened):
    languages = {f"<|{id}|>": id for id in range(100, 140)}
    export(tmp_path, True, lang_to_id=languages, task_to_id={"transcribe": 7}, no_timestamps_token_id=8)
    generator, reference, picked = opened(tmp_path), Reference(tmp_path), set()
    for source in map(frames, (3, 10, 21, 6)):
        given = source.astype(np.float64)[None]
        completion = generator.generate(given, 4)
        given[:] = 0
        picked.add(language := 100 + int(reference.logits(source, [START])[0, 100:140].argmax()))
        reference.assert_greedy(source, [START, language, 7, 8], list(completion), 4)
    assert len(picked) > 1
    for bad, message in (
        (frames(4).T, r"has the shape \[12, 4\]"),
        (frames(0), r"has the shape \[0, 12\]"),
        (np.stack([frames(4)] * 2), "use generate_batch"),
        ("speech.wav", "must be a NumPy array of floats"),
        (frames(16385), "past the limit of 16,384"),
    ):
        with pytest.raises(cudaep.InputError, match=message):
            list(generator.generate(bad))
    assert len(list(generator.generate(frames(3), 2))) == 2


def test_what_is_missing_is_named(tmp_path, folder, generator):
    with pytest.raises(cudaep.InputError, match="outside the model's vocabulary"):
        generator.generate([VOCABULARY])
    with pytest.raises(cudaep.ModelError, match="no decoder with a cache"):
        cudaep.Generator(export(tmp_path / "a", parts=["decoder_model"]))
    with pytest.raises(cudaep.ModelError, match=r"decoder_model\.onnx beside"):
        cudaep.Generator(export(tmp_path / "b", parts=["decoder_with_past_model"]))
    with pytest.raises(cudaep.UnsupportedError, match=r"needs its encoder_model\.onnx"):
        cudaep.Generator((folder / "decoder_with_past_model.onnx").read_bytes())


def test_sleep_keeps_the_cross_attention_cache(generator, reference):
    completion = generator.generate(text(9), 8)
    next(completion)
    generator.sleep()
    generator.wake()
    list(completion)
    reference.assert_greedy(text(9), [START], completion.tokens, 8)


def test_the_limit_that_a_refusal_names_is_enough(folder, opened, reference):
    with pytest.raises(cudaep.OutOfMemoryError) as refusal:
        cudaep.Generator(folder, memory_limit=1000)
    limit = int(re.search(r"([\d,]+) bytes\. Raise", str(refusal.value))[1].replace(",", ""))
    reference.assert_greedy(text(9), [START], list(opened(folder, memory_limit=limit).generate(text(9), 4)), 4)
