"""Timing a model as a program would meet it: loading, the first call, and steady calls with NumPy arrays."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
from tqdm import tqdm

T = TypeVar("T")

LEAST_CALLS = 3
_WARMING_SHARE = 0.25  # of the time, before it, for the GPU's clocks to rise


@dataclass(frozen=True)
class Timing:
    """Durations are in microseconds."""

    load: float
    first_call: float
    calls: int
    median: float
    p90: float
    p99: float

    def as_dict(self) -> dict[str, object]:
        return {name + "_microseconds" * (name != "calls"): value for name, value in vars(self).items()}


def timed(call: Callable[[], T]) -> tuple[T, float]:
    started = time.perf_counter()
    result = call()
    return result, (time.perf_counter() - started) * 1e6


def _repeat(call: Callable[[], T], seconds: float, least: int, label: str) -> tuple[T, list[float]]:
    times: list[float] = []
    started = time.perf_counter()
    with tqdm(total=100, desc=label, leave=False, disable=None, bar_format="{l_bar}{bar}| {elapsed}") as bar:
        while (spent := time.perf_counter() - started) < seconds or len(times) < least:
            result, microseconds = timed(call)
            times.append(microseconds)
            bar.update(int(min(spent / (seconds or 1), len(times) / least, 1) * 100) - bar.n)
    return result, times


def time_calls(call: Callable[[], T], load: float, seconds: float, label: str) -> tuple[T, T, Timing]:
    """Also gives what the first and the last call returned."""
    first, first_call = timed(call)
    _repeat(call, seconds * _WARMING_SHARE, 2, f"Warming up {label}")
    last, times = _repeat(call, seconds, LEAST_CALLS, f"Timing {label}")
    return first, last, Timing(load, first_call, len(times), *np.percentile(times, (50, 90, 99)).tolist())
