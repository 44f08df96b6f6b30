"""A long life holds no more than a short one, and gives the same bits throughout."""

import gc
import itertools
import os
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.kernels.compilers import compilers
from cudaep.memory.governor import Tier, governor_for
from tests.reliability.processes import GRAPH, digest, python
from tests.residency.paged import at_random, ids, resident
from tests.runtime.cases import host, on_device


def test_another_process_gets_the_same_bits_without_graphs():
    assert python("\n  print(digest(capture='off'))") == [digest()]


def holdings(device):
    """Without the idle results, whose number swings within its bound."""
    gc.collect()
    compilers.wait()
    governor_for(device).empty_caches(Tier.DEVICE)
    used = device.used_bytes()  # first, since NVML opens files when it starts
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return {
        "device": governor_for(device).held(Tier.DEVICE),
        "pinned": governor_for(device).held(Tier.PINNED),
        "threads": int(status["Threads"]),
        "descriptors": len(os.listdir("/proc/self/fd")),
        "by the driver's count": used,
        "resident": int(status["VmRSS"].split()[0]) << 10,
    }


@pytest.mark.parametrize(
    ("calls", "cycles"), [(100, 5), pytest.param(100_000, 200, marks=[pytest.mark.gpu, pytest.mark.real])]
)
def test_a_long_life_holds_no_more_than_a_short_one(device, tmp_path, calls, cycles):
    path, device = tmp_path / "model.onnx", open_device(device)
    path.write_bytes(GRAPH.SerializeToString())
    # On a GPU these are more shapes than a session keeps graphs for, and the later outputs are lent pinned memory.
    feeds = [ids(1 + shape**2 // 30 + shape) for shape in range(min(calls // 12, 300))]
    expected = resident(path, *feeds)

    def call(session, shape, way, stream):
        feed = {"ids": on_device(feeds[shape]["ids"])} if way else feeds[shape]
        out = {"y": cudaep.DeviceArray.empty(expected[shape].shape, np.float32)} if way == 2 else None
        y = session.run(feed, out=out, stream=stream.handle if way == 3 else None)["y"]
        assert np.array_equal(host(y), expected[shape])

    def live(calls, cycles):
        for cycle in range(cycles):
            with cudaep.Session(path, placement=at_random(1) if cycle % 2 else None) as session:
                call(session, 0, 0, None)
        rng = np.random.default_rng(calls)
        with (
            closing(device.stream()) as stream,
            cudaep.Session(path) as kept,
            cudaep.Session(path, placement=at_random(1)) as paged,
        ):
            # So that the pools, and the driver's own for graphs, have met every size.
            for shape, way, session in itertools.product(range(len(feeds)), (0, 0, 1, 2, 3), (kept, paged)):
                call(session, shape, way, stream)
            for shape, draw in zip(rng.zipf(1.3, calls) % len(feeds), rng.integers(0, 32, calls), strict=True):
                call(kept if draw % 8 else paged, shape, draw // 2 if draw < 8 else 0, stream)
        return holdings(device)

    before, after = live(calls // 10, max(cycles // 10, 2)), live(calls, cycles)
    slack = {"pinned": 1 << 20, "by the driver's count": 8 << 20, "resident": 16 << 20}
    print(before, after)
    assert [name for name in after if after[name] - before[name] > slack.get(name, 0)] == []
