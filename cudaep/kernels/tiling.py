"""How a generated kernel spreads its points over threads. Shapes alone decide it, and so the order of sums."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from cudaep.kernels.expression import Expression, Inside, Load, Placed, Position, Total, parts, passes
from cudaep.plan.layout import coalesce
from cudaep.plan.sizes import Dim, Shape, bounds, ceil_div, concrete, multiple_of, product, round_up, same, same_shape

WORTH_A_GUARD = 1 << 16  # below this many points, vectors would not pay for the plans that their guards add
NARROW_INDICES = 1 << 30  # leaves room for the positions that padding computes and never reads
STEADY_LENGTH = 1 << 17  # up to here, a few rows that are read once keep one plan as they grow: a decoder's mask
STEADY_ROWS = 256  # a block each, all on the GPU at once
_WHOLE_BLOCK = 1024, 4, False
MANY_ROWS = 1 << 14  # enough to fill the device with a thread for each vector of them
BYTES_IN_FLIGHT = 16  # what each thread must be loading at once, for memory to reach its rate
MOST_UNROLLED_PARTS = 256  # past this, arithmetic bounds a kernel, and unrolling only slows its compilation
BLOCK_BYTES = 6 << 10  # blocks start about a nanosecond apart, and one that reads less leaves memory idle
REGISTER_ROW = 104 * 512  # the most elements that one block can keep
SECTOR_BYTES = 32  # the least that the GPU moves to or from memory

Runs: TypeAlias = list[tuple[Dim, int]]  # each run of merged axes, outermost first: its size and its innermost axis


@dataclass(frozen=True, eq=False)
class Tiling:
    """A row is one point of the kept axes. A team of threads shares it, and walks the reduced axes."""

    kept: Runs
    reduced: Runs
    vector_axis: int | None
    vector: int  # neighbouring points that a thread takes at once
    team: int
    teams: int  # in a block
    interleaved: bool  # neighbouring threads belong to different teams, since rows are neighbours in memory
    unroll: int  # vectors that a thread has in flight
    cached: bool  # those are its whole share, so nothing is read twice
    wide: bool = False  # indices need 64 bits
    # In a transposition, this many threads write one sector along the last run, and the next ones move along the
    # run before it, which is how the input lies.
    sector: int | None = None
    # Without a reduction, the run that is cut into `unroll` parts. A thread has a point in each.
    split: int | None = None

    @property
    def rows(self) -> Dim:
        """With those that only fill a last sector."""
        if self.sector is None:
            return self.count(self.kept)
        return self.count(self.kept[:-1]) * round_up(self.steps(self.kept[-1]), self.sector)

    @property
    def long(self) -> bool:
        """Whether a row takes enough batches to be worth code that knows them to be whole."""
        return self.team >= 32

    def count(self, runs: Runs) -> Dim:
        return product(self.steps(run) for run in runs)

    def steps(self, run: tuple[Dim, int]) -> Dim:
        steps = run[0] // self.vector if run[1] == self.vector_axis else run[0]
        return ceil_div(steps, self.unroll) if run[1] == self.split else steps


def _innermost_first(strides: Shape, axis: int) -> tuple[bool, int, int]:
    """Orders by the polynomial's weight, not its present value, so that a size that happens to be 1 changes nothing."""
    low, high = bounds(strides[axis])
    return same(strides[axis], 0), max(-low, high), -axis


def memory_order(strides: Shape, axes: Sequence[int]) -> list[int]:
    """Outermost first."""
    return sorted(axes, key=lambda axis: _innermost_first(strides, axis), reverse=True)


def main_load(found: Sequence[Expression]) -> Load | None:
    """The load that moves along the most axes, by strides or by its indices: its layout is the one to follow."""

    def axes(load: Load) -> int:
        placed = (part.at.strides for part in parts(load) if isinstance(part, Load | Position))
        return len({axis for strides in placed for axis, stride in enumerate(strides) if not same(stride, 0)})

    return max((part for part in found if isinstance(part, Load)), key=axes, default=None)


def _vector(size: Dim, points: Dim, itemsizes: list[int]) -> int:
    widest = min(8, 16 // min(itemsizes), 32 // max(itemsizes))
    if not multiple_of(size, widest) and not isinstance(size, int) and points >= WORTH_A_GUARD and size % widest == 0:
        return widest
    return next(width for width in (8, 4, 2, 1) if width <= widest and multiple_of(size, width))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _along_rows(length: Dim, vector: int, itemsize: int, worth_keeping: bool) -> tuple[int, int, bool]:
    """Team, unroll and whether that caches, for rows of `length` vectors that are contiguous."""
    if length > 4096:
        if not (worth_keeping and isinstance(length, int) and length * vector <= REGISTER_ROW):
            if not isinstance(length, int) or vector > 1:
                return _WHOLE_BLOCK
            batches = -(-length // (512 * 20))  # of even size, since the last costs as much as a full one
            return 512, -(-length // (512 * batches)), False
        team = 1024 if length * vector <= 1 << 15 else 512  # half as many threads have twice as many registers each
        return team, -(-length // team), True
    if isinstance(length, int):
        step = vector * itemsize
        least = 32 if length * step >= 1024 or length >= 128 else min(max(64 // step, 1), 16)
        team = max(min(least, _power_of_two(length)), _power_of_two(-(-length // min(max(32 // step, 4), 16))))
        return team, -(-length // team), True
    return (32, 8, True) if length <= 256 else (256, 4, True) if length <= 1024 else (1024, 4, True)


def _across_rows(length: Dim, rows: Dim, innermost: Dim, vector: int, worth_keeping: bool) -> tuple[int, int, bool]:
    if isinstance(length, int) and length <= 16:
        return 1, length, True
    if isinstance(length, int) and worth_keeping and length * vector <= 32 * 64:
        team = max(8, _power_of_two(-(-length * vector // 64)), min(32, _power_of_two(length // 16)))
        return team, -(-length // team), True
    if isinstance(length, int) and length <= 256 and bounds(rows)[0] >= MANY_ROWS:
        return 1, innermost if isinstance(innermost, int) and 3 <= innermost <= 8 else 4, False
    return (8, 8, False) if length <= 256 else (32, 4, False)


def _is_window(reduced: Runs, itemsize: int) -> bool:
    """So few points, in pieces so short, that threads would only get in each other's way."""
    length, piece = product(size for size, _ in reduced), reduced[-1][0]
    return isinstance(length, int) and length <= 64 and piece * itemsize < 16 and (len(reduced) > 1 or length <= 4)


def _lies_across(placed: Sequence[Placed], main: Load, axis: int) -> bool:
    """Whether neighbouring rows are neighbours in memory: for the main load, or for a factor where that repeats."""
    if same(main.at.strides[axis], 0) and not main.lookups:
        return any(isinstance(part, Load) and same(part.at.strides[axis], 1) for part in placed)
    return same(main.at.strides[axis], 1)


def _crossing(placed: Sequence[Placed], kept: Runs, sector: int) -> tuple[Dim, int] | None:
    """A run along which an input is contiguous, where the output is so along the last, for more than a sector."""
    if len(kept) < 2 or bounds(kept[-1][0])[1] <= sector:
        return None
    layouts = [part.at.strides for part in placed if isinstance(part, Load)]
    strided = [strides for strides in layouts if not any(same(strides[kept[-1][1]], step) for step in (0, 1, -1))]
    return next((run for strides in strided for run in kept[:-1] if same(strides[run[1]], 1)), None)


def _split(kept: Runs, vector: int, parts: int) -> int | None:
    """A run that is long enough to be cut into so many parts. Those of the innermost must each fill a warp."""
    for size, axis in reversed(kept):
        least = 32 * vector * parts if axis == kept[-1][1] else parts if multiple_of(size, parts) else 4 * parts
        if not isinstance(size, int) or size >= least:
            return axis
    return None


def _least_parts(main: Load, kept: Runs) -> int:
    """What repeats or is looked up comes from a cache, and a thread with a single vector of it would mostly wait."""
    still = [same(main.at.strides[axis], 0) for _, axis in kept]
    return 4 if any(still[-1:]) else 2 if any(still) and not main.lookups else 1


@dataclass(frozen=True, eq=False)
class _Walk:
    """What a kernel reads and writes, and in which order."""

    placed: list[Placed]  # the output first
    main: Load
    out: Load
    shape: Shape  # with the reduced axes
    axes: tuple[int, ...]  # that are reduced
    once: bool  # no row is walked twice
    kept: Runs
    reduced: Runs

    @property
    def loads(self) -> list[Load]:
        return [part for part in self.placed if isinstance(part, Load)]

    @property
    def worth_keeping(self) -> bool:
        """A row that is walked several times stays in registers, if little else needs them."""
        walked = [part for part in self.loads[1:] if any(not same(part.at.strides[i], 0) for i in self.axes)]
        return not self.once and self.main.dtype.itemsize <= 4 and len(walked) == 1


def _walk(found: Sequence[Expression], shape: Shape, out: Load) -> _Walk:
    total = next((part for part in found if isinstance(part, Total)), None)
    once = len(passes(found)) == 1 and not (total and same_shape(total.shape, shape))
    shape, axes = (total.shape, total.axes) if total else (shape, ())
    placed = [out, *(part for part in found if isinstance(part, Placed))]
    layouts, main = [part.at.strides for part in placed], main_load(found) or out
    kept = coalesce(shape, layouts, memory_order(out.at.strides, [i for i in range(len(shape)) if i not in axes]))
    reduced = coalesce(shape, layouts, memory_order(main.at.strides, axes))
    return _Walk(placed, main, out, shape, axes, once, kept, reduced)


def _vector_of(walk: _Walk, along: bool, window: bool, steady: bool) -> tuple[int | None, int]:
    """Its axis and its width."""
    runs, out = walk.reduced if along else walk.kept, walk.out
    size, axis = runs[-1] if runs else (1, None)
    moving = [part.dtype.itemsize for part in walk.loads if axis is not None and not same(part.at.strides[axis], 0)]
    vector = _vector(size, 0 if steady else product(walk.shape), moving or [out.dtype.itemsize])
    if not walk.reduced:
        vector = min(vector, 16 // out.dtype.itemsize)  # or each store would fill only halves of sectors
    if along and any(isinstance(step := walk.main.at.strides[i], int) and step % 2 for _, i in walk.kept):
        vector = min(vector, 4)  # rows start anywhere, so each lane loads by itself, into a register of its own
    if window:
        vector = min(vector, 2)  # each lane loads by itself, so neighbouring threads must stay close in memory
    return axis, vector


def _in_teams(walk: _Walk, threads: int | None) -> Tiling:
    """Threads go along a row where it is contiguous, and otherwise across the rows."""
    kept, reduced, itemsize = walk.kept, walk.reduced, walk.main.dtype.itemsize
    contiguous = bool(reduced) and not (kept and _lies_across(walk.placed[1:], walk.main, kept[-1][1]))
    window = contiguous and bool(kept) and not threads and _is_window(reduced, itemsize)
    along = contiguous and not window
    length, rows = product(size for size, _ in reduced), product(size for size, _ in kept)
    steady = along and walk.once and not isinstance(length, int) and rows <= STEADY_ROWS and length <= STEADY_LENGTH
    axis, vector = _vector_of(walk, along, window, steady)
    if steady:
        team, unroll, cached = _WHOLE_BLOCK
    elif along:
        team, unroll, cached = _along_rows(length // vector, vector, itemsize, walk.worth_keeping)
    else:
        team, unroll, cached = _across_rows(length, rows, reduced[-1][0] if reduced else 1, vector, walk.worth_keeping)
    if threads:
        team, unroll, cached = threads, -(-concrete(length // vector) // threads), True
    # A team that spans warps has its block to itself, as combine_team requires.
    block = 128 if 128 * unroll * vector * itemsize >= BLOCK_BYTES else 256
    teams = (block // team if team <= 32 else 1) if along else 256 if team == 1 else 16
    return Tiling(kept, reduced, axis, vector, team, teams, not along, unroll, cached)


def _transposing(tiling: Tiling, walk: _Walk) -> Tiling | None:
    sector = max(SECTOR_BYTES // (tiling.vector * walk.out.dtype.itemsize), 1)
    if not (crossing := _crossing(walk.placed, walk.kept, sector * tiling.vector)):
        return None
    kept = [*(run for run in walk.kept[:-1] if run is not crossing), crossing, walk.kept[-1]]
    return replace(tiling, kept=kept, sector=sector)


def _unrolled(tiling: Tiling, walk: _Walk, most_points: int) -> Tiling:
    """Without a reduction, a thread takes several vectors where one would not keep memory busy."""
    vector, points = tiling.vector, product(walk.shape)
    in_flight = vector * max(walk.main.dtype.itemsize, walk.out.dtype.itemsize)
    wanted = max(min(BYTES_IN_FLIGHT // in_flight, 8), _least_parts(walk.main, walk.kept))
    wanted = min(wanted, most_points // vector)
    # It adds no guard but the one that `_vector` has recorded.
    most = bounds(points)[1] if not walk.kept or isinstance(walk.kept[-1][0], int) or vector > 1 else points
    if wanted <= 1 or most < WORTH_A_GUARD:
        return tiling
    split = _split(walk.kept, vector, wanted)
    return replace(tiling, split=split, unroll=1 if split is None else wanted)


def tile(found: Sequence[Expression], shape: Shape, out: Load, threads: int | None = None) -> Tiling:
    """`found` is all parts of the expression, and `shape` that of its result. `threads` sets a row's team."""
    walk = _walk(found, shape, out)
    tiling, points = _in_teams(walk, threads), product(walk.shape)
    if not walk.reduced:
        tiling = _transposing(tiling, walk) or _unrolled(tiling, walk, MOST_UNROLLED_PARTS // len(found))
    if tiling.sector:  # a last sector may reach past the end of its run
        *outer, (last, _) = tiling.kept
        points = product(size for size, _ in outer) * (last + tiling.sector * tiling.vector)
    extents = [points, *(part.extent for part in walk.placed if isinstance(part, Load | Inside))]
    return replace(tiling, wide=any(extent >= NARROW_INDICES for extent in extents))
