"""Launches of attention_decode.cu: how its warps and its blocks divide the keys."""

from dataclasses import dataclass, replace

from cudaep.dtypes import DType
from cudaep.kernels.attention_problem import Problem, padded_row_bytes
from cudaep.plan.sizes import Dim, ceil_div, maximum, minimum
from cudaep.plan.steps import Address, Launch, Scratch
from cudaep.plan.traits import Traits

ROWS = 8  # of queries, in a block
MOST_SPLITS = 32
MOST_CLUSTER = 8
MOST_SHARED_BYTES = 100 << 10  # a neighbouring product's block must fit beside it, to prefetch its weights


@dataclass(frozen=True)
class Streams:
    warps: int
    key_groups: int  # each warp takes this many times 16 keys at once
    stages: int
    unsplit_keys: int  # up to here, one block is faster than several and their combining
    near_keys: int  # up to this many a block, one cluster is faster than several
    prefetched_keys: int
    most_cluster: int

    def shared_bytes(self, dtype: DType, head_size: int, value_size: int) -> int:
        """The size of `Shared` in attention_decode.cu."""
        k_row, v_row = padded_row_bytes(dtype, head_size), padded_row_bytes(dtype, -(-value_size // 16) * 16)
        keys = 16 * (self.warps * self.key_groups * self.stages + 1)
        return keys * (k_row + v_row) + ROWS * k_row + (2 * self.most_cluster - 1) * _part_bytes(value_size) + 32


def _part_bytes(value_size: int) -> int:
    return 4 * (-(-value_size // 16) * 16 + 4)


def _streams(dtype: DType, head_size: int, value_size: int, traits: Traits) -> Streams:
    key_bytes = (head_size + value_size) * dtype.itemsize
    # The products that follow inherit the share of shared memory, and their loads in flight need the L1 cache's.
    key_groups = stages = 2 if key_bytes <= 256 else 1
    unsplit, near, prefetched = ((kibibytes << 10) // key_bytes for kibibytes in (88, 160, 64))
    return Streams(4, key_groups, stages, unsplit, near, prefetched, MOST_CLUSTER if traits.arch == 90 else 1)


def _fitted(problem: Problem, traits: Traits) -> Streams:
    sizes = problem.dtype, problem.head_size, problem.value_size
    streams = _streams(*sizes, traits)
    while streams.shared_bytes(*sizes) > min(traits.shared_bytes, MOST_SHARED_BYTES):
        if streams.key_groups * streams.stages > 1:
            streams = replace(streams, key_groups=1, stages=1)
        else:
            streams = replace(streams, warps=streams.warps // 2)
    return streams


def _units(problem: Problem) -> Dim:
    """The blocks of one split."""
    return problem.batch * problem.key_heads * ceil_div(problem.queries * problem.group, ROWS)


def decode(problem: Problem, traits: Traits, chosen: Dim, arrivals: Address) -> Launch:
    """`arrivals` holds a 32-bit zero for each multiprocessor, and the kernel leaves it so."""
    streams = _fitted(problem, traits)
    # Keys are split only while that leaves a multiprocessor for each block.
    splits = maximum(minimum(traits.multiprocessors // _units(problem), MOST_SPLITS), 1)
    cluster = minimum(splits, streams.most_cluster)
    splits = splits // cluster * cluster
    parts = Address(Scratch(traits.multiprocessors * ROWS * _part_bytes(problem.value_size)))
    constants = {name.upper(): value for name, value in vars(streams).items()}
    constants["SHARED_BYTES"] = streams.shared_bytes(problem.dtype, problem.head_size, problem.value_size)
    blocks = chosen * _units(problem) * splits
    arguments = int(problem.settled), cluster, splits, parts, arrivals
    launch = problem.launch("attention_decode", constants, blocks, 32 * streams.warps, "split-KV attention", *arguments)
    return replace(launch, cluster=cluster)
