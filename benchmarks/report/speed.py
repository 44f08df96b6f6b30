"""The tables of `python -m benchmarks`."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Iterator, Sequence

from benchmarks.report import lines
from benchmarks.report.lines import Line, label, milliseconds, number, tabulated, times
from benchmarks.results import Record
from benchmarks.rows import DECODER_KINDS, KV_SLACK, KV_SLACK_BYTES, NUMPY_TARGET, ROWS, WIDE_TARGET, Group, Row
from benchmarks.tables import table

MIB = 1 << 20
OTHER_WAYS = {  # than `Session.run` with device arrays
    "cudaep-numpy": "`Session.run`, NumPy",
    "cudaep.run": "`cudaep.run`",
    "cudaep-layer": "compatibility layer",
    "cudaep-generator": "`Generator`",
    "cudaep-command": "command line",
}
COMPARED: dict[str, tuple[Group, Sequence[str]]] = {
    "forward": ("main", ["forward"]),
    "requests": ("main", ["requests"]),
    "decoders": ("main", DECODER_KINDS),
    "wide": ("wide", ["forward", *DECODER_KINDS]),
    "untuned": ("untuned", ["forward"]),
    "untuned-decoders": ("untuned", DECODER_KINDS),
    "published": ("published", ["forward"]),
    "integer": ("integer", ["forward"]),
}


def _measured(results: Record, group: Group, kinds: Sequence[str]) -> list[tuple[Row, Record]]:
    rows = (row for row in ROWS if row.group == group and row.kind in kinds and row.name in results["rows"])
    return [(row, results["rows"][row.name]) for row in rows]


def compared(results: Record, name: str) -> list[Line]:
    limits = results.get("limits", {})
    return [line for each in _measured(results, *COMPARED[name]) for line in lines.of_row(*each, limits)]


def _mean(ratios: Sequence[float | None], target: float | None) -> str:
    if not (known := [ratio for ratio in ratios if ratio]):
        return "-"
    mean = statistics.geometric_mean(known)
    return f"**{times(mean)}**" + " **missed**" * bool(target and mean < target)


def _wide_ways(results: Record) -> str:
    found = {
        label(row): {way: lines.of_way(row, engines, {}, way) for way in ("cudaep", *OTHER_WAYS) if way in engines}
        for row, engines in _measured(results, *COMPARED["wide"])
    }
    if not found:
        return ""

    def mean(*ways: str, target: float | None = None) -> str:
        return _mean([own[way].ratio for own in found.values() for way in ways if way in own], target)

    def cells(name: str, own: dict[str, Line]) -> dict[str, str]:
        ratios = {way: times(line.ratio) + " **missed**" * line.missed for way, line in own.items()}
        return {
            "speed-up": name + " **FAILED**" * any(line.failed for line in own.values()),
            **{title: ratios.get(way, "") for way, title in OTHER_WAYS.items()},
            **lines.counters(*(own[way] for way in OTHER_WAYS if way in own)),
        }

    means = {"speed-up": "geometric mean", **{title: mean(way) for way, title in OTHER_WAYS.items()}}
    device, overall = mean("cudaep", target=WIDE_TARGET), mean("cudaep", *OTHER_WAYS, target=WIDE_TARGET)
    return (
        f"{table([*itertools.starmap(cells, found.items()), means])}\n"
        f"The target for the geometric mean is {times(WIDE_TARGET)}. "
        f"It is {device} with device arrays, and {overall} over both tables.\n"
    )


def _numpy(results: Record) -> Iterator[dict[str, str]]:
    """By default TF32 is off in cudaep and on in ONNX Runtime, so a float32 row meets the peer's row with TF32."""
    measured = _measured(results, "main", ["forward"])
    peers = {
        (row.model, row.shape): engines.get("ort-numpy", {}) for row, engines in measured if row.precision != "fp32"
    }
    ways = {"speed-up": "cudaep-numpy", "of `cudaep.run`": "cudaep.run"}
    ratios: dict[str, list[float | None]] = defaultdict(list)
    for row, engines in ((row, engines) for row, engines in measured if not row.tf32):
        defaults = engines | {"ort-numpy": peers.get((row.model, row.shape), {})}
        plain = {title: lines.of_way(row, defaults, {}, way, ["ort-numpy"]) for title, way in ways.items()}
        best = lines.of_way(row, engines, results.get("limits", {}), "cudaep-numpy")
        for title, line in plain.items():
            ratios[title].append(line.ratio)
        yield {
            "row": label(row),
            "`Session.run`, ms": milliseconds(best.ms),
            "ORT's `run`, ms": milliseconds(plain["speed-up"].peer_ms),
            **{title: times(line.ratio) for title, line in plain.items()},
            "over ORT's best set-up": times(best.ratio),
            "share of limit": best.share,
            **lines.counters(best),
        }
    if ratios:
        means = {title: _mean(own, NUMPY_TARGET) for title, own in ratios.items()}
        yield {"row": f"geometric mean (target {times(NUMPY_TARGET)})", **means}


def _call(row: Row, engines: Record) -> dict[str, str]:
    titles = {"cudaep-numpy": "`Session.run`", "cudaep.run": "`cudaep.run`", "ort-numpy": "ORT's `run`"}
    us = {title: engines.get(way, {}).get("ms", float("nan")) * 1e3 for way, title in titles.items()}
    return {
        "one node, µs": label(row),
        **{title: f"{each:.1f}" for title, each in us.items()},
        "target": number(row.target_us),
        **lines.counters(lines.of_way(row, engines, {}, "cudaep-numpy")),
    }


def _memory(row: Row, engines: Record) -> Iterator[dict[str, str]]:
    points = engines.get("cudaep-numpy", {}).get("memory", [])
    for point in points:
        yield {
            "memory, MiB": label(row),
            "requests": str(point["requests"]),
            "plans": str(point["plans"]),
            "peak device": f"{point['peak_device_bytes'] / MIB:.1f}",
            "growth on the card": f"{(point['card_bytes'] - points[0]['card_bytes']) / MIB:.1f}",
            "RSS": f"{point['rss_bytes'] / MIB:.1f}",
        }


def _generate(row: Row, engines: Record) -> dict[str, str]:
    line = lines.of_way(row, engines | {"bare": engines.get("cudaep", {}).get("bare_step", {})}, {}, "cudaep")
    return {
        "ms a token": line.cells()["row"],
        "Generator": milliseconds(line.ms),
        "bare step": milliseconds(line.peer_ms),
        "share of its rate": number(line.ratio, ".1%"),
        "target": number(row.target, ".0%") + " **missed**" * line.missed,
        **lines.counters(line),
    }


def _cache(row: Row, engines: Record) -> Iterator[dict[str, str]]:
    for point in engines.get("cudaep", {}).get("cache", []):
        yield {
            "KV cache, MiB": lines.of_way(row, engines, {}, "cudaep").cells()["row"],
            "distinct tokens": str(point["tokens"]),
            "used": f"{point['used_bytes'] / MIB:.1f}",
            "committed": f"{point['committed_bytes'] / MIB:.1f}",
            "target": f"{(point['used_bytes'] * (1 + KV_SLACK) + KV_SLACK_BYTES) / MIB:.1f}",
            **{counter: str(point[counter]) for counter in ("captures", "invalidations")},
        }


def _machine(results: Record) -> str:
    facts = dict(results["machine"])
    text = f"Measured on {results['date']} at commit {results['commit']}, on an {facts.pop('card', 'unknown card')}."
    if limits := results.get("limits"):
        memory, link = (limits[name] / 1e9 for name in ("bandwidth", "link"))
        half, tf32, int8 = (limits[name] / 1e12 for name in ("half", "tf32", "int8"))
        text += f" In that run its memory gave {memory:,.0f} GB/s and its link {link:.1f} GB/s."
        text += f" Its tensor cores gave {half:,.0f} TFLOP/s in 16 bits, {tf32:,.0f} in TF32 and {int8:,.0f} in int8."
    return f"{text}\n\nVersions: {', '.join(f'{name} {version}' for name, version in facts.items())}.\n"


def tables(results: Record) -> dict[str, str]:
    """Markdown by name. A table whose rows were not run is empty."""

    def main(*kinds: str) -> list[tuple[Row, Record]]:
        return _measured(results, "main", kinds)

    return {
        "machine": _machine(results),
        **{name: tabulated(compared(results, name)) for name in COMPARED},
        "wide-ways": _wide_ways(results),
        "numpy": table(_numpy(results)),
        "call": table(_call(*each) for each in main("call")),
        "memory": table(line for each in main("requests") for line in _memory(*each)),
        "generate": table(_generate(*each) for each in main("greedy", "sampled")),
        "kv-cache": table(line for each in main("growth", "prefix") for line in _cache(*each)),
    }
