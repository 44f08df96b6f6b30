"""Time a new process to its first result, with an empty and a warm cache, beside ONNX Runtime. Write it as JSON."""

import argparse
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from fnmatch import fnmatch
from pathlib import Path

from benchmarks import feeds, models, rows
from benchmarks.loading import disk, processes
from benchmarks.loading.processes import opened
from benchmarks.progress import save, say, today
from benchmarks.results import Record
from benchmarks.starting.report import misses
from cudaep.kernels import cache

IMPORTS, PREPARED_AT_ONCE = 5, 8
FIRST_ROWS = {row.model: row for row in reversed(rows.ROWS) if row.kind in ("forward", "decode")}
_IMPORT = "import time; start = time.perf_counter(); import cudaep; print(time.perf_counter() - start)"


def import_ms() -> float:
    command, environment = [sys.executable, "-c", _IMPORT], processes.environment()
    times = [float(subprocess.check_output(command, cwd=processes.ROOT, env=environment)) for _ in range(IMPORTS)]
    return statistics.median(times) * 1e3


def _call(model: str, path: Path) -> str:
    if model in models.DECODERS + models.WIDE_DECODERS:
        return processes.saved(processes.prompt_call(path))
    return processes.saved(processes.call_of(path, feeds.random_feed(FIRST_ROWS[model], path)))


def prepare(paths: dict[str, Path]) -> None:
    """Writes both engines' bytecode. Each model's libraries come into the page cache, and the driver's cache fills."""
    jobs = [("cudaep-packed", next(iter(paths))), *(("ort", model) for model in paths)]
    with ThreadPoolExecutor(PREPARED_AT_ONCE) as threads:
        for engine, model in jobs:
            threads.submit(opened, engine, paths[model], _call(model, paths[model]))


def measure(model: str, path: Path) -> Record:
    """Warm kernels are those of the user's own cache. NVRTC keeps what it compiles in the driver's cache too."""
    for file in path.parent.glob(f"{path.name}*"):
        disk.read_ms(str(file), direct=False)
    call = _call(model, path)
    with tempfile.TemporaryDirectory() as scratch:

        def ours(folder: str, fill_cache: bool = False) -> Record:
            caches = {"CUDAEP_CACHE_DIR": os.path.join(scratch, folder), "CUDA_CACHE_PATH": scratch}
            return opened("cudaep-packed", path, call, caches, fill_cache=fill_cache)

        empty = ours("empty")
        for folder in Path(scratch, "warm"), cache.folder():
            folder.mkdir(parents=True, exist_ok=True)
        Path(scratch, "warm", "kernels").symlink_to(cache.folder().absolute())
        unplanned = ours("warm", fill_cache=True)
        if unplanned.get("metrics", {}).get("kernels_compiled"):  # they were not warm yet
            shutil.rmtree(Path(scratch, "warm", "plans"), ignore_errors=True)
            unplanned = ours("warm")
        warm = ours("warm")
    found = {"empty": empty, "unplanned": unplanned, "warm": warm, "ort": opened("ort", path, call)}
    processes.check_against(empty, found["ort"])
    for later in (own for own in (unplanned, warm) if own.get("values") != empty.get("values")):
        later.setdefault("failure", "it gave other bits than with an empty cache")
    return {
        "model": model,
        "ms": {way: processes.first_result_ms(own) for way, own in found.items()},
        "metrics": {way: found[way].get("metrics", {}) for way in ("empty", "warm")},
    }


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.starting", description=__doc__)
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="where the models are, or are made")
    parser.add_argument("--rows", nargs="+", default=["*"], metavar="PATTERN", help="models' names, or shell patterns")
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    args = parser.parse_args()
    names = [name for pattern in args.rows for name in reversed(FIRST_ROWS) if fnmatch(name, pattern)]
    if not names:
        parser.error(f"no model matches. They are {', '.join(reversed(FIRST_ROWS))}")

    paths = {name: models.provide(name, args.models) for name in names}
    prepare(paths)
    results: Record = {"date": today(), **processes.machine(), "import_ms": import_ms(), "starting": []}
    for name, path in paths.items():
        results["starting"].append(row := measure(name, path))
        save(results, args.output)
        say(name, str(row["ms"]), *misses(row))
    return any(isinstance(ms, str) for row in results["starting"] for ms in row["ms"].values())


if __name__ == "__main__":
    sys.exit(main())
