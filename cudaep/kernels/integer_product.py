"""Launches of integer_product.cu, with the functions after the product generated into it."""

from dataclasses import dataclass

from cudaep.dtypes import c_name
from cudaep.ir.integer import IntegerProduct
from cudaep.kernels import sources
from cudaep.kernels.epilogue import Accumulator, statements
from cudaep.kernels.expression import Expression, Load
from cudaep.kernels.spelling import Parameters, type_of
from cudaep.plan.sizes import Dim, at_least, bounds, ceil_div, concrete, multiple_of, product, same
from cudaep.plan.steps import Address, Kernel, Launch
from cudaep.plan.traits import Traits
from cudaep.plan.weights import Weight

LINE = 128  # as in the kernel


@dataclass(frozen=True)
class Tile:
    token_warps: int
    feature_warps: int
    token_tiles: int  # a warp has this many times 16 tokens
    stages: int
    resident_blocks: int
    feature_tiles: int = 1  # a warp has this many times 32 features: one, or four with wgmma

    @property
    def tokens(self) -> int:
        return 16 * self.token_tiles * self.token_warps

    @property
    def features(self) -> int:
        return 32 * self.feature_tiles * self.feature_warps

    @property
    def threads(self) -> int:
        return 32 * self.token_warps * self.feature_warps

    def fitting_stages(self, traits: Traits) -> int:
        return min(self.stages, (traits.shared_bytes // (self.tokens + self.features) - 4) // LINE)


SMALL, MEDIUM = Tile(2, 1, 1, 8, 3), Tile(2, 2, 2, 4, 3)
NARROW, SLIM, LARGE = Tile(4, 1, 2, 3, 4), Tile(2, 2, 4, 3, 3), Tile(2, 4, 4, 3, 2)
HOPPER = Tile(8, 1, 1, 3, 2, feature_tiles=4)
HOPPER_DEPTH = 512  # below this the epilogue takes the longer, and there a warp does better with more tokens


def _tiles(features: Dim, depth: Dim, traits: Traits) -> list[Tile]:
    """From the largest down. Integer sums do not depend on their order, so all give the same bits."""
    if bounds(features)[1] <= NARROW.features:
        return [NARROW, SMALL]
    wasteful = isinstance(features, int) and -features % LARGE.features >= max(SLIM.features, features // 4)
    large = HOPPER if traits.arch == 90 and bounds(depth)[0] >= HOPPER_DEPTH else LARGE
    return [SLIM if wasteful or large.fitting_stages(traits) < 2 else large, MEDIUM, SMALL]


@dataclass(frozen=True, eq=False)
class IntegerJob:
    """`result` is an expression of the sums, over (token, feature). A zero point of 0 has no address."""

    value: IntegerProduct
    x: Address
    w: Address
    x_zeros: Address | None
    w_zeros: Address | None
    result: Expression
    out: Load

    def launches(self, traits: Traits, label: str) -> list[Launch]:
        """The largest tile that gives most multiprocessors a block runs, and the grids of the others are empty."""
        value, found = self.value, []
        undecided: Dim = 1
        tiles = _tiles(value.features, value.depth, traits)
        for tile in tiles:
            strips = value.matrices * ceil_div(value.tokens, tile.tokens)
            blocks = strips * value.groups * ceil_div(value.features, tile.features)
            fills = 1 if tile is tiles[-1] else at_least(blocks, traits.multiprocessors * 2 // 3)
            if not same(chosen := undecided * fills, 0):
                found.append(
                    self._launch(tile, blocks * chosen, traits, f"{tile.tokens} by {tile.features} in {label}")
                )
            undecided = undecided * (1 - fills)
        return found

    def _launch(self, tile: Tile, blocks: Dim, traits: Traits, label: str) -> Launch:
        value, parameters = self.value, Parameters("e")
        x_zero, w_zero = value.inputs[2:]
        rows, taps = tile.tokens + tile.features, concrete(product(value.kernel))
        stages, needed = tile.fitting_stages(traits), -(-bounds(value.depth)[1] // LINE)
        run = 8 if self.out.dtype.itemsize <= 2 else 4
        constants = {name.upper(): number for name, number in vars(tile).items()} | {
            "STAGES": min(stages, needed),
            "AHEAD": needed if needed <= stages else stages - 1,
            "RUN": run,
            "AXES": len(value.kernel),
            "TAPS": taps,
            "GROUPS": value.groups,
            "BATCHED": not same(value.matrices, 1),
            "PADDED": value.padded,
            "UNIT": next(unit for unit in (16, 8, 4) if multiple_of(value.channels, unit)),
            "X_ZEROS": 0 if self.x_zeros is None else 2 if x_zero.rank else 1,
            "W_ZEROS": 0 if self.w_zeros is None else 2 if w_zero.rank else 1,
            "CONSTANT_WEIGHTS": isinstance(self.w.buffer, Weight),
        }
        members = [*_sizes(value, parameters), *_epilogue(self.result, self.out, value.features, run, parameters)]
        source = "\n".join([
            '#include "primitives.cuh"',
            *(f"using {name} = {c_name(each.dtype)};" for name, each in zip(_TYPES, value.inputs, strict=True)),
            f"using Count = {'u32' if value.matrices * value.tokens < 1 << 31 else 'u64'};",
            *(f"constexpr int {name} = {number:d};" for name, number in constants.items()),
            '#include "integer.cuh"',
            "struct Problem {", *(f"{declaration};" for declaration in parameters.declarations), *members, "};",
            f"#define PARAMETERS , {', '.join(parameters.declarations)}",
            f"#define PROBLEM {{{', '.join(parameters.names)}}}",
            sources.read("integer_product.cu"),
        ])  # fmt: skip
        arguments = (self.x, self.w, self.x_zeros or 0, self.w_zeros or 0, *parameters.operands)
        threads, shared_bytes = tile.threads, rows * (constants["STAGES"] * LINE + 4)
        kernel, flops = Kernel("integer_product", source), (2, value.size, value.depth)
        return Launch(kernel, blocks, threads, arguments, shared_bytes, label=label, flops=flops)


_TYPES = "X", "W", "XZero", "WZero"
_METHOD = "__device__ __forceinline__"


def _sizes(value: IntegerProduct, parameters: Parameters) -> list[str]:
    lines = [
        f"{_METHOD} {kind} {name}() const {{ return {parameters.size(getattr(value, name), kind)}; }}"
        for name, kind in (("tokens", "i64"), ("features", "i32"), ("channels", "i32"))
    ]
    spatial = slice(1, 1 + len(value.kernel))
    for name, sizes in {
        "size": value.inputs[0].shape[spatial],
        "windows": value.shape[spatial],
        "before": value.before,
        "taps": value.kernel,
        "stride": value.strides,
        "dilation": value.dilations,
    }.items():
        choices = "".join(f"axis == {axis} ? {parameters.size(size, 'i32')} : " for axis, size in enumerate(sizes))
        lines.append(f"{_METHOD} i32 {name}(int axis) const {{ return {choices}1; }}")
    return lines


def _epilogue(root: Expression, out: Load, features: Dim, run: int, parameters: Parameters) -> list[str]:
    """`columns` reads what all tokens share, `fetch` what one has, and `finish` computes a vector and writes it."""

    def access(load: Load, qualifier: str) -> tuple[str, str]:
        """The address of the first lane; and the rest of a call that moves all lanes."""
        down, across = load.at.strides
        first = parameters.name(load, f"{qualifier}{c_name(load.dtype)}*", load.address)
        for axis, stride in ("token", down), ("feature", across):
            first += "" if same(stride, 0) else f" + {axis} * {parameters.size(stride, 'i64')}"
        whole = same(across, 1) and all(multiple_of(size, run) for size in (features, load.at.offset, down))
        return first, f"lanes<{whole:d}>({first}, {parameters.size(across, 'i64')}, count"

    held: dict[str, dict[str, str]] = {"columns": {}, "operands": {}}  # each field's declaration, and what it reads

    def read(load: Accumulator | Load, name: str) -> str:
        if isinstance(load, Accumulator):
            return "sums[l]"
        (first, lanes), element = access(load, "const "), c_name(load.dtype)
        holder = "columns" if same(load.at.strides[0], 0) else "operands"
        if same(load.at.strides[1], 0):
            held[holder][f"{element} {name};"] = f"*({first})"
            return f"convert<{type_of(load)}>({holder}.{name})"
        held[holder][f"Pack<{element}, LANES> {name};"] = f"read_{lanes})"
        return f"convert<{type_of(load)}>({holder}.{name}.v[l])"

    lines, result = statements(root, parameters, read)
    columns, operands, place = held["columns"], held["operands"], "int feature, int count) const {"
    return [
        f"struct Columns {{ {' '.join(columns)} }};",
        f"struct Operands {{ {' '.join(operands)} }};",
        f"{_METHOD} Columns columns({place} return {{{', '.join(columns.values())}}}; }}",
        f"{_METHOD} Operands fetch(i64 token, {place} return {{{', '.join(operands.values())}}}; }}",
        f"{_METHOD} void finish(const Columns& columns, const Operands& operands, const i32* sums, i64 token, {place}",
        f"Pack<{c_name(out.dtype)}, LANES> results;",
        "EACH(l, LANES) {", *lines, f"results.v[l] = convert<{c_name(out.dtype)}>({result});", "}",
        f"write_{access(out, '')[1]}, results);",
        "}",
    ]  # fmt: skip
