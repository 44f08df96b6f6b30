"""Which operators exist. An operator is a function: inputs by position, attributes by keyword.

An absent input arrives as None. A keyword named `opset` gets the model's version of the domain, and one
named `outputs` the number of outputs that the node has.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar, get_args, get_origin

from cudaep.errors import ModelError, UnsupportedError
from cudaep.graph.model import Node
from cudaep.ir.values import Value

OLDEST_OPSET = 11
NEWEST_OPSET = 29

Lowering: TypeAlias = Callable[..., Value | Sequence[Value]]
L = TypeVar("L", bound=Lowering)


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    attributes: Mapping[str, Any]  # each one's annotation
    required_attributes: frozenset[str]
    least_inputs: int
    most_inputs: int | None
    nibbles: bool  # it takes constants of 4-bit integers

    def __call__(self, node: Node, inputs: Sequence[Value | None]) -> Sequence[Value]:
        context: dict[str, Any] = {"opset": node.opset, "outputs": len(node.outputs)}
        results = self.lower(*inputs, **node.attributes, **{k: v for k, v in context.items() if k in self.attributes})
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
            frozenset(p.name for p in keywords if p.default is p.empty) - {"opset", "outputs"},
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


def find(node: Node) -> Operator:
    """The node's operator, after every check that needs no shapes."""
    found = OPERATORS.get((node.domain, node.op))
    if found is None:
        raise UnsupportedError("cudaep has no such operator")
    if not node.domain and not OLDEST_OPSET <= node.opset <= NEWEST_OPSET:
        raise UnsupportedError(
            f"opset {node.opset}, where {OLDEST_OPSET} to {NEWEST_OPSET} are supported. "
            "Convert the model with onnx.version_converter"
        )
    if unknown := node.attributes.keys() - (found.attributes.keys() - {"opset", "outputs"}):
        raise UnsupportedError(f"the attribute {min(unknown)!r} is not implemented")
    for name, value in node.attributes.items():
        if not _fits(value, found.attributes[name]):
            raise ModelError(f"the attribute {name!r} has a type that ONNX does not allow for it")
    if missing := found.required_attributes - node.attributes.keys():
        raise ModelError(f"the attribute {min(missing)!r} is missing")
    required = node.inputs if found.most_inputs is None else node.inputs[: found.least_inputs]
    if len(node.inputs) < found.least_inputs or not all(required):
        raise ModelError("a required input is missing")
    if found.most_inputs is not None and len(node.inputs) > found.most_inputs:
        raise ModelError(f"it has {len(node.inputs)} inputs, where at most {found.most_inputs} are accepted")
    return found
