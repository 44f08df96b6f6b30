"""Our own products with a weight: for which sizes they beat cuBLASLt."""

from typing import TypeAlias

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cudaep.kernels.few_tokens import FewTokens, few_tokens
from cudaep.kernels.float32_tiles import Float32Tiles, float32_tiles
from cudaep.kernels.many_tokens import ManyTokens, many_tokens
from cudaep.kernels.packing import TILE_COLUMNS
from cudaep.kernels.warpgroup_product import Warpgroups, warpgroups
from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim, ceil_div, minimum
from cudaep.plan.traits import Traits

SHORT_DEPTH = 1024


Tile: TypeAlias = FewTokens | ManyTokens | Warpgroups | Float32Tiles


def blocks_of(tile: Tile, w: Form, tokens: Dim, traits: Traits) -> Dim:
    if isinstance(tile, Warpgroups):
        return tile.blocks(traits)
    blocks = -(-w.features // w.parts // tile.features) * tile.splits * ceil_div(tokens, tile.tokens)
    return minimum(blocks, tile.resident_blocks * traits.multiprocessors) if isinstance(tile, Float32Tiles) else blocks


def variants(w: Form, traits: Traits, tf32: bool) -> tuple[Tile, ...]:
    """By the most tokens that each serves. Beyond the last, cuBLASLt is faster."""
    if not (w.dtype == FLOAT16 or (w.dtype in (BFLOAT16, FLOAT32) and traits.arch >= 80)):
        return ()
    few = FewTokens.tokens
    tiles: list[Tile] = []
    if w.quantized and (not w.large or w.depth <= SHORT_DEPTH):
        few *= 4  # too few tiles, or too short ones, to fill a ring
        tiles += warpgroups(w, traits)
    elif w.quantized or (not w.small and w.depth % TILE_COLUMNS == 0):
        tiles += warpgroups(w, traits) or [many_tokens(w, traits)]
    if w.dtype == FLOAT32 and not w.quantized:
        tiles += float32_tiles(w, traits, tf32)
    return few_tokens(w, traits, few), *(t for t in tiles if t.shared_bytes(w, traits) <= traits.shared_bytes)
