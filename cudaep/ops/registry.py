"""Which operators exist. An operator is a function: inputs by position, attributes by keyword.

An absent input arrives as None. A keyword named `opset` gets the model's version of the domain, and one
named `outputs` the number of outputs that the node has, and one named `node` the node. An operator that has no
function here runs as the nodes by which ONNX defines it, if there are such.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, get_args, get_origin

from cudaep.errors import ModelError, UnsupportedError
from cudaep.graph.bodies import defined, has_definition
from cudaep.graph.model import Node
from cudaep.ir.fold import known
from cudaep.ir.values import Value

OLDEST_OPSET = 7
NEWEST_OPSET = 29

_CONTEXT = frozenset({"opset", "outputs", "node"})
# Attributes that later opsets made inputs: the first such opset, and the attributes in the order of those inputs.
_MOVED = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
}


@dataclass(frozen=True)
class Expansion:
    """An operator's answer, where these nodes take the place of its own."""

    nodes: Sequence[Node]


Lowering: TypeAlias = Callable[..., Value | Sequence[Value] | Expansion]
L = TypeVar("L", bound=Lowering)


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    attributes: Mapping[str, Any]  # each one's annotation
    required_attributes: frozenset[str]
    least_inputs: int
    most_inputs: int | None
    nibbles: bool  # it takes constants of 4-bit integers

    def __call__(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value] | Expansion:
        context: dict[str, Any] = {"opset": node.opset, "outputs": len(node.outputs), "node": node}
        attributes = {**node.attributes, **{k: v for k, v in context.items() if k in self.attributes}}
        if moved := _moved(node, self):
            (x,) = inputs
            assert x is not None
            given = [attributes.pop(name, None) for name in moved]
            inputs = [x, *(v if v is None else known(v, x.dtype) if isinstance(v, float) else known(v) for v in given)]
        results = self.lower(*inputs, **attributes)
        return [results] if isinstance(results, Value) else results


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(name: str, domain: str = "", nibbles: bool = False) -> Callable[[L], L]:
    def register(lower: L) -> L:
        parameters = inspect.signature(lower).parameters.values()
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        OPERATORS[domain, name] = Operator(
            lower,
            {p.name: p.annotation for p in keywords},
            frozenset(p.name for p in keywords if p.default is p.empty) - _CONTEXT,
            sum(p.default is p.empty for p in inputs),
            None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(inputs),
            nibbles,
        )
        return lower

    return register


def _fits(value: object, annotation: Any) -> bool:
    if get_origin(annotation) is Sequence:
        return isinstance(value, tuple) and all(_fits(item, *get_args(annotation)) for item in value)
    if choices := get_args(annotation):
        return any(_fits(value, choice) for choice in choices)
    return isinstance(value, int | float if annotation is float else annotation)


def _moved(node: Node, found: Operator) -> tuple[str, ...]:
    since, names = _MOVED.get(node.op, (0, ()))
    return names if node.opset < since and not node.domain and names[0] not in found.attributes else ()


def _by_definition(*inputs: Value | None, node: Node, **_: object) -> Expansion:
    types = [x and (x.dtype, [size if isinstance(size, int) else None for size in x.shape]) for x in inputs]
    return Expansion(defined(node, types))


_DEFINED = Operator(_by_definition, {"node": Node}, frozenset(), 0, None, nibbles=True)


def find(node: Node) -> Operator:
    """The node's operator, after every check that needs no shapes."""
    found = OPERATORS.get((node.domain, node.op))
    if found is None and not has_definition(node):
        raise UnsupportedError("cudaep has no such operator")
    if not node.domain and not OLDEST_OPSET <= node.opset <= NEWEST_OPSET:
        raise UnsupportedError(
            f"opset {node.opset}, where {OLDEST_OPSET} to {NEWEST_OPSET} are supported. "
            "Convert the model with onnx.version_converter"
        )
    if found is None:
        return _DEFINED
    moved = _moved(node, found)
    if unknown := node.attributes.keys() - (found.attributes.keys() - _CONTEXT) - set(moved):
        raise UnsupportedError(f"the attribute {min(unknown)!r} is not implemented")
    for name, value in node.attributes.items():
        if not _fits(value, found.attributes.get(name, float | Sequence[int])):
            raise ModelError(f"the attribute {name!r} has a type that ONNX does not allow for it")
    if missing := found.required_attributes - node.attributes.keys():
        raise ModelError(f"the attribute {min(missing)!r} is missing")
    if moved:
        if len(node.inputs) != 1 or not node.inputs[0]:
            raise ModelError(f"it has {len(node.inputs)} inputs, where opset {node.opset} gives it one")
        if missing := set(moved[: found.least_inputs - 1]) - node.attributes.keys():
            raise ModelError(f"the attribute {min(missing)!r} is missing")
        return found
    required = node.inputs if found.most_inputs is None else node.inputs[: found.least_inputs]
    if len(node.inputs) < found.least_inputs or not all(required):
        raise ModelError("a required input is missing")
    if found.most_inputs is not None and len(node.inputs) > found.most_inputs:
        raise ModelError(f"it has {len(node.inputs)} inputs, where at most {found.most_inputs} are accepted")
    return found
