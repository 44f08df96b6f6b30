"""compute-sanitizer over every family of kernel: `python -m tests.reliability.sanitize`. It needs a GPU."""

import argparse
import importlib
import os
import re
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from cudaep import Error
from cudaep.kernels import sources
from tests.reliability.families import CASES
from tests.reliability.isolation import isolated

TOOLS = {"memcheck": ["--padding=4096"], "racecheck": []}
OPTIONS = (
    *("--error-exitcode=1", "--print-limit=6", "--report-api-errors=no", "--show-backtrace=no"),
    *("--launch-timeout=0", "--require-cuda-init=no", "--target-processes=application-only"),
)
STUCK_TENTHS = 100  # of a second, for one launch


# racecheck reports warpgroup_product's ring of scales, where copies arrive at a barrier by themselves and one lane
# arrives for its warp. These give the same order with every thread's own arrival. A group applies whole or not at all.
_PLAINER = (
    {"cp.async.mbarrier.arrive.noinc.shared::cta.b64 [": "cp.async.wait_all; mbarrier.arrive.shared::cta.b64 _, ["},
    {
        "begin(TOGETHER * MULTIPLIERS / 32)": "begin(TOGETHER * MULTIPLIERS)",
        "arrive_as_warp<TOGETHER>(emptied)": "EACH(i, TOGETHER) TOGETHER > 1 ? emptied.arrive_in(i) : emptied.arrive()",
    },
)


def _for_racecheck(name, read=sources.read):
    """It crashes in cuBLASLt's kernels, whose warps hand registers to each other, so ours keep theirs."""
    text = re.sub(r'asm volatile\("setmaxnreg.*?\)\);', ";", read(name))
    for group in _PLAINER:
        for old, new in group.items() if all(old in text for old in group) else ():
            text = text.replace(old, new)
    return text


def _end_if_stuck(watcher, label, over):
    seen, tenths = None, 0
    while not over.wait(0.1):
        now = len(watcher.begun)
        seen, tenths = now, tenths + 1 if now == seen and now > watcher.ended else 0
        if tenths > STUCK_TENTHS:
            print(f"{label}: {watcher.begun[-1]} does not end", flush=True)
            os._exit(1)


def work(tool, claims, pattern):
    """Runs the cases that no other process of this tool has claimed."""
    importlib.import_module("cudaep.device.cuda.device")  # it runs ldconfig, which hangs while the tool attaches
    if tool == "racecheck":
        sources.read = _for_racecheck
    names = [name for name in CASES if re.search(pattern, name)]
    for name in names:
        claim, began, over = Path(claims, f"{tool}, {name}"), time.perf_counter(), threading.Event()
        try:
            claim.touch(exist_ok=False)
        except FileExistsError:
            continue
        with isolated(sampled=tool == "racecheck") as watcher:
            threading.Thread(target=_end_if_stuck, args=(watcher, claim.name, over), daemon=True).start()
            try:
                CASES[name]()
            except Error as error:
                sys.exit(f"{claim.name}, at {watcher.begun[-1:]}: {error}")
        over.set()
        claim.write_text(kernels := " ".join(sorted(set(watcher.begun))))
        print(f"{claim.name}: {time.perf_counter() - began:.1f} s, {kernels}", flush=True)
    Path(claims, tool).touch()


def faults_found(tool, claims, pattern):
    """A fault may end a process, and the next then goes on with the cases that are left."""
    worker = sys.executable, "-m", __spec__.name, pattern, "--claims", claims, "--tools", tool
    command = "compute-sanitizer", f"--tool={tool}", *TOOLS[tool], *OPTIONS, *worker
    faults, before = 0, None
    while before != (before := set(os.listdir(claims))) and tool not in before:
        faults += bool(subprocess.run(command, check=False).returncode)
    return faults


def packaged_kernels():
    texts = (path.read_text() for path in Path(sources.__file__).parent.glob("*.cu"))
    entry = r"__global__ void\s+(?:__launch_bounds__\(.*?\)\s+)*(\w+)\("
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
    tools = given.tools * max(given.n // len(given.tools), 1)
    with tempfile.TemporaryDirectory() as claims, ThreadPoolExecutor(len(tools)) as pool:
        faults = sum(pool.map(lambda tool: faults_found(tool, claims, given.cases), tools))
        launched = {name for claim in Path(claims).iterdir() for name in claim.read_text().split()}
    print("Not run in isolation:", ", ".join(sorted(packaged_kernels() - launched)))
    print(f"{faults} processes found a fault.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main())
