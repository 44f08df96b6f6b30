"""All that planning may know about a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most dynamic shared memory that one block may have
