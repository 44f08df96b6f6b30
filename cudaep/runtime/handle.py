"""The life of what a user opens: calls take turns, a forked child is refused, and closing frees everything."""

import threading
import time
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Generic, Protocol, Self, TypeVar

from cudaep import watch
from cudaep.errors import Error
from cudaep.observe import opened
from cudaep.options import Options
from cudaep.runtime import process
from cudaep.runtime.recipe import Recipe
from cudaep.runtime.turns import Turns

if TYPE_CHECKING:
    from cudaep.residency.holder import Holder


class _Engine(Protocol):
    _holder: "Holder"


E = TypeVar("E", bound=_Engine)


class Handle(Turns, opened.Observed, Generic[E]):
    """It pickles as its recipe. `name` stands for it in metrics, traces and the log, and may be changed."""

    _engine: E

    def __init__(self, noun: str, engine: E, resources: ExitStack, recipe: Recipe) -> None:
        self._noun, self._recipe = noun, recipe
        self.name = recipe.name
        self._resources = resources
        tenant, lock = engine._holder.tenant, threading.RLock()
        self._take_turns(engine, lock, tenant)
        self._finalizer = weakref.finalize(self, process.release, tenant.landlord.lock.soon, resources)
        self._finalizer.atexit = False  # other threads and exit handlers may still be running it
        tenant.used, tenant.callee, tenant.calls = time.monotonic(), None, lock
        opened.enrol(self)
        watch.log.info("opened the %s %r", noun, self.name)

    def __reduce__(self) -> tuple[object, ...]:
        self._open()
        return self._recipe.reduced(type(self), self.name)

    @property
    def _holder(self) -> "Holder":
        return self._engine._holder

    @contextmanager
    def _paused(self) -> Iterator[bool]:
        with self._turn():
            yield not self._closed

    def _open(self) -> E:
        if self._closed:
            raise Error(f"the {self._noun} is closed. Open a new one.")
        if self._tenant.flagged and not process.forked:
            with self._tenant.landlord.lock():  # another session may be taking its memory just now
                pass
        return self._engine

    def sleep(self) -> None:
        """Give back the device memory, and keep kernels, plans and graphs. The next call, or `wake`, takes it again."""
        with self._turn():
            self._open()._holder.sleep()

    def wake(self) -> None:
        """Bring back what `sleep` or other sessions have taken, and wait until it is there."""
        with self._turn():
            self._awake()._holder.store.wait()

    def set_memory_limit(self, memory_limit: int | str | None) -> None:
        """As the option of that name. Weights move at once, unless it sleeps. A refusal leaves the old limit."""
        with self._turn():
            holder = self._open()._holder
            holder.set_limit(Options(memory_limit=memory_limit).limit_bytes(holder.device.memory_info()[1]))
            self._recipe.options["memory_limit"] = memory_limit

    def close(self) -> None:
        """Give back all device memory. Arrays that were returned stay valid."""
        if not process.forked:
            with self._turn(), self._tenant.landlord.lock():
                self._closed = True
                opened.withdraw(self)
                if self._finalizer.detach():
                    self._resources.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
