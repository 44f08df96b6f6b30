"""Time cudaep beside its peers, check the outputs, and write the results as JSON."""

import argparse
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks import models
from benchmarks.measure import PROFILE
from benchmarks.models import DECODERS, WIDE_DECODERS
from benchmarks.progress import save, today
from benchmarks.report import speed
from benchmarks.results import Record, judge
from benchmarks.rows import DECODER_KINDS, GENERATOR_KINDS, LIMITS, ROWS, Row, select
from benchmarks.workers import Job, run_jobs

HERE = Path(__file__).parent
PEERS = ("ort", "torch")
# In a wave, since each context costs time and memory.
MOST_PROCESSES = {"ort_cuda": 11, "cudaep_gpu": 7, "reference": 4}
# 80 GB hold none of these beside other models.
DECODER_WAVES = (DECODERS[1:3], DECODERS[3:], WIDE_DECODERS[:1], WIDE_DECODERS[1:])


def engines_for(row: Row, peers: Sequence[str]) -> list[str]:
    if row == LIMITS:
        return ["limits"]
    if row.kind in GENERATOR_KINDS:
        return ["cudaep_generator"]
    engines = ["cudaep_gpu"]
    if (row.group, row.kind) == ("wide", "decode"):
        engines.append("cudaep_generator")
    if "ort" in peers:
        engines.append("ort_cuda")
    if "torch" in peers and (row.group, row.kind, row.precision) == ("main", "forward", "fp16"):
        engines.append("torch_compile")
    return [*engines, "decoder_reference" if row.kind in DECODER_KINDS else "reference"]


def jobs_for(rows: Sequence[Row], peers: Sequence[str], paths: Mapping[str, Path]) -> list[Job]:
    """Rows of one model share a process, except where that would skew them or make the others wait."""
    groups: dict[tuple[str, object], dict[Row, Path]] = defaultdict(dict)
    dealt: dict[str, dict[object, int]] = defaultdict(dict)
    for row in reversed(rows):  # the last models are the slowest to prepare
        for engine in engines_for(row, peers):
            if engine == "torch_compile" or (row.kind == "requests" and engine != "reference"):
                place: object = row
            else:
                place = dealt[engine].setdefault((row.model, row.tf32), len(dealt[engine]))
                place %= MOST_PROCESSES.get(engine, len(rows))
            groups[engine, place] = {row: paths.get(row.model, HERE), **groups[engine, place]}
    return [Job(f"benchmarks.engines.{engine}", own) for (engine, _), own in groups.items()]


def waves(rows: Sequence[Row]) -> list[list[Row]]:
    """The rows whose workers are on the card together."""
    found: dict[object, list[Row]] = defaultdict(list)
    for row in rows:
        decoders = next((names for names in DECODER_WAVES if row.model in names), None)
        found[decoders or row.group in ("main", "untuned")].append(row)
    return list(found.values())


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog=f"rows: {' '.join(row.name for row in ROWS)}"
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        default=["*"],
        metavar="PATTERN",
        help="rows whose names contain one of these shell patterns",
    )
    parser.add_argument("--peers", nargs="+", choices=[*PEERS, "none"], default=list(PEERS))
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="those that it lacks are made in it")
    parser.add_argument("--profile", action="store_true", help="also print the time of each of cudaep's steps")
    parser.add_argument("--output", type=Path, metavar="FILE", default=HERE / "results.json")
    parser.add_argument("--commit", help="the commit to record, for a tree without .git")
    parser.add_argument("--timeout", type=float, default=600, help="seconds for the preparation, and for each timing")
    args = parser.parse_args()
    if unknown := [pattern for pattern in args.rows if not select([pattern])]:
        parser.error(f"no row matches {unknown}; --help lists them")
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    args.commit = args.commit or subprocess.run(describe, cwd=HERE, stdout=subprocess.PIPE, text=True).stdout.strip()
    if not args.commit:
        parser.error("git does not know this tree's commit: pass --commit")
    return args


def main() -> int:
    args = _arguments()
    if args.profile:
        os.environ[PROFILE] = "1"
    rows = select(args.rows)
    paths = {row.model: models.provide(row.model, args.models) for row in rows if row != LIMITS}
    results: Record = {"commit": args.commit, "date": today(), "machine": {}, "rows": {}}
    failed = False
    for wave in waves(rows):
        for row, outcomes, facts in run_jobs(jobs_for(wave, args.peers, paths), wave, args.timeout):
            if row == LIMITS and not isinstance(outcomes["limits"], str):
                results["limits"] = outcomes["limits"].figures
                continue
            results["rows"][row.name] = judge(row, outcomes)
            results["machine"] = dict(sorted((results["machine"] | facts).items()))
            save(results, args.output)
            for way, engine in results["rows"][row.name].items():
                if failure := engine.get("failure"):
                    failed = True
                    print(f"FAILED {row.name} {way}: {failure[:300]}", flush=True)
                if "profile" in engine:
                    print(*engine["profile"], sep="\n", flush=True)
    save(results, args.output)
    print("", *filter(None, speed.tables(results).values()), sep="\n")
    return failed


if __name__ == "__main__":
    sys.exit(main())
