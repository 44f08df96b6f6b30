"""A session's counters."""

import dataclasses
from dataclasses import dataclass

from cudaep.memory.pinned import PinnedBlock


@dataclass(slots=True)
class Metrics:
    """Counts since the session opened. docs/api.md says what each means."""

    launches: int = 0
    captures: int = 0
    replays: int = 0
    fallbacks: int = 0
    invalidations: int = 0
    plans: int = 0
    kernels_compiled: int = 0
    resident_bytes: int = 0
    streamed_bytes: int = 0
    mapped_bytes: int = 0
    disk_bytes: int = 0
    ring_bytes: int = 0
    packed_bytes: int = 0
    compression_ratio: float = 1.0
    pinned_weight_bytes: int = 0
    byte_hit_rate: float = 1.0
    evicted_bytes: int = 0
    moves: int = 0
    link_bytes_per_second: int = 0
    weight_wait_microseconds: int = 0
    device_bytes: int = 0
    peak_device_bytes: int = 0
    overhead_bytes: int | None = None
    htod_bytes: int = 0
    loaded_bytes: int = 0
    direct_read_bytes: int = 0
    load_microseconds: int = 0
    load_fallbacks: int = 0
    pinned_allocations: int = 0
    pinned_reuses: int = 0

    def as_dict(self) -> dict[str, int | float | None]:
        return dataclasses.asdict(self)

    def count_pinned(self, block: PinnedBlock) -> PinnedBlock:
        if block.reused:
            self.pinned_reuses += 1
        else:
            self.pinned_allocations += 1
        return block
