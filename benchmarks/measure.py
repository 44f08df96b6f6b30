"""How each kind of row is timed, for any engine that runs the ONNX file."""

import mmap
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import feeds
from benchmarks.feeds import Array, Feed
from benchmarks.rows import Row

WARM_UP_SECONDS = 0.15  # as long as the timing: the engine before has only just freed its memory
SAMPLE_SECONDS = 0.15
FEWEST_WARM_UPS = 3
FEWEST_SAMPLES = 10
MEMORY_CHECKPOINTS = (100, 500, 1000, 2000)


@dataclass(frozen=True)
class Measurement:
    figures: dict[str, Any]  # "ms", and whatever else belongs in the results
    outputs: list[Array]  # one for each of feeds.checked_feeds
    expected: list[Array] | None = None  # from an engine that has weights of its own


Measure = Callable[[], Measurement]  # runs while every other process is idle
Prepare = Callable[[], Measure]  # runs beside the other processes


@dataclass(frozen=True)
class Runner:
    """One way to call a model. `run(place(feed))` waits for the result, and only `run` is timed."""

    run: Callable[[Any], Any]
    place: Callable[[Feed], Any] = field(default=lambda feed: feed)
    fetch: Callable[[Any], Array] = np.asarray
    metrics: Callable[[], dict[str, Any]] = dict


def samples(run: Callable[[Any], Any], argument: Any, seconds: float, fewest: int) -> tuple[list[float], Any]:
    times: list[float] = []
    deadline = time.perf_counter() + seconds
    while (start := time.perf_counter()) < deadline or len(times) < fewest:
        result = run(argument)
        times.append(time.perf_counter() - start)
    return times, result


def median_ms(run: Callable[[Any], Any], argument: Any) -> tuple[float, Any]:
    """The median wall time of a call, and what the last one returned."""
    samples(run, argument, WARM_UP_SECONDS, FEWEST_WARM_UPS)
    times, result = samples(run, argument, SAMPLE_SECONDS, FEWEST_SAMPLES)
    return statistics.median(times) * 1e3, result


def _resident_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * mmap.PAGESIZE


def _handed_in(runner: Runner, result: Any) -> Array:
    output = runner.fetch(result)
    if not np.isfinite(output).all():
        raise ArithmeticError("the output holds NaN or infinity")
    return feeds.ends(output)


def _padded_outputs(runner: Runner, feed: Feed) -> list[Array]:
    return [_handed_in(runner, runner.run(runner.place(other))) for other in feeds.padded(feed)]


def repeated(row: Row, path: Path, open_runner: Callable[[], Runner]) -> Measure:
    """One shape again and again."""
    feed = feeds.random_feed(row, path)
    runner = open_runner()
    for _ in range(3):
        runner.run(runner.place(feed))

    def measure() -> Measurement:
        ms, result = median_ms(runner.run, runner.place(feed))
        outputs = [_handed_in(runner, result), *_padded_outputs(runner, feed)]
        return Measurement({"ms": ms, "metrics": runner.metrics()}, outputs)

    return measure


def startup(row: Row, path: Path, open_runner: Callable[[], Runner]) -> Measure:
    """A process's first session and its first call."""
    feed = feeds.random_feed(row, path)

    def measure() -> Measurement:
        start = time.perf_counter()
        runner = open_runner()
        created = time.perf_counter()
        result = runner.run(feed)
        end = time.perf_counter()
        figures = {"ms": (end - start) * 1e3, "create_ms": (created - start) * 1e3, "first_ms": (end - created) * 1e3}
        outputs = [_handed_in(runner, result), *_padded_outputs(runner, feed)]
        return Measurement({**figures, "metrics": runner.metrics()}, outputs)

    return measure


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
        times, outputs, memory = [], [], []
        for index, request in enumerate(first + second if card_bytes else first):
            start = time.perf_counter()
            result = runner.run(request)
            times.append(time.perf_counter() - start)
            if index in feeds.CHECKED_REQUESTS:
                outputs.append(_handed_in(runner, result))
            if index + 1 == len(first):
                metrics = runner.metrics()
            if card_bytes and index + 1 in MEMORY_CHECKPOINTS:
                held = {"card_bytes": card_bytes(), "rss_bytes": _resident_bytes()}
                memory.append({"requests": index + 1, **held, **runner.metrics()})
        figures = {"ms": statistics.fmean(times[: len(first)]) * 1e3, "metrics": metrics, "memory": memory}
        return Measurement(figures, outputs + _padded_outputs(runner, first[0]))

    return measure
