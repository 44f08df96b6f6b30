"""Seeded inputs for a row, the same in every process, and the part of them that is checked."""

import itertools
from collections.abc import Mapping, Sequence
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.models import MODELS
from benchmarks.rows import Row
from cudaep.graph.read import open_model

Array = NDArray[Any]
Feed = dict[str, Array]

REQUESTS = 1000
CHECKED_REQUESTS = (0, 250, 500, 750, 999)
SHORTEST_REQUEST = 8


@cache
def _inputs(path: Path) -> Sequence[Any]:
    with closing(open_model(path)) as opened:  # onnx.load would read the weights too
        return opened.model.inputs


def sizes(row: Row, path: Path) -> dict[str, int]:
    """The size of each free dimension, by its name."""
    fixed = MODELS[row.model].fixed
    names = (size for value in _inputs(path) for size in value.shape if isinstance(size, str) and size not in fixed)
    return {**fixed, **dict(zip(dict.fromkeys(names), row.shape, strict=True))}


def seeded_feed(path: Path, sizes: Mapping[str, int]) -> Feed:
    """Inputs of the kinds that these models take. A voice gets no noise, so that its answer can be checked."""
    rng = np.random.default_rng(0)
    feed: Feed = {}
    for value in _inputs(path):
        shape = [size if isinstance(size, int) else sizes[size] for size in value.shape]
        match value.name:
            case "input_ids":
                drawn = rng.integers(1000, 20_000, shape)
            case "input":
                drawn = rng.integers(3, 100, shape)
            case "input_lengths":
                drawn = np.full(shape, sizes["phonemes"])
            case "scales":
                drawn = np.array([0, 1, 0])
            case "timestep":
                drawn = np.full(shape, 10)
            case _ if value.dtype == np.int64:
                drawn = np.full(shape, "mask" in value.name)
            case _:
                drawn = rng.standard_normal(shape, np.float32)
        feed[value.name] = drawn.astype(value.dtype)
    return feed


def random_feed(row: Row, path: Path) -> Feed:
    return seeded_feed(path, sizes(row, path))


def blank_output(row: Row, path: Path) -> Feed:
    """For a model of one output, whose free dimensions are those of its inputs: an array for it, under its name."""
    with closing(open_model(path)) as opened:
        (value,) = opened.model.outputs
    shape = [size if isinstance(size, int) else row.shape[axis] for axis, size in enumerate(value.shape)]
    return {value.name: np.zeros(shape, value.dtype)}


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
