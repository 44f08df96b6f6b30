"""Merges products of one input with several weights (Q, K and V; gate and up) into one wider product.

Leaves alone a weight that something else reads too, which would then be held twice.
"""

from collections import Counter, defaultdict

from cudaep.fusion.rewrite import rewrite
from cudaep.ir import views
from cudaep.ir.values import Constant, Known, MatMul, Value, View, count_uses, credit, in_order
from cudaep.plan.sizes import multiple_of


def _own_weight(value: Value, uses: Counter[Value]) -> bool:
    if isinstance(value, View) and value.permutes and uses[value] == 1:
        value = value.inputs[0]
    return isinstance(value, Constant) and uses[value] == 1


def _mergeable(value: MatMul, uses: Counter[Value]) -> bool:
    weight, bias = value.inputs[1], value.bias
    return (
        weight.rank == 2
        and _own_weight(weight, uses)
        and multiple_of(value.shape[-1] * value.dtype.itemsize, 16)  # so that every part stays aligned
        and value.residual is None
        and (bias is None or isinstance(bias, Constant | Known))
    )


def merge_products(outputs: list[Value]) -> list[Value]:
    values = in_order(outputs)
    uses = count_uses(values, outputs)
    families: dict[tuple[Value, float], list[MatMul]] = defaultdict(list)
    for value in values:
        if isinstance(value, MatMul) and _mergeable(value, uses):
            families[value.inputs[0], value.alpha].append(value)
    family_of: dict[Value, list[MatMul]] = {
        member: family for family in families.values() if len(family) > 1 for member in family
    }
    parts: dict[Value, Value] = {}

    def part_of_merged(value: Value, _: object) -> Value | None:
        if value in family_of and value not in parts:
            parts.update(_merge(family_of[value], value.inputs[0]))
        return parts.get(value)

    return rewrite(outputs, part_of_merged)


def _merge(family: list[MatMul], x: Value) -> dict[Value, Value]:
    inputs = [x, views.concat([member.inputs[1] for member in family], 1)]
    if biased := any(member.biased for member in family):
        inputs.append(views.concat([m.bias or views.full(m.shape[-1:], 0, x.dtype) for m in family], 0))
    merged = MatMul(x.dtype, (*x.shape[:-1], inputs[1].shape[1]), tuple(inputs), family[0].alpha, biased=biased)
    credit(merged, tuple(node for member in family for node in member.origins))
    widths = [member.shape[-1] for member in family]
    return {m: views.narrow(merged, x.rank - 1, sum(widths[:i]), widths[i]) for i, m in enumerate(family)}
