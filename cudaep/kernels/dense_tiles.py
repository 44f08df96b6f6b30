"""How dense_tiles.cu divides its work."""

import functools
from dataclasses import dataclass, replace
from typing import ClassVar

from cudaep.dtypes import FLOAT32
from cudaep.kernels.product_kernel import Inputs, ProductKernel, Reading, tile_count
from cudaep.kernels.weight_form import Form
from cudaep.plan.sizes import Dim, minimum, round_up
from cudaep.plan.steps import TensorMap
from cudaep.plan.traits import Traits

LEAST_WEIGHT = 1 << 14  # elements
LONG_DEPTH = 2048  # beyond it a large product has little to gain from its epilogue, and cuBLASLt has more tiles
LINE = 128  # bytes of a row in a stage
BARRIER_BYTES = 512
WIDEST = 192  # the columns of any tile


@dataclass(frozen=True)
class DenseTiles(ProductKernel):
    """The constants of dense_tiles.cu. `fitted` sets those from `run` on."""

    source: ClassVar[str] = "dense_tiles"
    decodes: ClassVar[bool] = False
    most_tokens: int  # 0 for any number
    teams: int
    team_groups: int
    row_tiles: int
    columns: int  # of all parts together
    resident_blocks: int = 1  # of the grid, on each multiprocessor
    splits: int = 1  # with more, a second kernel adds the sums
    alone: bool = False  # it takes just too much shared memory for a second block, and leaves the rest to others
    run: int = 0
    cluster: int = 1
    parts: int = 1
    stages: int = 0
    stage_bytes: int = 0

    @property
    def features(self) -> int:
        return self.columns // self.parts

    @property
    def warps(self) -> int:
        return 4 * (self.teams * self.team_groups + 1)

    @property
    def tokens(self) -> int:
        return 64 * self.row_tiles * self.team_groups

    def shared_bytes(self, w: Form, traits: Traits) -> int:
        return self.stages * self.stage_bytes + BARRIER_BYTES

    def fitted(self, w: Form, traits: Traits, tf32: bool) -> "DenseTiles":
        """With the longest runs, all the stages that there is room for, and in pairs unless that leaves much over."""
        three_products, across = w.dtype == FLOAT32 and not tf32, -(-w.features // self.columns)
        cluster = 2 if not three_products and (across % 2 == 0 or across > 8) else 1
        longest = 16 // (w.dtype if self.splits == 1 else FLOAT32).itemsize
        widths = self.columns // w.parts, w.features // w.parts
        runs = (run for run in (longest, 4) if all(width % (4 * run) == 0 for width in widths))
        stage_bytes = LINE * (self.tokens + self.columns * (1 + three_products))
        room = traits.share_of_shared(self.resident_blocks) - BARRIER_BYTES
        stages = min(room // stage_bytes + self.alone, 16)
        return replace(self, run=next(runs, 2), cluster=cluster, parts=w.parts, stages=stages, stage_bytes=stage_bytes)

    def blocks(self, w: Form, tokens: Dim, traits: Traits) -> Dim:
        return self.cluster * minimum(
            self.splits * tile_count(w, tokens, self.features * self.cluster, self.tokens),
            self.resident_blocks * traits.multiprocessors // self.cluster,
        )

    def inputs(self, of: Reading, traits: Traits) -> Inputs:
        """The weights' map has their rows in the order that gives each lane its runs."""
        w, codes, tf32 = of.w, of.codes, of.tf32
        size, run, stretch = w.dtype.itemsize, self.run, 4 * self.run
        row, line = w.depth * size, LINE // size
        weights = TensorMap(codes, size, (w.features, w.depth), (row,), (self.features, line), tf32)
        if run > 2:
            strides = stretch * row, 2 * row, run * row, row
            shape = w.features // stretch, run // 2, 4, 2, w.depth
            weights = TensorMap(codes, size, shape, strides, (self.features // stretch, *shape[1:4], line), tf32)
        tokens = TensorMap(
            of.x, size, (of.tokens, w.depth), (of.x_stride * size,), (minimum(of.tokens, self.tokens), line), tf32
        )
        return (tokens, weights), super().inputs(of, traits)[1]


def _shapes(w: Form, tf32: bool) -> list[tuple[DenseTiles, float]]:
    """From small to large, each with the most tiles for a multiprocessor at which the next is no better."""
    # Such a product has few tiles and each is long, so they share the depth until there are enough.
    deep = w.parts == 1 and w.depth >= 2 * w.features and w.depth * w.dtype.itemsize >= 16 * LINE
    if w.dtype == FLOAT32 and not tf32:
        least = DenseTiles(0, 1, 1, 1, 16 * w.parts, resident_blocks=2)
        short = DenseTiles(0, 1, 1, 1, 48 if w.parts == 1 else 64)
        first = (least, 0.5), (short, 1), (replace(short, team_groups=2), 1)
        shared = [(replace(shape, splits=4), load * shape.team_groups) for shape, load in first] if deep else []
        return [*shared, *first[2 * deep :], (DenseTiles(0, 1, 2, 1, _columns(w, 96, 128, 64)), 0)]
    columns = _columns(w, 96, 128) if w.features % 192 == 0 else _columns(w, 128, 96, 64)
    short, tall = DenseTiles(0, 1, 1, 1, columns, resident_blocks=2, alone=True), DenseTiles(0, 2, 2, 1, columns)
    shapes = [(DenseTiles(0, 1, 1, 1, 32 * w.parts, resident_blocks=2), 0.75), (short, 1)]
    if deep:
        # With half of the registers, two warpgroups have too few for 128 columns.
        second = replace(short, team_groups=2, splits=2) if columns < 128 else DenseTiles(0, 1, 2, 1, 64)
        shapes = [(replace(short, splits=4), 1), (second, 1)]
    # The largest tiles read least for each product, but their longer epilogue shows unless the depth is long.
    if w.depth * w.dtype.itemsize >= 12 * LINE:
        if columns == 96 and w.features % 384 == 0:
            return [*shapes, (tall, 5), (DenseTiles(0, 2, 1, 2, 192), 0)]
        if columns == 128:
            return [*shapes, (tall, 12), (DenseTiles(0, 2, 1, 3, 128), 0)]
    return [*shapes, (tall, 0)]


def _columns(w: Form, *widths: int) -> int:
    """The first width that whole tiles hardly overhang the features at, or else the one at which they do least."""
    widths = tuple(width for width in widths if width % (32 * w.parts) == 0)
    return min(widths, key=lambda width: max(-(-w.features // width) * width, w.features * 17 // 16))


@functools.lru_cache(256)
def dense_tiles(w: Form, traits: Traits, tf32: bool, fused: bool) -> tuple[DenseTiles, ...]:
    """A `fused` product takes in a kernel that would follow cuBLASLt."""
    features = w.features // w.parts
    if traits.arch != 90 or (features % 2 and features < WIDEST) or w.features * w.depth < LEAST_WEIGHT:
        return ()
    # Where the result's rows are not aligned to 16 bytes, cuBLASLt takes twice as long.
    if not w.small and w.dtype != FLOAT32 and w.features % 8 == 0 and (w.depth > LONG_DEPTH or not fused):
        return ()
    tiles: list[DenseTiles] = []
    for shape, load in _shapes(w, tf32):
        tile = shape.fitted(w, traits, tf32)
        across = round_up(-(-w.features // tile.columns), tile.cluster)
        most = int(load * traits.multiprocessors) // (tile.splits * across) * tile.tokens
        if not load or most > (tiles[-1].most_tokens if tiles else 0):
            tiles.append(replace(tile, most_tokens=most))
    return tuple(tiles)
