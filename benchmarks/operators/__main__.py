"""Time single operators beside ONNX Runtime's CUDA provider, check the outputs, and write the results as JSON."""

import argparse
import re
import sys
from pathlib import Path

from benchmarks.engines import gpu, ort_cuda
from benchmarks.operators import timing
from benchmarks.operators.cases import CASES
from benchmarks.operators.report import CALLS, line, tables
from benchmarks.progress import save, today
from benchmarks.results import Record


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.operators", description=__doc__)
    parser.add_argument("--rows", default="", metavar="PATTERN", help="a regular expression for their names")
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    args = parser.parse_args()

    rate, machine = timing.copy_rate(), gpu.facts() | ort_cuda.facts()
    results: Record = {"date": today(), "machine": machine, "copy_bytes_per_second": rate, "operators": []}
    failed = False
    for case in (case for case in CASES if re.search(args.rows, case.name)):
        results["operators"].append(row := timing.measure(case))
        save(results, args.output)
        failures = [row[call]["failure"] for call in CALLS if "failure" in row[call]]
        print(*line(row, rate).values(), *failures, sep=" | ", flush=True)
        failed |= bool(failures)
    print(tables(results)["summary"])
    return failed


if __name__ == "__main__":
    sys.exit(main())
