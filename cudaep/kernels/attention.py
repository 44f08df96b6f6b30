"""Launches of attention.cu: which tiles it works in, and how it is told where its tensors lie."""

from dataclasses import dataclass, replace

import numpy as np

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, c_name
from cudaep.kernels import sources
from cudaep.plan.sizes import Dim, at_least, ceil_div, same
from cudaep.plan.steps import Address, Kernel, Launch, Operand
from cudaep.plan.traits import Traits

LARGEST_HEAD = 256


@dataclass(frozen=True, eq=False)
class Strided:
    address: Address
    strides: tuple[Dim, ...]  # in elements


@dataclass(frozen=True)
class Tile:
    """How a block divides its work. A warp has at most twice as many key groups as there are query warps."""

    query_warps: int
    row_tiles: int  # each warp has this many times 16 queries
    key_warps: int
    key_groups: int  # and takes this many times 16 keys from each stage
    stages: int = 2
    resident_blocks: int = 1  # registers are capped so that this many blocks fit a multiprocessor

    @property
    def threads(self) -> int:
        return 32 * self.query_warps * self.key_warps

    @property
    def queries(self) -> int:
        return 16 * self.row_tiles * self.query_warps

    def shared_bytes(self, dtype: DType, head_size: int, value_size: int) -> int:
        """The size of `Shared` in attention.cu."""
        keys = 16 * self.key_groups * self.key_warps
        k_row, v_row = (-(-size * dtype.itemsize // 32) * 32 + 16 for size in (head_size, value_size))
        partials = (self.threads - 32 * self.query_warps) * self.row_tiles * (2 * value_size + 16)
        return self.queries * max(k_row, v_row) + 8 * keys + max(self.stages * keys * (k_row + v_row), partials)


_LEAST = Tile(query_warps=2, row_tiles=1, key_warps=1, key_groups=1)

# A small problem waits on latency, so it is spread thin. A large one is bound by reading shared
# memory, so more queries share each key. That pays from this many 16-query tiles a multiprocessor.
LARGE_FROM = 4


def _tiles(dtype: DType, value_size: int) -> tuple[Tile, Tile]:
    """The tiles for small and for large problems, given enough shared memory."""
    small = Tile(query_warps=1, row_tiles=1, key_warps=4, key_groups=2)
    if dtype == FLOAT32 and value_size <= 32:
        return small, Tile(query_warps=4, row_tiles=2, key_warps=1, key_groups=2, resident_blocks=3)
    if dtype == FLOAT32:
        groups = 2 if value_size <= 64 else 1  # more would run out of registers, and take seconds to compile
        return replace(small, key_groups=groups), Tile(query_warps=4, row_tiles=1, key_warps=1, key_groups=groups)
    if value_size <= 64:
        return small, Tile(query_warps=4, row_tiles=2, key_warps=1, key_groups=2, stages=3, resident_blocks=3)
    return small, Tile(query_warps=4, row_tiles=1, key_warps=1, key_groups=4 if value_size <= 128 else 2)


def _shrunk(tile: Tile, dtype: DType, head_size: int, value_size: int, traits: Traits) -> Tile:
    """The tile, or a smaller one that fits the device's shared memory."""
    while tile.shared_bytes(dtype, head_size, value_size) > traits.shared_bytes:
        if tile.key_groups > 1 or tile.row_tiles > 1 or tile.stages > 2:
            tile = Tile(tile.query_warps, 1, tile.key_warps, max(tile.key_groups // 2, 1))
        elif tile.query_warps * tile.key_warps > 2:
            tile = replace(tile, query_warps=max(tile.query_warps // 2, 1), key_warps=max(tile.key_warps // 2, 1))
        else:
            return _LEAST
    return tile


def supports(dtype: DType, head_size: int, value_size: int, traits: Traits) -> bool:
    return (
        (dtype == FLOAT16 or (dtype in (BFLOAT16, FLOAT32) and traits.arch >= 80))
        and all(size % 8 == 0 and 0 < size <= LARGEST_HEAD for size in (head_size, value_size))
        and _LEAST.shared_bytes(dtype, head_size, value_size) <= traits.shared_bytes
    )


def attention(
    traits: Traits,
    dtype: DType,
    *,
    batch: Dim,
    heads: Dim,
    queries: Dim,
    keys: Dim,
    head_size: int,
    value_size: int,
    q: Strided,
    k: Strided,
    v: Strided,
    out: Strided,
    mask: Strided | None,
    scale: float,
    zero_nan_rows: bool,
    tf32: bool,
) -> list[Launch]:
    """out = softmax(scale * q k^T + mask) v, for a finite scale. Of the launches, exactly one has blocks.

    q, k, v and out have strides for batch, head and position, and dense rows that start at multiples
    of 16 bytes. The mask has strides for batch, head, query and key, and needs no alignment.
    With `zero_nan_rows`, a softmax row of NaN counts as zeros. `tf32` lets float32 products round.
    """
    key_mask = mask is not None and same(mask.strides[2], 0)
    constants = {
        "HEAD_SIZE": head_size,
        "VALUE_SIZE": value_size,
        "SPLIT": dtype == FLOAT32 and not tf32,
        "ZERO_NAN_ROWS": zero_nan_rows,
        "KEY_MASK": key_mask,
        "FULL_MASK": mask is not None and not key_mask,
        "DENSE_MASK": mask is not None and same(mask.strides[3], 1),
    }
    arguments: list[Operand] = [heads, queries, keys]
    for tensor in (q, k, v, out):
        arguments += [tensor.address, *tensor.strides]
    arguments += [0] * 5 if mask is None else [mask.address, *mask.strides]

    small, large = (_shrunk(tile, dtype, head_size, value_size, traits) for tile in _tiles(dtype, value_size))
    is_large = at_least(batch * heads * ceil_div(queries, 16), LARGE_FROM * traits.multiprocessors)
    return [
        Launch(
            _kernel(tile, dtype, scale, constants),
            blocks=chosen * batch * heads * ceil_div(queries, tile.queries),
            threads=tile.threads,
            arguments=tuple(arguments),
            shared_bytes=tile.shared_bytes(dtype, head_size, value_size),
            label=f"attention, {tile.queries} queries a block",
        )
        for tile, chosen in ((small, 1 - is_large), (large, is_large))
        if not same(chosen, 0)
    ]


def _kernel(tile: Tile, dtype: DType, scale: float, constants: dict[str, int]) -> Kernel:
    shared_bytes = tile.shared_bytes(dtype, constants["HEAD_SIZE"], constants["VALUE_SIZE"])
    integers = constants | {name.upper(): value for name, value in vars(tile).items()} | {"SHARED_BYTES": shared_bytes}
    parts = [
        '#include "mma.cuh"',
        f"using T = {c_name(dtype)};",
        f"constexpr f32 SCALE = {float(np.float32(scale))!r}f;",
        *(f"constexpr int {name} = {value:d};" for name, value in integers.items()),
        sources.read("attention.cu"),
    ]
    return Kernel("attention", "\n".join(parts))
