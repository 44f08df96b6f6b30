"""A weight: ranges of the model's files, and where each element goes. Equal descriptions are one handle."""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass

from cudaep.graph.model import Stored


def dot(index: Sequence[int], strides: Sequence[int]) -> int:
    return sum(map(operator.mul, index, strides))


def reach(shape: Sequence[int], strides: Sequence[int]) -> int:
    """How far the last element lies from the first."""
    return dot(shape, strides) - sum(strides)


def clip(
    shape: tuple[int, ...], strides: tuple[int, ...], start: int, stop: int
) -> list[tuple[tuple[int, ...], tuple[int, ...]]]:
    """The corners and shapes of boxes that hold just the elements whose place by `strides` is in [start, stop)."""
    last = reach(shape, strides)
    if 0 in shape or last < start or stop <= 0:
        return []
    if start <= 0 and last < stop:
        return [((0,) * len(shape), shape)]
    stride, axis = max((stride, axis) for axis, stride in enumerate(strides) if shape[axis] > 1)
    inner = last - (shape[axis] - 1) * stride
    touched = range(max(0, -((inner - start) // stride)), min(shape[axis], -(-stop // stride)))
    whole = range(max(0, -(-start // stride)), min(shape[axis], -((inner - stop) // stride)))

    def along(values: tuple[int, ...], value: int) -> tuple[int, ...]:
        return (*values[:axis], value, *values[axis + 1 :])

    boxes = [(along((0,) * len(shape), whole.start), along(shape, len(whole)))] if whole else []
    for index in (*range(touched.start, whole.start), *range(whole.stop, touched.stop)) if whole else touched:
        found = clip(along(shape, 1), strides, start - index * stride, stop - index * stride)
        boxes += [(along(corner, index), sizes) for corner, sizes in found]
    return boxes


@dataclass(frozen=True)
class Piece:
    """Element (i, j, ...) of `stored`, read as `shape`, lands at `offset + i * strides[0] + j * strides[1] ...`.

    That one rule transposes, merges and pads, and it applies to any run of the source's bytes on its
    own, so a weight can be transformed tile by tile. Offsets and strides count elements, and none is negative.
    A piece may take only a box of `stored`, which begins at element `first` and has `source_strides`.
    """

    stored: Stored
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0
    first: int = 0
    source_strides: tuple[int, ...] | None = None  # None is row-major

    @property
    def read_strides(self) -> tuple[int, ...]:
        if self.source_strides is not None:
            return self.source_strides
        strides = [1] * len(self.shape)
        for axis in range(len(strides) - 1, 0, -1):
            strides[axis - 1] = strides[axis] * self.shape[axis]
        return tuple(strides)


@dataclass(frozen=True)
class Weight:
    """Bytes that no piece covers are zero."""

    nbytes: int
    pieces: tuple[Piece, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """Planning and placing look a weight up hundreds of times."""
        return hash((self.nbytes, self.pieces))

    @property
    def name(self) -> str:
        names = dict.fromkeys(piece.stored.name for piece in self.pieces if piece.stored.name)
        return " + ".join(map(repr, names)) or "a constant"

    def part(self, start: int, stop: int) -> "Weight":
        """The weight made of bytes [start, stop) of this one. Both are multiples of its element's size."""
        if (start, stop) == (0, self.nbytes):
            return self
        pieces = []
        for piece in self.pieces:
            itemsize, read = piece.stored.dtype.itemsize, piece.read_strides
            low, high = start // itemsize - piece.offset, stop // itemsize - piece.offset
            for corner, shape in clip(piece.shape, piece.strides, low, high):
                offset, first = dot(corner, piece.strides) - low, piece.first + dot(corner, read)
                pieces.append(Piece(piece.stored, shape, piece.strides, offset, first, read))
        return Weight(stop - start, tuple(pieces))
