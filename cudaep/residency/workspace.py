"""The scratch memory of a session's runs, which takes room from the weights and later gives it back."""

from collections.abc import Callable

import numpy as np

from cudaep.device.interface import Stream
from cudaep.dtypes import Array
from cudaep.memory.arena import Arena
from cudaep.residency.holder import Holder

PATIENCE = 32  # runs: shapes that come round sooner than this never make weights move twice


class Workspace:
    """`forget` drops all that holds addresses in it."""

    def __init__(self, arena: Arena, stream: Stream, holder: Holder, forget: Callable[[], None]) -> None:
        self._arena, self._stream, self._holder, self._forget = arena, stream, holder, forget
        self._runs = self._most = 0
        self._first = True
        self._wanted = 0  # what it held before it was evicted
        self._spilled: Array | None = None
        holder.tenant.scratch.append(self)

    @property
    def lacking(self) -> int:
        return max(self._wanted - self._arena.nbytes, 0)

    def evict(self, nbytes: int) -> None:
        arena = self._arena
        if not arena.grows_in_place:
            self.drop()
        elif arena.nbytes:
            self._wanted = max(self._wanted, arena.nbytes)
            arena.shrink_for(max(arena.nbytes - arena.rounded(nbytes), 0), self._stream)

    def restore(self) -> None:
        self._arena.grow(self._wanted, self._stream, slack=False)
        if self._spilled is not None:
            self._stream.upload(self._arena.address, self._spilled.ctypes.data, self._spilled.nbytes)
            self._stream.wait()
        self._wanted, self._spilled = 0, None

    def spill(self) -> None:
        if self._arena.grows_in_place and self._arena.nbytes:
            spilled = np.empty(self._arena.nbytes, np.uint8)
            self._stream.download(spilled.ctypes.data, self._arena.address, spilled.nbytes)
            self._stream.wait()
            self._spilled = spilled
            self.evict(spilled.nbytes)

    def drop(self) -> None:
        """Between calls: holds nothing, until the next one says what it needs."""
        self._stream.wait()
        self._forget()
        self._arena.shrink_for(0, self._stream)
        self._wanted, self._spilled, self._first = 0, None, True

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
