"""Our own products with a weight: for which sizes they beat cuBLASLt."""

from typing import TypeAlias

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cudaep.kernels.dense_tiles import DenseTiles, dense_tiles
from cudaep.kernels.few_tokens import FewTokens, few_tokens
from cudaep.kernels.float32_tiles import Float32Tiles, float32_tiles
from cudaep.kernels.many_tokens import ManyTokens, many_tokens
from cudaep.kernels.packing import TILE_COLUMNS
from cudaep.kernels.warpgroup_product import Warpgroups, warpgroups
from cudaep.kernels.weight_form import Form
from cudaep.plan.traits import Traits

SHORT_DEPTH = 1024


Tile: TypeAlias = FewTokens | ManyTokens | Warpgroups | DenseTiles | Float32Tiles


def variants(w: Form, traits: Traits, tf32: bool, fused: bool = False) -> tuple[Tile, ...]:
    """By the most tokens that each serves. Beyond the last, cuBLASLt is faster."""
    if not (w.dtype == FLOAT16 or (w.dtype in (BFLOAT16, FLOAT32) and traits.arch >= 80)):
        return ()
    few = FewTokens.tokens
    tiles: list[Tile] = []
    if w.small or (w.quantized and (not w.large or w.depth <= SHORT_DEPTH)):
        few *= 4  # too few tiles, or too short ones, to fill a ring
        tiles += warpgroups(w, traits) if w.quantized else []
    elif w.quantized or w.depth % TILE_COLUMNS == 0:
        tiles += warpgroups(w, traits) or [many_tokens(w, traits)]
    if not w.quantized and all(tile.most_tokens for tile in tiles):
        served = max((tile.most_tokens for tile in tiles), default=few)
        plain = dense_tiles(w, traits, tf32, fused) or (float32_tiles(w, traits, tf32) if w.dtype == FLOAT32 else [])
        tiles += [tile for tile in plain if not 0 < tile.most_tokens <= served]
    return few_tokens(w, traits, few), *(t for t in tiles if t.shared_bytes(w, traits) <= traits.shared_bytes)
