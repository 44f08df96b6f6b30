"""Putting the nodes of a subgraph or a function in the place of a node."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeAlias

import onnx

from cudaep.errors import ModelError
from cudaep.graph.limits import DEEPEST, require_few_nodes, require_shallow
from cudaep.graph.model import Node, Subgraph

Functions: TypeAlias = Mapping[tuple[str, str, str], onnx.FunctionProto]


def function_key(call: onnx.NodeProto) -> tuple[str, str, str]:
    return call.domain, call.op_type, call.overload


def functions_of(model: onnx.ModelProto) -> Functions:
    """The model's own, once it is clear that inlining them ends."""
    functions = {(function.domain, function.name, function.overload): function for function in model.functions}
    measures: dict[tuple[str, str, str], tuple[int, int]] = {}

    def measure(nodes: Sequence[onnx.NodeProto], above: int) -> tuple[int, int]:
        """How many nodes they come to, and how deep their calls and subgraphs go."""
        require_shallow(above)
        count = depth = 0
        for node in nodes:
            if (key := function_key(node)) in functions and key not in measures:
                if above >= DEEPEST:
                    raise ModelError(f"the function {key[1]!r} calls itself, or calls nest over {DEEPEST} deep.")
                measures[key] = measure(functions[key].node, above + 1)
            inner = [measure(each.g.node, above + 1) for each in node.attribute if each.HasField("g")]
            inner += [measures[key]] if key in functions else []
            count += 1 + sum(size for size, _ in inner)
            depth = max([depth, *(below + 1 for _, below in inner)])
            require_few_nodes(count)
        require_shallow(above + depth)
        return count, depth

    if functions:
        measure(model.graph.node, 0)
    return functions


def inlined(graph: Subgraph, inputs: Sequence[str], outputs: Sequence[str], scope: str) -> list[Node]:
    """Nodes that compute `outputs` from `inputs`. Their own values are named after `scope`, which is used once."""
    names = {"": "", **graph.captured}
    names |= {info.name: inputs[i] if i < len(inputs) else "" for i, info in enumerate(graph.inputs)}
    names |= {name: f"{scope}\0{name}" for node in graph.nodes for name in node.outputs if name}
    nodes = []
    for node in graph.nodes:
        attributes = node.attributes
        if node.subgraphs:
            attributes = {
                key: replace(value, captured={inner: names[outer] for inner, outer in value.captured.items()})
                if isinstance(value, Subgraph)
                else value
                for key, value in attributes.items()
            }
        reads, defines = (tuple(map(names.__getitem__, side)) for side in (node.inputs, node.outputs))
        nodes.append(Node(node.name, node.op, node.domain, node.opset, reads, defines, attributes))
    return nodes + [
        Node(info.name, "Identity", "", graph.opset, (names[info.name],), (name,), {})
        for info, name in zip(graph.outputs, outputs, strict=False)
        if name
    ]


def body_for(
    function: onnx.FunctionProto, call: onnx.NodeProto, defaults: Iterable[onnx.AttributeProto]
) -> onnx.GraphProto:
    """With the call's attributes filled in, and only the outputs that the call names."""
    body = onnx.GraphProto(
        node=function.node,
        input=[onnx.ValueInfoProto(name=name) for name in function.input],
        output=[onnx.ValueInfoProto(name=own) for own, name in zip(function.output, call.output, strict=False) if name],
    )
    given = {attribute.name: attribute for attribute in (*defaults, *call.attribute) if attribute.name}
    for node in _all_nodes(body.node):
        _bind_attributes(node, given)
    return body


def _all_nodes(nodes: Sequence[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        for attribute in node.attribute:
            yield from _all_nodes(attribute.g.node)
        yield node


def _bind_attributes(node: onnx.NodeProto, given: Mapping[str, onnx.AttributeProto]) -> None:
    for attribute in list(node.attribute):
        if attribute.ref_attr_name in given:
            name = attribute.name
            attribute.CopyFrom(given[attribute.ref_attr_name])
            attribute.name = name
        elif attribute.ref_attr_name:
            node.attribute.remove(attribute)
