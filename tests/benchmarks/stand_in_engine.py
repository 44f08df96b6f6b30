"""An engine for the one-node model that needs no GPU. The batch size says how it misbehaves."""

import os
import time
from functools import partial

import numpy as np

from benchmarks import measure

RIGHT, WRONG, RAISES, CRASHES, HANGS = range(1, 6)


def run(feed):
    batch = len(feed["x"])
    if batch == RAISES:
        raise RuntimeError("no kernel")
    if batch == CRASHES:
        os._exit(7)
    if batch == HANGS:
        time.sleep(600)
    return [np.maximum(feed["x"], 0) * (1.001 if batch == WRONG else 1)]


def ways(row, path):
    return {"cudaep-numpy": partial(measure.repeated, row, path, lambda: measure.Runner(run))}


def facts():
    return {"card": "none"}
