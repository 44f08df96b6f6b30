"""How each kind of row is timed, for any engine that runs the ONNX file."""

import mmap
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import feeds
from benchmarks.feeds import Array, Feed
from benchmarks.rows import Row

WARM_UP_SECONDS = 0.05
SAMPLE_SECONDS = 0.1
FEWEST_WARM_UPS = 3
FEWEST_SAMPLES = 10
PROFILE = "BENCHMARK_PROFILE"  # in the workers' environment, it adds the time of each step to the results
COUNTERS = ("captures", "replays", "fallbacks", "plans")
MEMORY_CHECKPOINTS = (100, 500, 1000, 2000)


@dataclass(frozen=True)
class Measurement:
    figures: dict[str, Any]  # "ms", and whatever else belongs in the results
    outputs: list[Array]  # all those of each of feeds.checked_feeds
    expected: list[Array] | None = None  # from an engine that brings its own answers

    def noting(self, **figures: Any) -> "Measurement":
        return replace(self, figures=self.figures | figures)


Measure = Callable[[], Measurement]  # runs while every other process is idle
Prepare = Callable[[], Measure]  # runs beside the other processes


@dataclass(frozen=True)
class Runner:
    """One way to call a model. `run(place(feed))` waits for the result, and only `run` is timed.

    `fetch` takes what `run` returned, and gives the outputs in the model's order.
    """

    run: Callable[[Any], Any]
    place: Callable[[Feed], Any] = field(default=lambda feed: feed)
    fetch: Callable[[Any], Iterable[Array]] = list
    metrics: Callable[[], dict[str, Any]] = dict


def samples(run: Callable[[Any], Any], argument: Any, seconds: float, fewest: int) -> tuple[list[float], Any]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < fewest:
        result = run(argument)
        times.append(time.perf_counter() - start)
    return times, result


def median_ms(run: Callable[[Any], Any], argument: Any, warm_up: float = WARM_UP_SECONDS) -> tuple[float, Any]:
    """The median wall time of a call, and what the last one returned."""
    samples(run, argument, warm_up, FEWEST_WARM_UPS)
    times, result = samples(run, argument, SAMPLE_SECONDS, FEWEST_SAMPLES)
    return statistics.median(times) * 1e3, result


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def counted(before: dict[str, Any], after: dict[str, Any]) -> dict[str, int]:
    return {name: after[name] - before[name] for name in COUNTERS if name in after}


def handed_in(outputs: Iterable[Array]) -> list[Array]:
    arrays = list(outputs)
    if not all(np.isfinite(array).all() for array in arrays):
        raise ArithmeticError("an output holds NaN or infinity")
    return list(map(feeds.ends, arrays))


def _padded_outputs(runner: Runner, feed: Feed) -> list[Array]:
    return [each for other in feeds.padded(feed) for each in handed_in(runner.fetch(runner.run(runner.place(other))))]


def timed(runner: Runner, feed: Feed) -> Measurement:
    before = runner.metrics()
    ms, result = median_ms(runner.run, runner.place(feed))
    outputs = [*handed_in(runner.fetch(result)), *_padded_outputs(runner, feed)]
    return Measurement({"ms": ms, "metrics": counted(before, runner.metrics())}, outputs)


def warmed(runner: Runner, feed: Feed) -> Runner:
    for _ in range(FEWEST_WARM_UPS):
        runner.run(runner.place(feed))
    return runner


def repeated(row: Row, path: Path, open_runner: Callable[[], Runner]) -> Measure:
    """One shape again and again."""
    feed = feeds.random_feed(row, path)
    return partial(timed, warmed(open_runner(), feed), feed)


def varied(
    row: Row, path: Path, open_runner: Callable[[], Runner], card_bytes: Callable[[], int] | None = None
) -> Measure:
    """The mean of a thousand requests, from the session's second call on.

    With `card_bytes`, memory is followed through them and through a second thousand of other shapes.
    """
    first, second = feeds.requests(row, path)
    runner = open_runner()
    runner.run(first[0])

    def measure() -> Measurement:
        times, outputs, memory, before = [], [], [], runner.metrics()
        for index, request in enumerate(first + second if card_bytes else first):
            start = time.perf_counter()
            result = runner.run(request)
            times.append(time.perf_counter() - start)
            if index in feeds.CHECKED_REQUESTS:
                outputs += handed_in(runner.fetch(result))
            if index + 1 == len(first):
                metrics = counted(before, runner.metrics())
            if card_bytes and index + 1 in MEMORY_CHECKPOINTS:
                held = {"card_bytes": card_bytes(), "rss_bytes": _resident_bytes()}
                held |= {name: runner.metrics()[name] for name in ("plans", "peak_device_bytes")}
                memory.append({"requests": index + 1, **held})
        figures = {"ms": statistics.fmean(times[: len(first)]) * 1e3, "metrics": metrics, "memory": memory}
        return Measurement(figures, outputs + _padded_outputs(runner, first[0]))

    return measure
