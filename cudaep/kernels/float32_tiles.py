"""How float32_tiles.cu divides its work."""

from dataclasses import dataclass, replace
from typing import ClassVar

from cudaep.kernels.product_kernel import ProductKernel, tile_count
from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim, minimum
from cudaep.plan.traits import Traits

FULL_RATE_TF32 = frozenset({80, 90, 100})  # elsewhere three TF32 products are slower than one in plain float32


@dataclass(frozen=True)
class Float32Tiles(ProductKernel):
    """The constants of float32_tiles.cu."""

    source: ClassVar[str] = "float32_tiles"
    decodes: ClassVar[bool] = False
    splits: ClassVar[int] = 1
    most_tokens: int  # 0 for any number
    feature_warps: int
    token_warps: int
    depth_warps: int
    feature_tiles: int  # each warp has this many times 16 features, of each part
    token_tiles: int  # and this many times 8 tokens
    steps: int  # and takes this many times 32 bytes of a weight's row from each stage
    stages: int
    resident_blocks: int = 1  # of the grid, on each multiprocessor

    @property
    def warps(self) -> int:
        return self.feature_warps * self.token_warps * self.depth_warps

    @property
    def features(self) -> int:
        return 16 * self.feature_tiles * self.feature_warps

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles * self.token_warps

    @property
    def overlaps(self) -> bool:
        """Blocks that start early crowd onto whichever multiprocessors are free, and these stay there for long."""
        return self.resident_blocks == 1

    def blocks(self, w: Form, tokens: Dim, traits: Traits) -> Dim:
        return minimum(tile_count(w, tokens, self.features, self.tokens), self.resident_blocks * traits.multiprocessors)

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        rows = w.parts * self.features
        partials = (self.depth_warps > 1) * self.depth_warps * self.tokens * (rows + 4) * 4
        return self.stages * (rows + self.tokens) * 32 * self.steps * self.depth_warps + partials


def float32_tiles(w: Form, traits: Traits, tf32: bool) -> list[Float32Tiles]:
    tiles = []
    if w.small:
        # A multiprocessor reads about 50 KB a microsecond, so 128 tokens should reach them all, and each once.
        share = min(-(-w.features * 4 // (16 * traits.multiprocessors)), 4)
        most = max(256, 64 * 64 * traits.multiprocessors // (2 * w.features))  # until larger tiles fill half the card
        tiles.append(Float32Tiles(most, 1, 1, 8 if share > 1 else 16, -(-share // w.parts), 4, 1, 4))
    if not tf32 and traits.arch in FULL_RATE_TF32:
        tiles.append(Float32Tiles(0, 2, 2, 1, 2 // w.parts, 4, 8, stages=2, resident_blocks=3))
    for index, tile in enumerate(tiles):
        while tile.stages > 2 and tile.shared_bytes(w, traits) > traits.shared_bytes:
            tiles[index] = tile = replace(tile, stages=tile.stages - 1)
    return tiles
