"""What a long benchmark leaves behind as it goes, so that one that is cut short has not run for nothing."""

import datetime
import json
import time
from pathlib import Path
from typing import Any

_STARTED = time.perf_counter()


def today() -> str:
    return datetime.datetime.now(datetime.UTC).date().isoformat()


def say(*words: str) -> None:
    print(f"{time.perf_counter() - _STARTED:6.1f} s", *words, sep="  ", flush=True)


def save(results: dict[str, Any], path: Path) -> None:
    """Whenever the run is stopped, the file is whole."""
    path.parent.mkdir(parents=True, exist_ok=True)
    unfinished = path.with_name(f"{path.name}.part")
    unfinished.write_text(json.dumps(results, indent=1) + "\n")
    unfinished.replace(path)
