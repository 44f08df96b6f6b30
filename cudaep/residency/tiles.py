"""Cuts weights into runs of their sources' bytes, and packs those into slots of a fixed size."""

import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from cudaep.graph.model import Source
from cudaep.kernels.scatter import RANK, READ_BYTES
from cudaep.memory.arena import round_up
from cudaep.plan.weights import Piece, Weight


@dataclass(frozen=True)
class Run:
    """A row-major tensor at `position` in `source`, whose first element lands at the address `target`."""

    source: Source
    position: int
    itemsize: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    target: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def dense(self) -> bool:
        return self.strides in ((), (1,))


@dataclass(frozen=True)
class Tile:
    """`nbytes` of a run, from `start` on, which are staged at `place` in a slot."""

    run: Run
    start: int
    nbytes: int
    place: int


def runs_of(weight: Weight, address: int) -> list[Run]:
    runs: list[Run] = []
    for piece in weight.pieces:
        if math.prod(piece.shape):
            _check_bounds(piece, weight.nbytes)
            stored, itemsize = piece.stored, piece.stored.dtype.itemsize
            target = address + piece.offset * itemsize
            runs += _within_rank(Run(stored.source, stored.offset, itemsize, *_coalesced(piece), target))
    return runs


def pack(runs: Iterable[Run], slot_bytes: int) -> list[list[Tile]]:
    """The tiles of each filling of a slot. Small runs share one, and large ones take several."""
    fillings: list[list[Tile]] = []
    place = slot_bytes
    for run in runs:
        start, end = 0, run.nbytes
        while start < end:
            if place == slot_bytes:
                fillings.append([])
                place = 0
            nbytes = min(end - start, slot_bytes - place)
            fillings[-1].append(Tile(run, start, nbytes, place))
            start += nbytes
            place += round_up(nbytes, READ_BYTES)
    return fillings


def _check_bounds(piece: Piece, nbytes: int) -> None:
    """A piece that strayed would silently overwrite the neighbouring weight."""
    reaches = [(size - 1) * stride for size, stride in zip(piece.shape, piece.strides, strict=True)]
    lowest = piece.offset + sum(reach for reach in reaches if reach < 0)
    highest = piece.offset + sum(reach for reach in reaches if reach > 0)
    inside = lowest >= 0 and (highest + 1) * piece.stored.dtype.itemsize <= nbytes
    if not inside or math.prod(piece.shape) > math.prod(piece.stored.shape):
        raise ValueError(f"{piece} does not fit its tensor, or its weight of {nbytes} bytes")


def _coalesced(piece: Piece) -> tuple[tuple[int, ...], tuple[int, ...]]:
    shape: list[int] = []
    strides: list[int] = []
    for size, stride in zip(piece.shape, piece.strides, strict=True):
        if size == 1:
            continue
        if strides and strides[-1] == size * stride:
            shape[-1], strides[-1] = shape[-1] * size, stride
        else:
            shape.append(size)
            strides.append(stride)
    return tuple(shape), tuple(strides)


def _within_rank(run: Run) -> Iterator[Run]:
    if len(run.shape) <= RANK:
        yield run
        return
    inner = replace(run, shape=run.shape[1:], strides=run.strides[1:])
    for index in range(run.shape[0]):
        position, target = run.position + index * inner.nbytes, run.target + index * run.strides[0] * run.itemsize
        yield from _within_rank(replace(inner, position=position, target=target))
