"""Launches of our own products with a weight: for which sizes they beat cuBLASLt, and how they divide their work."""

from dataclasses import dataclass, replace
from typing import ClassVar

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, c_name
from cudaep.kernels import sources
from cudaep.kernels.epilogue import epilogue
from cudaep.kernels.expression import Expression, Load
from cudaep.kernels.generator import Generated, row_function
from cudaep.kernels.packing import HEADER_BYTES, TILE_BYTES, TILE_COLUMNS, TILE_ROWS
from cudaep.kernels.spelling import Parameters
from cudaep.plan.sizes import Dim, ceil_div, hint, minimum, round_up
from cudaep.plan.steps import Address, Kernel, Launch, PackedTwin
from cudaep.plan.traits import Traits

FULL_RATE_TF32 = frozenset({80, 90, 100})  # elsewhere three TF32 products are slower than one in plain float32
SMALL_WEIGHT = 1 << 22  # elements: such a product waits on latency, even for a few hundred tokens
SHORT_DEPTH = 1024
LEAST_SHARE = 256  # of the depth, for a block that shares it with others
ROOMY_SHARED_BYTES = 160 << 10
PROLOGUE_BYTES = 32 << 10  # the longest token that a prologue may leave in shared memory
PROLOGUE_TURNS = 8  # each block repeats it: beyond this many a multiprocessor, a kernel of its own is cheaper


@dataclass(frozen=True, eq=False)
class Weights:
    """Matrices of one row for each feature, with every row padded to 16 bytes."""

    dtype: DType
    features: int
    depth: int
    codes: Address
    bits: int
    block: int = 1
    scales: Address | None = None
    zeros: Address | None = None
    zero_bits: int = 0
    packed: bool = False  # the three planes are then those of packing.py

    @property
    def narrow(self) -> bool:
        return self.bits == 16


@dataclass(frozen=True)
class FewTokens:
    """The constants of few_tokens.cu."""

    source: ClassVar[str] = "few_tokens"
    features: ClassVar[int] = 16
    tokens: ClassVar[int] = 8
    splits: ClassVar[int] = 1
    warps: int
    ahead: int
    resident_blocks: int
    most_tokens: int

    @property
    def threads(self) -> int:
        return 32 * self.warps

    def for_packed(self, w: Weights, parts: int, traits: Traits) -> "FewTokens | None":
        return self


@dataclass(frozen=True)
class ManyTokens:
    """The constants of many_tokens.cu."""

    source: ClassVar[str] = "many_tokens"
    feature_warps: int
    token_warps: int
    depth_warps: int
    feature_tiles: int  # each warp has this many times 16 features, of each part
    token_tiles: int  # and this many times 8 tokens
    steps: int  # and takes this many steps from each stage
    stages: int
    resident_blocks: int = 1  # of the grid, on each multiprocessor
    splits: int = 1  # so many blocks share the depth, and a second kernel adds their sums

    @property
    def threads(self) -> int:
        return 32 * self.feature_warps * self.token_warps * self.depth_warps

    @property
    def features(self) -> int:
        return 16 * self.feature_tiles * self.feature_warps

    @property
    def tokens(self) -> int:
        return 8 * self.token_tiles * self.token_warps

    def stage_depth(self, w: Weights) -> int:
        return (TILE_COLUMNS if w.narrow else 256 // w.bits) * self.steps * self.depth_warps

    def shared_bytes(self, w: Weights, parts: int) -> int:
        """As the kernel lays it out."""
        depth, itemsize, rows = self.stage_depth(w), w.dtype.itemsize, parts * self.features
        if w.packed:
            tiles = depth // TILE_COLUMNS
            planes = [rows // TILE_ROWS * (round_up(tiles * size, 16) + 16) for size in (TILE_BYTES, HEADER_BYTES)]
        else:
            sides = [bits for bits in (8 * itemsize if w.scales else 0, w.zero_bits) if bits]
            planes = [
                rows * (depth * w.bits // 8 + 16 * (depth * w.bits % 1024 > 0)),
                *(rows * 16 * (ceil_div(depth * n, 128 * w.block) + 1) for n in sides),
            ]
        partials = (self.depth_warps > 1) * self.depth_warps * self.tokens * (rows + 4) * 4
        slot = sum(round_up(plane, 128) for plane in planes) + self.tokens * depth * itemsize
        return hint(self.stages * slot + partials)

    def split(self, w: Weights, traits: Traits) -> "ManyTokens":
        """With as many splits as give every multiprocessor its blocks. It is a tile of one part."""
        stages, tiles = -(-w.depth // self.stage_depth(w)), -(-w.features // self.features)
        splits = max(min(self.resident_blocks * traits.multiprocessors // tiles, w.depth // LEAST_SHARE), 1)
        return replace(self, splits=-(-stages // -(-stages // splits)))

    def for_packed(self, w: Weights, parts: int, traits: Traits) -> "ManyTokens | None":
        """Rows of headers are copied 16 bytes at a time."""
        return self.fitted(w, parts, traits) if w.narrow and w.depth % (2 * TILE_COLUMNS) == 0 else None

    def fitted(self, w: Weights, parts: int, traits: Traits) -> "ManyTokens | None":
        for stages in range(self.stages, 1, -1):
            if (tile := replace(self, stages=stages)).shared_bytes(w, parts) <= traits.shared_bytes:
                return tile
        return None


def _few_tokens(w: Weights, parts: int, traits: Traits, most_tokens: int) -> FewTokens:
    """No warp is without a step, but four is the least that can finish a tile."""
    steps = -(-w.depth // (TILE_COLUMNS if w.scales is None else 512 // w.bits))
    sparse = w.features // parts <= FewTokens.features * traits.multiprocessors
    each = -(-steps // (16 if w.scales is None else 32 if sparse else 8))
    warps = max(-(-steps // each), 4)
    # Short blocks of codes hide their latency behind each other, and long ones behind their own loads.
    ahead, resident_warps = (64 // w.bits, 16) if w.scales is None else (2, 24) if each * parts <= 4 else (4, 16)
    return FewTokens(warps, max(ahead // parts, 1), max(resident_warps // warps, 1), most_tokens)


def _quantized_tiles(w: Weights, parts: int, traits: Traits) -> list[tuple[int | None, ManyTokens]]:
    """Each tile reads its tokens again from the L2 cache, so it is as wide as still leaves work for all."""
    if traits.shared_bytes < ROOMY_SHARED_BYTES:
        return [(64, ManyTokens(2, 2, 1, 1, 2, 4, 3))]
    if parts > 1:
        tiles = ManyTokens(2, 1, 4, 2, 4, 1, 4), ManyTokens(4, 1, 2, 1, 8, 2, 3), ManyTokens(4, 2, 1, 1, 8, 4, 2)
    else:
        narrow, wide = ManyTokens(2, 1, 4, 1, 8, 1, 5), ManyTokens(2, 1, 4, 2, 8, 1, 4)
        tiles = ManyTokens(1, 1, 8, 2, 4, 1, 4), narrow if w.features <= 32 * traits.multiprocessors else wide, wide
    return list(zip((32, 64, 128), tiles, strict=True))


def _narrow_tile(w: Weights, parts: int, traits: Traits) -> ManyTokens:
    """128 rows, since a tile reads its tokens again from the L2 cache."""
    split = ManyTokens(4, 1, 1, 2, 8, 1, 4, resident_blocks=2).split(w, traits)
    return split if split.splits > 1 else replace(split, feature_tiles=split.feature_tiles // parts)


def variants(w: Weights, parts: int, traits: Traits, tf32: bool) -> list[tuple[int | None, FewTokens | ManyTokens]]:
    """Each with the most tokens that it serves, or None for any. Beyond the last, cuBLASLt is faster."""
    if not (w.dtype == FLOAT16 or (w.dtype in (BFLOAT16, FLOAT32) and traits.arch >= 80)):
        return []
    tiled: list[tuple[int | None, ManyTokens]] = []
    few = FewTokens.tokens
    if w.scales is not None and (w.features * w.depth < 4 * SMALL_WEIGHT or w.depth <= SHORT_DEPTH):
        few *= 4  # too few tiles, or too short ones, to fill a ring
    elif w.scales is not None:  # expanding the weights for cuBLASLt moves nine times their bytes
        few *= 2
        tiled = _quantized_tiles(w, parts, traits)
    elif w.narrow:
        if w.features * w.depth >= SMALL_WEIGHT and w.depth % TILE_COLUMNS == 0 and traits.arch >= 80:
            tiled.append((64, _narrow_tile(w, parts, traits)))
    else:
        if w.features * w.depth <= SMALL_WEIGHT:
            # A multiprocessor reads about 50 KB a microsecond, so 128 tokens should reach them all, and each once.
            share = min(-(-w.features * 4 // (16 * traits.multiprocessors)), 4)
            spread = ManyTokens(1, 1, 8, -(-share // parts), 4, 1, 4) if share > 1 else ManyTokens(1, 1, 16, 1, 4, 1, 4)
            tiled.append((256, spread))
        if not tf32 and traits.arch in FULL_RATE_TF32:
            tiled.append((None, ManyTokens(2, 2, 1, 2 // parts, 4, 8, stages=2, resident_blocks=3)))
    fitting = [
        (most, fitted) for most, tile in tiled if (fitted := tile.fitted(w, 1 if tile.splits > 1 else parts, traits))
    ]
    return [(few, _few_tokens(w, parts, traits, few)), *fitting]


def surely_served(w: Weights, traits: Traits, tf32: bool) -> int:
    """The most tokens that a variant takes, whatever is fused into it: tiles of two parts may not fit."""
    return min(max((most or 0 for most, _ in variants(w, parts, traits, tf32)), default=0) for parts in (1, 2))


@dataclass(frozen=True, eq=False)
class OwnProduct:
    """`result` is an expression over (token, feature), of the sums of `parts` matrices that share the features."""

    x: Address
    x_stride: Dim
    tokens: Dim
    w: Weights
    parts: int
    result: Expression
    out: Load
    tf32: bool

    def takes_prologue(self, traits: Traits) -> bool:
        blocks = self.w.features // self.parts // FewTokens.features
        return (
            self.w.depth * self.w.dtype.itemsize <= PROLOGUE_BYTES and blocks <= PROLOGUE_TURNS * traits.multiprocessors
        )

    def launch(
        self, tile: FewTokens | ManyTokens, traits: Traits, label: str, prologue: Generated | None = None
    ) -> Launch:
        """A prologue computes the one token, in place of reading `x`."""
        w, features = self.w, self.w.features // self.parts
        ending, beginning = Parameters("e"), Parameters("p")
        text, first = epilogue(self.result, self.out, ending), "wait_for_inputs()"
        if prologue is not None:
            text += row_function(prologue, "prologue", tile.threads, beginning)
            first = f"prologue({', '.join(['target', *beginning.names])})"
        blocks, shared_bytes = ceil_div(features, tile.features) * ceil_div(self.tokens, tile.tokens) * tile.splits, 0
        if isinstance(tile, ManyTokens):
            blocks = minimum(blocks, tile.resident_blocks * traits.multiprocessors)
            shared_bytes = tile.shared_bytes(w, self.parts)
        constants = {name.upper(): value for name, value in vars(tile).items()} | {
            "FEATURES": features,
            "DEPTH": w.depth,
            "PARTS": self.parts,
            "BITS": w.bits,
            "PACKED": w.packed,
            "BLOCK": w.block,
            "ZERO_BITS": w.zero_bits,
            "SPLIT": w.dtype == FLOAT32 and not self.tf32,
            "PROLOGUE": prologue is not None,
            "SHARED_BYTES": shared_bytes,
        }
        source = "\n".join([
            '#include "rows.cuh"',
            f"using T = {c_name(w.dtype)};",
            *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
            '#include "weights.cuh"',
            text,
            f"#define PARAMETERS , {', '.join(ending.declarations + beginning.declarations)}",
            f"#define EPILOGUE {{{', '.join(ending.names)}}}",
            f"#define WAIT_AND_RUN_PROLOGUE(target) {first}",
            sources.read(f"{tile.source}.cu"),
        ])  # fmt: skip
        operands = self.tokens, self.x, self.x_stride, w.codes, w.scales or 0, w.zeros or 0
        arguments = (*operands, *ending.operands, *beginning.operands)
        kernel, flops = Kernel(tile.source, source), (2, self.tokens, w.features, w.depth)
        twin = None if w.scales else self._twin(tile, traits, prologue)
        return Launch(kernel, blocks, tile.threads, arguments, shared_bytes, label=label, packed=twin, flops=flops)

    def _twin(self, tile: FewTokens | ManyTokens, traits: Traits, prologue: Generated | None) -> PackedTwin | None:
        w = self.w
        whole_tiles = w.depth % TILE_COLUMNS == 0 and (self.parts == 1 or w.features // self.parts % TILE_ROWS == 0)
        if not whole_tiles or (own_tile := tile.for_packed(replace(w, packed=True), self.parts, traits)) is None:
            return None

        def launch(tiles: Address, headers: Address, pool: Address) -> Launch:
            packed = replace(w, codes=tiles, scales=headers, zeros=pool, packed=True)
            return replace(self, w=packed).launch(own_tile, traits, "", prologue)

        return PackedTwin(w.codes, w.dtype, w.features, w.depth, launch)
