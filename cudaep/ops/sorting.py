"""Sorting, and the largest of a row."""

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import require
from cudaep.ir.fold import dims
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, ceil_div, hint, hints, minimum, product, same
from cudaep.plan.steps import Address, Kernel, Launch, Scratch

THREADS = 256
TILE = 2048  # entries that a block sorts in shared memory
SELECTING_THREADS = 1024
STRETCH = 1 << 16  # elements of which one block selects the first
# A few rows would leave the device idle in stretches that long. Shorter ones pay while there is little to merge.
SHORT_STRETCH, FEW_ELEMENTS, SMALL_K = 1 << 13, 1 << 20, 128
LONGEST_ROW = 2**31


def _covering(size: Dim) -> int:
    """A power of two, up to a tile. Sizes that vary have few to choose from, since each choice is a plan."""
    if isinstance(size, int):
        return min(1 << (size - 1).bit_length(), TILE)
    return next((bound for bound in (16, 256) if size <= bound), TILE)


def sort_steps(
    dtype: DType, source: Address, values: Address, positions: Address, rows: Dim, length: Dim, k: Dim, descending: bool
) -> list[Launch]:
    """From [rows, length] to the first [rows, k] elements in order, and their int64 positions."""
    if length > LONGEST_ROW:
        raise UnsupportedError(f"{hint(length)} elements must be sorted, where {LONGEST_ROW} are the most")
    selects, key_bytes = length > TILE and k <= TILE // 2, max(dtype.itemsize, 4)
    few = selects and k <= SMALL_K and rows * length <= FEW_ELEMENTS
    span = SHORT_STRETCH if few else STRETCH if selects else _covering(length)

    def kernel(name: str, threads: int = THREADS, **macros: int) -> Kernel:
        types = {"ELEMENT": dtypes.c_name(dtype), "KEY": f"u{8 * key_bytes}"}
        return Kernel(name, sources.configured("sort.cu", **types, DESCENDING=descending, THREADS=threads, **macros))

    def entries(span: int) -> Dim:
        return rows * ceil_div(length, span) * minimum(k, span)

    def runs_of(span: int) -> Address:
        return Address(Scratch(entries(span) * 2 * key_bytes if length > span else 0))

    runs = runs_of(span)
    kept, stretches = min(_covering(k), span), rows * ceil_div(length, span)
    if selects:
        threads = SELECTING_THREADS // 2 if few else SELECTING_THREADS
        tile, blocks = min(max(2 * kept, 256), TILE), stretches
        first = kernel("select_first", threads, STRETCH=span, TILE=tile, SPAN=tile, KEPT=kept)
    else:
        threads, tile = THREADS, max(span, 2 * THREADS)
        first, blocks = kernel("sort_tiles", TILE=tile, SPAN=span, KEPT=kept), ceil_div(stretches, tile // span)
    steps = [Launch(first, blocks, threads, (source, values, positions, runs, rows, length, k), label="sort")]
    while length > span:
        ways, lanes = (32, 32) if selects else (8, 1)
        merged = runs_of(span * ways)
        operands = source, values, positions, merged, rows, length, k, runs, span
        blocks = ceil_div(entries(span) * lanes, THREADS)
        steps.append(
            Launch(kernel("merge_runs", WAYS=ways, LANES=lanes), blocks, THREADS, operands, label="merge sorted runs")
        )
        runs, span = merged, span * ways
    return steps


def _steps(site: Site, k: Dim, descending: bool) -> list[Launch]:
    (x,), (values, positions) = site.call.inputs, site.results
    return sort_steps(x.dtype, site.inputs[0], values, positions, product(x.shape[:-1]), x.shape[-1], k, descending)


def sort(x: Value, axis: int, descending: bool = False, k: Dim | None = None) -> list[Value]:
    """The elements in order along `axis`, or the first `k`, and their positions. It is stable, and NaN is largest."""
    require(x, dtypes.SUPPORTED)
    rows, k = views.move_axis(x, axis, -1), x.shape[axis] if k is None else k
    results = [(dtype, (*rows.shape[:-1], k)) for dtype in (x.dtype, dtypes.INT64)]
    if x.empty or same(k, 0):
        found = [views.full(shape, 0, dtype) for dtype, shape in results]
    else:
        found = call(_steps, [rows], results, k, descending)
    return [views.move_axis(result, -1, axis) for result in found]


@operator("TopK")
def top(x: Value, count: Value, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> list[Value]:
    axis, counts = views.normalize_axis(axis, x.rank), dims(count, "count")
    if len(counts) != 1 or not 0 <= counts[0] <= x.shape[axis]:
        raise InputError(f"k is {hints(counts)}, where one number from 0 to {hint(x.shape[axis])} is accepted")
    return sort(x, axis, bool(largest), counts[0] if counts[0] > 0 else 0)
