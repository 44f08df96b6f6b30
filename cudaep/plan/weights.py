"""A weight: ranges of the model's files, and where each element goes. Equal descriptions are one handle."""

from dataclasses import dataclass

from cudaep.graph.model import Stored


@dataclass(frozen=True)
class Piece:
    """Element (i, j, ...) of `stored`, read as `shape`, lands at `offset + i * strides[0] + j * strides[1] ...`.

    That one rule transposes, merges and pads, and it applies to any run of the source's bytes on its
    own, so a weight can be transformed tile by tile. Offsets and strides count elements.
    """

    stored: Stored
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int = 0


@dataclass(frozen=True)
class Weight:
    """Bytes that no piece covers are zero."""

    nbytes: int
    pieces: tuple[Piece, ...]
