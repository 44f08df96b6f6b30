"""Operators whose output's size depends on data.

Each flags what it selects, and counts that. After the seam at which the host reads the count, it gathers.
"""

from collections.abc import Sequence
from typing import Literal

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError, UnsupportedError
from cudaep.graph.model import Node
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import apply, cast, reduce, require, widen
from cudaep.ir.fold import dims, known, peek, uniform
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.ops.registry import OWN_DOMAIN, Expansion, operator
from cudaep.ops.scans import scan
from cudaep.ops.scatters import scatter
from cudaep.ops.sorting import sort
from cudaep.ops.writer import Writer
from cudaep.plan.layout import dense_strides, row_major
from cudaep.plan.sizes import Dim, ceil_div, concrete, hints, product, same
from cudaep.plan.steps import Address, Kernel, Launch, Scratch

THREADS = 256
WIDEST_UNIQUE = 256  # elements of a slice: each takes a sort


def _flat(x: Value) -> Value:
    return views.reshape(x, [x.size])


def _not(flags: Value) -> Value:
    return apply(fn.EQUAL, flags, False)


def _rows(x: Value, places: Value) -> Value:
    """`x[places]`, for a vector of places."""
    shape = (*places.shape, *x.shape[1:])
    others = [views.positions(shape, axis) for axis in range(1, x.rank)]
    return views.take(x, [views.unsqueeze(places, range(1, x.rank)), *others])


def _selected(new: Writer, flags: str) -> tuple[str, str]:
    """The flat positions of what is not zero, and the running count of that."""
    ranks, count = new.add_own("Ranks", flags, outputs=2)
    return new.add_own("Places", ranks, count)[0], ranks


@operator("Ranks", OWN_DOMAIN)
def ranks_of(x: Value) -> list[Value]:
    require(x, dtypes.SUPPORTED)
    same_for_all = np.array(False) if x.empty else uniform(x)
    if same_for_all is not None:  # old exporters count by the NonZero of ones
        ranks = views.iota(x.size, 1) if same_for_all else views.full([x.size], 0, dtypes.INT64)
        return [ranks, known(x.size if same_for_all else 0)]
    flags = x if x.dtype == dtypes.BOOL else _not(apply(fn.EQUAL, x, 0))
    ranks = scan(fn.ADD, cast(_flat(flags), dtypes.INT64), 0)
    return [ranks, views.narrow(ranks, 0, x.size - 1, 1)]


def _place_steps(site: Site) -> list[Launch]:
    length, kernel = site.call.inputs[0].size, Kernel("places", sources.configured("places.cu", THREADS=THREADS))
    operands = *site.inputs, *site.results, length
    return [Launch(kernel, ceil_div(length, THREADS), THREADS, operands, label="positions of what is selected")]


@operator("Places", OWN_DOMAIN)
def places_of(ranks: Value, count: Value) -> Value:
    (size,) = dims(count, "count")
    if same(size, 0) or same(size, ranks.size):
        return views.iota(size)
    if (array := peek(ranks)) is not None:
        return known(np.flatnonzero(np.diff(array, prepend=0)))
    return call(_place_steps, [ranks], [(dtypes.INT64, (size,))])[0]


def _coordinates(places: Value, shape: Sequence[Dim]) -> list[Value]:
    if places.empty:
        return [places] * len(shape)
    found = []
    for axis, stride in enumerate(dense_strides(shape, row_major(len(shape)))):
        whole = Formula(places) // stride
        found.append(
            views.full(places.shape, 0, dtypes.INT64)
            if same(shape[axis], 1)
            else (whole % shape[axis] if axis else whole).value
        )
    return found


@operator("Coordinates", OWN_DOMAIN)
def coordinates(places: Value, shape: Value) -> Value:
    rows = [views.unsqueeze(row, [0]) for row in _coordinates(places, dims(shape, "shape"))]
    return views.concat(rows, 0) if rows else views.full((0, places.size), 0, dtypes.INT64)


@operator("NonZero")
def non_zero(x: Value, *, node: Node) -> Expansion:
    new = Writer(node, node.scope)
    places, _ = _selected(new, node.inputs[0])
    new.add("Coordinates", places, new.add("Shape", node.inputs[0]), to=node.outputs, domain=OWN_DOMAIN)
    return Expansion(new.nodes)


@operator("Compress")
def compress(x: Value, condition: Value, *, node: Node, axis: int | None = None) -> Expansion:
    require(condition, frozenset({dtypes.BOOL}))
    if condition.rank != 1:
        raise InputError(f"its condition has the shape {hints(condition.shape)}, where a vector is needed")
    new, data = Writer(node, node.scope), node.inputs[0]
    if axis is None:
        data = new.add("Reshape", data, new.constant([-1]))
    new.add("Gather", data, _selected(new, node.inputs[1])[0], to=node.outputs, axis=axis or 0)
    return Expansion(new.nodes)


@operator("Unique")
def unique(x: Value, *, node: Node, axis: int | None = None, sorted: int = 1) -> Expansion:
    new, data = Writer(node, node.scope), node.inputs[0]
    if axis is None:
        data = new.add("Reshape", data, new.constant([-1]))
    axis = 0 if axis is None else views.normalize_axis(axis, x.rank)
    order, firsts = new.add_own("Runs", data, outputs=2, axis=axis)
    new.add(
        "Distinct",
        data,
        order,
        *_selected(new, firsts),
        to=node.outputs,
        domain=OWN_DOMAIN,
        axis=axis,
        ascending=sorted,
    )
    return Expansion(new.nodes)


@operator("Runs", OWN_DOMAIN)
def runs(x: Value, *, axis: int) -> list[Value]:
    """The order of the slices, and which of them then differ from the one before. NaN equals NaN, as in NumPy."""
    require(x, dtypes.SUPPORTED)
    length, elements = x.shape[axis], product(x.shape[:axis] + x.shape[axis + 1 :])
    if (width := concrete(elements)) > WIDEST_UNIQUE:
        problem = UnsupportedError if isinstance(elements, int) else InputError  # other shapes may fit
        raise problem(f"its slices have {width} elements, where at most {WIDEST_UNIQUE} are supported")
    order = views.iota(length)
    if x.empty:
        return [order, apply(fn.EQUAL, order, 0)]
    rows = views.reshape(views.move_axis(x, axis, 0), [length, width])
    if x.dtype in dtypes.FLOATS:  # zeros are equal whatever their sign
        rows = apply(fn.WHERE, apply(fn.EQUAL, rows, 0), known(0, x.dtype), rows)
    for column in reversed(range(width)):
        keys = _flat(views.narrow(rows, 1, column, 1))
        order = sort(keys, 0)[1] if column == width - 1 else _rows(order, sort(_rows(keys, order), 0)[1])
    before = _rows(order, (Formula(views.iota(length)) - 1).apply(fn.MAXIMUM, 0).value)
    a, b = _rows(rows, order), _rows(rows, before)
    differs = _not(apply(fn.EQUAL, a, b))
    if x.dtype in dtypes.FLOATS:
        differs = apply(fn.AND, differs, _not(apply(fn.AND, apply(fn.IS_NAN, a), apply(fn.IS_NAN, b))))
    changes = _flat(reduce(fn.MAXIMUM, cast(differs, dtypes.INT32), [1]))
    return [order, apply(fn.ADD, changes, cast(apply(fn.EQUAL, views.iota(length), 0), dtypes.INT32))]


def _unsorted(values: Value, order: Value) -> Value:
    """What gives `values` when it is read in that order."""
    return scatter(views.full(order.shape, 0, dtypes.INT64), views.unsqueeze(order, [1]), values, [0])


@operator("Distinct", OWN_DOMAIN)
def distinct(x: Value, order: Value, starts: Value, ranks: Value, *, axis: int, ascending: int) -> list[Value]:
    if starts.empty:
        return [x, starts, starts, starts]
    count, groups = starts.size, apply(fn.SUBTRACT, ranks, 1)
    following = Formula(views.iota(count, 1))
    ends = Formula(_rows(starts, following.apply(fn.MINIMUM, count - 1).value)).where(following < count, order.size)
    firsts, counts = _rows(order, starts), (ends - starts).value
    if not ascending:
        firsts, moved = sort(firsts, 0)
        counts, groups = _rows(counts, moved), _rows(_unsorted(views.iota(count), moved), groups)
    slices = _rows(views.move_axis(x, axis, 0), firsts)
    return [views.move_axis(slices, 0, axis), firsts, _unsorted(groups, order), counts]


@operator("NonMaxSuppression")
def non_max_suppression(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    node: Node,
    center_point_box: Literal[0, 1] = 0,
) -> Expansion:
    new = Writer(node, node.scope)
    order, flags = new.add_own("Suppress", *node.inputs, outputs=2, centred=center_point_box)
    new.add("ChosenBoxes", order, _selected(new, flags)[0], to=node.outputs, domain=OWN_DOMAIN)
    return Expansion(new.nodes)


def _suppress_steps(site: Site, centred: int, thresholded: bool) -> list[Launch]:
    pictures, classes, length = site.call.inputs[1].shape
    source = sources.configured("suppress.cu", THREADS=THREADS, CENTRED=centred, THRESHOLDED=thresholded)
    chosen = Address(Scratch(16 * pictures * classes * length))
    operands = *site.inputs, *site.results, chosen, classes, length
    return [
        Launch(Kernel("suppress", source), pictures * classes, THREADS, operands, label="suppress overlapping boxes")
    ]


@operator("Suppress", OWN_DOMAIN)
def suppress(
    boxes: Value,
    scores: Value,
    most: Value | None = None,
    overlap: Value | None = None,
    least: Value | None = None,
    *,
    centred: int,
) -> list[Value]:
    """The order of the boxes by score, and which are chosen, in that order."""
    if boxes.rank != 3 or scores.rank != 3 or boxes.shape != (scores.shape[0], scores.shape[2], 4):
        raise InputError(f"boxes of shape {hints(boxes.shape)} do not fit scores of shape {hints(scores.shape)}")
    for x in (boxes, scores):
        require(x, dtypes.UP_TO_FLOAT32)
    ordered, order = sort(widen(scores), 2, descending=True)
    if scores.empty or most is None or most.empty:
        return [order, views.full(scores.shape, False, dtypes.BOOL)]
    limits = [
        known(0, dtype) if x is None or x.empty else cast(views.reshape(x, ()), dtype)
        for x, dtype in ((most, dtypes.INT64), (overlap, dtypes.FLOAT32), (least, dtypes.FLOAT32))
    ]
    inputs, thresholded = [widen(boxes), ordered, order, *limits], least is not None and not least.empty
    return [order, call(_suppress_steps, inputs, [(dtypes.BOOL, scores.shape)], centred, thresholded)[0]]


@operator("ChosenBoxes", OWN_DOMAIN)
def chosen_boxes(order: Value, places: Value) -> Value:
    picture, kind, rank = _coordinates(places, order.shape)
    box = views.take(order, [picture, kind, rank])
    return views.concat([views.unsqueeze(column, [1]) for column in (picture, kind, box)], 1)
