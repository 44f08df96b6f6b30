"""Launches of convolution_small.cu, and the sizes that it takes."""

import math
from dataclasses import dataclass

from cudaep.kernels.convolution import OwnConvolution
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.plan.sizes import Dim, at_least, maximum, minimum, same
from cudaep.plan.steps import Launch, PackedTwin
from cudaep.plan.traits import Traits

# Multiplications for each multiprocessor, up to which it beats the other kernels on an H100 or H200. cuDNN has
# faster ones for a plain matrix product than for windows.
MOST_WORK, MOST_PLAIN_WORK, MOST_SPLIT_WORK = 3_600_000, 1_600_000, 500_000
LEAST_SHARED_DEPTH = 9  # stages: below, adding partial sums costs more than it saves
# Blocks that start early are placed two to a multiprocessor while others stay idle. From this much work for a block,
# that costs more than keeping them apart, by asking for over half the shared memory.
LONG_READ_BYTES = 96 << 10
LEAST_SHARE = 2  # the stages that a block keeps where several share the depth


@dataclass(frozen=True)
class Tile:
    """The kernel's constants. A warp has 32 columns."""

    rows: int
    columns: int
    warp_rows: int
    slices: int
    stage_bytes: int
    stages: int

    @property
    def threads(self) -> int:
        return self.rows // self.warp_rows * self.columns * self.slices

    def shared_bytes(self, stages: int) -> int:
        ring = min(self.stages, stages) * (self.rows + self.columns) * self.stage_bytes
        return max(ring, self.slices * self.rows * (self.columns + 8) * 4)


TINY, SMALL = Tile(16, 32, 16, 8, 512, 4), Tile(32, 32, 16, 4, 512, 3)
SQUARE, THIN = Tile(64, 64, 32, 1, 128, 4), Tile(128, 32, 32, 1, 128, 3)


def _most_tokens(conv: OwnConvolution, traits: Traits) -> int:
    plain = all(axis.taps == axis.stride == 1 for axis in conv.axes)
    work = MOST_SPLIT_WORK if conv.split else MOST_PLAIN_WORK if plain else MOST_WORK
    return work * traits.multiprocessors // (conv.features * conv.depth)


def is_small(conv: OwnConvolution, traits: Traits) -> Dim:
    """1 or 0. Its gain comes from dependent launch."""
    able = traits.arch >= 90 and SMALL.shared_bytes(SMALL.stages) <= traits.shared_bytes
    exact = conv.depth * max(conv.channels, *(axis.taps for axis in conv.axes)) < 1 << 30  # for its `Divisor`
    return at_least(_most_tokens(conv, traits), conv.tokens) if able and exact else 0


def _choices(conv: OwnConvolution, traits: Traits) -> list[tuple[Tile, bool, Dim]]:
    """Each tile, whether its blocks must each have a multiprocessor, and 1 at the sizes that it takes.

    The less a block must read, the sooner it is done, so the smallest tile runs whose blocks all run at once.
    """
    row_bytes, most = conv.depth * conv.dtype.itemsize, _most_tokens(conv, traits)
    largest = THIN if conv.filters <= THIN.columns else SQUARE
    ladder = [(TINY, 1), (SMALL, 1), (SMALL, 2)] * (row_bytes > SMALL.stage_bytes // 2) + [(largest, 1), (largest, 0)]
    limits: dict[tuple[Tile, bool], int] = {}
    for tile, resident in ladder:
        long = (tile.rows + tile.columns) * row_bytes * (2 if conv.split else 1) >= LONG_READ_BYTES
        across = -(-conv.filters // tile.columns) * conv.groups
        limit = min(resident * traits.multiprocessors // across * tile.rows, most) if resident else most
        if limit > max(limits.values(), default=0):
            limits[tile, long and resident == 1] = limit
    within = [0, *(at_least(limit, conv.tokens) for limit in limits.values())]
    return [(*choice, within[index + 1] - within[index]) for index, choice in enumerate(limits)]


def small_launches(conv: OwnConvolution, ending: Ending, traits: Traits, label: str) -> list[Launch]:
    """Their grids are empty but for one, and all are unless `is_small`."""
    launches, itemsize = [], conv.dtype.itemsize
    twin = PackedTwin(conv.w, conv.dtype, conv.features, conv.depth, None)
    for tile, alone, chosen in _choices(conv, traits):
        if same(chosen, 0):
            continue
        count, stages = conv.count(tile.rows, tile.columns), -(-conv.depth * itemsize // tile.stage_bytes)
        splits: Dim = 1
        if tile is TINY and stages >= LEAST_SHARED_DEPTH:
            splits = maximum(minimum(traits.multiprocessors // count, stages // LEAST_SHARE), 1)
        operands, adding = conv.shared_depth(splits if same(splits, 1) else chosen * splits, ending, label)
        constants = {name.upper(): value for name, value in vars(tile).items()} | {
            "SPATIAL": len(conv.axes), "SPLIT": conv.split,
            "VECTOR": math.gcd(conv.filters, 16 // itemsize, max(tile.rows * tile.columns // tile.threads, 4)),
        }  # fmt: skip
        kernel, arguments = conv.kernel("convolve_small", "convolution_small.cu", constants, ending, operands)
        shared_bytes = max(tile.shared_bytes(stages), alone * (traits.shared_bytes // 2 + 1024))
        blocks, text = chosen * count * splits, f"in small tiles of {tile.rows}: {label}"
        launch = Launch(
            kernel,
            blocks,
            tile.threads,
            arguments,
            shared_bytes,
            label=text,
            packed=twin,
            flops=conv.flops,
        )
        launches += [launch, *adding]
    return launches
