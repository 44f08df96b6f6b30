"""Products in which each row chooses its matrix."""

from dataclasses import dataclass, replace

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.errors import UnsupportedError
from cudaep.ir.calls import Site, call
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.plan.sizes import Dim, at_least, ceil_div, concrete, minimum
from cudaep.plan.steps import Kernel, Launch, Operand

MOST_EXPERTS = 8192  # their counts lie in shared memory
GROUPING_THREADS, THREADS = 512, 128
FEW, MANY = 8, 32  # rows in a tile


@dataclass(frozen=True)
class Matrices:
    """[experts, features, depth]. With `scales`, they are bytes that hold codes of `bits` each."""

    weights: Value
    scales: Value | None = None
    zeros: Value | None = None
    bits: int = 0

    @property
    def depth(self) -> int:
        return concrete(self.weights.shape[2]) * (8 // self.bits if self.bits else 1)


def _tilings(count: Dim, experts: int) -> list[tuple[int, Dim]]:
    """The rows of a tile, and the most tiles there can be. That is 0 for one of the two, so both share a plan."""
    crowded = at_least(count, FEW * experts)
    return [
        (rows, chosen * minimum(count, (count + experts * (rows - 1)) // rows))
        for rows, chosen in ((FEW, 1 - crowded), (MANY, crowded))
    ]


def _grouping(site: Site, experts: int) -> list[Launch]:
    count, steps = site.call.inputs[0].size, []
    for rows, tiles in _tilings(count, experts):
        source = sources.configured("experts.cu", THREADS=GROUPING_THREADS, ROWS=rows, EXPERTS=experts)
        operands = site.inputs[0], site.results[0], count, tiles
        kernel = Kernel("group_rows", source)
        steps.append(Launch(kernel, minimum(tiles, 1), GROUPING_THREADS, operands, label="group rows by expert"))
    return steps


def _products(site: Site, bits: int, depth: int, share: int) -> list[Launch]:
    x, _, weights, *planes = site.call.inputs
    if site.traits.arch < 80 and x.dtype != dtypes.FLOAT16:
        raise UnsupportedError(f"experts of {x.dtype} need sm_80 or later, where this GPU runs those of float16")
    experts, features = map(concrete, weights.shape[:2])
    block = depth // concrete(planes[0].shape[2]) if planes and planes[0].rank == 3 else depth
    addresses = [replace(address, looked_up=True) for address in site.inputs[2:]]
    addresses += addresses[:1] * (3 - len(addresses))  # the planes that are absent are not read
    steps = []
    for rows, tiles in _tilings(site.call.results[0][1][0], experts):
        widest = 128 // max(bits, 4) if rows == FEW else 16
        unit = min(block & -block, widest) if bits <= 8 else 128 // bits
        slabs = 1 if rows == FEW else 4
        source = sources.configured(
            "experts.cu",
            THREADS=THREADS,
            ROWS=rows,
            SLABS=slabs,
            ELEMENT=c_name(x.dtype),
            SCALE=c_name((planes or [x])[0].dtype),
            FEATURES=features,
            DEPTH=depth,
            BITS=bits,
            BLOCK=block,
            UNIT=unit,
            ZEROS={3: 1, 2: 2}[planes[1].rank] if len(planes) > 1 else 0,
        )
        operands: tuple[Operand, ...] = site.results[0], *site.inputs[:2], *addresses, share
        blocks = tiles * ceil_div(features, 16 * slabs)
        steps.append(Launch(Kernel("expert_products", source), blocks, THREADS, operands, label="experts' products"))
    return steps


def expert_products(x: Value, choices: Value, matrices: Matrices) -> Value:
    """[tokens * k, features], from int64 `choices` of [tokens, k], all in range. `x` has a row a token, or a choice."""
    experts, count = concrete(matrices.weights.shape[0]), choices.size
    bits, multiple = matrices.bits or 8 * x.dtype.itemsize, 16 if matrices.bits else 16 // x.dtype.itemsize
    if experts > MOST_EXPERTS or count >= 2**25:
        raise UnsupportedError(f"{MOST_EXPERTS} experts, and fewer than {2**25} choices of them, are the most")
    if matrices.depth % multiple:
        raise UnsupportedError(f"a hidden size of {matrices.depth}, where multiples of {multiple} are supported")
    words = sum(tiles * (rows + 1) for rows, tiles in _tilings(count, experts))
    (table,) = call(_grouping, [choices], [(dtypes.INT32, (words,))], experts)
    planes = [plane for plane in (matrices.weights, matrices.scales, matrices.zeros) if plane is not None]
    share = concrete(choices.shape[1]) if x.shape[0] == choices.shape[0] else 1
    result = x.dtype, (count, matrices.weights.shape[1])
    return call(_products, [x, table, *planes], [result], bits, matrices.depth, share)[0]
