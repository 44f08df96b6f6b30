"""The sessions and generators that are open in this process."""

import itertools
import os
import weakref
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    from cudaep.observe.metrics import Metrics
    from cudaep.residency.holder import Holder


class Observed(Protocol):
    name: str
    number: int = 0  # which `enrol` gives it

    def metrics(self) -> "Metrics": ...
    def explain(self) -> str: ...
    @property
    def _holder(self) -> "Holder": ...
    def _paused(self) -> AbstractContextManager[bool]:
        """Keeps calls out, and gives whether it is still open."""


_numbers = itertools.count(1)
_open: weakref.WeakValueDictionary[int, Observed] = weakref.WeakValueDictionary()
os.register_at_fork(after_in_child=_open.clear)  # they stay the parent's


def enrol(observed: Observed) -> None:
    observed.number = next(_numbers)
    _open[observed.number] = observed


def withdraw(observed: Observed) -> None:
    _open.pop(observed.number, None)


def opened() -> list[Observed]:
    """Oldest first."""
    return [observed for reference in _open.valuerefs() if (observed := reference()) is not None]
