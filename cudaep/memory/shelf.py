"""Where a pool keeps its idle buffers: by size class, most recently released first, and within bounds."""

import threading
from collections import defaultdict, deque
from collections.abc import Callable
from typing import Generic, Protocol, TypeVar

_PATIENCE = 64  # takes, after which an unused buffer no longer counts as part of a loop


class _Buffer(Protocol):
    @property
    def size(self) -> int: ...


B = TypeVar("B", bound=_Buffer)


def size_class(nbytes: int, smallest: int) -> int:
    """A multiple of `smallest` that wastes under a quarter of the request, and under a sixteenth past 64 MiB."""
    if nbytes <= smallest:
        return smallest
    step = max(smallest, 1 << (nbytes - 1).bit_length() - (3 if nbytes <= 2**26 else 5))
    return -(-nbytes // step) * step


class Shelf(Generic[B]):
    """`free` is called with batches of buffers, from `take` and `clear` only, and with no lock held.

    The bounds hold before the pool allocates, and soon after buffers fall out of use. A steady loop
    keeps its buffers even if they pass the bounds, since it would otherwise allocate on every turn.
    """

    def __init__(self, most_bytes: int, most_buffers: int, free: Callable[[list[B]], None]) -> None:
        self._most_bytes, self._most_buffers, self._free = most_bytes, most_buffers, free
        self._lock = threading.Lock()
        self._arrivals: deque[B] = deque()
        self._idle: defaultdict[int, list[tuple[int, B]]] = defaultdict(list)  # with the take at which each came
        self._takes = self._bytes = self._count = 0
        # Finalizers call this at any point, inside `take` too, so it only appends.
        self.put: Callable[[B], None] = self._arrivals.append

    def take(self, size: int, usable: Callable[[B], bool]) -> B | None:
        found = None
        with self._lock:
            self._takes += 1
            self._admit()
            stack = self._idle[size]
            index = len(stack)
            while index:
                index -= 1
                if usable(stack[index][1]):
                    found = stack.pop(index)[1]
                    self._bytes -= size
                    self._count -= 1
                    break
            if self._bytes <= self._most_bytes and self._count <= self._most_buffers:
                return found
            if found is not None and self._takes % _PATIENCE:
                return found
            latest = self._takes if found is None else self._takes - _PATIENCE
            victims = self._evict(latest, self._most_bytes // 2, self._most_buffers // 2)
        try:
            self._discard(victims)
        except BaseException:
            if found is not None:
                self.put(found)
            raise
        return found

    def clear(self) -> None:
        with self._lock:
            self._admit()
            victims = self._evict(self._takes, 0, 0)
        self._discard(victims)

    def _admit(self) -> None:
        while self._arrivals:
            buffer = self._arrivals.popleft()
            self._idle[buffer.size].append((self._takes, buffer))
            self._bytes += buffer.size
            self._count += 1

    def _evict(self, latest: int, keep_bytes: int, keep_buffers: int) -> list[B]:
        """Oldest first, of those that came by take number `latest`."""
        victims = []
        for arrival, size in sorted((arrival, size) for size, stack in self._idle.items() for arrival, _ in stack):
            if arrival > latest or (self._bytes <= keep_bytes and self._count <= keep_buffers):
                break
            victims.append(self._idle[size].pop(0)[1])
            self._bytes -= size
            self._count -= 1
        return victims

    def _discard(self, victims: list[B]) -> None:
        """`free` removes from the list what it has dealt with. The rest is idle again."""
        try:
            if victims:
                self._free(victims)
        finally:
            self._arrivals.extend(victims)
