"""Time models under memory limits, hold them to the resident run's bits, and write the results as JSON."""

import argparse
import functools
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.engines import gpu
from benchmarks.engines.limits import link_rate
from benchmarks.paging.curve import Curve
from benchmarks.paging.report import tables
from benchmarks.progress import save, today
from benchmarks.report import lines
from benchmarks.results import Record
from benchmarks.rows import select

CURVES = (
    "forward/bert-base-fp16/1x128",
    "forward/bert-base-fp16/32x128",
    "forward/resnet50-fp16/1",
    "forward/resnet50-fp16/64",
    "decode/llama-8b-int4/1x512",
    "decode/llama-8b-bf16/1x512",
)
HEADLINE, HEADLINE_LIMIT = f"main/{CURVES[-1]}", 8 << 30
TARGETS_MS, TARGET_RATE = {"off": 150, "auto": 67}, 51e9  # by weight_compression
UNSTREAMED_LIMIT = 12 << 30  # packed, it must stream nothing


def headline(curve: Curve, rate: float) -> list[Record]:
    """Raw and packed under the limit, and then packed under one that it fits."""
    points = [
        curve.point(HEADLINE_LIMIT, compression) | {"compression": compression, "target_ms": ms * TARGET_RATE / rate}
        for compression, ms in TARGETS_MS.items()
    ]
    fitting = curve.point(UNSTREAMED_LIMIT, "auto") | {"compression": "auto"}
    fitting["failures"] += ["weights were streamed"] * bool(fitting["streamed_bytes"])
    return [*points, fitting]


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paging", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=CURVES, metavar="PATTERN", help="as for python -m benchmarks")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="those that it lacks are made in it")
    parser.add_argument("--accelerate", action="store_true", help="time Accelerate too")
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    args = parser.parse_args()

    rate = link_rate()
    results: Record = {"date": today(), "machine": gpu.facts(), "link_bytes_per_second": rate, "curves": []}
    for row in select(args.rows):
        curve = Curve(row, models.provide(row.model, args.models), rate)
        if row.name == HEADLINE:
            results["headline"] = headline(curve, rate)
            save(results, args.output)
        results["curves"].append({"name": lines.label(row), "resident": curve.resident, "points": list(curve.points())})
        save(results, args.output)
    if args.accelerate and "headline" in results:
        from benchmarks.paging import accelerate

        token_ms = functools.cache(accelerate.token_ms)
        for point in results["headline"]:
            point["accelerate_ms"] = token_ms(point["limit"], context=512)
            save(results, args.output)
    print(*tables(results).values(), lines.tabulated(lines.of_paging(results, {})), sep="\n")
    points = [*results.get("headline", ()), *(point for curve in results["curves"] for point in curve["points"])]
    return any(point["failures"] for point in points)


if __name__ == "__main__":
    sys.exit(main())
