"""Which values the host should read, where an operator needs one that it does not have."""

import math
from collections.abc import Mapping

from cudaep import dtypes
from cudaep.graph.model import Node
from cudaep.ir import functions as fn
from cudaep.ir.fold import FOLDED_ELEMENTS, HOST_INPUT_ELEMENTS
from cudaep.ir.values import Concat, Constant, Input, Iota, Known, Map, Reduce, Reshape, Take, Value, View, in_order
from cudaep.plan.sizes import hints

FEW_ELEMENTS = 8  # as many as a shape has. Each that is 0 or not makes for another plan
_EVALUATED = (Input, Known, Constant, Iota, View, Reshape, Concat, Map, Reduce, Take)
_SHAPE_ARITHMETIC = frozenset({
    "Add", "Cast", "Concat", "Div", "Equal", "Gather", "Identity", "Max", "Min", "Mul", "Neg", "Reshape", "Slice",
    "Squeeze", "Sub", "Transpose", "Unsqueeze", "Where",
})  # fmt: skip


def base(value: Value) -> Value:
    """What `value` is a view of."""
    while isinstance(value, View | Reshape):
        value = value.inputs[0]
    return value


def _at_most(value: Value, elements: int) -> bool:
    return math.prod(hints(value.shape)) <= elements


def _few(value: Value) -> bool:
    return all(isinstance(size, int) for size in value.shape) and _at_most(value, FEW_ELEMENTS)


def host_sources(value: Value) -> frozenset[str]:
    """The inputs from which the host can work `value` out by itself, unless each of their values would cost a plan."""
    parts = in_order([value])
    sources = [part for part in parts if isinstance(part, Input)]
    if not all(isinstance(part, _EVALUATED) and _at_most(part, FOLDED_ELEMENTS) for part in parts):
        return frozenset()
    if value.dtype not in dtypes.FLOATS and any(source.dtype in dtypes.FLOATS for source in sources):
        return frozenset()
    fed: set[Value] = set(sources)
    computes = False
    for part in parts:
        if not fed.isdisjoint(part.inputs):
            fed.add(part)
            computes |= isinstance(part, Reduce) or (
                isinstance(part, Map) and part.function not in (fn.CAST, fn.RETYPE)
            )
    suits = all(_few(source) if computes else _at_most(source, HOST_INPUT_ELEMENTS) for source in sources)
    return frozenset(source.name for source in sources if suits)


def _shows(value: Value, part: Value) -> bool:
    """Whether both are views of one tensor, or `value` is such a view cast to another type."""
    value = base(value)
    is_cast = isinstance(value, Map) and value.function is fn.CAST
    return value is base(part) or (is_cast and base(value.inputs[0]) is base(part))


def inputs_behind(value: Value, node: Node, values: Mapping[str, Value]) -> list[str]:
    """The node's inputs that `value` was made from, or none if they are too large to read."""
    unknown = {name: values[name] for name in node.inputs if name and not isinstance(values[name], Known)}
    found: list[str] = []
    pending = [value]
    while pending:
        part = pending.pop()
        names = [name for name, own in unknown.items() if own is part]
        names = names or [n for n, own in unknown.items() if _shows(own, part) and _at_most(own, FOLDED_ELEMENTS)]
        found += names
        pending += () if names else part.inputs
    if not found or not all(_at_most(values[name], FOLDED_ELEMENTS) for name in found):
        return []
    # Its other sizes will be asked for next, and would cost a seam each.
    others = node.inputs if node.op == "Range" else node.inputs[1:]
    return found + [n for n in others if n in unknown and _few(values[n]) and values[n].dtype in dtypes.SIGNED]


def origins(name: str, values: Mapping[str, Value], producers: Mapping[str, Node]) -> list[str]:
    """The computed integers that `name` is shape arithmetic on. Reading those keeps its fixed sizes fixed."""
    if values[name].dtype == dtypes.BOOL:
        return [name]
    found, pending, seen = [], [name], {name}
    while pending:
        name = pending.pop()
        node = producers.get(name)
        inputs = [each for each in node.inputs if each] if node and node.op in _SHAPE_ARITHMETIC else []
        unknown = [each for each in inputs if not isinstance(values[each], Known)]
        if unknown and all(_few(values[each]) and values[each].dtype not in dtypes.FLOATS for each in unknown):
            pending += [each for each in unknown if each not in seen]
            seen.update(unknown)
        else:
            found.append(name)
    return found
