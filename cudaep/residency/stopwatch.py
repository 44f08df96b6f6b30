"""The totals of a session's paged runs. Reading the clock in a run costs a small model a tenth, so few runs do."""

from cudaep.device.interface import Device
from cudaep.kernels.clock import TOTAL
from cudaep.memory.pinned import PinnedBlock, pinned_pool

PERIOD = 16  # one run in so many is timed, and more of the first


class Stopwatch:
    def __init__(self, device: Device) -> None:
        self.streamed_bytes = 0
        self._pool = pinned_pool(device)
        self._block: PinnedBlock | None = None
        self._last = 0, 0, 0
        self._runs = self._timed_run = 0

    @property
    def address(self) -> int:
        """Of the clock's `TOTAL`, for kernels."""
        return self._block.device_address if self._block else 0

    def start(self) -> None:
        if not self._block:
            self._block = self._pool.take(TOTAL.itemsize)
            self._block.array[:] = 0

    def times_next(self, always: bool) -> bool:
        """Counts a run, and tells whether it is to read the clock."""
        self._runs += 1
        if not (always or self._runs - self._timed_run >= min(self._timed_run, PERIOD)):
            return False
        assert self._block is not None
        self._block.array.view(TOTAL)["runs"], self._timed_run = self._runs - self._timed_run, self._runs
        return True

    def totals(self) -> tuple[int, int, int]:
        """The bytes streamed, and the nanoseconds of streaming and of waiting, as the timed runs put them."""
        if not self._block:
            return self._last
        nbytes, streaming, waited, _ = self._block.array.view(TOTAL).item()
        return self.streamed_bytes, streaming * self.streamed_bytes // max(nbytes, 1), waited

    def close(self) -> None:
        self._last = self.totals()
        if self._block:
            self._block.release()
            self._block = None
