"""Rank sentences against a query with all-MiniLM-L6-v2, a 90 MB download from the Hugging Face hub.

Then do it again in a third of the memory that the model takes, with the same bits for an answer.
"""

import os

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


def open_session(path: str) -> tuple[cudaep.Session, str | None]:
    """And the device to ask for, where that is not the default."""
    try:
        return cudaep.Session(path), None
    except cudaep.DeviceError as error:
        print(f"No GPU can be used: {error}\nUsing the emulator, which runs the same kernels slowly on the CPU.\n")
        return cudaep.Session(path, device="emulator"), "emulator"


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
    path = hf_hub_download(REPOSITORY, "onnx/model.onnx")
    session, device = open_session(path)
    with session:
        embeddings = embed(session, batch)
    print(QUERY)
    for score, sentence in sorted(zip(embeddings[1:] @ embeddings[0], SENTENCES, strict=True), reverse=True):
        print(f"  {score:6.3f}  {sentence}")

    limit = os.path.getsize(path) // 3
    with cudaep.Session(path, memory_limit=limit, device=device) as session:
        session.warm_up(batch)  # compiles and captures, so that the next call is one graph launch
        same = np.array_equal(embed(session, batch), embeddings)
        print(f"\nUnder a limit of {limit:,} bytes, the answer is {'the same, bit for bit' if same else 'DIFFERENT'}.")
        metrics = session.metrics()
    for name in "resident_bytes", "streamed_bytes", "mapped_bytes", "peak_device_bytes", "captures", "replays":
        print(f"  {name:20}{getattr(metrics, name):>12,}")


if __name__ == "__main__":
    main()
