"""Runs ONNX's node tests, lists those that do not pass, and gives the pass rate."""

import argparse
import multiprocessing
import re
import sys
from concurrent.futures import ProcessPoolExecutor

from tests.conformance.cases import all_cases, attempt, summary


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.conformance", description=__doc__)
    parser.add_argument("operators", nargs="*", help="as ONNX spells them; all unless given")
    parser.add_argument("-k", default="", metavar="PATTERN", help="only the cases whose names hold this")
    parser.add_argument("-n", type=int, default=1, metavar="WORKERS")
    parser.add_argument("-v", action="store_true", help="show tracebacks")
    options = parser.parse_args()
    cases = [
        c for c in all_cases() if c.operator in (options.operators or [c.operator]) and re.search(options.k, c.name)
    ]
    if not cases:
        parser.error("no case matches")
    outcomes = []
    with ProcessPoolExecutor(options.n, multiprocessing.get_context("spawn")) as pool:
        results = pool.map(attempt, cases, chunksize=8) if options.n > 1 else map(attempt, cases)
        for case, (end, trace) in zip(cases, results, strict=True):
            outcomes.append((case.counted, end))
            if end != "passed":
                last = " ".join(re.split(r"\n(?=[\w.]+(?:Error|Exception)\b)", trace)[-1].split())[:330]
                print(f"{case.operator}-{case.name}: {end}. {trace if options.v else last}", flush=True)
    print(*summary(outcomes), sep="\n")
    return any(end == "failed" for _, end in outcomes)


if __name__ == "__main__":
    sys.exit(main())
