"""Telling the user how far a load has come."""

import sys
import time
from typing import Any

from cudaep.options import Progress

PATIENCE_SECONDS = 1.0  # a shorter load shows no bar


class Reporter:
    """True draws a bar, on a terminal only."""

    def __init__(self, progress: Progress) -> None:
        self.failed = False  # the callback raised
        self._callback = progress if callable(progress) else self._draw if progress else None
        self._bar: Any = None
        self._started = time.monotonic()
        self._done = 0

    def report(self, done: int, total: int) -> None:
        self._done = max(self._done, done)  # a fallback starts over
        if self._callback is not None:
            self.failed = True
            self._callback(self._done, total)
            self.failed = False

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()

    def _draw(self, done: int, total: int) -> None:
        if self._bar is None:
            if time.monotonic() - self._started < PATIENCE_SECONDS or not (sys.stderr and sys.stderr.isatty()):
                return
            from tqdm import tqdm

            self._bar = tqdm(desc="Loading weights", total=total, initial=done, unit="B", unit_scale=True, leave=False)
        self._bar.update(done - self._bar.n)
