"""The tables of `python -m benchmarks`."""

import itertools
import statistics
from collections.abc import Iterator, Sequence

from benchmarks.report import lines
from benchmarks.report.lines import Line, label, milliseconds, number, tabulated, times
from benchmarks.results import Record
from benchmarks.rows import DECODER_KINDS, KV_SLACK, KV_SLACK_BYTES, NUMPY_TARGET, ROWS, WIDE_TARGET, Group, Row
from benchmarks.tables import table

MIB = 1 << 20
WAYS = {
    "cudaep": "device arrays",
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
    measured = _measured(results, *COMPARED["wide"])
    found = {
        label(row): {way: lines.of_way(row, engines, {}, way) for way in WAYS if way in engines}
        for row, engines in measured
    }
    ratios = {way: [own[way].ratio for own in found.values() if way in own] for way in WAYS}
    cells = {
        name: {way: times(line.ratio) + " **missed**" * line.missed for way, line in own.items()}
        for name, own in found.items()
    }
    cells["geometric mean"] = {way: _mean(own, None) for way, own in ratios.items()}
    others = {way: title for way, title in WAYS.items() if way != "cudaep"}
    made = table(
        {"speed-up": name, **{title: own.get(way, "") for way, title in others.items()}} for name, own in cells.items()
    )
    device, overall = (_mean(own, WIDE_TARGET) for own in (ratios["cudaep"], list(itertools.chain(*ratios.values()))))
    means = f"It is {device} with device arrays, and {overall} over both tables."
    return f"{made}\nThe target for the geometric mean is {times(WIDE_TARGET)}. {means}\n" if found else ""


def _numpy(results: Record) -> Iterator[dict[str, str]]:
    """By default TF32 is off in cudaep and on in ONNX Runtime, so a float32 row meets the peer's row with TF32."""
    measured, ways = _measured(results, "main", ["forward"]), ("cudaep-numpy", "cudaep.run")
    peers = {
        (row.model, row.shape): engines.get("ort-numpy", {}) for row, engines in measured if row.precision != "fp32"
    }
    found = []
    for row, engines in measured:
        if not row.tf32:
            defaults = engines | {"ort-numpy": peers.get((row.model, row.shape), {})}
            found.append([lines.of_way(row, defaults, {}, way, ["ort-numpy"]) for way in ways])
            best = lines.of_way(row, engines, {}, ways[0])
            yield {
                "row": label(row),
                "`Session.run`, ms": milliseconds(best.ms),
                "ORT's `run`, ms": milliseconds(found[-1][0].peer_ms),
                "speed-up": times(found[-1][0].ratio),
                "of `cudaep.run`": times(found[-1][1].ratio),
                "over ORT's best set-up": times(best.ratio),
            }
    if found:
        session, one_shot = (_mean([line.ratio for line in own], NUMPY_TARGET) for own in zip(*found, strict=True))
        yield dict(enumerate((f"geometric mean (target {times(NUMPY_TARGET)})", "", "", session, one_shot, "")))


def _call(row: Row, engines: Record) -> dict[str, str]:
    titles = {"cudaep-numpy": "`Session.run`", "cudaep.run": "`cudaep.run`", "ort-numpy": "ORT's `run`"}
    us = {title: engines.get(way, {}).get("ms", float("nan")) * 1e3 for way, title in titles.items()}
    return {
        "one node, µs": label(row),
        **{title: f"{each:.1f}" for title, each in us.items()},
        "target": number(row.target_us),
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
