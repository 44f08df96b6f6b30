"""Real decoders choose the tokens that ONNX Runtime's CPU provider does. scripts/export-models makes them."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from tokenizers import Tokenizer

import cudaep

pytestmark = pytest.mark.real

PROMPTS = ("The capital of France is", "def add(a, b):\n    return", "Once upon a time, in a small village by the sea,")
NEW_TOKENS = 4  # the emulator takes over ten seconds for each
NEAR_TIE = 5e-3  # in logits


class Decoder:
    """A model's folder, and ONNX Runtime's opinion of what follows a text."""

    def __init__(self, folder):
        self.folder = folder
        self.tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
        model = onnx.load(folder / "model.onnx")
        for node in model.graph.node:
            for attribute in node.attribute:
                if attribute.name == "accuracy_level":
                    attribute.i = 0  # at 4 it quantizes the activations, and its tokens drift
        self.reference = ort.InferenceSession(model.SerializeToString(), providers=["CPUExecutionProvider"])
        shapes = {each.name: each.shape for each in self.reference.get_inputs()}
        self.has_positions = "position_ids" in shapes
        self.empty_cache = {
            name: np.zeros((1, shape[1], 0, 64), np.float32) for name, shape in shapes.items() if "past" in name
        }

    def encode(self, text):
        return list(map(int, self.tokenizer.encode(text).ids))

    def feed(self, tokens, cached, cache):
        feed = {"input_ids": np.array([tokens[cached:]]), "attention_mask": np.ones((1, len(tokens)), np.int64)}
        if self.has_positions:
            feed["position_ids"] = np.arange(cached, len(tokens))[None]
        return feed | cache

    def assert_greedy(self, prompt, tokens):
        """Each token is judged after the ones that were chosen, so that a near tie spoils nothing behind it."""
        assert len(tokens) == NEW_TOKENS
        (logits,) = self.reference.run(["logits"], self.feed(prompt + tokens[:-1], 0, self.empty_cache))
        logits = logits[0, -len(tokens) :]
        shortfall = logits.max(1) - logits[range(len(tokens)), tokens]
        assert shortfall.max() <= NEAR_TIE, f"chose {tokens} for {logits.argmax(1)}, short by {shortfall}"


@pytest.fixture(scope="module", params=["smollm2-fp32", "smollm2-int4", "gpt2"])
def decoder(request, real_models):
    return Decoder(real_models / request.param)


@pytest.fixture(scope="module")
def session(decoder):
    with cudaep.Session(decoder.folder) as session:
        yield session


@pytest.fixture(scope="module")
def generator(decoder):
    with cudaep.Generator(decoder.folder) as generator:
        yield generator


@pytest.mark.parametrize("text", PROMPTS, ids=["fact", "code", "story"])
def test_run_in_a_loop(decoder, session, text):
    prompt = decoder.encode(text)
    tokens, cached, cache = [], 0, decoder.empty_cache
    for _ in range(NEW_TOKENS):
        outputs = session.run(decoder.feed(prompt + tokens, cached, cache))
        cached = len(prompt + tokens)
        tokens.append(int(outputs.pop("logits")[0, -1].argmax()))
        cache = {name.replace("present", "past_key_values"): array for name, array in outputs.items()}
    decoder.assert_greedy(prompt, tokens)


@pytest.mark.parametrize("text", PROMPTS, ids=["fact", "code", "story"])
def test_generate(decoder, generator, text):
    prompt = decoder.encode(text)
    decoder.assert_greedy(prompt, list(generator.generate(prompt, NEW_TOKENS, stop_tokens=())))


def test_a_batch_of_unequal_prompts(decoder, generator):
    prompts = [decoder.encode(text) for text in PROMPTS]
    for prompt, tokens in zip(prompts, generator.generate_batch(prompts, NEW_TOKENS, stop_tokens=()), strict=True):
        decoder.assert_greedy(prompt, tokens)


@pytest.mark.parametrize("decoder", ["smollm2-fp32", "smollm2-int4"], indirect=True)
def test_a_chat_of_two_turns(decoder, generator):
    messages = [{"role": "system", "content": "Be brief."}]
    for question in "Who wrote Hamlet?", "When?":
        messages.append({"role": "user", "content": question})
        turns = "".join(f"<|im_start|>{each['role']}\n{each['content']}<|im_end|>\n" for each in messages)

        reply = generator.chat(messages, NEW_TOKENS, stop_tokens=())
        messages.append({"role": "assistant", "content": "".join(reply)})

        decoder.assert_greedy(decoder.encode(f"{turns}<|im_start|>assistant\n"), list(reply.tokens))
        assert messages[-1]["content"] == decoder.tokenizer.decode(list(reply.tokens))
