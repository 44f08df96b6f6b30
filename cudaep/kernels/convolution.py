"""Launches of our own convolutions, and how they divide their work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cudaep import dtypes
from cudaep.dtypes import DType, c_name
from cudaep.kernels import sources
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.kernels.spelling import Parameters
from cudaep.plan.sizes import Dim, at_least, ceil_div, maximum, minimum, product, same
from cudaep.plan.steps import Address, Kernel, Launch, Operand, Scratch
from cudaep.plan.traits import Traits
from cudaep.plan.weights import Weight

LINE_BYTES = 128  # of the depth, in one stage
LEAST_SHARE = 3  # the stages that a block keeps where several share the depth
LEAST_SHARED_DEPTH = 12  # stages: below, adding partial sums costs more than it saves
NARROW_THREADS = 128
NARROW_COUNTS = 1 << 30


@dataclass(frozen=True, eq=False)
class Axis:
    """As in convolution_axes.cu."""

    size: Dim
    count: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim


@dataclass(frozen=True)
class Tile:
    rows: int
    columns: int
    stages: int = 4

    def shared_bytes(self, split: bool) -> int:
        return (self.stages * (self.rows + self.columns) + 2 * split * self.columns) * LINE_BYTES


@dataclass(frozen=True, eq=False)
class OwnConvolution:
    """`channels` and `filters` are those of one group."""

    dtype: DType
    x: Address
    w: Address
    images: Dim
    axes: tuple[Axis, ...]
    groups: int
    channels: int
    filters: int
    narrow: bool  # it runs in convolution_narrow.cu, whose weights lie differently
    tf32: bool

    @property
    def tokens(self) -> Dim:
        return self.images * product(axis.count for axis in self.axes)

    @property
    def _flops(self) -> tuple[Dim, ...]:
        return 2, self.tokens, self.groups * self.filters * self.channels, *(axis.taps for axis in self.axes)

    def launches(self, ending: Ending, traits: Traits, label: str) -> list[Launch]:
        return [self._narrow(ending, label)] if self.narrow else self._tiled(ending, traits, label)

    def _launch(
        self, name: str, file: str, constants: Mapping[str, int], ending: Ending, operands: Sequence[Operand]
    ) -> tuple[Kernel, tuple[Operand, ...]]:
        parameters, axes = Parameters("e"), self.axes if "SPATIAL" in constants else ()
        epilogue = ending.source(constants["VECTOR"], parameters)
        names = [[f"{field}{index}" for field in vars(axis)] for index, axis in enumerate(axes)]
        listed = ", ".join(f"{{{', '.join(f'int({name})' for name in row)}}}" for row in names)
        most = self.tokens * self.groups * maximum(self.filters, self.channels)
        source = "\n".join([
            sources.read("convolution_axes.cu"),
            '#include "wgmma.cuh"' if "STAGES" in constants else "",
            f"using T = {c_name(self.dtype)}; using Sum = {c_name(dtypes.widened(self.dtype))};",
            f"using Count = {'u32' if most < NARROW_COUNTS else 'u64'};",
            *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
            epilogue,
            f"#define AXES_PARAMETERS {''.join(f', i64 {name}' for row in names for name in row)}",
            f"#define AXES {{{listed}}}",
            f"#define PARAMETERS , {', '.join(parameters.declarations)}",
            f"#define EPILOGUE {{{', '.join(parameters.names)}}}",
            sources.read(file),
        ])  # fmt: skip
        geometry = (size for axis in axes for size in vars(axis).values())
        return Kernel(name, source), (*operands, *geometry, *parameters.operands)

    def _narrow(self, ending: Ending, label: str) -> Launch:
        *outer, last = self.axes
        features, widths = self.groups * self.filters, [n for n in (8, 4, 2, 1) if n * self.dtype.itemsize <= 16]
        vector = next(
            n
            for n in widths
            if self.filters % n == 0 or (n % self.filters == 0 == features % n and n * self.channels <= 16)
        )
        lines = math.prod(axis.taps for axis in outer)
        overlap = last.taps * self.channels <= 64 and last.taps * last.dilation + 4 * last.stride <= 128
        strip = 4 if overlap and not (isinstance(last.count, int) and last.count < 4) else 1
        constants = {
            "SPATIAL": len(self.axes), "THREADS": NARROW_THREADS, "VECTOR": vector, "STRIP": strip,
            "CHANNELS": self.channels, "FILTERS": self.filters,
            "TAPS": last.taps, "STRIDE": last.stride, "DILATION": last.dilation,
            "LINES": lines, "HEIGHT": outer[-1].taps if outer else 1,
            "LINES_AT_ONCE": lines if lines * last.taps * self.channels <= 25 else 1,
            "TAPS_AT_ONCE": last.taps if overlap else 2,
        }  # fmt: skip
        all_lines = self.images * product(axis.count for axis in outer)
        operands = self.x, self.w, all_lines, self.groups
        kernel, arguments = self._launch("convolve_narrow", "convolution_narrow.cu", constants, ending, operands)
        blocks = ceil_div(all_lines * ceil_div(last.count, strip) * (features // vector), NARROW_THREADS)
        return Launch(kernel, blocks, NARROW_THREADS, arguments, label=label, flops=self._flops)

    def _count(self, tile: Tile) -> Dim:
        return ceil_div(self.tokens, tile.rows) * ceil_div(self.filters, tile.columns) * self.groups

    def _choices(self, stages: int, split: bool, traits: Traits) -> list[tuple[Tile, Dim]]:
        """Each tile, and 1 for the sizes that it serves."""
        small = Tile(64, 32 if self.filters <= 32 else 64)
        if small.shared_bytes(split) > traits.shared_bytes:
            small = Tile(64, small.columns, 3)
        large = Tile(128, 128)
        if large.shared_bytes(split) > traits.shared_bytes or -self.filters % 128 >= 64 > self.filters // 8:
            return [(small, 1)]
        fills = at_least(self._count(large) * stages, 12 * traits.multiprocessors) * at_least(self.tokens, 100)
        return [(small, 1 - fills), (large, fills)]

    def _tiled(self, ending: Ending, traits: Traits, label: str) -> list[Launch]:
        """The variants stand in one plan, and the sizes empty the grids of those that are not needed."""
        split = self.dtype == dtypes.FLOAT32 and not self.tf32 and traits.arch >= 80
        depth = self.channels * math.prod(axis.taps for axis in self.axes)
        stages, features = -(-depth * self.dtype.itemsize // LINE_BYTES), self.groups * self.filters
        vector = math.gcd(self.filters, 16 // self.dtype.itemsize)
        variants: list[tuple[Tile, Dim, int]] = []
        splits: Dim = 1
        for tile, chosen in self._choices(stages, split, traits):
            resident = max(min(traits.shared_bytes // (tile.shared_bytes(split) + 1024), 256 // tile.rows), 1)
            if stages >= LEAST_SHARED_DEPTH:
                room = resident * traits.multiprocessors // self._count(tile)
                splits += chosen * (minimum(maximum(room, 1), stages // LEAST_SHARE) - 1)
            if not same(chosen, 0):
                variants.append((tile, chosen, resident))
        shared = at_least(splits, 2)
        partials = 0 if same(shared, 0) else Address(Scratch(shared * splits * self.tokens * features * 4))
        operands = (
            *(self.x, self.w, partials, splits, int(isinstance(self.w.buffer, Weight))),
            *(self.tokens, self.groups, self.channels, self.filters),
        )
        launches = []
        for tile, chosen, resident in variants:
            constants = {
                "SPATIAL": len(self.axes), "ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages,
                "SPLIT": split, "VECTOR": vector, "SHARED_BYTES": tile.shared_bytes(split), "RESIDENT_BLOCKS": resident,
            }  # fmt: skip
            kernel, arguments = self._launch("convolve", "convolution.cu", constants, ending, operands)
            blocks, text = chosen * self._count(tile) * splits, f"in tiles of {tile.rows}: {label}"
            shared_bytes = tile.shared_bytes(split)
            launches.append(
                Launch(kernel, blocks, 2 * tile.rows, arguments, shared_bytes, label=text, flops=self._flops)
            )
        if not same(shared, 0):
            constants = {"THREADS": NARROW_THREADS, "VECTOR": vector}
            sums = partials, splits, self.tokens, features
            kernel, arguments = self._launch("add_partials", "convolution_partials.cu", constants, ending, sums)
            blocks = shared * ceil_div(self.tokens * (features // vector), NARROW_THREADS)
            launches.append(Launch(kernel, blocks, NARROW_THREADS, arguments, label=f"adding partial sums: {label}"))
        return launches
