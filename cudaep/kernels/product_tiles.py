"""Our own products with a weight: for which sizes they beat cuBLASLt, and how they divide their work."""

from dataclasses import dataclass, replace
from typing import ClassVar, TypeAlias

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from cudaep.kernels.packing import TILE_COLUMNS
from cudaep.plan.sizes import Dim, ceil_div, minimum
from cudaep.plan.traits import Traits

FULL_RATE_TF32 = frozenset({80, 90, 100})  # elsewhere three TF32 products are slower than one in plain float32
SMALL_WEIGHT = 1 << 22  # elements: such a product waits on latency, even for a few hundred tokens
SHORT_DEPTH = 1024
LEAST_SHARE = 256  # of the depth, for a block that shares it with others


@dataclass(frozen=True)
class Form:
    """All of a weight that decides its tiles. Its features are those of `parts` matrices, whose sums meet."""

    dtype: DType
    features: int
    depth: int
    bits: int
    block: int
    zero_bits: int
    parts: int

    @property
    def quantized(self) -> bool:
        return self.bits < 8 * self.dtype.itemsize

    @property
    def step_depth(self) -> int:
        """As weights.cuh has it."""
        return 512 // self.bits if self.quantized else TILE_COLUMNS

    @property
    def steps(self) -> int:
        return -(-self.depth // self.step_depth)


@dataclass(frozen=True)
class FewTokens:
    """The constants of few_tokens.cu."""

    source: ClassVar[str] = "few_tokens"
    features: ClassVar[int] = 16
    tokens: ClassVar[int] = 8
    splits: ClassVar[int] = 1
    most_tokens: int
    warps: int
    ahead: int
    resident_blocks: int

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        return 0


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


@dataclass(frozen=True)
class Float32Tiles:
    """The constants of float32_tiles.cu."""

    source: ClassVar[str] = "float32_tiles"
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

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        rows = w.parts * self.features
        partials = (self.depth_warps > 1) * self.depth_warps * self.tokens * (rows + 4) * 4
        return self.stages * (rows + self.tokens) * 32 * self.steps * self.depth_warps + partials


Tile: TypeAlias = FewTokens | ManyTokens | Float32Tiles


def blocks_of(tile: Tile, w: Form, tokens: Dim, traits: Traits) -> Dim:
    blocks = -(-w.features // w.parts // tile.features) * tile.splits * ceil_div(tokens, tile.tokens)
    return minimum(blocks, tile.resident_blocks * traits.multiprocessors) if isinstance(tile, Float32Tiles) else blocks


def _few_tokens(w: Form, traits: Traits, most_tokens: int) -> FewTokens:
    """No warp is without a step, but four is the least that can finish a tile."""
    sparse = w.features // w.parts <= FewTokens.features * traits.multiprocessors
    each = -(-w.steps // (16 if not w.quantized else 32 if sparse else 8))
    warps = max(-(-w.steps // each), 4)
    # Short blocks hide their latency behind each other, and long ones behind their own loads.
    if w.quantized:
        ahead, resident_warps = (2, 24) if each * w.parts <= 4 else (4, 16)
    else:
        ahead, resident_warps = (2, 32) if w.bits * w.parts == 16 else (64 // w.bits, 16)
    return FewTokens(most_tokens, warps, max(ahead // w.parts, 1), max(resident_warps // warps, 1))


def _many_tokens(w: Form, traits: Traits) -> list[ManyTokens]:
    """Each block reads its tokens again from the L2 cache, so it is as wide as still leaves work for all."""
    raw, tiles = not w.quantized, []
    shapes = [ManyTokens(64, 64, 8, 1, 2, 2, False) if raw else ManyTokens(64, 64, 8, 1, 4, 1, False)]
    if traits.arch == 90 and w.dtype != FLOAT32 and w.features * w.depth >= 4 * SMALL_WEIGHT:
        shapes.append(ManyTokens(256, 128, 8, 1, 3, 1, True) if raw else ManyTokens(512, 128, 8, 1, 2, 1, False))
    for shape in shapes:
        tile = shape.split(w, shape.resident_blocks * traits.multiprocessors)
        if w.parts > tile.splits and tile.tokens == 64:
            tile = replace(tile, warps=4, resident_blocks=2, ahead=2)
        if w.dtype == FLOAT32 or tile.shared_bytes(w, traits) > traits.shared_bytes:
            tile = replace(tile, ahead=2, resident_blocks=1, staged=False)
        tiles.append(tile)
    return tiles


def _float32_tiles(w: Form, traits: Traits, tf32: bool) -> list[Float32Tiles]:
    tiles = []
    if w.features * w.depth <= SMALL_WEIGHT:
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


def variants(w: Form, traits: Traits, tf32: bool) -> tuple[Tile, ...]:
    """By the most tokens that each serves. Beyond the last, cuBLASLt is faster."""
    if not (w.dtype == FLOAT16 or (w.dtype in (BFLOAT16, FLOAT32) and traits.arch >= 80)):
        return ()
    size, few = w.features * w.depth, FewTokens.tokens
    tiles: list[Tile] = []
    if w.quantized and (size < 4 * SMALL_WEIGHT or w.depth <= SHORT_DEPTH):
        few *= 4  # too few tiles, or too short ones, to fill a ring
    elif w.quantized or (size > SMALL_WEIGHT and w.depth % TILE_COLUMNS == 0):
        tiles += _many_tokens(w, traits)
    if w.dtype == FLOAT32 and not w.quantized:
        tiles += _float32_tiles(w, traits, tf32)
    return _few_tokens(w, traits, few), *(t for t in tiles if t.shared_bytes(w, traits) <= traits.shared_bytes)
