"""Which kernels compute an attention, and the tiles that attention.cu works in."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from cudaep.kernels.attention_decode import decode
from cudaep.kernels.attention_problem import Problem, padded_row_bytes
from cudaep.plan.sizes import Dim, at_least, ceil_div, same
from cudaep.plan.steps import Address, Launch
from cudaep.plan.traits import Traits

LARGEST_HEAD = 256
FEW_QUERIES = 8  # attention_decode.cu takes up to this many
SHORT_QUERIES = 32  # up to here, a warpgroup's 64 rows would be too empty
_TEAM_QUERIES = 2  # at most, in attention_append.cu


@dataclass(frozen=True)
class Tile:
    """How a block divides its work. A warp has at most twice as many key groups as there are query warps."""

    query_warps: int
    row_tiles: int  # each warp has this many times 16 queries
    key_warps: int
    key_groups: int  # and takes this many times 16 keys from each stage
    stages: int = 2
    resident_blocks: int = 1  # registers are capped so that this many blocks fit a multiprocessor
    warpgroups: bool = False  # for Hopper's products. It takes one row tile, one key warp, and 64 or 128 keys
    prepared: int = 0  # the tiles of the size of k's that float32 warpgroups make of k and v
    mask_bytes: int = 0  # of an element of the queries' masks, if those go through shared memory

    @property
    def threads(self) -> int:
        return 32 * self.query_warps * self.key_warps

    @property
    def queries(self) -> int:
        return 16 * self.row_tiles * self.query_warps

    def shared_bytes(self, dtype: DType, head_size: int, value_size: int) -> int:
        """The size of `Shared` in attention.cu."""
        keys = 16 * self.key_groups * self.key_warps
        k_row, v_row = padded_row_bytes(dtype, head_size), padded_row_bytes(dtype, value_size)
        if self.warpgroups:
            k_row, v_row = (-(-size * dtype.itemsize // 128) * 128 for size in (head_size, value_size))
        partials = (self.threads - 32 * self.query_warps) * self.row_tiles * (2 * value_size + 16)
        mask_row = (keys + (8 if keys * self.mask_bytes % 128 else 0)) * self.mask_bytes
        stage = keys * (k_row + v_row) + self.queries * mask_row
        return (
            self.queries * max(k_row, v_row) + (8 + self.prepared * k_row) * keys + max(self.stages * stage, partials)
        )


_LEAST = Tile(query_warps=2, row_tiles=1, key_warps=1, key_groups=1)

# A small problem waits on latency, so it is spread thin. A large one is bound by reading shared
# memory, so more queries share each key. That pays from this many 16-query tiles a multiprocessor.
LARGE_FROM = 4


def _tiles(dtype: DType, value_size: int, causal: bool) -> tuple[Tile, Tile, int]:
    """The tiles for small and for large problems, given enough shared memory, and the load that counts as large."""
    if dtype == FLOAT32:
        groups = 2 if value_size <= 64 else 1  # more would run out of registers, and take seconds to compile
        if value_size <= 32:
            return Tile(2, 1, 4, groups), Tile(4, 2, 1, 2, resident_blocks=3), LARGE_FROM
        return Tile(2, 1, 4, groups), Tile(4, 1, 1, groups, resident_blocks=2), LARGE_FROM // 2
    if value_size > 128:
        return Tile(2, 1, 2, 2), Tile(4, 1, 1, 2), LARGE_FROM
    # With long rows or a causal triangle, the longest block sets the time until there are more blocks than fit.
    if value_size > 64:
        return Tile(4, 1, 1, 4, stages=3, resident_blocks=2), Tile(4, 2, 1, 4), 3 * LARGE_FROM
    if causal:
        return Tile(4, 1, 2, 4, stages=3), Tile(4, 2, 1, 4, resident_blocks=2), 3 * LARGE_FROM
    return Tile(2, 1, 2, 4), Tile(4, 2, 1, 2, stages=3, resident_blocks=3), LARGE_FROM


def _shrunk(tile: Tile, dtype: DType, head_size: int, value_size: int, traits: Traits) -> Tile:
    """The tile, or a smaller one that fits the device's shared memory."""
    while tile.shared_bytes(dtype, head_size, value_size) > traits.shared_bytes:
        if tile.key_groups > 1 or tile.row_tiles > 1 or tile.stages > 2:
            tile = replace(tile, row_tiles=1, key_groups=max(tile.key_groups // 2, 1), stages=2, resident_blocks=1)
        elif tile.query_warps * tile.key_warps > 2:
            tile = replace(tile, query_warps=max(tile.query_warps // 2, 1), key_warps=max(tile.key_warps // 2, 1))
        else:
            return _LEAST
    return tile


def _warpgroup_tiles(problem: Problem, mask_bytes: int, traits: Traits) -> list[Tile]:
    """The usual tile, and any for the largest problems. There are none where Hopper's products do not apply."""
    sizes = problem.dtype, problem.head_size, problem.value_size
    if traits.arch != 90 or problem.head_size != problem.value_size:
        return []
    if problem.dtype == FLOAT32:
        # Wider heads leave no registers for the low parts.
        found = {32: Tile(4, 1, 1, 4, resident_blocks=3), 64: Tile(8, 1, 1, 4)}.get(problem.head_size)
        tiles = [replace(found, warpgroups=True, prepared=2 if problem.tf32 else 3)] if found else []
    elif problem.head_size not in (64, 80, 96, 128, 160, 192, 256):  # the widths that wgmma.cuh has
        return []
    elif problem.head_size == 64:
        tiles = [Tile(4, 1, 1, 4 if mask_bytes else 8, resident_blocks=3, warpgroups=True)]
    else:
        tiles = [Tile(4, 1, 1, 4, resident_blocks=2 if problem.head_size <= 128 else 1, warpgroups=True)]
        if (mask_bytes or not problem.full_mask) and not problem.choices:  # or two warpgroups lack registers
            tiles.append(replace(tiles[0], query_warps=8))
    tiles = [replace(tile, mask_bytes=mask_bytes) for tile in tiles]
    return [tile for tile in tiles if tile.shared_bytes(*sizes) <= traits.shared_bytes]


def _staged_bytes(problem: Problem) -> int:
    mask, dtype = problem.mask, problem.mask_dtype
    return dtype.itemsize if mask and problem.full_mask and mask.has_aligned_rows(dtype) else 0


def _variants(problem: Problem, traits: Traits) -> list[tuple[Tile, Dim]]:
    """Tiles, each with 1 where the sizes choose it and 0 elsewhere. A cache's capacity has no say."""
    sizes = problem.dtype, problem.head_size, problem.value_size
    small, large, large_from = _tiles(problem.dtype, problem.value_size, problem.rules.right >= 0)
    mask_bytes = _staged_bytes(problem)
    small, large = (_shrunk(replace(tile, mask_bytes=mask_bytes), *sizes, traits) for tile in (small, large))

    def loaded(share: int) -> Dim:
        return at_least(problem.heads * ceil_div(problem.queries, 16), share * traits.multiprocessors)

    hopper = _warpgroup_tiles(problem, mask_bytes, traits)
    is_long = at_least(problem.queries, SHORT_QUERIES * hopper[0].queries // 64 + 1) if hopper else 0
    if hopper and problem.dtype == FLOAT32:  # its blocks are slow, so they must be on most multiprocessors
        blocks = problem.heads * ceil_div(problem.queries, hopper[0].queries)
        is_long *= at_least(6 * blocks, LARGE_FROM * traits.multiprocessors)
    is_large = (1 - is_long) * loaded(large_from)
    is_largest = is_long * loaded(5 * LARGE_FROM) if len(hopper) > 1 else 0
    choices = 1 - is_long - is_large, is_large, is_long - is_largest, is_largest
    return list(zip((small, large, *hopper), choices, strict=False))


def supports(dtype: DType, head_size: int, value_size: int, traits: Traits) -> bool:
    return (
        (dtype == FLOAT16 or (dtype in (BFLOAT16, FLOAT32) and traits.arch >= 80))
        and all(size % 8 == 0 and 0 < size <= LARGEST_HEAD for size in (head_size, value_size))
        and _LEAST.shared_bytes(dtype, head_size, value_size) <= traits.shared_bytes
    )


def attention(problem: Problem, traits: Traits, arrivals: Callable[[], Address]) -> list[Launch]:
    """All variants, of which the sizes leave blocks to one. `arrivals` gives what `decode` needs, if that is one."""
    launches = []
    many: Dim = 1
    if problem.fresh or not same(problem.queries, problem.keys):  # few queries over as few keys need no splitting
        many = at_least(problem.queries, FEW_QUERIES + 1)
    if not same(many, 1):
        launches.append(decode(problem, traits, 1 - many, arrivals()))
    if same(many, 0):
        return launches
    variants = [(tile, fits) for tile, fits in _variants(problem, traits) if not same(fits, 0)]
    if problem.fresh:
        # Blocks that start early pile up on the first free multiprocessors, which lone warpgroups pay dearly for.
        piles_up = sum(fits for tile, fits in variants if tile.warpgroups and tile.query_warps == 4)
        launches.append(_append(problem, many, starts_next=1 - piles_up))
    if problem.changes_queries:
        problem = replace(problem, q=problem.out)  # each block reads its own rows before it overwrites them
    return launches + [each for tile, fits in variants for each in _flash(problem, tile, many * fits, traits)]


def _append(problem: Problem, chosen: Dim, starts_next: Dim) -> Launch:
    threads, parts, queries = 128, 1, 0
    if problem.changes_queries:
        parts = -(-problem.group // _TEAM_QUERIES)
        queries = min(problem.group, _TEAM_QUERIES)
    teams = problem.batch * problem.queries * problem.key_heads
    blocks = chosen * parts * ceil_div(teams, threads // problem.row_team)
    constants = {"THREADS": threads, "PARTS": parts, "TEAM_QUERIES": queries}
    return problem.launch("attention_append", constants, blocks, threads, "rotate and append to the cache", starts_next)


def _flash(problem: Problem, tile: Tile, chosen: Dim, traits: Traits) -> list[Launch]:
    constants = {name.upper(): value for name, value in vars(tile).items()}
    constants["SHARED_BYTES"] = tile.shared_bytes(problem.dtype, problem.head_size, problem.value_size)
    blocks = problem.heads * ceil_div(problem.queries, tile.queries)
    launch = problem.launch("attention", constants, chosen * blocks, tile.threads, "flash attention")
    if problem.fresh or tile.resident_blocks == 1:
        return [launch]
    # Blocks that start early pile up on the multiprocessors that the kernel before leaves free. That matters unless
    # they are few, or so many that all multiprocessors fill up anyway.
    some, full = traits.multiprocessors // 2, tile.resident_blocks * traits.multiprocessors * 3 // 4
    piles_up = at_least(blocks, some) - at_least(blocks, full)
    ways = (True, 1 - piles_up), (False, piles_up)
    return [replace(launch, blocks=chosen * fits * blocks, overlaps=early) for early, fits in ways if not same(fits, 0)]
