"""Where the engine tells what it does: to the log, and to a trace while one is open. No call's own path comes here."""

import logging
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import TYPE_CHECKING, Literal, Protocol, TypeAlias

if TYPE_CHECKING:
    from cudaep.device.interface import Device, Program
    from cudaep.plan.steps import Command, Operand

HostLane: TypeAlias = Literal["host", "disk"]

log = logging.getLogger("cudaep")


class Watcher(Protocol):
    def span(self, lane: HostLane, name: str, nbytes: int) -> AbstractContextManager[object]: ...
    def program(
        self, device: "Device", commands: Sequence["Command"], register: Callable[["Operand"], int]
    ) -> "Program": ...


watcher: Watcher | None = None


@contextmanager
def span(lane: HostLane, name: str, nbytes: int = 0) -> Iterator[None]:
    """Around work of the host's that takes a millisecond or more. "disk" is for reading the model's files."""
    started = time.perf_counter()
    with watcher.span(lane, name, nbytes) if watcher else nullcontext():
        yield
    log.debug("%s%s: %.1f ms", name, f" ({nbytes:,} bytes)" * bool(nbytes), 1000 * (time.perf_counter() - started))


def program(device: "Device", commands: Sequence["Command"], register: Callable[["Operand"], int]) -> "Program":
    """`device.program`, for the steps of a plan."""
    return watcher.program(device, commands, register) if watcher else device.program(commands, register)
