"""Seeded inputs for a row, the same in every process, and the part of them that is checked."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx.helper import tensor_dtype_to_np_dtype

from benchmarks.rows import Row

Array = NDArray[Any]
Feed = dict[str, Array]

REQUESTS = 1000
CHECKED_REQUESTS = (0, 250, 500, 750, 999)
SHORTEST_REQUEST = 8


def _layout(value: onnx.ValueInfoProto, free: tuple[int, ...]) -> tuple[list[int], np.dtype[Any]]:
    kind = value.type.tensor_type
    shape = [dim.dim_value or free[axis] for axis, dim in enumerate(kind.shape.dim)]
    return shape, tensor_dtype_to_np_dtype(kind.elem_type)


def random_feed(row: Row, path: Path) -> Feed:
    rng = np.random.default_rng(0)
    feed: Feed = {}
    for value in onnx.load(path, load_external_data=False).graph.input:
        shape, dtype = _layout(value, row.shape)
        if value.name == "input_ids":
            feed[value.name] = rng.integers(1000, 20_000, shape)
        elif dtype == np.int64:
            feed[value.name] = np.full(shape, value.name == "attention_mask", np.int64)
        else:
            feed[value.name] = rng.standard_normal(shape, np.float32).astype(dtype)
    return feed


def blank_output(row: Row, path: Path) -> Feed:
    """An array of the output's shape and type, under the output's name."""
    (value,) = onnx.load(path, load_external_data=False).graph.output
    return {value.name: np.zeros(*_layout(value, row.shape))}


def padded(feed: Feed) -> list[Feed]:
    """For a text model, the feed again with every sequence padded at its end. Nothing for other models."""
    if "attention_mask" not in feed:
        return []
    batch, length = feed["attention_mask"].shape
    lengths = np.random.default_rng(0).integers(length // 4, length, (batch, 1))
    mask = (np.arange(length) < lengths).astype(np.int64)
    return [{name: array * mask for name, array in feed.items()}]


def requests(row: Row, path: Path) -> tuple[list[Feed], list[Feed]]:
    """A thousand requests of random shapes, and a second thousand of shapes that the first has not."""
    largest = random_feed(row, path)
    batch, length = row.shape
    rng = np.random.default_rng(0)
    first = [(b, s) for b, s in rng.integers((1, SHORTEST_REQUEST), (batch + 1, length + 1), (REQUESTS, 2)).tolist()]
    unseen = sorted(set(itertools.product(range(1, batch + 1), range(SHORTEST_REQUEST, length + 1))) - set(first))
    second = [unseen[index] for index in rng.permutation(len(unseen))[:REQUESTS]]
    both = [{name: array[:b, :s].copy() for name, array in largest.items()} for b, s in first + second]
    return both[:REQUESTS], both[REQUESTS:]


def checked_feeds(row: Row, path: Path) -> list[Feed]:
    """The feeds whose outputs an engine hands in, in order."""
    if row.kind == "requests":
        first, _ = requests(row, path)
        return [first[index] for index in CHECKED_REQUESTS] + padded(first[0])
    feed = random_feed(row, path)
    return [feed, *padded(feed)]


def ends(array: Array) -> Array:
    """The first and last two rows of a batch: few enough for a reference on the CPU."""
    return np.concatenate([array[:2], array[2:][-2:]])
