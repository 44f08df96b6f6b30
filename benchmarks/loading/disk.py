"""The page cache, and the disk's own rate."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

BLOCK_BYTES = 4 << 20
THREADS = 16


def evict(path: str) -> None:
    with open(path, "rb") as file:
        os.fsync(file.fileno())  # dirty pages would stay
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_ms(path: str, direct: bool) -> float:
    """Reads the whole file and drops its bytes. Unless `direct`, that leaves it in the page cache."""
    descriptor, size = os.open(path, os.O_RDONLY | direct * os.O_DIRECT), os.path.getsize(path)
    positions = iter(range(0, size, BLOCK_BYTES))

    def read(_: int) -> None:
        with mmap.mmap(-1, BLOCK_BYTES, mmap.MAP_PRIVATE) as block:
            for position in positions:
                os.preadv(descriptor, [block], position)

    try:
        start = time.perf_counter()
        with ThreadPoolExecutor(THREADS) as threads:
            list(threads.map(read, range(THREADS)))
        return (time.perf_counter() - start) * 1e3
    finally:
        os.close(descriptor)
