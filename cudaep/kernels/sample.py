"""The kernels that choose the next token, and the records that they share with the host."""

import numpy as np

from cudaep.dtypes import DType, c_name
from cudaep.kernels import sources
from cudaep.plan.sizes import Dim
from cudaep.plan.steps import FAULT, Given, Kernel, Launch, Operand

RING = 8  # the results that are kept for each sequence: more than the steps that can be in flight

SEQUENCE = np.dtype([
    ("token", "i8"), ("length", "i8"), ("most_length", "i8"), ("seed", "u8"),
    ("sharpness", "f4"), ("top_p", "f4"), ("penalty", "f4"), ("top_k", "i4"), ("wants_logprob", "i4"), ("drawn", "u4"),
])  # fmt: skip
RESULT = np.dtype([("token", "i4"), ("logprob", "f4"), ("fault", "i8")])  # the token is -1 if logits are not finite

# Each of these has a row for each sequence.
SEQUENCES = Given("sequences")
SEEN = Given("seen tokens")  # a bit for each token that the repetition penalty applies to
SUMMARIES = Given("summaries of logits")
RESULTS = Given("results")  # in host memory

_SUMMARY_BYTES = 32
_SUMMARY_THREADS = 128
_MOST_TILES = 1024  # a thread of one block speaks for each


def seen_bytes(vocabulary: int) -> int:
    return -(-vocabulary // 8)


def _tiling(vocabulary: int) -> tuple[int, int]:
    """The logits for each lane of a warp, and the tiles that this makes."""
    per_lane = 8 * -(-vocabulary // (8 * 32 * _MOST_TILES))
    return per_lane, -(-vocabulary // (32 * per_lane))


def summary_bytes(vocabulary: int) -> int:
    return _tiling(vocabulary)[1] * _SUMMARY_BYTES


def sample(dtype: DType, vocabulary: int, rows: Dim, logits: Operand) -> list[Launch]:
    """`logits` is dense, and aligned to 16 bytes."""
    per_lane, tiles = _tiling(vocabulary)
    thread_bits = max((tiles - 1).bit_length(), 5)
    constants = {
        "LOGIT": c_name(dtype),
        "VOCABULARY": vocabulary,
        "ID_BITS": (tiles * 32 * per_lane).bit_length(),
        "PER_LANE": per_lane,
        "THREAD_BITS": thread_bits,
        "SUMMARY_THREADS": _SUMMARY_THREADS,
        "SEEN_BYTES": seen_bytes(vocabulary),
        "RING": RING,
    }
    source = "".join(f"#define {name} {value}\n" for name, value in constants.items()) + sources.read("sample.cu")
    shared = logits, SEQUENCES, SEEN, SUMMARIES
    blocks = rows * -(-tiles * 32 // _SUMMARY_THREADS)
    summarize, choose = Kernel("summarize", f"#define SUMMARIZE\n{source}"), Kernel("choose", source)
    return [
        Launch(summarize, blocks, _SUMMARY_THREADS, shared, label="sampling: summarize the logits"),
        Launch(choose, rows, 1 << thread_bits, (*shared, RESULTS, FAULT), label="sampling: choose the token"),
    ]
