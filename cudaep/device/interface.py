"""What the rest of cudaep may ask of a GPU, or of the emulator.

Addresses are integers. Any thread may call anything, and no call changes which CUDA context is
current for its caller's other libraries. Every failure is a `cudaep.Error`, and every `close()` can
be repeated.
"""

import functools
import threading
from collections.abc import Callable, Sequence
from typing import Protocol, TypeAlias, TypeVar

import numpy as np
from numpy.typing import NDArray

from cudaep.device.lane import Lane
from cudaep.plan.steps import Command, Kernel, Operand
from cudaep.plan.traits import Traits

Registers: TypeAlias = NDArray[np.int64]
T = TypeVar("T")


class Event(Protocol):
    """A fence: it passes when the work queued before its latest `record` has finished."""

    def passed(self) -> bool: ...
    def wait(self) -> None: ...
    def close(self) -> None: ...


class Stream(Protocol):
    """A queue that does not synchronise with any other by itself."""

    @property
    def handle(self) -> int:
        """The number by which DLPack and other libraries know this stream."""

    def record(self, event: Event) -> None: ...
    def wait_for(self, event: Event) -> None: ...
    def upload(self, target: int, source: int, nbytes: int) -> None: ...
    def download(self, target: int, source: int, nbytes: int) -> None: ...
    def copy(self, target: int, source: int, nbytes: int) -> None: ...
    def zero(self, target: int, nbytes: int) -> None: ...
    def idle(self) -> bool:
        """Whether all that was queued has finished."""

    def wait(self) -> None: ...
    def close(self) -> None: ...


class Graph(Protocol):
    def launch(self, stream: Stream, registers: Registers) -> None:
        """Replay. Only the arguments and grids of movable steps are read again; earlier launches keep theirs.

        A step that was skipped stays so, and no other grid may become empty.
        """

    def close(self) -> None:
        """Launches that are queued still run."""


class Program(Protocol):
    """Steps made ready to run. It reads `registers` during a call, and keeps no reference to them.

    The copy track must begin by waiting for the compute track, and that must wait for the last upload. A program
    with a copy track serves one thread at a time.
    """

    def launch(self, stream: Stream, registers: Registers) -> None: ...
    def capture(self, registers: Registers) -> Graph:
        """Record the steps without running them, or raise `CaptureError`."""

    def close(self) -> None: ...


class Device(Protocol):
    @property
    def name(self) -> str:
        """As the `device` option spells it: "cuda:0" or "emulator"."""

    @property
    def description(self) -> str:
        """The card's product name."""

    @property
    def traits(self) -> Traits: ...

    @property
    def dlpack_device(self) -> tuple[int, int]:
        """What `__dlpack_device__` answers for arrays in this device's memory."""

    @property
    def granule(self) -> int | None:
        """The unit of `reserve` and `map`, or None on a device without virtual memory management."""

    def memory_info(self) -> tuple[int, int]:
        """Free and total bytes."""

    def used_bytes(self) -> int:
        """What the driver counts for this process: contexts, kernels and other libraries' memory too."""

    def status(self) -> dict[str, float]:
        """What NVML says of the whole GPU, by names that end in their units. It leaves out what a card cannot tell."""

    def allocate(self, nbytes: int) -> int: ...
    def free(self, address: int) -> None: ...
    def reserve(self, nbytes: int) -> int: ...
    def unreserve(self, address: int, nbytes: int) -> None: ...
    def map(self, address: int, nbytes: int) -> None:
        """Back part of a reservation with new memory, which `unmap` of the same range gives back."""

    def unmap(self, address: int, nbytes: int) -> None: ...
    def create_page(self) -> int:
        """A handle to one granule of new memory, which can be mapped at several addresses at once."""

    def map_page(self, address: int, page: int) -> None:
        """`unmap` of that granule undoes this, and leaves the page's contents alone."""

    def release_page(self, page: int) -> None:
        """It must be mapped nowhere."""

    def pin(self, address: int, nbytes: int) -> int:
        """Page-lock host memory, and return the address at which kernels reach it."""

    def unpin(self, address: int) -> None: ...
    def event(self) -> Event: ...
    def stream(self) -> Stream: ...
    def lane(self, stream: Stream, events: list[Event]) -> Lane:
        """Those, for native threads."""

    def borrow_stream(self, handle: int) -> Stream:
        """A caller's stream, which `close` leaves alone. 0 and 1 are the legacy default stream."""

    def wait(self) -> None:
        """Wait for every stream, other libraries' too."""

    def load(self, kernels: Sequence[Kernel]) -> int:
        """Make kernels ready, in parallel. Returns how many had to be compiled, being in no cache."""

    def uncompiled(self, kernels: Sequence[Kernel]) -> set[Kernel]:
        """Those that `load` would have to compile, or wait for."""

    def compile_behind(self, kernels: Sequence[Kernel]) -> int:
        """Starts to compile those in other threads, in this order, and returns how many. `load` goes ahead of them."""

    def program(self, steps: Sequence[Command], register: Callable[[Operand], int]) -> Program:
        """Loads what `load` has not. `register` tells which register will hold an operand's value."""


def one_per_device(make: Callable[[Device], T]) -> Callable[[Device], T]:
    """Like `functools.cache`, but threads that race for the first call get the same object."""
    made: dict[Device, T] = {}
    lock = threading.Lock()

    @functools.wraps(make)
    def shared(device: Device) -> T:
        if device not in made:
            with lock:
                if device not in made:
                    made[device] = make(device)
        return made[device]

    return shared
