"""Streams as lazy queues. Work runs only when the host waits or polls, in any order that the fences allow."""

import ctypes
import gc
import random
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeAlias

from cudaep.device import interface
from cudaep.device.emulator.calls import Calls, Handle
from cudaep.device.emulator.memory import Memory
from cudaep.errors import DeviceError

Work: TypeAlias = Callable[[], object]


@dataclass(eq=False)
class Queue:
    items: deque["Work | Fence"] = field(default_factory=deque)
    finished: int = 0

    def fence(self) -> "Fence":
        return Fence(self, self.finished + len(self.items))

    def can_advance(self) -> bool:
        return not isinstance(self.items[0], Fence) or self.items[0].passed()


@dataclass(frozen=True)
class Fence:
    queue: Queue
    position: int

    def passed(self) -> bool:
        return self.queue.finished >= self.position


class Scheduler:
    """As on a GPU, work that fails is reported by the next wait. Unlike there, the device stays usable."""

    def __init__(self, generator: random.Random) -> None:
        self._generator = generator
        self._busy: list[Queue] = []
        self._failure: DeviceError | None = None

    def submit(self, queue: Queue, item: Work | Fence) -> None:
        if not queue.items:
            self._busy.append(queue)
        queue.items.append(item)

    def wait(self, fence: Fence) -> None:
        while not fence.passed():
            self._advance()
        self._report()

    def wait_for_all(self) -> None:
        while self._busy:
            self._advance()
        self._report()

    def poll(self, fence: Fence) -> bool:
        """Time passes only here, so that a loop of polls ends."""
        if not fence.passed() and self._generator.getrandbits(1):
            self._advance()
        self._report()
        return fence.passed()

    def _advance(self) -> None:
        # A finalizer that waited for the device now would run later work in the middle of this work.
        collecting = gc.isenabled()
        gc.disable()
        try:
            self._run_next(self._generator.choice([queue for queue in self._busy if queue.can_advance()]))
        finally:
            if collecting:
                gc.enable()

    def _run_next(self, queue: Queue) -> None:
        item = queue.items.popleft()
        queue.finished += 1
        if not queue.items:
            self._busy.remove(queue)
        if not isinstance(item, Fence):
            try:
                item()
            except DeviceError as error:
                self._failure = self._failure or error

    def _report(self) -> None:
        failure, self._failure = self._failure, None
        if failure:
            raise failure


class Event(Handle):
    def __init__(self, calls: Calls, scheduler: Scheduler) -> None:
        super().__init__(calls, "event")
        self._scheduler = scheduler
        self.fence = Queue().fence()

    def passed(self) -> bool:
        with self._call("event_passed"):
            return self._scheduler.poll(self.fence)

    def wait(self) -> None:
        self._wait("event_wait", lambda: self._scheduler.wait(self.fence))


class Stream(Handle):
    """Ranges are checked when a copy is queued and again when it runs, which catches an early free."""

    def __init__(self, calls: Calls, scheduler: Scheduler, memory: Memory, queue: Queue, handle: int) -> None:
        super().__init__(calls, "stream")
        self._scheduler = scheduler
        self._memory = memory
        self.queue = queue
        self.handle = handle

    def submit(self, item: Work | Fence) -> None:
        self.require_open()
        self._scheduler.submit(self.queue, item)

    def record(self, event: interface.Event) -> None:
        with self._call("record"):
            _own(event).fence = self.queue.fence()

    def wait_for(self, event: interface.Event) -> None:
        with self._call("wait_for"):
            self.submit(_own(event).fence)

    def upload(self, target: int, source: int, nbytes: int) -> None:
        with self._call("upload"):
            if self._memory.pinned.overlap(source, nbytes):
                self._transfer("upload", (target, source), nbytes, lambda: ctypes.memmove(target, source, nbytes))
            else:  # the driver stages pageable memory before it returns
                self._memory.require(target, nbytes, "upload")
                staged = bytes((ctypes.c_char * nbytes).from_address(source))
                self._transfer("upload", (target,), nbytes, lambda: ctypes.memmove(target, staged, nbytes))

    def download(self, target: int, source: int, nbytes: int) -> None:
        with self._call("download"):
            pinned = self._memory.pinned.overlap(target, nbytes)
            checked = (target, source) if pinned else (source,)
            self._transfer("download", checked, nbytes, lambda: ctypes.memmove(target, source, nbytes))
            if not pinned:  # the driver returns only when pageable memory is written
                self._scheduler.wait(self.queue.fence())

    def copy(self, target: int, source: int, nbytes: int) -> None:
        with self._call("copy"):
            self._transfer("copy", (target, source), nbytes, lambda: ctypes.memmove(target, source, nbytes))

    def zero(self, target: int, nbytes: int) -> None:
        with self._call("zero"):
            self._transfer("zero", (target,), nbytes, lambda: ctypes.memset(target, 0, nbytes))

    def idle(self) -> bool:
        with self._call("stream_idle"):
            return self._scheduler.poll(self.queue.fence())

    def wait(self) -> None:
        self._wait("stream_wait", lambda: self._scheduler.wait(self.queue.fence()))

    def _transfer(self, what: str, addresses: tuple[int, ...], nbytes: int, work: Work) -> None:
        def check() -> None:
            for address in addresses:
                self._memory.require(address, nbytes, what)

        def run() -> None:
            check()
            work()

        check()
        self.submit(run)


def _own(event: interface.Event) -> Event:
    if not isinstance(event, Event):
        raise DeviceError("the event belongs to another device than the emulator.")
    event.require_open()
    return event
