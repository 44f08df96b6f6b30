"""Launches of product.cu: for which sizes it beats cuBLASLt, and in which tiles."""

from dataclasses import dataclass, replace

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, c_name
from cudaep.kernels import sources
from cudaep.kernels.epilogue import epilogue
from cudaep.kernels.expression import Expression, Load
from cudaep.kernels.generator import Generated, row_function
from cudaep.kernels.spelling import Parameters
from cudaep.plan.sizes import Dim, ceil_div, maximum
from cudaep.plan.steps import Address, Kernel, Launch
from cudaep.plan.traits import Traits

FULL_RATE_TF32 = frozenset({80, 90, 100})  # elsewhere three TF32 products are slower than one in plain float32
SMALL_WEIGHT = 1 << 22  # elements: such a product waits on latency, even for a few hundred tokens
RESIDENT_BYTES = 32 << 10  # the longest token that a prologue may leave in shared memory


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


@dataclass(frozen=True)
class Tile:
    feature_warps: int
    token_warps: int
    depth_warps: int
    feature_tiles: int  # each warp has this many times 16 features, of each part
    token_tiles: int  # and this many times 8 tokens
    steps: int  # and takes this many times 32 bytes of a weight's row from each stage
    stages: int
    resident_blocks: int = 1  # of the grid, on each multiprocessor
    lookahead: int = 0  # stages beyond the ring that the L2 cache is asked for
    one_token: bool = False

    @property
    def threads(self) -> int:
        return 32 * self.feature_warps * self.token_warps * self.depth_warps

    @property
    def features(self) -> int:
        return 16 * self.feature_tiles * self.feature_warps

    @property
    def tokens(self) -> int:
        return 1 if self.one_token else 8 * self.token_tiles * self.token_warps

    def depth(self, w: Weights) -> int:
        return 256 // w.bits * self.steps * self.depth_warps

    def shared_bytes(self, w: Weights, parts: int, prologue: bool) -> int:
        """As product.cu lays it out."""
        depth, itemsize, rows = self.depth(w), w.dtype.itemsize, parts * self.features
        planes = [(w.bits, 1), (8 * itemsize if w.scales else 0, w.block), (w.zero_bits, w.block)]
        slot = rows * sum(-(-depth * bits // (128 * span)) * 16 + 16 for bits, span in planes if bits)
        slot += 0 if prologue else self.tokens * (depth * itemsize + 16 * min(8 * itemsize // w.bits, 4))
        partials = (self.depth_warps > 1) * self.depth_warps * self.tokens * (rows + 4) * 4
        return self.stages * slot + prologue * (w.depth * itemsize + 256) + partials


def _few_tokens(w: Weights, parts: int) -> Tile:
    """Up to 8 tokens, at the rate of memory. Two such blocks, of this kernel and the next, share a multiprocessor."""
    return Tile(1, 1, 8, 1, 1, 4 // parts if w.scales is None else 2, stages=5, lookahead=4)


def tiles(w: Weights, parts: int, traits: Traits, tf32: bool) -> list[tuple[int | None, Tile]]:
    """Each tile with the most tokens that it serves, or None for any. Beyond the last, cuBLASLt is faster."""
    if not (w.dtype == FLOAT16 or (w.dtype in (BFLOAT16, FLOAT32) and traits.arch >= 80)):
        return []
    found: list[tuple[int | None, Tile]] = [(8, _few_tokens(w, parts))]
    if w.scales is not None or w.features * w.depth > SMALL_WEIGHT:
        found.insert(0, (1, found[0][1]))
    if w.scales is not None:
        # Expanding the weights for cuBLASLt moves nine times their bytes.
        return [*found, (32, Tile(2, 1, 4, 1, 4, 1, stages=4)), (128, Tile(4, 1, 2, 1, 8, 1, stages=4))]
    if w.features * w.depth <= SMALL_WEIGHT and w.dtype == FLOAT32:
        found.append((256, Tile(1, 1, 8, 2 // parts, 4, 2, stages=3)))
    if w.dtype == FLOAT32 and not tf32 and traits.arch in FULL_RATE_TF32:
        found.append((None, Tile(2, 2, 1, 2 // parts, 4, 4, stages=3, resident_blocks=3)))
    return found


def _fitted(tile: Tile, w: Weights, parts: int, prologue: bool, traits: Traits) -> Tile:
    """With no longer stages than the depth fills, and within the device's shared memory."""
    while tile.steps > 1 and tile.depth(w) >= 2 * w.depth:
        tile = replace(tile, steps=tile.steps // 2)
    room = (traits.shared_bytes - 2048) // max(tile.resident_blocks, 2 if traits.arch >= 90 else 1)
    while tile.shared_bytes(w, parts, prologue) > room:
        if tile.stages > 3 or (tile.stages > 2 and tile.steps == 1):
            tile = replace(tile, stages=tile.stages - 1)
        elif tile.steps > 1:
            tile = replace(tile, steps=tile.steps // 2)
        elif tile.depth_warps > 1 and not prologue:
            tile = replace(tile, depth_warps=tile.depth_warps // 2)
        else:
            break
    return tile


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

    def launch(self, tile: Tile, most: int | None, traits: Traits, label: str, prologue: Generated | None) -> Launch:
        """A prologue computes the one token, in place of reading `x`."""
        w = self.w
        tile = _fitted(replace(tile, one_token=most == 1), w, self.parts, prologue is not None, traits)
        shared_bytes = tile.shared_bytes(w, self.parts, prologue is not None)
        ending, beginning = Parameters("e"), Parameters("p")
        text = epilogue(self.result, self.out, ending)
        first = "wait_for_inputs()"
        if prologue is not None:
            text += row_function(prologue, "prologue", tile.threads, beginning)
            first = f"prologue({', '.join(['target', *beginning.names])})"
        features = w.features // self.parts
        many = most is None or most > tile.tokens
        constants = {name.upper(): value for name, value in vars(tile).items()} | {
            "FEATURES": features,
            "DEPTH": w.depth,
            "PARTS": self.parts,
            "BITS": w.bits,
            "BLOCK": w.block,
            "ZERO_BITS": w.zero_bits,
            "SPLIT": w.dtype == FLOAT32 and not self.tf32,
            "PROLOGUE": prologue is not None,
            "MANY_TOKEN_TILES": many,
            "SHARED_BYTES": shared_bytes,
        }
        source = "\n".join([
            '#include "mma.cuh"\n#include "pairs.cuh"\n#include "rows.cuh"',
            f"using T = {c_name(w.dtype)};",
            *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
            text,
            f"#define PARAMETERS , {', '.join(ending.declarations + beginning.declarations)}",
            f"#define EPILOGUE {{{', '.join(ending.names)}}}",
            f"#define WAIT_AND_RUN_PROLOGUE(target) {first}",
            sources.read("product.cu"),
        ])  # fmt: skip
        count = ceil_div(features, tile.features) * (ceil_div(self.tokens, tile.tokens) if many else 1)
        turns = maximum(ceil_div(count, tile.resident_blocks * traits.multiprocessors), 1)
        arguments = (self.tokens, self.x, self.x_stride, w.codes, w.scales or 0, w.zeros or 0)
        return Launch(
            Kernel("product", source),
            ceil_div(count, turns),
            tile.threads,
            (*arguments, *ending.operands, *beginning.operands),
            shared_bytes,
            label=label,
        )
