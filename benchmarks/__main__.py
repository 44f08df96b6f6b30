"""Time cudaep beside its peers, check the outputs, and write the results as JSON."""

import argparse
import datetime
import json
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import models, report
from benchmarks.results import Record, judge, numpy_means
from benchmarks.rows import DECODER_KINDS, GENERATOR_KINDS, LATER_WAVES, ROWS, Row, select
from benchmarks.workers import Job, run_jobs

HERE = Path(__file__).parent
PEERS = ("ort", "torch")


def engines_for(row: Row, peers: Sequence[str]) -> list[str]:
    if row.kind in GENERATOR_KINDS:
        return ["cudaep_generator"]
    engines = ["cudaep_gpu"]
    if "ort" in peers:
        engines.append("ort_cuda")
    if "torch" in peers and row.kind == "forward" and row.model.endswith("fp16"):
        engines.append("torch_compile")
    return [*engines, "decoder_reference" if row.kind in DECODER_KINDS else "reference"]


def jobs_for(rows: Sequence[Row], peers: Sequence[str], paths: dict[str, Path]) -> list[Job]:
    """Rows of one model share a process, except where that would skew them or make the others wait."""
    groups: dict[tuple[str, str, object], list[Row]] = {}
    for row in rows:
        for engine in engines_for(row, peers):
            alone = engine == "torch_compile" or row.kind in ("requests", "startup")
            share = None if engine == "reference" else row if alone else row.tf32
            groups.setdefault((engine, row.model, share), []).append(row)
    return [Job(f"benchmarks.engines.{engine}", paths[model], (*own,)) for (engine, model, _), own in groups.items()]


def waves(rows: Sequence[Row]) -> list[list[Row]]:
    """The rows whose workers are on the card together."""
    later = [[row for row in rows if row.model in names] for names in LATER_WAVES]
    first = [row for row in rows if not any(row in wave for wave in later)]
    return [wave for wave in (first, *later) if wave]


def save(results: Record, path: Path) -> None:
    """Whenever the run is stopped, the file is whole."""
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(path)


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks", description=__doc__, epilog=f"rows: {' '.join(row.name for row in ROWS)}"
    )
    parser.add_argument(
        "--rows",
        nargs="+",
        default=[],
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
    rows = select(args.rows) or [row for row in ROWS if "untuned" not in row.name]
    describe = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    commit = args.commit or subprocess.run(describe, cwd=HERE, stdout=subprocess.PIPE, text=True).stdout
    if not commit:
        parser.error("git does not know this tree's commit: pass --commit")
    args.output.parent.mkdir(parents=True, exist_ok=True)

    paths = {name: models.provide(name, args.models) for name in dict.fromkeys(row.model for row in rows)}
    results: Record = {
        "commit": commit.strip(),
        "date": datetime.datetime.now(datetime.UTC).date().isoformat(),
        "machine": {},
    }
    records: list[Record] = []
    for wave in waves(rows):
        for row, outcomes, facts in run_jobs(jobs_for(wave, args.peers, paths), wave, args.timeout):
            records.append(judge(row, outcomes))
            machine = dict(sorted((results["machine"] | facts).items()))
            results |= {"machine": machine, "numpy_means": numpy_means(records), "rows": records}
            save(results, args.output)

    print("", *filter(None, report.tables(results).values()), sep="\n")
    for record in records:
        for way, engine in record["engines"].items():
            if "failure" in engine:
                print(f"FAILED {record['name']} {way}: {engine['failure'].splitlines()[0][:120]}")
    return 0 if all(record["passed"] for record in records) else 1


if __name__ == "__main__":
    sys.exit(main())
