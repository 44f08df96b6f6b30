"""The sessions and generators that are open in this process."""

import itertools
import weakref
from contextlib import AbstractContextManager
from typing import Protocol

from cudaep.observe.metrics import Metrics
from cudaep.residency.holder import Holder


class Observed(Protocol):
    name: str
    number: int

    def metrics(self) -> Metrics: ...
    def explain(self) -> str: ...
    def _paused(self) -> AbstractContextManager[Holder | None]:
        """Keeps calls out, and gives the holder of its weights, or None if it has been closed."""


_numbers = itertools.count(1)
_open: weakref.WeakValueDictionary[int, Observed] = weakref.WeakValueDictionary()


def enrol(observed: Observed) -> None:
    observed.number = next(_numbers)
    _open[observed.number] = observed


def withdraw(observed: Observed) -> None:
    _open.pop(observed.number, None)


def opened() -> list[Observed]:
    """Oldest first."""
    return [observed for reference in _open.valuerefs() if (observed := reference()) is not None]
