"""Calls settle into shortcuts that hold addresses. Whatever happens in between, each follows its own arrays."""

import numpy as np
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.device.dlpack import view
from cudaep.runtime import device_calls
from tests.models import draw, model
from tests.residency.paged import MIB

WIDTH = 64
TABLE, BIAS = np.round(8 * draw(50, WIDTH)), np.round(8 * draw(WIDTH))
GRAPH = model(
    "(float[N, 64] x, int64[N] i) => (y, z) { e = Gather(t, i) a = Add(x, e) y = CumSum(a, one) z = Add(x, b) }",
    t=TABLE, b=BIAS, one=1,
)  # fmt: skip


class Arrays:
    """Of one call. Foreign ones are as PyTorch's: they name the stream that orders them."""

    def __init__(self, rng, device):
        self.rows, self._rng = rng.choice([1, 3, 70]), rng
        self.own = {name: cudaep.DeviceArray.empty((self.rows, WIDTH), np.float32) for name in "xyz"}
        self.own["i"] = cudaep.DeviceArray.empty((self.rows,), np.int64)
        self.given, self.wanted = dict(self.own), [None, ["y"], ["z", "y"]][rng.integers(3)]
        if rng.random() < 0.5:
            self.given = {n: view(a, a.address, a.shape, a.dtype, device.dlpack_device) for n, a in self.own.items()}

    def rebind(self):
        """The outputs change places, or one is written over an input."""
        first, second = self._rng.choice(["x", "y", "z"], 2, replace=False)
        overwrites = first == "x" and len(set(map(id, self.own.values()))) == 4
        for arrays in self.own, self.given:
            if overwrites:
                arrays[second] = arrays["x"]
            elif "x" not in (first, second):
                arrays[first], arrays[second] = arrays[second], arrays[first]

    def check(self, session, **options):
        x, i = np.float32(self._rng.integers(0, 99, (self.rows, WIDTH))), self._rng.integers(0, 50, self.rows)
        self.own["x"].write(x)
        self.own["i"].write(i)
        out = {name: self.given[name] for name in self.wanted or "yz"}
        session.run({name: self.given[name] for name in "xi"}, self.wanted, out, **options)
        expected = {"y": np.cumsum(x + TABLE[i], 1), "z": x + BIAS}
        assert all(np.array_equal(self.own[name].numpy(), expected[name]) for name in out)


@pytest.mark.parametrize("allocator", ["vmm", "plain"])
@pytest.mark.parametrize("seed", range(8))
def test_calls_follow_their_arrays_whatever_comes_between_them(seed, allocator, device, monkeypatch):
    monkeypatch.setattr(device_calls, "LEAST_REPEATS", -4)  # so that addresses settle within a few calls
    rng, device = np.random.default_rng(seed), open_device(device)
    stream, calls = device.stream(), [Arrays(rng, device) for _ in range(3)]
    with cudaep.Session(GRAPH, allocator=allocator) as session:

        def on_host(rows):
            session.run({"x": np.ones((rows, WIDTH), np.float32), "i": np.zeros(rows, np.int64)})

        def with_a_bad_index():
            calls[0].own["i"].write(np.full(calls[0].rows, 50))
            out = {name: calls[0].given[name] for name in calls[0].wanted or "yz"}
            with pytest.raises(cudaep.InputError, match="out of range"):
                session.run({name: calls[0].given[name] for name in "xi"}, calls[0].wanted, out)

        events = [
            session.sleep,
            with_a_bad_index,
            lambda: session.set_memory_limit(rng.choice([None, 8 * MIB])),
            lambda: on_host(rng.integers(1, 400)),
            lambda: calls[0].check(session, stream=stream.handle),
            lambda: calls[0].rebind(),
            lambda: calls.insert(0, calls.pop()),
            lambda: calls.__setitem__(0, Arrays(rng, device)),
        ]
        for _ in range(30):
            for _ in range(rng.integers(1, 9)):
                calls[0].check(session)
            events[rng.integers(len(events))]()
        assert session.metrics().replays > 30
    stream.close()
