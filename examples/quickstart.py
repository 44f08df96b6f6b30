"""Rank sentences against a query with all-MiniLM-L6-v2, a 90 MB download from the Hugging Face hub."""

import numpy as np
from huggingface_hub import hf_hub_download
from tokenizers import Padding, Tokenizer

import cudaep

REPOSITORY = "Xenova/all-MiniLM-L6-v2"
QUERY = "How do I make my neural network run faster?"
SENTENCES = [
    "Knead the dough for ten minutes, then let it rise.",
    "A GPU speeds up deep learning inference.",
    "The cat slept all afternoon.",
    "Smaller models answer with less latency.",
    "She trains hard to win the marathon.",
]


def open_session(path: str) -> cudaep.Session:
    try:
        return cudaep.Session(path)
    except cudaep.DeviceError as error:
        print(f"No GPU can be used: {error}\nUsing the emulator, which runs the same kernels slowly on the CPU.\n")
        return cudaep.Session(path, device="emulator")


def tokenize(tokenizer_path: str, texts: list[str]) -> dict[str, np.ndarray]:
    """One batch, padded to its longest text."""
    encodings = Tokenizer.from_file(tokenizer_path).compile().encode_batch(texts, padding=Padding())
    return {
        "input_ids": np.array([each.ids for each in encodings], np.int64),
        "attention_mask": np.array([each.attention_mask for each in encodings], np.int64),
        "token_type_ids": np.array([each.type_ids for each in encodings], np.int64),
    }


def embed(session: cudaep.Session, batch: dict[str, np.ndarray]) -> np.ndarray:
    """For each text, the direction of the mean of its tokens' states."""
    states = session.run(batch)["last_hidden_state"]
    sums = (states * batch["attention_mask"][:, :, None]).sum(axis=1)
    return sums / np.linalg.norm(sums, axis=1, keepdims=True)


def main() -> None:
    batch = tokenize(hf_hub_download(REPOSITORY, "tokenizer.json"), [QUERY, *SENTENCES])
    with open_session(hf_hub_download(REPOSITORY, "onnx/model.onnx")) as session:
        session.warm_up(batch)  # compiles and captures, so that the next call is one graph launch
        query, *sentences = embed(session, batch)
        print(QUERY)
        for score, sentence in sorted(zip(np.dot(sentences, query), SENTENCES, strict=True), reverse=True):
            print(f"  {score:6.3f}  {sentence}")
        print("\nMetrics")
        for name, value in session.metrics().as_dict().items():
            print(f"  {name:20}{value:>12,}")


if __name__ == "__main__":
    main()
