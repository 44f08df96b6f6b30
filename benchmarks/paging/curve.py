"""One workload under limits from the smallest that works to a full fit."""

import re
import statistics
from collections.abc import Callable, Iterator
from pathlib import Path

import torch

import cudaep
from benchmarks import feeds
from benchmarks.decoding import Case, Tensors
from benchmarks.engines import gpu
from benchmarks.measure import COUNTERS, samples
from benchmarks.progress import say
from benchmarks.results import Record
from benchmarks.rows import DECODER_KINDS, Row

SHARES = (0.25, 0.5, 0.75, 0.9)  # of the weights that a run reads whole
GRANULE = 2 << 20  # the rest of a limit cannot be mapped
SLOWDOWN = 1.15
OVERHEAD_DRIFT_BYTES = 32 << 20  # graphs with copies are larger, and NVML counts in granules
SLACK_BYTES = 8 << 20  # a full fit's heaps may round differently
SAMPLE_SECONDS = 0.05
FEWEST_SAMPLES = 3


def median_ms(run: Callable[[], object]) -> tuple[float, int]:
    """And the number of calls."""
    times, _ = samples(lambda _: run(), None, SAMPLE_SECONDS, FEWEST_SAMPLES)
    return statistics.median(times) * 1e3, len(times)


def _tensors(row: Row, path: Path) -> tuple[Tensors, Tensors]:
    if row.kind in DECODER_KINDS:
        return Case.of(row, path).tensors()
    return gpu.tensors(feeds.random_feed(row, path)), gpu.tensors(feeds.blank_output(row, path))


class Curve:
    """The resident run, with raw weights, is measured first, and every other is held to its bits."""

    def __init__(self, row: Row, path: Path, rate: float) -> None:
        self._name, self._path, self._rate = row.name, path, rate
        self._inputs, self._outputs = _tensors(row, path)
        self.resident = self._measure(None)
        self._expected = self._bits()

    def point(self, limit: int, compression: str = "off") -> Record:
        point = self._judged(self._measure(limit, compression))
        say(f"{self._name} under {limit >> 20:,} MiB: {point['ms']:.3f} ms", *point["failures"])
        return point

    def points(self) -> Iterator[Record]:
        least = self._least()
        yield least
        whole = self.resident["resident_bytes"] - least["mapped_bytes"]
        shares = ((self._scratch_bytes + int(share * whole)) // GRANULE * GRANULE for share in SHARES)
        yield from (self.point(limit) for limit in shares if limit > least["limit"])
        yield self.point(self.resident["device_bytes"] + SLACK_BYTES)

    @property
    def _scratch_bytes(self) -> int:
        return int(self.resident["device_bytes"] - self.resident["resident_bytes"])

    def _bits(self) -> list[torch.Tensor]:
        return [tensor.cpu().view(torch.uint8) for tensor in self._outputs.values()]

    def _least(self) -> Record:
        """A refusal names the limit for the nominal shapes, and a second one that for these."""
        limit = 1
        while True:
            try:
                return self.point(limit)
            except cudaep.OutOfMemoryError as error:
                found = re.search(r"smallest limit that works is ([\d,]+)", str(error))
                if not found or (named := int(found[1].replace(",", ""))) <= limit:
                    raise
                limit = named

    def _measure(self, limit: int | None, compression: str = "off") -> Record:
        with cudaep.Session(self._path, memory_limit=limit, weight_compression=compression, progress=False) as session:

            def run() -> None:
                session.run(self._inputs, out=self._outputs)

            run()
            run()
            next(iter(self._outputs.values())).fill_(torch.nan)
            before = session.metrics()
            ms, runs = median_ms(run)
            after = session.metrics()
        return {
            "limit": limit,
            "ms": ms,
            "one_launch": after.replays - before.replays == runs,
            **{name: value for name, value in after.as_dict().items() if "bytes" in name or name in COUNTERS},
        }

    def _judged(self, point: Record) -> Record:
        resident = self.resident
        unavoidable = point["resident_bytes"] + point["streamed_bytes"] - (point["limit"] - self._scratch_bytes)
        floor_ms = max(resident["ms"], unavoidable / self._rate * 1e3)
        overheads = point["overhead_bytes"], resident["overhead_bytes"]
        checks = {
            "the outputs differ from the resident run's": all(map(torch.equal, self._bits(), self._expected)),
            "weights were read from disk": not point["disk_bytes"],
            "a run took more than one launch": point["one_launch"],
            "the ledger passed the limit": point["peak_device_bytes"] <= point["limit"],
            "NVML disagrees with the ledger": None not in overheads
            and abs(overheads[0] - overheads[1]) <= OVERHEAD_DRIFT_BYTES,
        }
        failures = [failure for failure, holds in checks.items() if not holds]
        return point | {"floor_ms": floor_ms, "within_target": point["ms"] <= SLOWDOWN * floor_ms, "failures": failures}
