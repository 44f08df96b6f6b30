"""Whisper and T5 choose the tokens that ONNX Runtime's CPU provider does. scripts/export-models makes them."""

import numpy as np
import pytest
from tokenizers import Tokenizer

import cudaep
from tests.generation.translators import Reference

pytestmark = pytest.mark.real

NEAR_TIE = 5e-3  # in logits
DECODERS = ["decoder_model_merged.onnx", "decoder_with_past_model.onnx"]


@pytest.mark.parametrize("decoder", DECODERS)
def test_t5_translates(real_models, decoder):
    folder, text = real_models / "t5-small", "translate English to German: Thank you."
    source = list(Tokenizer.from_file(str(folder / "tokenizer.json")).compile().encode(text).ids)
    with cudaep.Generator(folder / decoder) as generator:
        completion = generator.generate(text, 8)
        answer = "".join(completion)
    Reference(folder).assert_greedy(source, [0], completion.tokens, len(completion.tokens), NEAR_TIE)
    assert (answer, completion.finish_reason) == ("Vielen Dank.", "stop")


@pytest.mark.parametrize("decoder", DECODERS)
def test_whisper_picks_a_language_and_transcribes(real_models, decoder):
    folder = real_models / "whisper-tiny"
    features = np.random.default_rng(0).normal(0, 0.3, (80, 3000)).astype(np.float32)
    with cudaep.Generator(folder / decoder) as generator:
        tokens = list(generator.generate(features, 4, stop_tokens=()))
    reference, start, languages, transcribe, no_timestamps = Reference(folder), 50258, range(50259, 50358), 50359, 50363
    language = languages[reference.logits(features, [start])[0, languages].argmax()]
    reference.assert_greedy(features, [start, language, transcribe, no_timestamps], tokens, 4, NEAR_TIE)
