"""Memory that is backed piece by piece in the course of a load, in the order of the model's files."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

from cudaep.graph.model import Source, Stored
from cudaep.plan.weights import Weight
from cudaep.residency.uses import aligned

T = TypeVar("T", Stored, Weight)


class Room(NamedTuple):
    addresses: range
    back: Callable[[], None]  # gives them memory. It can be repeated


def in_groups(items: Iterable[T], most_bytes: int) -> Iterator[list[T]]:
    """Of neighbours. A larger item is a group of its own."""
    group: list[T] = []
    nbytes = 0
    for item in items:
        if group and nbytes + aligned(item.nbytes) > most_bytes:
            yield group
            group, nbytes = [], 0
        group.append(item)
        nbytes += aligned(item.nbytes)
    if group:
        yield group


def in_file_order(weights: Sequence[Weight], heap_bytes: int) -> list[Weight]:
    """Each heap's worth comes from one stretch of the files, and keeps its own order."""
    sources: dict[Source, int] = {}
    ranks = {weight: rank for rank, weight in enumerate(weights)}

    def position(weight: Weight) -> tuple[int, int]:
        largest = max((piece.stored for piece in weight.pieces), key=lambda stored: stored.nbytes, default=None)
        return (sources.setdefault(largest.source, len(sources)), largest.offset) if largest else (0, 0)

    groups = in_groups(sorted(weights, key=position), heap_bytes)
    return [weight for group in groups for weight in sorted(group, key=ranks.__getitem__)]
