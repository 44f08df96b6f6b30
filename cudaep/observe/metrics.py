"""A session's metrics."""

import dataclasses
from dataclasses import dataclass
from typing import Any

from cudaep.memory.pinned import PinnedBlock


def counter(meaning: str) -> Any:
    """A field that only grows, from when the session opened."""
    return dataclasses.field(default=0, metadata={"meaning": meaning, "grows": True})


def gauge(meaning: str, default: float | None = 0) -> Any:
    return dataclasses.field(default=default, metadata={"meaning": meaning, "grows": False})


@dataclass(slots=True)
class Metrics:
    """docs/metrics.md says more of each."""

    launches: int = counter("Calls whose steps were launched one by one")
    captures: int = counter("Graphs captured")
    replays: int = counter("Calls that were one graph launch")
    fallbacks: int = counter("Launches that were due to a failed capture, or to weights on disk")
    invalidations: int = counter("Graphs dropped because memory moved")
    seams: int = counter("Times that a call stopped for the host between segments")
    host_nodes: int = counter("Nodes that ran on onnx.reference")
    plans: int = counter("Plans made")
    kernels_compiled: int = counter("Kernels that were in no cache")
    resident_bytes: int = gauge("Weights in device memory")
    streamed_bytes: int = gauge("Weights that each run copies from pinned memory")
    mapped_bytes: int = gauge("Weights that are read in place in pinned memory")
    disk_bytes: int = gauge("Weights that each run reads from disk")
    absent_bytes: int = gauge("Weights that are evicted until the next call")
    shared_bytes: int = gauge("Device memory that is shared with other sessions of the same file")
    ring_bytes: int = gauge("Device memory that streamed weights pass through")
    packed_bytes: int = gauge("Weights that are held in packed form")
    compression_ratio: float = gauge("The weights' raw bytes over their bytes as held", 1.0)
    pinned_weight_bytes: int = gauge("What counts against host_memory_limit")
    byte_hit_rate: float = gauge("The share that is kept, of the weights that are not mapped", 1.0)
    evicted_bytes: int = counter("Kept weights that were given up")
    moves: int = counter("Changes of the placement")
    refills: int = counter("Times that evicted weights were brought back")
    link_bytes_per_second: int = gauge("The mean rate at which weights were streamed")
    weight_wait_microseconds: int = counter("How long steps waited for streamed weights")
    device_bytes: int = gauge("What counts against memory_limit")
    peak_device_bytes: int = gauge("The most that has counted against memory_limit")
    overhead_bytes: int | None = gauge("What the driver counts beside all that cudaep holds", None)
    htod_bytes: int = counter("Weights and inputs copied from the host to the device")
    loaded_bytes: int = counter("Weights that the loader took from the model")
    direct_read_bytes: int = counter("Bytes that the loader read past the page cache")
    load_microseconds: int = counter("How long loading took")
    load_fallbacks: int = counter("Loads that failed, and were done again in the ordinary way")
    pinned_allocations: int = counter("New blocks of pinned memory for inputs and outputs")
    pinned_reuses: int = counter("Blocks of pinned memory that came from the pool")

    def as_dict(self) -> dict[str, int | float | None]:
        return dataclasses.asdict(self)

    def count_pinned(self, block: PinnedBlock) -> PinnedBlock:
        if block.reused:
            self.pinned_reuses += 1
        else:
            self.pinned_allocations += 1
        return block
