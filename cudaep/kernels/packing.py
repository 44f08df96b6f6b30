"""Where the planes of a packed matrix lie. packed.cuh says what is in them."""

from dataclasses import dataclass

TILE_ROWS, TILE_COLUMNS, TILE_BYTES = 16, 64, 1536
HEADER_BYTES, ESCAPE_BYTES = 8, 4
MOST_ESCAPES = 1 << 25


@dataclass(frozen=True)
class Planes:
    """The tiles, along the columns first; a header for each, in the same order; and the pool of escapes.

    The columns are a multiple of a tile's. The last tiles' spare rows hold anything.
    """

    rows: int
    columns: int
    escapes: int  # the pool's room

    @property
    def tiles(self) -> int:
        return -(-self.rows // TILE_ROWS) * (self.columns // TILE_COLUMNS)

    @property
    def headers_at(self) -> int:
        return self.tiles * TILE_BYTES

    @property
    def pool_at(self) -> int:
        return self.headers_at + self.tiles * HEADER_BYTES

    @property
    def nbytes(self) -> int:
        return -(-(self.pool_at + self.escapes * ESCAPE_BYTES) // 16) * 16
