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

if TYPE_CHECKING:
    from cudaep.residency.holder import Holder


class _Engine(Protocol):
    _holder: "Holder"


E = TypeVar("E", bound=_Engine)


class Handle(opened.Observed, Generic[E]):
    """It pickles as its recipe. `name` stands for it in metrics, traces and the log, and may be changed."""

    def __init__(
        self,
        noun: str,
        engine: E,
        resources: ExitStack,
        lock: "threading.RLock",
        recipe: Recipe | None = None,
    ) -> None:
        self._noun, self._engine, self._lock, self._recipe = noun, engine, lock, recipe
        self.name = recipe.name if recipe else "model"
        self._closed, self._resources = False, resources
        self._tenant = tenant = engine._holder.tenant
        self._finalizer = weakref.finalize(self, process.release, tenant.landlord.soon, resources)
        self._finalizer.atexit = False  # other threads and exit handlers may still be running it
        tenant.used, tenant.callee, tenant.calls = time.monotonic(), None, lock
        opened.enrol(self)
        watch.log.info("opened the %s %r", noun, self.name)

    def __reduce__(self) -> tuple[object, ...]:
        self._open()
        assert self._recipe is not None
        return self._recipe.reduced(type(self), self.name)

    @property
    def _holder(self) -> "Holder":
        return self._engine._holder

    @contextmanager
    def _paused(self) -> Iterator[bool]:
        with self._turn():
            yield not self._closed

    def _turn(self) -> "threading.RLock":
        if process.forked:
            process.refuse_if_forked()  # before the lock, which a thread of the parent may have held
        self._tenant.landlord.note_call(self._tenant)
        return self._lock

    def _open(self) -> E:
        if self._closed:
            raise Error(f"the {self._noun} is closed. Open a new one.")
        if self._tenant.flagged and not process.forked:
            with self._tenant.landlord.lock():  # another session may be taking its memory just now
                pass
        return self._engine

    def _awake(self) -> E:
        """Within a turn, for a call that runs the model."""
        tenant = self._tenant
        tenant.thread, tenant.used, tenant.callee = threading.get_ident(), time.monotonic(), None
        if tenant.flagged or self._closed:
            self._open()._holder.wake()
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
            if self._recipe:
                self._recipe._options["memory_limit"] = memory_limit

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
