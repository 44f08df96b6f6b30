"""Cuts boxes into fillings of a slot: what is read into it, and which box then lies where."""

import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from cudaep.graph.files import File
from cudaep.graph.model import Source
from cudaep.kernels.scatter import READ_BYTES
from cudaep.plan.sizes import round_up
from cudaep.residency.boxes import Box

PAGE = 4096  # direct reads move whole pages
_LEAST_DIRECT_BYTES = 1 << 18
_LEAST_RUN_BYTES = 1024  # a system call costs as much as copying this
_TILE_ROWS = 128, 16, 1  # cuts between whole tiles of the kernel keep its writes wide


class Read(NamedTuple):
    """So many `runs` of `nbytes`, which lie `stride` apart in the source, and side by side from `place` on in the slot.

    If it is `paged`, its whole pages have room in the slot, at multiples of the page size.
    """

    source: Source
    position: int
    nbytes: int
    place: int
    runs: int = 1
    stride: int = 0
    paged: bool = False


@dataclass
class Filling:
    reads: list[Read] = field(default_factory=list)
    boxes: list[tuple[int, Box]] = field(default_factory=list)  # each with the place of its first element
    nbytes: int = 0

    def add_range(self, boxes: list[Box]) -> None:
        """One read, from the first byte of any box to the last."""
        source, start = boxes[0].source, min(box.position for box in boxes)
        nbytes = max(box.end for box in boxes) - start
        paged = _is_paged(source, nbytes)
        place = round_up(self.nbytes, PAGE) + start % PAGE if paged else self.nbytes
        self.reads.append(Read(source, start, nbytes, place, paged=paged))
        self.boxes += [(place + box.position - start, box) for box in boxes]
        self.nbytes = round_up(place + nbytes, PAGE if paged else READ_BYTES)

    def add_runs(self, box: Box) -> None:
        """Only the box's own bytes are read, and they lie row-major in the slot."""
        if box.end - box.position == box.nbytes:
            return self.add_range([box])
        *outer, count, length = box.shape
        run, stride, place = length * box.itemsize, box.source_strides[-2] * box.itemsize, self.nbytes
        for number, index in enumerate(itertools.product(*map(range, outer))):
            position = box.part(index, box.shape).position
            self.reads.append(Read(box.source, position, run, place + number * count * run, count, stride))
        packed = tuple(math.prod(box.shape[axis + 1 :]) for axis in range(len(box.shape)))
        self.boxes.append((place, box._replace(source_strides=packed)))
        self.nbytes = round_up(place + box.nbytes, READ_BYTES)


def _is_paged(source: Source, nbytes: int) -> bool:
    return nbytes >= _LEAST_DIRECT_BYTES and isinstance(source, File)


def _slack(source: Source, nbytes: int) -> int:
    """The most that a range takes of a slot beyond its bytes: alignment, and an element that straddles its end."""
    return 4 * PAGE if _is_paged(source, nbytes) else 2 * READ_BYTES


def fillings(boxes: Iterable[Box], slot_bytes: int) -> Iterator[Filling]:
    """In the order of their sources' bytes, so that boxes which share a range, or adjoin, share a read."""
    filling = Filling()
    for group, start, end in _neighbours(boxes):
        room = slot_bytes - _slack(group[0].source, slot_bytes)
        wanted = sum(box.nbytes for box in group)
        sparse = 2 * wanted <= end - start and all(box.shape[-1] * box.itemsize >= _LEAST_RUN_BYTES for box in group)
        if sparse:
            for part in (part for box in group for part in _bounded(box, room)):
                if filling.nbytes + part.nbytes > room:
                    yield filling
                    filling = Filling()
                filling.add_runs(part)
            continue
        waiting, begun = [(box, box.end) for box in reversed(group)], []
        while start < end:
            if filling.nbytes + min(end - start, room // 2) > room:
                yield filling
                filling = Filling()
            stop = start + room - filling.nbytes
            while waiting and waiting[-1][0].position < stop:
                begun.append(waiting.pop())
            stop = _cut(next((box for box, box_end in begun if box_end > stop), None), start, stop)
            if parts := [part for box, _ in begun for part in box.within(start, stop)]:
                filling.add_range(parts)
            start, begun = stop, [entry for entry in begun if entry[1] > stop]
    if filling.reads:
        yield filling


def _neighbours(boxes: Iterable[Box]) -> Iterator[tuple[list[Box], int, int]]:
    """Groups that overlap or adjoin, with where they start and end."""
    by_source: dict[Source, list[Box]] = {}
    for box in boxes:
        by_source.setdefault(box.source, []).append(box)
    for own in by_source.values():
        own.sort(key=lambda box: box.position)
        group, end = own[:1], own[0].end
        for box in own[1:]:
            if box.position > end:
                yield group, group[0].position, end
                group = []
            group.append(box)
            end = max(end, box.end)
        yield group, group[0].position, end


def _cut(box: Box | None, start: int, stop: int) -> int:
    """`stop`, or a little before it where that falls between rows of the box that it would cut."""
    if box is not None:
        for rows in _TILE_ROWS:
            cut = stop - (stop - box.position) % (rows * box.source_strides[0] * box.itemsize)
            if 3 * (cut - start) >= stop - start:
                return cut
    return stop


def _bounded(box: Box, most_bytes: int) -> Iterator[Box]:
    if box.nbytes <= most_bytes:
        yield box
        return
    axis = next(axis for axis, size in enumerate(box.shape) if size > 1)
    size = box.shape[axis]
    fitting = max(1, most_bytes * size // box.nbytes)
    step = next(fitting - fitting % rows for rows in _TILE_ROWS if fitting >= rows)
    for first in range(0, size, step):
        shape = (*box.shape[:axis], min(step, size - first), *box.shape[axis + 1 :])
        yield from _bounded(box.part((*[0] * axis, first), shape), most_bytes)
