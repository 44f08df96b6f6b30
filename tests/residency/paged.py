"""Small models with many weights, and policies that make them page."""

import itertools
import re

import numpy as np
import pytest

import cudaep
from cudaep.residency.placement import Place, Placement
from tests.models import draw, model

MIB = 1 << 20


def layers(widths=(32, 64, 16, 96, 32, 32, 48), dtype=np.float32):
    """An embedding, then layers with a bias and an activation."""
    body, weights = "h0 = Gather(table, ids)", {"table": draw(500, widths[0], dtype=dtype)}
    for i, (depth, features) in enumerate(itertools.pairwise(widths)):
        body += f" p{i} = MatMul(h{i}, w{i}) q{i} = Add(p{i}, b{i}) h{i + 1} = Tanh(q{i})"
        weights[f"w{i}"] = (draw(depth, features, seed=i) / depth**0.5).astype(dtype)
        weights[f"b{i}"] = draw(features, dtype=dtype, seed=i)
    return model(f"(int64[N] ids) => (y) {{ {body} y = Identity(h{len(widths) - 1}) }}", **weights)


def ids(count, seed=0):
    return {"ids": np.random.default_rng(seed).integers(0, 500, count)}


def resident(graph, *feeds):
    with cudaep.Session(graph) as session:
        return [session.run(feed)["y"] for feed in feeds]


def everywhere(place, ring_bytes=0):
    return lambda demand: Placement(dict.fromkeys(demand.uses, place), ring_bytes)


def at_random(seed, places=(Place.KEEP, Place.STREAM, Place.STREAM)):
    def policy(demand):
        rng = np.random.default_rng(seed)
        chosen = {weight: places[rng.integers(len(places))] for weight in demand.uses}
        return Placement(chosen, int(rng.integers(0, 60_000)))

    return policy


def named_limit(error):
    return int(re.search(r"smallest limit that works is ([\d,]+) bytes", str(error))[1].replace(",", ""))


def least_limit(graph, opener=cudaep.Session, **options):
    with pytest.raises(cudaep.OutOfMemoryError) as refusal:
        opener(graph, memory_limit=1, **options)
    return named_limit(refusal.value)
