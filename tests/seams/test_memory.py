"""Limits, paging and device arrays, across seams."""

import re

import numpy as np
import pytest

import cudaep
from tests.models import draw, model

LAYERS = 6
WEIGHTS = {f"w{i}": draw(512, 512, seed=i) / 16 for i in range(LAYERS)}


def layered():
    """Each pair of layers drops the rows whose first feature is negative."""
    lines = []
    for i in range(0, LAYERS, 2):
        lines.append(f"""a{i} = MatMul(x{i}, w{i}) b{i} = MatMul(a{i}, w{i + 1})
            f{i} = Gather<axis=1>(b{i}, first) k{i} = Greater(f{i}, least) x{i + 2} = Compress<axis=0>(b{i}, k{i})""")
    text = f"(float[N, 512] x0) => (x{LAYERS}) {{ {' '.join(lines)} }}"
    return model(text, first=0, least=np.float32(-1), **WEIGHTS)


def test_paging_changes_no_bit_and_keeps_the_limit():
    x, limit = draw(6, 512), 4 << 20
    with cudaep.Session(layered(), weight_compression="off") as session:
        assert session.metrics().resident_bytes >= LAYERS << 20
        (expected,) = session.run({"x0": x}).values()
    assert 0 < len(expected) < len(x)
    with cudaep.Session(layered(), memory_limit=limit, allocator="plain", weight_compression="off") as session:
        for _ in range(4):
            np.testing.assert_array_equal(session.run({"x0": x})[f"x{LAYERS}"], expected)
        metrics = session.metrics()
    assert metrics.peak_device_bytes <= limit and metrics.streamed_bytes and metrics.replays


def test_what_crosses_a_seam_counts_against_the_limit():
    text = """(float[1] x, int64 n) => (y) {
        y = Loop(n, "") <body = b (i, c) => (c, float[] out) { out = Expand(x, size) }>
    }"""
    with cudaep.Session(model(text, size=[1 << 16]), memory_limit=4 << 20, allocator="plain") as session:
        with pytest.raises(cudaep.OutOfMemoryError, match=re.compile("limit")):
            session.run({"x": np.float32([1]), "n": 100})
        assert session.run({"x": np.float32([2]), "n": 3})["y"].sum() == 6 << 16
        assert session.metrics().peak_device_bytes <= 4 << 20


@pytest.mark.parametrize("size", [7, 1 << 20])
def test_device_arrays_go_in_and_come_out(size):
    text = "(float[N] x) => (y, twice) { twice = Add(x, x) keep = Greater(twice, x) y = Compress(twice, keep) }"
    x = draw(size)
    on_device = cudaep.DeviceArray.from_numpy(x)
    with cudaep.Session(model(text)) as session:
        kept = [session.run({"x": on_device}) for _ in range(2)]
        session.run({"x": on_device}, out={"twice": on_device})
        with pytest.raises(cudaep.InputError, match=r"out\['y'\] is"):
            session.run({"x": x}, out={"y": on_device})
    for got in kept:
        np.testing.assert_array_equal(got["y"].numpy(), 2 * x[x > 0])
    np.testing.assert_array_equal(on_device.numpy(), 2 * x)
