"""The `Device` interface on the CPU: the same kernel sources, under the least forgiving schedule."""

import itertools
import random
import threading
import weakref
from collections import Counter
from collections.abc import Callable, Sequence

from cudaep.device import interface
from cudaep.device.emulator import compiler
from cudaep.device.emulator.calls import Calls
from cudaep.device.emulator.memory import GRANULE, Memory
from cudaep.device.emulator.program import Machine, Program
from cudaep.device.emulator.streams import Event, Queue, Scheduler, Stream
from cudaep.device.lane import Lane
from cudaep.errors import DeviceError, Error
from cudaep.plan.steps import Command, Kernel, Launch, Operand
from cudaep.plan.traits import Traits

H100 = Traits(arch=90, multiprocessors=132, shared_bytes=227 << 10)
_DLPACK_EXTENSION_DEVICE = 12
_FIRST_HANDLE = 16  # CUDA and DLPack give meanings to 0, 1 and 2
_LOADING = threading.Lock()


class Emulator:
    """`seed` decides how streams, blocks and threads interleave. Device addresses are host addresses."""

    name = "emulator"
    description = "CPU emulator"
    dlpack_device = (_DLPACK_EXTENSION_DEVICE, 0)

    def __init__(self, seed: int = 0, traits: Traits = H100, capacity: int = 8 << 30, vmm: bool = True) -> None:
        self.traits = traits
        self.granule = GRANULE if vmm else None
        generator = random.Random(seed)
        self._calls = Calls()
        self._memory = Memory(capacity)
        self._scheduler = Scheduler(generator)
        self._kernels: dict[Kernel, compiler.HostKernel] = {}
        self._machine = Machine(traits, self._memory, self._kernels, generator, self._scheduler)
        self._default_queue = Queue()
        self._handles = itertools.count(_FIRST_HANDLE)
        self._streams: weakref.WeakValueDictionary[int, Stream] = weakref.WeakValueDictionary()

    @property
    def calls(self) -> Counter[str]:
        """How often each method was called. Names that several classes share have a prefix: "graph_launch"."""
        return self._calls.counts

    def fail(self, name: str, nth: int = 1, error: Error | None = None) -> None:
        """Make the `nth` call of `name` from now do nothing, and raise `error` or what a GPU would raise."""
        self._calls.fail(name, nth, error)

    def heal(self) -> None:
        """Forget the failures that have not happened yet."""
        self._calls.heal()

    def memory_info(self) -> tuple[int, int]:
        with self._calls.enter("memory_info"):
            return self._memory.capacity - self._memory.used, self._memory.capacity

    def used_bytes(self) -> int:
        return self._memory.used

    def status(self) -> dict[str, float]:
        return {"memory_used_bytes": self._memory.used, "memory_total_bytes": self._memory.capacity}

    def allocate(self, nbytes: int) -> int:
        with self._calls.enter("allocate"):
            return self._memory.allocate(nbytes)

    def free(self, address: int) -> None:
        with self._calls.enter("free"):
            self._memory.free(address)

    def reserve(self, nbytes: int) -> int:
        with self._calls.enter("reserve"):
            if self.granule is None:
                raise DeviceError("this emulator has no virtual memory management.")
            return self._memory.reserve(nbytes)

    def unreserve(self, address: int, nbytes: int) -> None:
        with self._calls.enter("unreserve"):
            self._memory.unreserve(address, nbytes)

    def map(self, address: int, nbytes: int) -> None:
        with self._calls.enter("map"):
            self._memory.map(address, nbytes)

    def unmap(self, address: int, nbytes: int) -> None:
        with self._calls.enter("unmap"):
            self._memory.unmap(address, nbytes)

    def create_page(self) -> int:
        with self._calls.enter("create_page"):
            return self._memory.create_page()

    def map_page(self, address: int, page: int) -> None:
        with self._calls.enter("map_page"):
            self._memory.map_page(address, page)

    def release_page(self, page: int) -> None:
        with self._calls.enter("release_page"):
            self._memory.release_page(page)

    def pin(self, address: int, nbytes: int) -> int:
        with self._calls.enter("pin"):
            return self._memory.pin(address, nbytes)

    def unpin(self, address: int) -> None:
        with self._calls.enter("unpin"):
            self._memory.unpin(address)

    def event(self) -> Event:
        with self._calls.enter("event"):
            return Event(self._calls, self._scheduler)

    def stream(self) -> Stream:
        with self._calls.enter("stream"):
            stream = Stream(self._calls, self._scheduler, self._memory, Queue(), next(self._handles))
            self._streams[stream.handle] = stream
            return stream

    def lane(self, stream: interface.Stream, events: list[interface.Event]) -> Lane:
        return Lane(self, stream, events)

    def borrow_stream(self, handle: int) -> Stream:
        with self._calls.enter("borrow_stream"):
            if handle in (0, 1):
                queue = self._default_queue
            elif owner := self._streams.get(handle):
                owner.require_open()
                queue = owner.queue
            else:
                raise DeviceError(f"the emulator has no stream with the handle {handle}.")
            return Stream(self._calls, self._scheduler, self._memory, queue, handle)

    def wait(self) -> None:
        with self._calls.enter("wait"):
            self._scheduler.wait_for_all()

    def load(self, kernels: Sequence[Kernel]) -> int:
        with self._calls.enter("load"):
            pass
        return self._load(kernels)

    def uncompiled(self, kernels: Sequence[Kernel]) -> set[Kernel]:
        """As if no cache had any, so that every plan starts as it does on a new machine."""
        return {kernel for kernel in kernels if kernel not in self._kernels}

    def compile_behind(self, kernels: Sequence[Kernel]) -> int:
        """Its speed is no goal, so it compiles only what runs."""
        return 0

    def program(self, steps: Sequence[Command], register: Callable[[Operand], int]) -> Program:
        self._load([step.kernel for step in steps if isinstance(step, Launch)])
        with self._calls.enter("program"):
            return Program(self._calls, self._machine, steps, register)

    def _load(self, kernels: Sequence[Kernel]) -> int:
        """Not within a call: a compiling thread may collect a session, and then needs the calls' lock to close it."""
        with _LOADING:
            missing = [kernel for kernel in kernels if kernel not in self._kernels]
            if not missing:
                return 0
            loaded, compiled = compiler.load(missing, self.traits.arch)
            self._kernels.update(zip(missing, loaded, strict=True))
            return compiled
