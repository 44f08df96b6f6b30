"""How many_tokens.cu divides its work."""

from dataclasses import dataclass, replace
from typing import ClassVar

from cudaep.dtypes import FLOAT32
from cudaep.kernels.product_kernel import ProductKernel, tile_count
from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim
from cudaep.plan.traits import Traits

LEAST_SHARE = 256  # of the depth, for a block that shares it with others


@dataclass(frozen=True)
class ManyTokens(ProductKernel):
    """The constants of many_tokens.cu."""

    source: ClassVar[str] = "many_tokens"
    tokens: int
    warps: int
    ahead: int
    resident_blocks: int
    splits: int = 1  # with more, the kernel has one part, and a second kernel adds the sums

    @property
    def most_tokens(self) -> int:
        return self.tokens

    @property
    def features(self) -> int:
        return 16 * self.warps

    def blocks(self, w: Form, tokens: Dim, traits: Traits) -> Dim:
        return self.splits * tile_count(w, tokens, self.features, self.tokens)

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        return (self.ahead + 1) * self.tokens * w.step_depth * w.dtype.itemsize


def many_tokens(w: Form, traits: Traits) -> ManyTokens:
    """Each block reads its tokens again from the L2 cache, so it is as wide as still leaves work for all."""
    tile = ManyTokens(64, 8, 4, 1) if w.quantized else ManyTokens(64, 8, 2, 2)
    blocks = tile.resident_blocks * traits.multiprocessors
    splits = max(min(blocks // -(-w.features // tile.features), w.depth // LEAST_SHARE), 1)
    tile = replace(tile, splits=-(-w.steps // -(-w.steps // splits)))
    if w.parts > tile.splits:
        tile = replace(tile, warps=4, resident_blocks=2, ahead=2)
    if w.dtype == FLOAT32 or tile.shared_bytes(w, traits) > traits.shared_bytes:
        tile = replace(tile, ahead=2, resident_blocks=1)
    return tile
