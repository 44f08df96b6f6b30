"""For which weights warpgroup_product.cu serves, and how the copy engine sees its operands."""

from dataclasses import dataclass
from typing import ClassVar

from cudaep.dtypes import FLOAT32
from cudaep.kernels.packing import TILE_BYTES, TILE_COLUMNS, TILE_ROWS
from cudaep.kernels.product_kernel import Inputs, ProductKernel, Reading
from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim, minimum, round_up
from cudaep.plan.steps import Address, Scratch, TensorMap
from cudaep.plan.traits import Traits

ROWS, BOX_TOKENS, LINE_BYTES = 128, 32, 128
# Enough for an attention's block, but not for a second of this kernel: early blocks would crowd in pairs.
SPARE_BYTES = 101 << 10


@dataclass(frozen=True)
class Warpgroups(ProductKernel):
    """The constants of warpgroup_product.cu."""

    source: ClassVar[str] = "warpgroup_product"
    warps: ClassVar[int] = 12
    splits: ClassVar[int] = 1  # it adds its own
    most_tokens: int  # 0 for any number
    tokens: int
    spare_bytes: int  # of a multiprocessor's shared memory, beside which it can ask for its weights early
    cluster: int = 1
    runs: int = 1  # of 64 of the depth, in a step

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        return traits.shared_bytes - self.spare_bytes

    def blocks(self, w: Form, tokens: Dim, traits: Traits) -> int:
        return traits.multiprocessors // self.cluster * self.cluster

    def inputs(self, of: Reading, traits: Traits) -> Inputs:
        assert of.arrivals is not None
        tokens = minimum(of.tokens + 2 * BOX_TOKENS, self.tokens)
        partials = Scratch(of.chosen * self.blocks(of.w, of.tokens, traits) * ROWS * FLOAT32.itemsize * tokens)
        return (*_token_maps(of), self._weight_map(of)), (Address(partials), of.arrivals)

    def _weight_map(self, of: Reading) -> TensorMap:
        w, rows = of.w, ROWS // of.w.parts
        if not of.packed:
            pitch, step = round_up(round_up(w.depth, w.block) * w.bits // 8, 16), self.runs * TILE_COLUMNS * w.bits // 8
            return TensorMap(of.codes, 1, (w.features, pitch), (pitch,), (rows, step))
        lines = TILE_BYTES // LINE_BYTES
        shape = -(-w.features // TILE_ROWS), w.steps * lines, LINE_BYTES
        return TensorMap(of.codes, 1, shape, (w.steps * TILE_BYTES, LINE_BYTES), (rows // TILE_ROWS, lines, LINE_BYTES))


def _token_maps(of: Reading) -> list[TensorMap]:
    size, shape = of.w.dtype.itemsize, (of.tokens, of.w.depth)
    heights = BOX_TOKENS, (of.tokens - 1) % BOX_TOKENS + 1
    return [TensorMap(of.x, size, shape, (of.x_stride * size,), (each, TILE_COLUMNS)) for each in heights]


def warpgroups(w: Form, traits: Traits) -> list[Warpgroups]:
    """The kernel rounds its sums before the epilogue, as a MatMul node does."""
    decodable = not w.quantized or (w.bits >= 4 and w.block >= 32)
    if traits.arch != 90 or w.dtype == FLOAT32 or w.depth % TILE_COLUMNS or not decodable or w.whole_sums:
        return []
    # Narrow products of a quantized weight are bound by their instructions, and longer steps take fewer.
    runs = 2 if w.quantized and w.depth % (2 * TILE_COLUMNS) == 0 else 1
    tiles = [Warpgroups(64, 64, SPARE_BYTES, runs=runs), Warpgroups(128, 128, SPARE_BYTES)]
    return [*tiles, Warpgroups(0, 256, 0, cluster=2)] if w.quantized or w.often_packed else tiles[:1]
