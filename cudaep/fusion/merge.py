"""Merges products of one input with several weights (Q, K and V; gate and up) into one wider product.

Leaves alone a weight that something else reads too, which would then be held twice.
"""

import dataclasses
from collections import Counter, defaultdict

from cudaep.fusion.rewrite import rewrite
from cudaep.ir import views
from cudaep.ir.fold import uniform
from cudaep.ir.values import Concat, Constant, Known, MatMul, Quantized, Value, View, count_uses, credit, in_order
from cudaep.plan.sizes import multiple_of


def own_weight(value: Value, uses: Counter[Value]) -> bool:
    if isinstance(value, Quantized):
        return uses[value] == 1 and all(own_weight(plane, uses) or isinstance(plane, Known) for plane in value.inputs)
    if isinstance(value, Concat) and uses[value] == 1:
        return all(uniform(part) == 0 or isinstance(part, Known) or own_weight(part, uses) for part in value.inputs)
    if isinstance(value, View) and value.permutes and uses[value] == 1:
        value = value.inputs[0]
    return isinstance(value, Constant) and uses[value] == 1


def _mergeable(value: MatMul, uses: Counter[Value]) -> bool:
    weight, bias = value.inputs[1], value.bias
    return (
        weight.rank == 2
        and own_weight(weight, uses)
        and multiple_of(value.shape[-1] * value.dtype.itemsize, 16)  # so that every part stays aligned
        and value.residual is None
        and (bias is None or isinstance(bias, Constant | Known))
    )


def merge_products(outputs: list[Value]) -> list[Value]:
    values = in_order(outputs)
    uses = count_uses(values, outputs)
    families: dict[object, list[MatMul]] = defaultdict(list)
    for value in values:
        if isinstance(value, MatMul) and _mergeable(value, uses):
            families[value.inputs[0], value.alpha, _format(value.inputs[1])].append(value)
    family_of: dict[Value, list[MatMul]] = {
        member: family for family in families.values() if len(family) > 1 for member in family
    }
    parts: dict[Value, Value] = {}

    def part_of_merged(value: Value, _: object) -> Value | None:
        if value in family_of and value not in parts:
            parts.update(_merge(family_of[value], value.inputs[0]))
        return parts.get(value)

    return rewrite(outputs, part_of_merged)


def _format(weight: Value) -> object:
    return isinstance(weight, Quantized) and (weight.bits, weight.block, *(plane.dtype for plane in weight.inputs))


def _joined(weights: list[Value]) -> Value:
    first = weights[0]
    if not isinstance(first, Quantized):
        return views.concat(weights, 1)
    planes = tuple(views.concat(same_kind, 0) for same_kind in zip(*(w.inputs for w in weights), strict=True))
    return dataclasses.replace(first, shape=(first.shape[0], planes[0].shape[0]), inputs=planes)


def _merge(family: list[MatMul], x: Value) -> dict[Value, Value]:
    inputs = [x, _joined([member.inputs[1] for member in family])]
    if biased := any(member.biased for member in family):
        inputs.append(views.concat([m.bias or views.full(m.shape[-1:], 0, x.dtype) for m in family], 0))
    merged = MatMul(x.dtype, (*x.shape[:-1], inputs[1].shape[1]), tuple(inputs), family[0].alpha, biased=biased)
    credit(merged, tuple(node for member in family for node in member.origins))
    widths = [member.shape[-1] for member in family]
    return dict(zip(family, views.split(merged, x.rank - 1, widths), strict=True))
