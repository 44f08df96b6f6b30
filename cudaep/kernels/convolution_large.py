"""Launches of convolution_large.cu, and how they divide their work."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from cudaep.kernels.convolution import OwnConvolution
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.plan.sizes import Dim, at_least, ceil_div, maximum, minimum, same
from cudaep.plan.steps import Launch
from cudaep.plan.traits import Traits

LINE_BYTES = 128  # of the depth, in one stage
LEAST_SHARE = 3  # the stages that a block keeps where several share the depth
LEAST_SHARED_DEPTH = 12  # stages: below, adding partial sums costs more than it saves
JOINING_NANOSECONDS = 2000
SUMS_A_NANOSECOND = 800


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


def _tiles(conv: OwnConvolution, traits: Traits) -> list[Tile]:
    if conv.filters <= THIN.columns:
        return [THIN.fitted(conv.split, traits)]
    large = traits.arch == 90 and LARGE.shared_bytes(conv.split) <= traits.shared_bytes and conv.filters > SMALL.columns
    return [SMALL.fitted(conv.split, traits), *[LARGE] * large]


def _fastest(conv: OwnConvolution, tiles: Sequence[Tile], stages: int, traits: Traits) -> tuple[Dim, Dim]:
    """Which tile, and among how many tasks its depth is split, by an estimate of the time that records no guard."""
    best: list[Dim] = []
    for index, tile in enumerate(tiles):
        blocks, count = tile.resident_blocks * traits.multiprocessors, conv.count(tile.rows, tile.columns)
        each = tile.nanoseconds // (1 if conv.split else 4)
        for waves in range(3 if stages >= LEAST_SHARED_DEPTH else 1):
            splits = minimum(maximum(waves * blocks // count, 1), stages // LEAST_SHARE) if waves else 1
            time = ceil_div(count * splits, blocks) * (ceil_div(stages, splits) + (2 if conv.split else 6)) * each
            if waves:
                time += JOINING_NANOSECONDS + count * splits * tile.rows * tile.columns // SUMS_A_NANOSECOND
            if not best:
                best = [time, index, splits]
            better = at_least(best[0], time + 1)
            pairs = zip(best[1:], (index, splits), strict=True)
            best = [minimum(best[0], time), *(_either(better, new, old) for old, new in pairs)]
    return best[1], best[2]


def large_launches(conv: OwnConvolution, when: Dim, ending: Ending, traits: Traits, label: str) -> list[Launch]:
    """Their grids are empty where `when` is 0, and so are those of the tiles that the sizes do not need."""
    vector, tiles = math.gcd(conv.filters, 16 // conv.dtype.itemsize), _tiles(conv, traits)
    second, splits = _fastest(conv, tiles, -(-conv.depth * conv.dtype.itemsize // LINE_BYTES), traits)
    operands, adding = conv.shared_depth(when * splits, ending, label)
    launches = []
    for tile, chosen in zip(tiles, (1 - second, second), strict=False):
        shared_bytes, text = tile.shared_bytes(conv.split), f"in tiles of {tile.rows}: {label}"
        constants = {
            "SPATIAL": len(conv.axes), "ROWS": tile.rows, "COLUMNS": tile.columns, "STAGES": tile.stages,
            "SPLIT": conv.split, "VECTOR": vector, "SHARED_BYTES": shared_bytes,
            "RESIDENT_BLOCKS": tile.resident_blocks,
        }  # fmt: skip
        if not same(chosen, 0):
            kernel, arguments = conv.kernel("convolve", "convolution_large.cu", constants, ending, operands)
            tasks = conv.count(tile.rows, tile.columns) * splits
            blocks = when * chosen * minimum(tasks, tile.resident_blocks * traits.multiprocessors)
            launches.append(Launch(kernel, blocks, tile.threads, arguments, shared_bytes, label=text, flops=conv.flops))
    return launches + adding
