"""Launches of our own products with a weight."""

import functools
from dataclasses import dataclass, replace

from cudaep.dtypes import FLOAT32, DType, c_name
from cudaep.kernels import product_tiles, sources
from cudaep.kernels.epilogue import epilogue
from cudaep.kernels.expression import Affine, Expression, Load, moved
from cudaep.kernels.few_tokens import FewTokens
from cudaep.kernels.generator import Generated, row_function
from cudaep.kernels.packing import TILE_COLUMNS, TILE_ROWS
from cudaep.kernels.product_kernel import Reading
from cudaep.kernels.product_tiles import Tile
from cudaep.kernels.spelling import Parameters
from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim, ceil_div, round_up
from cudaep.plan.steps import Address, Kernel, Launch, Operand, PackedTwin, Scratch
from cudaep.plan.traits import Traits

ALL_TOKENS = 2**31
ARRANGING_THREADS = 256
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
    often_packed: bool = False  # as a decoder's are by default
    whole_sums: bool = False  # a node scales or adds to them before it rounds, which may undo an overflow

    def form(self, parts: int) -> Form:
        return Form(
            self.dtype,
            self.features,
            self.depth,
            self.bits,
            self.block,
            self.zero_bits,
            parts,
            self.often_packed,
            self.whole_sums,
        )


@functools.lru_cache(1024)
def _kernel(name: str, w: Form, settings: tuple[tuple[str, int], ...], generated: str) -> Kernel:
    constants = vars(w) | {"features": w.features // w.parts} | dict(settings)
    del constants["dtype"], constants["often_packed"], constants["whole_sums"]
    return Kernel(name, "\n".join([
        '#include "rows.cuh"',
        f"using T = {c_name(w.dtype)};",
        *(f"constexpr int {key.upper()} = {value:d};" for key, value in constants.items()),
        '#include "weights.cuh"',
        generated,
        sources.read(f"{name}.cu"),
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
    arrivals: Address | None = None  # for warpgroup_product.cu

    def variants(self, traits: Traits, fused: bool = False) -> tuple[Tile, ...]:
        return product_tiles.variants(self.w.form(self.parts), traits, self.tf32, fused)

    def most_tokens(self, traits: Traits, fused: bool = False) -> int:
        """Beyond these, no variant serves."""
        return max((tile.most_tokens or ALL_TOKENS for tile in self.variants(traits, fused)), default=0)

    def narrowed(self, first: int, w: Weights) -> "OwnProduct":
        """For the features from `first` on, which `w` has."""
        if w is self.w:
            return self

        def later(at: Affine) -> Affine:
            return Affine(at.offset + first * at.strides[1], at.strides)

        return replace(self, w=w, result=moved(self.result, later), out=replace(self.out, at=later(self.out.at)))

    def takes_prologue(self, traits: Traits) -> bool:
        blocks = self.w.features // self.parts // FewTokens.features
        return (
            self.w.depth * self.w.dtype.itemsize <= PROLOGUE_BYTES and blocks <= PROLOGUE_TURNS * traits.multiprocessors
        )

    def arranging(self, traits: Traits, chosen: Dim, label: str) -> tuple[Launch, Address]:
        """The launch that lays the tokens out for many_tokens.cu, and where it leaves them."""
        w = self.w.form(1)
        token_bytes = w.steps * w.step_depth * w.dtype.itemsize
        out = Address(Scratch(chosen * round_up(self.tokens, 8) * token_bytes))
        settings = ("split", False), ("packed", False)
        kernel = _kernel("arrange_tokens", replace(w, features=0), settings, "")
        blocks = chosen * ceil_div(self.tokens * (token_bytes // 16), ARRANGING_THREADS)
        return Launch(kernel, blocks, ARRANGING_THREADS, (self.tokens, self.x, self.x_stride, out), label=label), out

    @functools.cached_property
    def _ending(self) -> tuple[str, Parameters]:
        parameters = Parameters("e")
        return epilogue(self.result, self.out, parameters, self.w.features // self.parts), parameters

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
        blocks, shared_bytes = chosen * tile.blocks(form, self.tokens, traits), tile.shared_bytes(form, traits)
        settings = ("split", w.dtype == FLOAT32 and not self.tf32), ("prologue", prologue is not None)

        def reading(codes: Address, *planes: Operand, packed: bool = True, twin: PackedTwin | None = None) -> Launch:
            constants = (*vars(tile).items(), *settings, ("packed", packed), ("shared_bytes", shared_bytes))
            read = Reading(form, codes, packed, self.x, self.x_stride, self.tokens, self.tf32, self.arrivals, chosen)
            maps, inputs = tile.inputs(read, traits)
            return Launch(
                _kernel(tile.source, form, constants, generated), blocks, threads,
                (self.tokens, *inputs, *planes, *ending.operands, *beginning.operands), shared_bytes, tile.overlaps,
                label=label, packed=twin, flops=(2, self.tokens, w.features, w.depth), maps=maps, cluster=tile.cluster,
            )  # fmt: skip

        whole_tiles = w.depth % TILE_COLUMNS == 0 and (self.parts == 1 or w.features // self.parts % TILE_ROWS == 0)
        decoding = reading if whole_tiles and tile.decodes else None
        twin = None if form.quantized else PackedTwin(w.codes, w.dtype, w.features, w.depth, decoding)
        return reading(w.codes, w.scales or 0, w.zeros or 0, packed=False, twin=twin)
