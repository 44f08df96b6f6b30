"""The scratch memory of a session's runs, which takes room from the weights and later gives it back."""

from collections.abc import Callable

from cudaep.device.interface import Stream
from cudaep.memory.arena import Arena
from cudaep.residency.holder import Holder

PATIENCE = 32  # runs: shapes that come round sooner than this never make weights move twice


class Workspace:
    """`forget` drops all that holds addresses in it."""

    def __init__(self, arena: Arena, stream: Stream, holder: Holder, forget: Callable[[], None]) -> None:
        self._arena, self._stream, self._holder, self._forget = arena, stream, holder, forget
        self._runs = self._most = 0
        self._first = True

    def address(self, nbytes: int) -> int:
        """Of at least so many bytes. Their contents last for one run."""
        before = self._arena.address
        try:
            self._arena.grow(nbytes, self._stream)
        finally:
            if self._arena.address != before:
                self._forget()
        if self._first:  # until now, the weights have left room for the nominal shapes
            self._first = False
            if self._holder.paging and self._holder.would_take_back(0):
                self._holder.take_back()
        return self._arena.address

    def count_run(self, nbytes: int) -> None:
        """While the holder is paging."""
        self._runs, self._most = self._runs + 1, max(self._most, nbytes)

    def review(self) -> None:
        """Between runs: hands what the latest ones did not need to the weights."""
        if self._runs < PATIENCE:
            return
        needed, self._runs, self._most = self._arena.rounded(self._most), 0, 0
        if self._holder.would_take_back(self._arena.nbytes - needed):
            if needed < self._arena.nbytes:
                self._forget()
                self._arena.shrink_for(needed, self._stream)
                self._arena.grow(needed, self._stream, slack=False)
            self._holder.take_back()
