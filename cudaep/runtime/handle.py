"""The life of what a user opens: calls take turns, a forked child is refused, and closing frees everything."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING, Generic, Protocol, Self, TypeVar

from cudaep import watch
from cudaep.errors import Error
from cudaep.observe import opened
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
        lock: "threading.Lock | threading.RLock",
        recipe: Recipe | None = None,
    ) -> None:
        self._noun, self._engine, self._lock, self._recipe = noun, engine, lock, recipe
        self.name = recipe.name if recipe else "model"
        self._closed = False
        self._finalizer = weakref.finalize(self, process.release, resources)
        self._finalizer.atexit = False  # other threads and exit handlers may still be running it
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

    def _turn(self) -> "threading.Lock | threading.RLock":
        if process.forked:
            process.refuse_if_forked()  # before the lock, which a thread of the parent may have held
        return self._lock

    def _open(self) -> E:
        if self._closed:
            raise Error(f"the {self._noun} is closed. Open a new one.")
        return self._engine

    def _awake(self) -> E:
        """Within a turn, for a call that runs the model."""
        return self._open()

    def close(self) -> None:
        """Give back all device memory. Arrays that were returned stay valid."""
        if not process.forked:
            with self._lock:
                self._closed = True
                opened.withdraw(self)
                self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()
