"""Operators that write at computed positions. Updates of one place apply in their order, so every run agrees."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import DType, c_name
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import apply, require, require_alike
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.spelling import Parameters
from cudaep.kernels.tiling import SECTOR_BYTES
from cudaep.ops.attributes import one_of
from cudaep.ops.elementwise import MODULO
from cudaep.ops.registry import operator
from cudaep.ops.sorting import sort_steps
from cudaep.plan.layout import dense_strides, row_major
from cudaep.plan.sizes import Dim, Shape, bounds, ceil_div, hint, hints, maximum, minimum, multiple_of, product, same
from cudaep.plan.steps import FAULT, Address, Kernel, Launch, Operand, Scratch

THREADS = 256
LARGEST_TILE = 1024  # up to so many updates that may meet, one kernel does it all
REDUCTIONS = {"add": fn.ADD, "mul": fn.MULTIPLY, "max": fn.MAXIMUM, "min": fn.MINIMUM, "mean": fn.ADD}
Reduction: TypeAlias = Annotated[str, one_of(["none", *REDUCTIONS])]
_WORDS = {16: "uint4", 8: "uint2", 4: "u32", 2: "u16", 1: "u8"}


def _location(site: Site, grid: Shape, indexed: Sequence[int], followed: Sequence[int]) -> tuple[str, Parameters]:
    """C++ that finds an update's slot in `grid`."""
    parameters, strides = Parameters("a"), dense_strides(grid, row_major(len(grid)))
    size, lines = parameters.size, []
    for column, axis in enumerate(indexed):
        code = parameters.name(("code", axis), "i64", site.faults.code(site.call.origins, grid[axis]))
        index = f"check(indices[update * {len(indexed)} + {column}], {size(grid[axis], 'i64')}, {code})"
        lines.append(f"slot += {index} * {size(strides[axis], 'i64')};")
    for axis in reversed(range(min(followed), site.call.inputs[1].rank - 1)) if followed else ():
        extent = size(site.call.inputs[1].shape[axis], "SLOT_COUNT")
        lines += [f"slot += i64(rest % {extent}) * {size(strides[axis], 'i64')};"] * (axis in followed)
        lines.append(f"rest /= {extent};")
    return " ".join(lines), parameters


def _summed_in(dtype: DType, reduction: str) -> DType:
    """A mean can fit where its sum does not."""
    if reduction == "mean":
        return dtypes.FLOAT64 if dtype in dtypes.FLOATS else np.dtype(f"{dtype.kind}8")
    return dtypes.widened(dtype)


def _writing(dtype: DType, width: Dim, reduction: str) -> tuple[Dim, int, dict[str, Any]]:
    """An update's elements, the size of one, and the kernel's macros. Plain copies move the widest words that fit."""
    if reduction == "none":
        word = next(size for size in _WORDS if multiple_of(width * dtype.itemsize, size))
        return width * dtype.itemsize // word, word, {"ELEMENT": _WORDS[word]}
    macros = {
        "ELEMENT": c_name(dtype),
        "WIDE": c_name(_summed_in(dtype, reduction)),
        "COMBINE": REDUCTIONS[reduction].code.format("a", "b"),
        "AVERAGES": reduction == "mean",
    }
    return width, dtype.itemsize, macros


def _steps(site: Site, depth: int, indexed: Sequence[int], followed: Sequence[int], reduction: str) -> list[Launch]:
    x, indices, updates = site.call.inputs[:3]
    data, count, grid = site.results[0], product(indices.shape[:-1]), x.shape[:depth]
    slot_type = dtypes.INT32 if product(grid) < 2**31 and updates.size < 2**31 else dtypes.INT64

    def launch(name: str, blocks: Dim, *operands: Operand, threads: int = THREADS, **macros: object) -> Launch:
        types = {"SLOT": c_name(slot_type), "SLOT_COUNT": c_name(dtypes.unsigned(slot_type))}
        kernel = Kernel(name, sources.configured("updates.cu", **types, **macros))
        return Launch(kernel, blocks, threads, operands, label=name.replace("_", " "))

    def scratch(elements: Dim, dtype: DType = slot_type) -> Address:
        return Address(Scratch(elements * dtype.itemsize))

    lines, parameters = _location(site, grid, indexed, followed)
    declared = "".join(f", {declaration}" for declaration in parameters.declarations)
    locating: dict[str, Any] = {"INDEX": c_name(indices.dtype), "LOCATE": lines, "PARAMETERS": declared}
    width, itemsize, writing = _writing(x.dtype, product(x.shape[depth:]), reduction)
    replaces = reduction == "none"
    # Updates that differ along a leading followed axis never meet.
    apart = next(axis for axis in range(indices.rank) if axis not in followed)
    rows, length = product(indices.shape[:apart]), product(indices.shape[apart:-1])
    if length <= LARGEST_TILE:
        tile = THREADS if bounds(length)[1] <= THREADS else LARGEST_TILE
        # About an element for each thread, but whole rows of updates and whole sectors of each.
        taken = maximum(tile // (length * width), 1) * length
        columns = minimum(width, maximum(tile // taken, SECTOR_BYTES // itemsize))
        operands = data, site.inputs[2], site.inputs[1], FAULT, count, width, taken, columns, *parameters.operands
        blocks, macros = ceil_div(count, taken) * ceil_div(width, columns), locating | writing
        return [launch("scatter_tiles", blocks, *operands, threads=tile, TILE=tile, REPLACES=replaces, **macros)]

    slots, owners = scratch(count), scratch(product(grid) * replaces)
    by_update, by_element = ceil_div(count, THREADS), ceil_div(count * width, THREADS)
    operands = site.inputs[1], slots, owners, FAULT, count, *parameters.operands
    located = launch("locate_updates", by_update, *operands, CLAIMS=replaces, **locating)
    if replaces:
        return [
            located,
            launch("claim_slots", by_update, slots, owners, count, CLAIM=1),
            launch("write_updates", by_element, data, site.inputs[2], slots, owners, count, width, **writing),
        ]
    ordered, order = scratch(count), scratch(count, dtypes.INT64)
    return [
        located,
        *sort_steps(slot_type, slots, ordered, order, rows, length, length, descending=False),
        launch("combine_updates", by_element, data, site.inputs[2], ordered, order, count, width, length, **writing),
    ]


def scatter(
    x: Value,
    indices: Value,
    updates: Value,
    indexed: Sequence[int],
    followed: Sequence[int] = (),
    reduction: str = "none",
) -> Value:
    """`x` with updates of whole slices along its axes after those that are `indexed` or `followed`.

    The last axis of `indices` has an index for each indexed axis, and its other axes are the first ones of `updates`.
    Along a followed axis, an update keeps its own position.
    """
    require(x, {"none": dtypes.STORED, "mean": dtypes.NUMBERS}.get(reduction, dtypes.SUPPORTED))
    require_alike(x, updates)
    if indices.dtype not in dtypes.SIGNED:
        raise ModelError("indices must be int32 or int64")
    if updates.empty:
        return x
    if x.empty:
        raise InputError(f"every index is out of range for the empty shape {hints(x.shape)}")
    depth = max([-1, *indexed, *followed]) + 1
    settings = depth, tuple(indexed), tuple(followed), reduction
    return call(_steps, [x, indices, updates], [(x.dtype, x.shape)], *settings, seeded=1)[0]


def _misfit(x: Value, indices: Value, updates: Value) -> InputError:
    return InputError(
        f"indices of shape {hints(indices.shape)} and updates of shape {hints(updates.shape)} "
        f"do not fit data of shape {hints(x.shape)}"
    )


@operator("Scatter")
@operator("ScatterElements")
def scatter_elements(
    x: Value, indices: Value, updates: Value, *, axis: int = 0, reduction: Reduction = "none"
) -> Value:
    axis = views.normalize_axis(axis, x.rank)
    others = [i for i in range(x.rank) if i != axis]
    if indices.rank != x.rank or indices.shape != updates.shape or any(indices.shape[i] > x.shape[i] for i in others):
        raise _misfit(x, indices, updates)
    # Exporters expand an index over a row's features. The row is then one update.
    depth, compact = x.rank, views.compact(indices)
    while depth > axis + 1 and same(compact.shape[depth - 1], 1) and same(indices.shape[depth - 1], x.shape[depth - 1]):
        depth -= 1
    rows = views.broadcast(views.squeeze(compact, range(depth, x.rank)), indices.shape[:depth])
    return scatter(x, views.unsqueeze(rows, [depth]), updates, [axis], [i for i in others if i < depth], reduction)


@operator("ScatterND")
def scatter_nd(x: Value, indices: Value, updates: Value, *, reduction: Reduction = "none") -> Value:
    depth = hint(indices.shape[-1]) if indices.rank else -1
    if (
        not 0 <= depth <= x.rank
        or indices.shape[-1] != depth
        or updates.shape != (*indices.shape[:-1], *x.shape[depth:])
    ):
        raise _misfit(x, indices, updates)
    return scatter(x, indices, updates, range(depth), reduction=reduction)


@operator("TensorScatter")
def scatter_rows(
    past: Value,
    rows: Value,
    starts: Value | None = None,
    *,
    axis: int = -2,
    mode: Literal["linear", "circular"] = "linear",
) -> Value:
    axis = views.normalize_axis(axis, past.rank)
    if (
        axis == 0
        or rows.rank != past.rank
        or any(rows.shape[i] != past.shape[i] for i in range(past.rank) if i != axis)
        or rows.shape[axis] > past.shape[axis]
        or (starts is not None and starts.shape != past.shape[:1])
    ):
        raise InputError(f"cannot write the shape {hints(rows.shape)} into {hints(past.shape)} along axis {axis}")
    places = views.positions(rows.shape[: axis + 1], axis)
    if starts is not None:
        places = apply(fn.ADD, places, views.unsqueeze(starts, range(1, axis + 1)))
    if mode == "circular":
        places = apply(MODULO, places, known(past.shape[axis]))
    return scatter(past, views.unsqueeze(places, [axis + 1]), rows, [axis], range(axis))
