"""Time cudaep beside its peers, check the outputs, and write the results as JSON."""

import argparse
import datetime
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import models, report
from benchmarks.results import judge, numpy_means
from benchmarks.rows import ROWS, Row, select
from benchmarks.workers import Job, run_jobs

HERE = Path(__file__).parent
PEERS = {"ort": "ort_cuda", "torch": "torch_compile"}


def jobs_for(rows: Sequence[Row], engines: Sequence[str], paths: dict[str, Path]) -> list[Job]:
    """Rows of one model share a process, except where that would skew them or make the others wait."""
    groups: dict[tuple[str, str, object], list[Row]] = {}
    for engine in engines:
        for row in rows:
            if engine == "torch_compile" and (row.kind != "forward" or not row.model.endswith("fp16")):
                continue
            alone = engine == "torch_compile" or row.kind in ("requests", "startup")
            share = None if engine == "reference" else row if alone else row.tf32
            groups.setdefault((engine, row.model, share), []).append(row)
    return [Job(f"benchmarks.engines.{engine}", paths[model], (*own,)) for (engine, model, _), own in groups.items()]


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog=f"rows: {' '.join(row.name for row in ROWS)}"
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["forward", "requests", "call", "startup"],
        metavar="PATTERN",
        help="rows whose names contain one of these shell patterns; '*' is all (default: all but the untuned)",
    )
    parser.add_argument("--peers", nargs="+", choices=[*PEERS, "none"], default=list(PEERS))
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="ready models, as FOLDER/NAME/model.onnx")
    parser.add_argument("--output", type=Path, metavar="FILE", default=HERE / "results.json")
    parser.add_argument("--commit", help="the commit to record, for a tree without .git")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for the preparation, and for each timing")
    args = parser.parse_args()

    if unknown := [pattern for pattern in args.rows if not select([pattern])]:
        parser.error(f"no row matches {unknown}; --help lists them")
    rows = select(args.rows)
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = args.commit or subprocess.run(describe, cwd=HERE, stdout=subprocess.PIPE, text=True).stdout
    if not commit:
        parser.error("git does not know this tree's commit: pass --commit")
    args.output.parent.mkdir(parents=True, exist_ok=True)

    paths = {name: models.provide(name, args.models) for name in dict.fromkeys(row.model for row in rows)}
    engines = ["cudaep_gpu", *(engine for peer, engine in PEERS.items() if peer in args.peers), "reference"]
    machine, outcomes = run_jobs(jobs_for(rows, engines, paths), rows, args.timeout)
    records = [judge(row, outcomes[row]) for row in rows]
    results = {
        "commit": commit.strip(),
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "machine": dict(sorted(machine.items())),
        "numpy_means": numpy_means(records),
        "rows": records,
    }
    args.output.write_text(json.dumps(results, indent=1) + "\n")

    print("", *filter(None, report.tables(results).values()), sep="\n")
    for record in records:
        for way, engine in record["engines"].items():
            if "failure" in engine:
                print(f"FAILED {record['name']} {way}: {engine['failure'].splitlines()[0][:120]}")
    return 0 if all(record["passed"] for record in records) else 1


if __name__ == "__main__":
    sys.exit(main())
