"""Models in files, of 12 MiB and 10 more for a run, for tests of several sessions."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx

import cudaep
from cudaep.options import default_device
from tests.models import draw, model

WIDTH, DEPTH = 512, 6  # each weight has 2 MiB


def rows(count, seed=0):
    return {"x": draw(count, WIDTH, dtype=np.float64, seed=seed)}


class Saved:
    """It knows its right answers for two batches."""

    def __init__(self, folder, seed):
        layers = (f"p{i} = MatMul(h{i}, w{i}) h{i + 1} = Tanh(p{i})" for i in range(DEPTH))
        body = f"h0 = Identity(x) {' '.join(layers)} y = Identity(h{DEPTH})"
        weights = {f"w{i}": draw(WIDTH, WIDTH, dtype=np.float64, seed=seed * DEPTH + i) / 22 for i in range(DEPTH)}
        self.path = folder / f"{seed}.onnx"
        onnx.save(model(f"(double[N, {WIDTH}] x) => (y) {{ {body} }}", **weights), self.path)
        self.feeds = {count: rows(count) for count in (2, 300)}
        self._expected = {}
        for device in {default_device(), "emulator"}:  # some tests ask for the emulator, whose bits are its own
            with cudaep.Session(self.path, device=device) as session:
                self._expected[device] = {count: session.run(feed)["y"].tobytes() for count, feed in self.feeds.items()}

    def is_right(self, y):
        return y.tobytes() == self._expected[default_device()][len(y)]

    def check(self, session, count=2):
        assert self.is_right(session.run(self.feeds[count])["y"])
        return session.metrics()


def in_threads(*tasks):
    """A deadlock fails the test. Its threads are left behind."""
    threads = ThreadPoolExecutor(len(tasks))
    try:
        return [future.result(timeout=120) for future in [threads.submit(task) for task in tasks]]
    finally:
        threads.shutdown(wait=False)
