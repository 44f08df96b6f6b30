"""Merges integer products of one input with several weights, and with them the scaling and bias that follow each."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from cudaep.fusion.merge import own_weight
from cudaep.ir import views
from cudaep.ir.affine import mapped
from cudaep.ir.fold import known
from cudaep.ir.integer import IntegerProduct
from cudaep.ir.values import Constant, Known, Map, Value, View, count_uses, credit, in_order
from cudaep.plan.sizes import hint, multiple_of, same


def _vector(value: Value, width: int) -> Value | None:
    """A constant that changes along the last axis at most, as one number for each feature."""
    if not all(same(size, 1) for size in value.shape[:-1]):
        return None
    if isinstance(value, Known) and value.array.dtype != object:
        return known(np.broadcast_to(value.array.reshape(-1), width), value.dtype)
    whole = value.inputs[0] if isinstance(value, View) and value.permutes else value
    return views.reshape(whole, (width,)) if isinstance(whole, Constant) and same(whole.size, width) else None


def _joined(values: Sequence[Value], widths: Sequence[int], tail: dict[tuple[Value, ...], Value]) -> Value | None:
    """The values side by side, where that takes no kernel. `tail` has what is merged already, by its parts."""
    first, *rest = cores = [views.compact(value) for value in values]
    if any(core.dtype != first.dtype for core in rest):
        return None
    if first.rank == 0 or same(first.shape[-1], 1):
        sources = {
            core.inputs[0] if isinstance(core, View) and same(core.inputs[0].size, 1) else core for core in cores
        }
        if len(sources) == 1:
            return first
    vectors = [vector for core, width in zip(cores, widths, strict=True) if (vector := _vector(core, width))]
    if len(vectors) == len(cores):
        return views.concat(vectors, 0)
    if all(isinstance(core, View) and core.permutes and _only_unsqueezes(core) for core in cores):
        return _joined([core.inputs[0] for core in cores], widths, tail)
    if not isinstance(first, Map) or not all(isinstance(c, Map) and c.function is first.function for c in rest):
        return None
    operands = []
    for alike in zip(*(core.inputs for core in cores), strict=True):
        small = all(same(size, 1) for each in alike for size in views.compact(each).shape[:-1])
        operand = tail.get(tuple(alike)) or (_joined(alike, widths, tail) if small else None)
        if operand is None:
            return None
        operands.append(operand)
    return mapped(first.function, first.dtype, *operands)


def _only_unsqueezes(view: View) -> bool:
    added = view.rank - view.inputs[0].rank
    return added >= 0 and all(source in (None, (axis - added, 1)) for axis, source in enumerate(view.sources))


def _merge(family: list[IntegerProduct], reader: dict[Value, Value]) -> dict[Value, Value]:
    widths = [hint(member.shape[-1]) for member in family]
    first, zero = family[0], _joined([member.inputs[3] for member in family], widths, {})
    if zero is None:
        return {}
    x, _, x_zero, _ = first.inputs
    weights = views.concat([member.inputs[1] for member in family], 0)
    zero = views.reshape(zero, () if same(zero.size, 1) else weights.shape[:1])
    merged: Value = dataclasses.replace(first, shape=(*x.shape[:-1], sum(widths)), inputs=(x, weights, x_zero, zero))
    merged.origins = tuple(node for member in family for node in member.origins)
    ends: tuple[Value, ...] = tuple(family)
    while all(end in reader and isinstance(reader[end], Map) for end in ends):
        following = tuple(reader[end] for end in ends)
        if (further := _joined(following, widths, {ends: merged})) is None:
            break
        credit(further, tuple(node for each in following for node in each.origins))
        ends, merged = following, further
    return dict(zip(ends, views.split(merged, x.rank - 1, widths), strict=True))


def merge_integer_products(outputs: list[Value]) -> list[Value]:
    values = in_order(outputs)
    products = [value for value in values if isinstance(value, IntegerProduct) and not value.kernel]
    if not products:
        return outputs
    uses = count_uses(values, outputs)
    families: dict[object, list[IntegerProduct]] = defaultdict(list)
    for value in products:
        x, w, x_zero, _ = value.inputs
        if w.rank == 2 and own_weight(w, uses) and multiple_of(w.shape[0], 16):  # so that every part stays aligned
            families[x, x_zero, w.dtype].append(value)
    reader = {operand: value for value in values for operand in value.inputs if uses[operand] == 1}
    parts: dict[Value, Value] = {}
    for family in families.values():
        if len(family) > 1:
            parts |= _merge(family, reader)
    # The merged products still read the parts of earlier ones, so those are replaced wherever they turn up.
    for each in in_order([*outputs, *parts.values()]):
        each.inputs = tuple(parts.get(operand, operand) for operand in each.inputs)
    return [parts.get(value, value) for value in outputs]
