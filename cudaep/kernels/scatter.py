"""The kernel that lays a weight out while it loads. One compile serves every layout and element size."""

import functools
import math

from cudaep.kernels import sources
from cudaep.plan.steps import Kernel, Launch, Operand

RANK = 6
READ_BYTES = 16  # the source is read in aligned words of this size, so it must be readable out to them
ARGUMENTS = 22
_THREADS = 256
_SHARED_WORDS = 1280
_TILE_BYTES = 16384
_WRITTEN_BYTES = 128  # in one run, where rows become columns: a packet on the link


@functools.cache
def _kernel() -> Kernel:
    return Kernel("scatter", f"#define SHARED_WORDS {_SHARED_WORDS}\n{sources.read('scatter.cu')}")


def scatter(blocks: Operand, *arguments: Operand) -> Launch:
    """The arguments are the target, the source, and those from `geometry`."""
    return Launch(_kernel(), blocks, _THREADS, arguments, overlaps=False, label="lay out a weight")


@functools.lru_cache(1024)
def geometry(
    itemsize: int, shape: tuple[int, ...], source_strides: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, tuple[int, ...]]:
    """The blocks and the arguments for a box whose last axis is dense in the source."""
    *outer, (columns, _, to_column) = zip(shape, source_strides, strides, strict=True)
    # Tiles take their rows from the axis that is densest in the target.
    outer.sort(key=lambda axis: (axis[0] > 1, -axis[2]))
    sizes, reads, writes = zip(*[(1, 0, 0)] * (RANK - 1 - len(outer)), *outer, strict=True)
    rows = sizes[-1]
    tile_columns = min(columns, _TILE_BYTES // (min(rows * itemsize, _WRITTEN_BYTES)))
    if tile_columns < columns:
        tile_columns = 1 << tile_columns.bit_length() - 1
    fitting = _SHARED_WORDS // (-(-tile_columns * itemsize // READ_BYTES) + 2)
    tile_rows = rows if rows <= fitting else 1 << fitting.bit_length() - 1
    blocks = math.prod(sizes[:-1]) * -(-rows // tile_rows) * -(-columns // tile_columns)
    return blocks, (itemsize, tile_rows, tile_columns, *sizes, columns, *reads, *writes, to_column)
