"""All that planning may know about a device."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Traits:
    arch: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most dynamic shared memory that one block may have

    def share_of_shared(self, blocks: int) -> int:
        """The most for each of so many blocks on one multiprocessor. The driver keeps 1 KiB for each."""
        return (self.shared_bytes + 1024) // blocks - 1024
