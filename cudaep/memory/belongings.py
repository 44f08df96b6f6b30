"""The kinds of memory, beside weights, that a session can give up."""

from abc import ABC, abstractmethod
from typing import Protocol


class Belonging(Protocol):
    """Memory that can go between calls, and come back before the next."""

    @property
    def lacking(self) -> int: ...
    def evict(self, nbytes: int) -> None:
        """Free so many bytes, or all that it has."""

    def restore(self) -> None: ...


class Scratch(Belonging, Protocol):
    """Only `spill` keeps its contents."""

    def spill(self) -> None: ...
    def drop(self) -> None:
        """Free it all, and want none of it back."""


class Pool(ABC):
    """Scratch whose idle part can simply be freed, and is taken again as calls need it."""

    lacking = 0

    @property
    @abstractmethod
    def nbytes(self) -> int: ...

    @abstractmethod
    def trim(self) -> object: ...

    def evict(self, nbytes: int) -> None:
        self.trim()

    def drop(self) -> None:
        self.trim()

    def spill(self) -> None:  # noqa: B027  # its owner may be in the middle of a change
        pass

    def restore(self) -> None:  # noqa: B027
        pass
