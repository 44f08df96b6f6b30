"""What a long benchmark leaves behind as it goes, so that one that is cut short has not run for nothing."""

import json
import time
from pathlib import Path

from benchmarks.results import Record

_STARTED = time.perf_counter()


def say(*words: str) -> None:
    print(f"{time.perf_counter() - _STARTED:6.1f} s", *words, sep="  ", flush=True)


def save(results: Record, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(results, indent=1) + "\n")
