"""How many_tokens.cu divides its work."""

from dataclasses import dataclass, replace
from typing import ClassVar

from cudaep.dtypes import FLOAT32
from cudaep.kernels.weight_form import Form
from cudaep.plan.traits import Traits

LEAST_SHARE = 256  # of the depth, for a block that shares it with others


@dataclass(frozen=True)
class ManyTokens:
    """The constants of many_tokens.cu."""

    source: ClassVar[str] = "many_tokens"
    most_tokens: int
    tokens: int
    warps: int
    feature_tiles: int
    ahead: int
    resident_blocks: int
    staged: bool
    splits: int = 1  # with more, the kernel has one part, and a second kernel adds the sums

    @property
    def features(self) -> int:
        return 16 * self.feature_tiles * self.warps

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        slots = self.ahead + 1 + (traits.arch == 90 and w.dtype != FLOAT32)
        row_tiles = self.warps * self.feature_tiles * (w.parts if self.splits == 1 else 1)
        weights = self.staged * self.ahead * row_tiles * (16 * w.step_depth * w.dtype.itemsize + 128)
        return slots * self.tokens * w.step_depth * w.dtype.itemsize + 256 + weights

    def split(self, w: Form, blocks: int) -> "ManyTokens":
        """With as many splits as make no more than so many blocks."""
        splits = max(min(blocks // -(-w.features // self.features), w.depth // LEAST_SHARE), 1)
        return replace(self, splits=-(-w.steps // -(-w.steps // splits)))


def many_tokens(w: Form, traits: Traits) -> list[ManyTokens]:
    """Each block reads its tokens again from the L2 cache, so it is as wide as still leaves work for all."""
    raw, tiles = not w.quantized, []
    shapes = [ManyTokens(64, 64, 8, 1, 2, 2, False) if raw else ManyTokens(64, 64, 8, 1, 4, 1, False)]
    if traits.arch == 90 and w.dtype != FLOAT32 and w.large:
        shapes.append(ManyTokens(256, 128, 8, 1, 3, 1, True) if raw else ManyTokens(512, 128, 8, 1, 2, 1, False))
    for shape in shapes:
        tile = shape.split(w, shape.resident_blocks * traits.multiprocessors)
        if w.parts > tile.splits and tile.tokens == 64:
            tile = replace(tile, warps=4, resident_blocks=2, ahead=2)
        if w.dtype == FLOAT32 or tile.shared_bytes(w, traits) > traits.shared_bytes:
            tile = replace(tile, ahead=2, resident_blocks=1, staged=False)
        tiles.append(tile)
    return tiles
