"""Launches of our own convolutions, and how they divide their work."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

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
JOINING_NANOSECONDS = 2000
SUMS_A_NANOSECOND = 800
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
    resident_blocks: int
    nanoseconds: int  # for a stage of split products on an H100, with all resident blocks at work
    stages: int = 5

    @property
    def threads(self) -> int:
        return 2 * self.rows + 128

    def shared_bytes(self, split: bool) -> int:
        return (self.stages * (self.rows + self.columns) + 2 * split * self.columns) * LINE_BYTES + self.rows * 160

    def fitted(self, split: bool, traits: Traits) -> "Tile":
        tiles = [replace(self, stages=stages) for stages in range(self.stages, 2, -1)]
        fitting = (t for t in tiles if t.resident_blocks * (t.shared_bytes(split) + 1024) <= traits.shared_bytes)
        return next(fitting, replace(tiles[-1], resident_blocks=1))


THIN, SMALL, LARGE = Tile(64, 32, 2, 650), Tile(64, 64, 2, 860), Tile(128, 128, 1, 1300)


def _either(first: Dim, a: Dim, b: Dim) -> Dim:
    """`a` where `first` is 1, and `b` where it is 0. Neither is negative."""
    return a if same(a, b) else maximum(first * a, (1 - first) * b)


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
        most = self.images * product(axis.size for axis in self.axes) * self.groups * self.channels
        most += self.tokens * self.groups * self.filters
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
            "GROUPS": self.groups, "CHANNELS": self.channels, "FILTERS": self.filters,
            "TAPS": last.taps, "STRIDE": last.stride, "DILATION": last.dilation,
            "LINES": lines, "HEIGHT": outer[-1].taps if outer else 1,
            "LINES_AT_ONCE": lines if lines * last.taps * self.channels <= 25 else 1,
            "TAPS_AT_ONCE": last.taps if overlap else 2,
        }  # fmt: skip
        all_lines = self.images * product(axis.count for axis in outer)
        operands = self.x, self.w, all_lines
        kernel, arguments = self._launch("convolve_narrow", "convolution_narrow.cu", constants, ending, operands)
        blocks = ceil_div(all_lines * ceil_div(last.count, strip) * (features // vector), NARROW_THREADS)
        return Launch(kernel, blocks, NARROW_THREADS, arguments, label=label, flops=self._flops)

    def _count(self, tile: Tile) -> Dim:
        return ceil_div(self.tokens, tile.rows) * ceil_div(self.filters, tile.columns) * self.groups

    def _tiles(self, split: bool, traits: Traits) -> list[Tile]:
        if self.filters <= THIN.columns:
            return [THIN.fitted(split, traits)]
        large = traits.arch == 90 and LARGE.shared_bytes(split) <= traits.shared_bytes and self.filters > SMALL.columns
        return [SMALL.fitted(split, traits), *[LARGE] * large]

    def _fastest(self, tiles: Sequence[Tile], stages: int, split: bool, traits: Traits) -> tuple[Dim, Dim]:
        """Which tile, and among how many tasks its depth is split, by an estimate of the time that records no guard."""
        best: list[Dim] = []
        for index, tile in enumerate(tiles):
            blocks, count = tile.resident_blocks * traits.multiprocessors, self._count(tile)
            each = tile.nanoseconds // (1 if split else 4)
            for waves in range(3 if stages >= LEAST_SHARED_DEPTH else 1):
                splits = minimum(maximum(waves * blocks // count, 1), stages // LEAST_SHARE) if waves else 1
                time = ceil_div(count * splits, blocks) * (ceil_div(stages, splits) + (2 if split else 6)) * each
                if waves:
                    time += JOINING_NANOSECONDS + count * splits * tile.rows * tile.columns // SUMS_A_NANOSECOND
                if not best:
                    best = [time, index, splits]
                better = at_least(best[0], time + 1)
                pairs = zip(best[1:], (index, splits), strict=True)
                best = [minimum(best[0], time), *(_either(better, new, old) for old, new in pairs)]
        return best[1], best[2]

    def _tiled(self, ending: Ending, traits: Traits, label: str) -> list[Launch]:
        """The variants stand in one plan, and the sizes empty the grids of those that are not needed."""
        split = self.dtype == dtypes.FLOAT32 and not self.tf32 and traits.arch >= 80
        depth = self.channels * math.prod(axis.taps for axis in self.axes)
        stages, features = -(-depth * self.dtype.itemsize // LINE_BYTES), self.groups * self.filters
        vector, tiles = math.gcd(self.filters, 16 // self.dtype.itemsize), self._tiles(split, traits)
        second, splits = self._fastest(tiles, stages, split, traits)
        shared = at_least(splits, 2)
        partials = 0 if same(shared, 0) else Address(Scratch(shared * splits * self.tokens * features * 4))
        operands = (
            *(self.x, self.w, partials, splits, int(isinstance(self.w.buffer, Weight))),
            *(self.tokens, self.groups, self.channels, self.filters, depth),
        )
        launches = []
        for tile, chosen in zip(tiles, (1 - second, second), strict=False):
            shared_bytes, text = tile.shared_bytes(split), f"in tiles of {tile.rows}: {label}"
            constants = {
                "SPATIAL": len(self.axes), "ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages,
                "SPLIT": split, "VECTOR": vector, "SHARED_BYTES": shared_bytes, "RESIDENT_BLOCKS": tile.resident_blocks,
            }  # fmt: skip
            if not same(chosen, 0):
                kernel, arguments = self._launch("convolve", "convolution.cu", constants, ending, operands)
                blocks = chosen * minimum(self._count(tile) * splits, tile.resident_blocks * traits.multiprocessors)
                launches.append(
                    Launch(kernel, blocks, tile.threads, arguments, shared_bytes, label=text, flops=self._flops)
                )
        if not same(shared, 0):
            constants = {"THREADS": NARROW_THREADS, "VECTOR": vector}
            sums = partials, splits, self.tokens, features
            kernel, arguments = self._launch("add_partials", "convolution_partials.cu", constants, ending, sums)
            blocks = shared * ceil_div(self.tokens * (features // vector), NARROW_THREADS)
            launches.append(Launch(kernel, blocks, NARROW_THREADS, arguments, label=f"adding partial sums: {label}"))
        return launches
