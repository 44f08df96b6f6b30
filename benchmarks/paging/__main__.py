"""Time models under memory limits, hold them to the resident run's bits, and write the results as JSON."""

import argparse
import datetime
import json
import sys
from pathlib import Path

from benchmarks import models
from benchmarks.engines import gpu
from benchmarks.paging.curve import Curve, link_rate
from benchmarks.paging.report import tables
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
HEADLINE, HEADLINE_LIMIT = CURVES[-1], 8 << 30
TARGET_MS, TARGET_RATE = 150, 51e9


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.paging", description=__doc__)
    parser.add_argument("--rows", nargs="+", default=CURVES, metavar="PATTERN", help="as for python -m benchmarks")
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="ready models, as FOLDER/NAME/model.onnx")
    parser.add_argument("--accelerate", action="store_true", help="time Accelerate too, which takes a minute")
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    args = parser.parse_args()

    rate = link_rate()
    today = datetime.datetime.now(datetime.UTC).date().isoformat()
    results: Record = {"date": today, "machine": gpu.facts(), "link_bytes_per_second": rate, "curves": []}
    for row in select(args.rows):
        curve = Curve(row, models.provide(row.model, args.models), rate)
        if row.name == HEADLINE:
            (point,) = curve.points([HEADLINE_LIMIT])
            results["headline"] = point | {"name": row.name, "target_ms": TARGET_MS * TARGET_RATE / rate}
        results["curves"].append({"name": row.name, "resident": curve.resident, "points": list(curve.points())})
        args.output.write_text(json.dumps(results, indent=1) + "\n")
    if args.accelerate and "headline" in results:
        from benchmarks.paging import accelerate

        results["headline"]["accelerate_ms"] = accelerate.token_ms(HEADLINE_LIMIT, context=512)
        args.output.write_text(json.dumps(results, indent=1) + "\n")
    print(*filter(None, tables(results).values()), sep="\n")
    points = [results.get("headline", {}), *(point for curve in results["curves"] for point in curve["points"])]
    return any(point.get("failures") for point in points)


if __name__ == "__main__":
    sys.exit(main())
