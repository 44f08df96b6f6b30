"""Slow set-up, such as creating a context or compiling kernels, done beside other work."""

from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

from cudaep.cancellation import POLL_SECONDS, checkpoint
from cudaep.device import load_libraries, start_driver


@contextmanager
def meanwhile(prepare: Callable[..., object], *arguments: object) -> Iterator[None]:
    """`prepare` only fills caches. So its error is dropped: whoever needs the result meets it again."""
    helper = ThreadPoolExecutor(1, "cudaep-meanwhile")
    prepared = helper.submit(prepare, *arguments)
    helper.shutdown(wait=False)
    yield
    while not wait([prepared], POLL_SECONDS).done:
        checkpoint()


@contextmanager
def starting(device: str) -> Iterator[None]:
    """Around importing and parsing, which take about as long as creating a context."""
    with meanwhile(start_driver, device):
        yield
        load_libraries(device)
