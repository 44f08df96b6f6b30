"""compute-sanitizer over every family of kernel: `python -m tests.reliability.sanitize`. It needs a GPU."""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from cudaep import Error
from cudaep.kernels import sources

TOOLS = {"memcheck": ["--padding=4096"], "racecheck": []}


def work(tool, claims, pattern):
    """Runs the cases that no other process of this tool has claimed."""
    from tests.reliability.families import CASES
    from tests.reliability.isolation import isolated

    names = [name for name in CASES if re.search(pattern, name)]
    # The tools begin in different places, so that each finds in the cache what the other has compiled.
    for name in names if tool == "memcheck" else names[1::2] + names[::2]:
        try:
            Path(claims, f"{tool} {name}").touch(exist_ok=False)
        except FileExistsError:
            continue
        began = time.perf_counter()
        with isolated(sampled=tool == "racecheck") as launched:
            try:
                CASES[name]()
            except Error as error:
                sys.exit(f"{tool}, {name}, after {sorted(launched)}: {error}")
        Path(claims, f"{tool} {name}").write_text(" ".join(launched))
        print(f"{tool}, {name}: {time.perf_counter() - began:.1f} s, {' '.join(sorted(launched))}", flush=True)


def packaged_kernels():
    texts = (path.read_text() for path in Path(sources.__file__).parent.glob("*.cu"))
    entry = r"__global__ void\s+(?:(?:__launch_bounds__|IN_CLUSTERS_OF)\(.*?\)\s+)*(\w+)\("
    return {name for text in texts for name in re.findall(entry, text)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="?", default="", help="a regular expression for their names")
    parser.add_argument("-n", type=int, default=len(os.sched_getaffinity(0)), help="how many processes")
    parser.add_argument("--tools", nargs="+", default=list(TOOLS), choices=list(TOOLS))
    parser.add_argument("--claims", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.claims:
        return work(*given.tools, given.claims, given.cases)
    with tempfile.TemporaryDirectory() as claims:
        commands = [
            ["compute-sanitizer", f"--tool={tool}", *TOOLS[tool], "--error-exitcode=1", "--print-limit=6",
             "--report-api-errors=no", "--show-backtrace=no", "--launch-timeout=0",
             sys.executable, "-m", __spec__.name, given.cases, "--claims", claims, "--tools", tool]
            for tool in given.tools * max(given.n // len(given.tools), 1)
        ]  # fmt: skip
        failed = sum(bool(process.wait()) for process in list(map(subprocess.Popen, commands)))
        launched = {name for claim in Path(claims).iterdir() for name in claim.read_text().split()}
    print("Not run in isolation:", ", ".join(sorted(packaged_kernels() - launched)))
    print(f"{failed} of {len(commands)} processes found a fault.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
