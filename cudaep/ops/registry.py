"""Which operators exist. An operator is a function: inputs by position, attributes by keyword.

An absent input arrives as None, where its annotation allows that, and one that is annotated None is refused if given.
`attributes` has what the annotations of attributes can say. These keywords get no attribute: `opset` is the
model's version of the domain, `outputs` the number of the node's outputs, `node` the node, and `values` all that is
lowered so far. An operator that has no function here runs as the nodes by which ONNX defines it, if there are such.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias, TypeVar, get_args

from cudaep.errors import ModelError, UnsupportedError
from cudaep.graph.bodies import check_against_schema, defined, has_definition, schema_of
from cudaep.graph.model import Node
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.ops.attributes import Attribute

OLDEST_OPSET = 7
NEWEST_OPSET = 29
OWN_DOMAIN = "cudaep.internal"  # of the parts into which some operators expand

_CONTEXT = frozenset({"opset", "outputs", "node", "values"})
# Attributes that later opsets made inputs: the first such opset, and the attributes in the order of those inputs.
_MOVED = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "Slice": (10, ("starts", "ends", "axes")),
    "TopK": (10, ("k",)),
}
_MOVED_DEFAULTS = {"min": -3.4028234663852886e38, "max": 3.4028234663852886e38}
_MOVED_ATTRIBUTE = Attribute(float | Sequence[int])


@dataclass(frozen=True)
class Expansion:
    """An operator's answer, where these nodes take the place of its own."""

    nodes: Sequence[Node]
    otherwise: "Handover | None" = None  # what to do instead, if any of them would need a seam


@dataclass(frozen=True)
class Handover:
    """An operator's answer, where the host runs the node at a seam."""

    reason: str
    falls_back: bool = False  # to onnx.reference
    stride: int = 0  # of a loop that never breaks: how many trips may be unrolled into one graph


Lowering: TypeAlias = Callable[..., Value | Sequence[Value] | Expansion | Handover]
L = TypeVar("L", bound=Lowering)


@dataclass(frozen=True)
class Operator:
    lower: Lowering
    attributes: Mapping[str, Attribute]
    required_attributes: frozenset[str]
    least_inputs: int
    most_inputs: int | None
    structures: bool  # it takes sequences and optionals
    may_be_absent: frozenset[int] = frozenset()
    refused_inputs: tuple[tuple[int, str], ...] = ()

    def __call__(
        self, node: Node, inputs: Sequence[Value | None], values: Mapping[str, Value]
    ) -> Sequence[Value] | Expansion | Handover:
        context: dict[str, Any] = {"opset": node.opset, "outputs": len(node.outputs), "node": node, "values": values}
        attributes = {**{k: v for k, v in context.items() if k in self.attributes}, **node.attributes}
        if moved := _moved(node, self):
            (x,) = inputs
            assert x is not None
            given = [attributes.pop(name, _MOVED_DEFAULTS.get(name)) for name in moved]
            inputs = [x, *(v if v is None else known(v, x.dtype) if isinstance(v, float) else known(v) for v in given)]
        results = self.lower(*inputs, **attributes)
        return [results] if isinstance(results, Value) else results


OPERATORS: dict[tuple[str, str], Operator] = {}


def operator(name: str, domain: str = "", structures: bool = False) -> Callable[[L], L]:
    def register(lower: L) -> L:
        parameters = inspect.signature(lower, eval_str=True).parameters.values()
        keywords = [p for p in parameters if p.kind is p.KEYWORD_ONLY]
        inputs = [p for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        OPERATORS[domain, name] = Operator(
            lower,
            {p.name: Attribute.annotated(p.annotation) for p in keywords},
            frozenset(p.name for p in keywords if p.default is p.empty) - _CONTEXT,
            sum(p.default is p.empty for p in inputs),
            None if any(p.kind is p.VAR_POSITIONAL for p in parameters) else len(inputs),
            structures,
            frozenset(i for i, p in enumerate(inputs) if type(None) in get_args(p.annotation)),
            tuple((i, p.name) for i, p in enumerate(inputs) if p.annotation is None),
        )
        return lower

    return register


def _is_known_version(node: Node) -> bool:
    if node.opset >= OLDEST_OPSET:
        return node.opset <= NEWEST_OPSET
    schema = schema_of(replace(node, opset=OLDEST_OPSET))
    return schema is not None and schema.since_version <= node.opset  # it had not changed by then


def _moved(node: Node, found: Operator) -> tuple[str, ...]:
    since, names = _MOVED.get(node.op, (0, ()))
    return names if node.opset < since and not node.domain and names[0] not in found.attributes else ()


def _by_definition(*inputs: Value | None, node: Node, **_: object) -> Expansion:
    types = [(x.dtype, [size if isinstance(size, int) else None for size in x.shape]) if x else None for x in inputs]
    if node.op != "SequenceMap" and any(kind and kind[0].hasobject for kind in types):
        raise UnsupportedError("it reads a sequence or an optional, which is not supported")
    return Expansion(defined(node, types))


_DEFINED = Operator(_by_definition, {"node": Attribute(Node)}, frozenset(), 0, None, structures=True)


def find(node: Node) -> Operator:
    """The node's operator, after every check that needs no shapes."""
    found = OPERATORS.get((node.domain, node.op))
    if (found is None and not has_definition(node)) or (node.domain == OWN_DOMAIN and not node.within):
        raise UnsupportedError("cudaep has no such operator")
    if not node.domain and not _is_known_version(node):
        raise UnsupportedError(
            f"opset {node.opset}, where {OLDEST_OPSET} to {NEWEST_OPSET} are supported. "
            "Convert the model with onnx.version_converter"
        )
    if found is None:
        check_against_schema(node)
        return _DEFINED
    moved = _moved(node, found)
    _check_attributes(node, found, moved)
    if not moved:
        _check_inputs(node, found)
    elif len(node.inputs) != 1 or not node.inputs[0]:
        raise ModelError(f"it has {len(node.inputs)} inputs, where opset {node.opset} gives it one")
    return found


def _check_attributes(node: Node, found: Operator, moved: tuple[str, ...]) -> None:
    reserved = _CONTEXT - {"opset"} if node.domain else _CONTEXT  # QLinearSoftmax has an attribute of that name
    if unknown := node.attributes.keys() - (found.attributes.keys() - reserved) - set(moved):
        raise UnsupportedError(f"the attribute {min(unknown)!r} is not implemented")
    for name, value in node.attributes.items():
        found.attributes.get(name, _MOVED_ATTRIBUTE).check(name, value, node.domain)
    if missing := found.required_attributes.union(moved[: found.least_inputs - 1]) - node.attributes.keys():
        raise ModelError(f"the attribute {min(missing)!r} is missing")


def _check_inputs(node: Node, found: Operator) -> None:
    required = node.inputs if found.most_inputs is None else node.inputs[: found.least_inputs]
    gaps = {index for index, name in enumerate(required) if not name}
    if len(node.inputs) < found.least_inputs or gaps - found.may_be_absent:
        raise ModelError("a required input is missing")
    if found.most_inputs is not None and len(node.inputs) > found.most_inputs:
        raise ModelError(f"it has {len(node.inputs)} inputs, where at most {found.most_inputs} are accepted")
    for index, name in found.refused_inputs:
        if any(node.inputs[index : index + 1]):
            raise UnsupportedError(f"the input {name} is not implemented")
