"""Planning makes many objects and little garbage, and the cyclic collector would take a fifth of its time."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_RARELY = 1_000_000  # new objects between collections, which still bounds other threads' garbage


@contextmanager
def rarely_collecting() -> Iterator[None]:
    """The first to enter restores the thresholds. Whether the collector is enabled stays the program's business."""
    before = gc.get_threshold()
    if raised := 0 < before[0] < _RARELY:
        gc.set_threshold(_RARELY, *before[1:])
    try:
        yield
    finally:
        if raised and gc.get_threshold()[0] == _RARELY:
            gc.set_threshold(*before)
