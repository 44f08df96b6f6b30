"""Time published models of many kinds beside ONNX Runtime, check all their outputs, and write the results as JSON."""

import argparse
import datetime
import subprocess
import sys
from collections.abc import Sequence
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import models
from benchmarks.__main__ import save
from benchmarks.coverage import report
from benchmarks.coverage.cases import CASES, ROWS
from benchmarks.results import Record, judge
from benchmarks.rows import Row
from benchmarks.workers import Job, run_jobs

PROCESSES = {"ort_cuda": 7, "cudaep_gpu": 4, "reference": 3}
EXPORT = Path(__file__).parents[2] / "scripts" / "export-models"


def jobs_for(rows: Sequence[Row], folder: Path, peer: bool) -> list[Job]:
    """Models share processes, since each context on the card takes long to make."""
    names = list(dict.fromkeys(row.model for row in reversed(rows)))
    return [
        Job(f"benchmarks.coverage.{engine}", folder, own)
        for engine, count in PROCESSES.items()
        if peer or engine != "ort_cuda"
        for first in range(count)
        if (own := tuple(row for row in rows if row.model in _share(names, first, count)))
    ]


def _share(names: list[str], index: int, count: int) -> list[str]:
    """The first model, which is the largest, has a process to itself."""
    return names[index :: count - 1] if index else names[:1]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.coverage", description=__doc__, epilog=f"rows: {' '.join(r.name for r in ROWS)}"
    )
    parser.add_argument(
        "--rows", nargs="+", metavar="PATTERN", help="rows whose names contain one (default: all but those with TF32)"
    )
    parser.add_argument(
        "--models", type=Path, default=models.BUILT, metavar="FOLDER", help="those that it lacks are exported into it"
    )
    parser.add_argument("--peers", choices=["ort", "none"], default="ort")
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    parser.add_argument("--timeout", type=float, default=600, help="seconds for the preparation, and for each timing")
    args = parser.parse_args()

    rows = [row for row in ROWS if any(fnmatch(row.name, f"*{pattern}*") for pattern in args.rows or ())]
    rows = rows if args.rows else [row for row in ROWS if not row.tf32]
    if not rows:
        parser.error(f"no row matches {args.rows}; --help lists them")
    files = {CASES[row.model].file for row in rows}
    if missing := sorted({file.partition("/")[0] for file in files if not (args.models / file).exists()}):
        subprocess.run([EXPORT, args.models, *missing], check=True)
    args.output.parent.mkdir(parents=True, exist_ok=True)

    results: Record = {"date": datetime.datetime.now(datetime.UTC).date().isoformat(), "models": []}
    for row, outcomes, facts in run_jobs(
        jobs_for(rows, args.models.absolute(), args.peers == "ort"), rows, args.timeout
    ):
        results["models"].append(judge(row, outcomes))
        save(results := results | {"machine": facts}, args.output)

    print("", *report.tables(results).values(), sep="\n")
    for record in results["models"]:
        for way, engine in record["engines"].items():
            if "failure" in engine:
                print(f"FAILED {record['name']} {way}: {engine['failure'][:300]}")
    return 0 if all(record["passed"] for record in results["models"]) else 1


if __name__ == "__main__":
    sys.exit(main())
