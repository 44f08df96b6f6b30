"""Which nodes the outputs need, and an order in which they can run."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from cudaep.errors import ModelError


class Links(NamedTuple):
    """The values that one node reads and defines."""

    name: str
    reads: Sequence[str]
    defines: Sequence[str]
    nodes: int  # itself, and those of its subgraphs


def needed_order(nodes: Sequence[Links], given: Iterable[str], outputs: Iterable[str]) -> list[int]:
    """Indices into `nodes`, ascending wherever that is valid. `given` are the inputs and initializers."""
    producers = _producers(nodes, given)

    def producer(value: str, reader: str | None) -> int | None:
        if value not in producers:
            subject = "the model's outputs name" if reader is None else f"node {reader!r} reads"
            raise ModelError(f"{subject} {value!r}, which no input, initializer or node defines.")
        return producers[value]

    parents: dict[int, list[int]] = {}
    pending = [found for value in outputs if (found := producer(value, None)) is not None]
    while pending:
        index = pending.pop()
        if index not in parents:
            name, reads, *_ = nodes[index]
            parents[index] = [found for value in reads if value and (found := producer(value, name)) is not None]
            pending += parents[index]
    return _parents_first(nodes, parents)


def _producers(nodes: Sequence[Links], given: Iterable[str]) -> dict[str, int | None]:
    producers: dict[str, int | None] = dict.fromkeys(given)
    for index, node in enumerate(nodes):
        for value in filter(None, node.defines):
            if value in producers:
                other = producers[value]
                first = "an input or initializer" if other is None else f"node {nodes[other].name!r}"
                raise ModelError(f"{value!r} is defined twice: by {first}, and by node {node.name!r}.")
            producers[value] = index
    return producers


def _parents_first(nodes: Sequence[Links], parents: dict[int, list[int]]) -> list[int]:
    placed: dict[int, None] = {}
    for root in sorted(parents):
        path = {root: None}  # a stack that can be searched
        while path:
            index = next(reversed(path))
            parent = next((parent for parent in parents[index] if parent not in placed), None)
            if parent is None:
                placed[path.popitem()[0]] = None
            elif parent in path:
                raise ModelError(f"the graph has a cycle: node {nodes[parent].name!r} depends on its own output.")
            else:
                path[parent] = None
    return list(placed)
