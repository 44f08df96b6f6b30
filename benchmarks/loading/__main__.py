"""Time the loading of a decoder beside its peers, each in a new process, and write the results as JSON."""

import argparse
import json
import os
import statistics
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks import models
from benchmarks.loading import disk, processes
from benchmarks.loading.processes import opened
from benchmarks.progress import save, today
from benchmarks.results import Record
from cudaep.kernels import cache

ROWS = ("warm", "cold", "bytes")
COPIERS = ("cudaep", "instanttensor", "instanttensor-mmap", "cufile")
READY_TARGET, TOKEN_TARGET, DISK_TARGET = 1.7, 1.3, 0.95
MOST_PACKED_COST = 1.15
OURS = {"cudaep": "raw", "cudaep-packed": "packed", "cudaep-generator": "packed, by `Generator`"}
UNPLANNED = "cudaep-unplanned"  # as when a model is opened for the first time
MOST_HOST_BYTES = 1_500_000_000


def _row(name: str, times: Record, ours: str, peer: str, target: float | None) -> Record:
    """`times` has milliseconds by way, or why there are none."""
    own, theirs = times.get(ours), times.get(peer)
    ratio = theirs / own if isinstance(own, float) and isinstance(theirs, float) else None
    return {"name": name, "ms": times, "ours": ours, "peer": peer, "ratio": ratio, "target": target}


def _median(found: Record, key: str) -> float | str:
    return found.get("failure") or statistics.median(found[key])


def _check(found: dict[str, Record]) -> None:
    processes.check_against(found["cudaep"], found.get("ort", {}))
    if found["cudaep-packed"].get("values") != found["cudaep"].get("values"):
        found["cudaep-packed"].setdefault("failure", "its logits are not those of the raw weights")
    for engine in OURS:
        if found[engine].get("peak_host_bytes", 0) > MOST_HOST_BYTES:
            found[engine]["failure"] = f"it held {found[engine]['peak_host_bytes']:,} bytes of host memory"


def warm(path: Path, call: str, peers: list[str], repeats: int) -> Iterator[Record]:
    disk.read_ms(f"{path}.data", direct=False)
    engines = [*OURS, *{"ort"}.intersection(peers)]
    with ThreadPoolExecutor(2) as threads:  # fills our cache, and the page cache with the libraries
        list(threads.map(lambda engine: opened(engine, path, call, fill_cache=True), engines))
    found = {engine: opened(engine, path, call, reopenings=repeats) for engine in engines}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "kernels").symlink_to(cache.folder())
        found[UNPLANNED] = opened(UNPLANNED, path, call, {"CUDAEP_CACHE_DIR": folder}, reopenings=repeats)
    _check(found)
    ready = {engine: _median(own, "ready_ms") for engine, own in found.items()}
    token = {engine: processes.first_result_ms(own) for engine, own in found.items()}

    def row(name: str, times: Record, ours: str, peer: str, target: float | None) -> Record:
        return _row(name, times, ours, peer, target) | {"metrics": found[ours].get("metrics", {})}

    yield row("session ready, raw", ready, "cudaep", "ort", READY_TARGET)
    yield row("session ready, packed", ready, "cudaep-packed", "ort", None)
    yield row("session ready, packed against raw", ready, "cudaep-packed", "cudaep", 1 / MOST_PACKED_COST)
    yield row("session ready, raw, with no stored plan", ready, UNPLANNED, "ort", None)
    yield row("new process to first token, raw, with no stored plan", token, UNPLANNED, "ort", None)
    for engine, name in OURS.items():
        peaks = {"peak_host_bytes": {way: found.get(way, {}).get("peak_host_bytes") for way in (engine, "ort")}}
        yield row(f"new process to first token, {name}", token, engine, "ort", TOKEN_TARGET) | peaks


def cold(path: Path, call: str, repeats: int) -> Iterator[Record]:
    found = opened("cudaep-packed", path, call, reopenings=repeats, cold=True)
    raw = statistics.median(disk.read_ms(f"{path}.data", direct=True) for _ in range(repeats))
    times = {"cudaep-packed": _median(found, "ready_ms"), "raw direct read": raw}
    row = _row("session ready, packed, from a cold disk", times, "cudaep-packed", "raw direct read", DISK_TARGET)
    yield row | {"metrics": found.get("metrics", {})}


def copied(path: Path, peers: list[str], repeats: int, scratch: str | None) -> Iterator[Record]:
    ways = [way for way in COPIERS if way.partition("-")[0] in ("cudaep", *peers)]
    found = processes.child("copiers", os.environ, data=f"{path}.data", ways=ways, repeats=repeats, scratch=scratch)
    times = {way: _median(found.get(way, found), "times_ms") for way in ways}
    best = min((way for way in ways[1:] if isinstance(times[way], float)), key=times.__getitem__, default="")
    yield _row("bytes only, by `load_ranges`", times, "cudaep", best, None)


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading", description=__doc__)
    parser.add_argument("--model", default="llama-8b-bf16", choices=["llama-8b-bf16", "llama-1b-fp16"])
    parser.add_argument("--models", type=Path, metavar="FOLDER", help="ready models, as FOLDER/NAME/model.onnx")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=ROWS)
    peers = ["ort", "instanttensor", "cufile"]
    parser.add_argument("--peers", nargs="+", choices=[*peers, "none"], default=peers)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--cold-repeats", type=int, default=1)
    parser.add_argument("--scratch", metavar="FOLDER", help="where the bytes row keeps a copy of the weights")
    parser.add_argument("--output", type=Path, metavar="FILE", default=Path(__file__).with_name("results.json"))
    args = parser.parse_args()

    path = models.provide(args.model, args.models).absolute()
    call = processes.saved(processes.prompt_call(path))
    measures = {
        "warm": warm(path, call, args.peers, args.repeats),
        "bytes": copied(path, args.peers, args.repeats, args.scratch),
        "cold": cold(path, call, args.cold_repeats),  # last, since it empties the page cache
    }
    results: Record = {
        "date": today(),
        **processes.machine(),
        "model": args.model,
        "bytes": Path(f"{path}.data").stat().st_size,
        "loading": [],
    }
    for row in (row for name, rows in measures.items() if name in args.rows for row in rows):
        results["loading"].append(row)
        save(results, args.output)
        print(json.dumps(row), flush=True)
    return any(isinstance(ms, str) for row in results["loading"] for way, ms in row["ms"].items() if "cudaep" in way)


if __name__ == "__main__":
    sys.exit(main())
