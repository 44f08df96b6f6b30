"""Strided boxes of a source's bytes, and where they land."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from cudaep.graph.model import Source
from cudaep.kernels.scatter import RANK
from cudaep.plan.weights import Piece, Weight, clip, dot, reach


class Box(NamedTuple):
    """The first element lies at byte `position` of `source`, and lands at the address `target`.

    Strides count elements. `source_strides` descend, and the last is 1. `pinned` says that the target is host memory.
    """

    source: Source
    position: int
    target: int
    itemsize: int
    shape: tuple[int, ...]
    source_strides: tuple[int, ...]
    strides: tuple[int, ...]
    pinned: bool = False

    @staticmethod
    def plain(source: Source, position: int, nbytes: int, target: int) -> "Box":
        return Box(source, position, target, 1, (nbytes,), (1,), (1,))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.itemsize

    @property
    def end(self) -> int:
        """In the source."""
        return self.position + (reach(self.shape, self.source_strides) + 1) * self.itemsize

    @property
    def dense(self) -> bool:
        return self.strides == (1,)

    def part(self, corner: tuple[int, ...], shape: tuple[int, ...]) -> "Box":
        position = self.position + dot(corner, self.source_strides) * self.itemsize
        target = self.target + dot(corner, self.strides) * self.itemsize
        return Box(self.source, position, target, self.itemsize, shape, self.source_strides, self.strides, self.pinned)

    def within(self, start: int, stop: int) -> list["Box"]:
        """The elements whose first byte lies at [start, stop) of the source."""
        low, high = -((self.position - start) // self.itemsize), -((self.position - stop) // self.itemsize)
        return [self.part(*found) for found in clip(self.shape, self.source_strides, low, high)]


def boxes_of(weight: Weight, address: int, pinned: bool = False) -> list[Box]:
    boxes: list[Box] = []
    for piece in weight.pieces:
        if math.prod(piece.shape):
            _check_bounds(piece, weight.nbytes)
            stored, size = piece.stored, piece.stored.dtype.itemsize
            position, target = stored.offset + piece.first * size, address + piece.offset * size
            boxes += _within_rank(Box(stored.source, position, target, size, *_coalesced(piece), pinned))
    return boxes


def is_padded(weight: Weight) -> bool:
    """Whether it has bytes that no piece covers."""
    return sum(math.prod(piece.shape) * piece.stored.dtype.itemsize for piece in weight.pieces) < weight.nbytes


def _check_bounds(piece: Piece, nbytes: int) -> None:
    """A piece that strayed would silently overwrite the neighbouring weight."""
    inside = (piece.offset + reach(piece.shape, piece.strides) + 1) * piece.stored.dtype.itemsize <= nbytes
    stored = piece.first + reach(piece.shape, piece.read_strides) < math.prod(piece.stored.shape)
    if min(piece.offset, piece.first, *piece.strides) < 0 or not inside or not stored:
        raise ValueError(f"{piece} does not fit its tensor, or its weight of {nbytes} bytes")


def _coalesced(piece: Piece) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
    axes: list[tuple[int, int, int]] = []
    for size, read, written in zip(piece.shape, piece.read_strides, piece.strides, strict=True):
        if size > 1 and axes and axes[-1][1:] == (size * read, size * written):
            axes[-1] = axes[-1][0] * size, read, written
        elif size > 1:
            axes.append((size, read, written))
    if not axes or axes[-1][1] != 1:
        axes.append((1, 1, 1))
    shape, source_strides, strides = zip(*axes, strict=True)
    return shape, source_strides, strides


def _within_rank(box: Box) -> Iterator[Box]:
    if len(box.shape) <= RANK:
        yield box
        return
    inner = box._replace(shape=box.shape[1:], source_strides=box.source_strides[1:], strides=box.strides[1:])
    for index in range(box.shape[0]):
        part = box.part((index,), inner.shape)
        yield from _within_rank(inner._replace(position=part.position, target=part.target))
