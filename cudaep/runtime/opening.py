"""Creating a context takes a few tenths of a second, which importing and parsing can share."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from cudaep.cancellation import POLL_SECONDS, checkpoint
from cudaep.device import open_device


@contextmanager
def device_starting(name: str) -> Iterator[None]:
    """Whoever opens the device afterwards finds it ready, or meets the error that starting it gave."""
    starter = ThreadPoolExecutor(1, "cudaep-start")
    started = starter.submit(open_device, name)
    starter.shutdown(wait=False)
    yield
    while not wait([started], POLL_SECONDS).done:
        checkpoint()
