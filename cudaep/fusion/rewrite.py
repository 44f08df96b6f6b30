"""Applying one rule to every value."""

from collections import Counter
from collections.abc import Callable

from cudaep.cancellation import checkpoint
from cudaep.ir.functions import Function
from cudaep.ir.values import Map, Value, count_uses, credit, in_order


def rewrite(outputs: list[Value], rule: Callable[[Value, Counter[Value]], Value | None]) -> list[Value]:
    """`rule` sees a value after its inputs, with how often each value is used, and may return a replacement."""
    checkpoint()
    values = in_order(outputs)
    uses = count_uses(values, outputs)
    replaced: dict[Value, Value] = {}
    for value in values:
        if replaced and not replaced.keys().isdisjoint(value.inputs):
            value.inputs = tuple(replaced.get(operand, operand) for operand in value.inputs)
        if (new := rule(value, uses)) is not None and new is not value:
            credit(new, value.origins)
            uses[new] += uses[value]
            replaced[value] = new
    return [replaced.get(value, value) for value in outputs]


def is_map(value: Value, *functions: Function) -> bool:
    return isinstance(value, Map) and value.function in functions


def either_way(value: Value) -> list[tuple[Value, Value]]:
    """The two operands of a commutative function, in both orders."""
    a, b = value.inputs
    return [(a, b), (b, a)]
