"""Launches of our own products with a weight."""

import functools
from dataclasses import dataclass

from cudaep.dtypes import FLOAT32, DType, c_name
from cudaep.kernels import sources
from cudaep.kernels.epilogue import epilogue
from cudaep.kernels.expression import Expression, Load
from cudaep.kernels.generator import Generated, row_function
from cudaep.kernels.packing import TILE_COLUMNS, TILE_ROWS
from cudaep.kernels.product_tiles import FewTokens, Float32Tiles, Form, Tile, blocks_of, variants
from cudaep.kernels.spelling import Parameters
from cudaep.plan.sizes import Dim
from cudaep.plan.steps import Address, Kernel, Launch, Operand, PackedTwin
from cudaep.plan.traits import Traits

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

    def form(self, parts: int) -> Form:
        return Form(self.dtype, self.features, self.depth, self.bits, parts)


def surely_served(w: Weights, traits: Traits, tf32: bool) -> int:
    """The most tokens that a variant takes of a quantized weight, whatever is fused into it."""
    return max((tile.most_tokens for tile in variants(w.form(1), traits, tf32)), default=0)


@functools.lru_cache(1024)
def _kernel(tile: Tile, w: Form, settings: tuple[tuple[str, int], ...], generated: str) -> Kernel:
    sizes = {"features": w.features // w.parts, "depth": w.depth, "parts": w.parts, "bits": w.bits}
    constants = vars(tile) | sizes | dict(settings)
    return Kernel(tile.source, "\n".join([
        '#include "rows.cuh"',
        f"using T = {c_name(w.dtype)};",
        *(f"constexpr int {name.upper()} = {value:d};" for name, value in constants.items()),
        '#include "weights.cuh"',
        generated,
        sources.read(f"{tile.source}.cu"),
    ]))  # fmt: skip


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

    @functools.cached_property
    def _ending(self) -> tuple[str, Parameters]:
        parameters = Parameters("e")
        return epilogue(self.result, self.out, parameters), parameters

    def launch(self, tile: Tile, traits: Traits, chosen: Dim, label: str, prologue: Generated | None = None) -> Launch:
        """It has no blocks where `chosen` is 0. A prologue computes the one token, in place of reading `x`."""
        w, form, threads = self.w, self.w.form(self.parts), 32 * tile.warps
        (text, ending), beginning, first = self._ending, Parameters("p"), "wait_for_inputs()"
        if prologue is not None:
            text += row_function(prologue, "prologue", threads, beginning)
            first = f"prologue({', '.join(['target', *beginning.names])})"
        generated = "\n".join([
            text,
            f"#define PARAMETERS , {', '.join(ending.declarations + beginning.declarations)}",
            f"#define EPILOGUE {{{', '.join(ending.names)}}}",
            f"#define WAIT_AND_RUN_PROLOGUE(target) {first}",
        ])  # fmt: skip
        blocks, shared_bytes = chosen * blocks_of(tile, form, self.tokens, traits), tile.shared_bytes(form, traits)
        settings = (
            ("block", w.block),
            ("zero_bits", w.zero_bits),
            ("split", w.dtype == FLOAT32 and not self.tf32),
            ("prologue", prologue is not None),
            ("shared_bytes", shared_bytes),
        )

        def reading(*planes: Operand, packed: bool = True, twin: PackedTwin | None = None) -> Launch:
            kernel = _kernel(tile, form, (*settings, ("packed", packed)), generated)
            arguments = (self.tokens, self.x, self.x_stride, *planes, *ending.operands, *beginning.operands)
            flops = (2, self.tokens, w.features, w.depth)
            return Launch(kernel, blocks, threads, arguments, shared_bytes, label=label, packed=twin, flops=flops)

        whole_tiles = w.depth % TILE_COLUMNS == 0 and (self.parts == 1 or w.features // self.parts % TILE_ROWS == 0)
        packs = whole_tiles and not form.quantized and not isinstance(tile, Float32Tiles)
        twin = PackedTwin(w.codes, w.dtype, w.features, w.depth, reading) if packs else None
        return reading(w.codes, w.scales or 0, w.zeros or 0, packed=False, twin=twin)
