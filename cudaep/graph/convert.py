"""Turns a `ModelProto` into a `Model`, leaving the proto as it is."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from cudaep.cancellation import checkpoint
from cudaep.dtypes import FLOAT32, INT64
from cudaep.errors import ModelError
from cudaep.graph.inline import Functions, body_for, function_key, functions_of, inlined
from cudaep.graph.limits import require_few_nodes, require_shallow
from cudaep.graph.model import Model, Node, Stored, Subgraph, TensorInfo
from cudaep.graph.order import Links, needed_order
from cudaep.graph.overrides import replacements
from cudaep.graph.tensors import TensorReader, dtype_of

_CONSTANT_NUMBERS = {"value_float": FLOAT32, "value_floats": FLOAT32, "value_int": INT64, "value_ints": INT64}
_CONTROL_FLOW = ("If", "Loop", "Scan")
_COPIES = ("MemcpyFromHost", "MemcpyToHost")  # in a model that ONNX Runtime has saved after optimizing for a GPU
_IMPLIED_OPSETS = {"com.microsoft": 1}  # its only version, which ONNX Runtime's own tools may fail to import
_SUBGRAPHS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


def convert(proto: onnx.ModelProto, tensors: TensorReader, overrides: Mapping[str, Any]) -> Model:
    graph = proto.graph
    if not graph.output:
        raise ModelError("the model has no outputs, so there is nothing to run.")
    if not proto.opset_import:
        raise ModelError("the model imports no opset. If its file is truncated, download or export it again.")
    initializers = _initializers(graph, tensors)
    _refuse_repeats((value.name for value in graph.input), "inputs")
    inputs = tuple(_info(value) for value in graph.input if value.name not in initializers)
    outputs = tuple(_info(value) for value in graph.output)

    links, protos = _links_of(graph, 0), graph.node[:]
    needed = {info.name for info in outputs}
    order = needed_order(links, [*initializers, *(info.name for info in inputs)], [info.name for info in outputs])
    needed.update(*(links[index].reads for index in order))

    replaced = replacements(overrides, initializers, tensors)
    constants = {
        name: replaced.get(name) or tensors.read(tensor, name)
        for name, tensor in initializers.items()
        if name in needed
    }
    converter = Converter(opsets_of(proto), tensors, functions_of(proto))
    nodes = []
    for node in (node for index in order for node in converter.nodes(protos[index], links[index])):
        if node.op == "Constant" and not node.domain:
            constants[node.outputs[0]] = node.attributes["value"]
        else:
            nodes.append(node)
    optional = tuple(_info(value) for value in graph.input if value.name in initializers)
    return Model(inputs, outputs, constants, tuple(nodes), optional)


def opsets_of(*owners: onnx.ModelProto | onnx.FunctionProto) -> dict[str, int]:
    return {_domain(opset.domain): opset.version for owner in owners for opset in owner.opset_import}


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _refuse_repeats(names: Iterable[str], kind: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ModelError(f"{name!r} is defined twice among the model's {kind}.")


def _named_tensors(graph: onnx.GraphProto) -> list[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]]:
    return [
        *((tensor.name, tensor) for tensor in graph.initializer),
        *((tensor.values.name, tensor) for tensor in graph.sparse_initializer),
    ]


def _initializers(
    graph: onnx.GraphProto, tensors: TensorReader
) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    """Tools that edit models may leave a tensor in twice."""
    found: dict[str, onnx.TensorProto | onnx.SparseTensorProto] = {}
    for name, tensor in _named_tensors(graph):
        if found.setdefault(name, tensor) is not tensor:
            one, other = (tensors.read(each, name) for each in (found[name], tensor))
            if (one.dtype, one.shape) != (other.dtype, other.shape) or one.read().tobytes() != other.read().tobytes():
                raise ModelError(f"{name!r} is defined twice among the model's initializers, with different values.")
    return found


def _info(value: onnx.ValueInfoProto) -> TensorInfo:
    return _typed(value.name, value.type)


def _typed(name: str, declared: onnx.TypeProto) -> TensorInfo:
    match declared.WhichOneof("value"):
        case "sequence_type":
            return TensorInfo(name, None, None, "sequence", _typed(name, declared.sequence_type.elem_type))
        case "optional_type":
            return TensorInfo(name, None, None, "optional", _typed(name, declared.optional_type.elem_type))
        case "tensor_type" | None:
            tensor = declared.tensor_type
        case _:
            return TensorInfo(name, None, None, "other")
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return TensorInfo(name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _links_of(graph: onnx.GraphProto, depth: int) -> list[Links]:
    require_shallow(depth)
    require_few_nodes(len(graph.node))
    links = [_links(node, depth) for node in graph.node]
    require_few_nodes(sum(each.nodes for each in links))
    return links


def _links(node: onnx.NodeProto, depth: int) -> Links:
    reads, defines, nodes = node.input[:], node.output[:], 1
    for attribute in node.attribute:
        if attribute.type in _SUBGRAPHS:
            for graph in (attribute.g, *attribute.graphs):
                inner = _links_of(graph, depth + 1)
                reads += _outer(graph, inner)
                nodes += sum(each.nodes for each in inner)
    return Links(node.name or next(filter(None, defines), node.op_type), reads, defines, nodes)


def _outer(graph: onnx.GraphProto, links: Sequence[Links]) -> list[str]:
    """The values of enclosing graphs that a subgraph reads."""
    own = {*dict(_named_tensors(graph)), *(value.name for value in graph.input)}.union(
        *(node.defines for node in links)
    )
    reads = [*(name for node in links for name in node.reads), *(value.name for value in graph.output)]
    return [name for name in dict.fromkeys(reads) if name and name not in own]


class Converter:
    def __init__(self, opsets: Mapping[str, int], tensors: TensorReader, functions: Functions | None = None) -> None:
        self._opsets, self._tensors, self._functions = {**_IMPLIED_OPSETS, **opsets}, tensors, functions or {}

    def nodes(self, proto: onnx.NodeProto, links: Links) -> list[Node]:
        """The node, or those of the function that it calls."""
        checkpoint()
        function = self._functions.get(function_key(proto))
        if function is None:
            return [self._node(proto, links)]
        subject = f"node {links.name!r} calls the function {function.name!r}"
        if len(proto.input) > len(function.input) or len(proto.output) > len(function.output):
            raise ModelError(f"{subject} with more inputs or outputs than that has.")
        inner = Converter({**self._opsets, **opsets_of(function)}, self._tensors, self._functions)
        body = inner.subgraph(body_for(function, proto, function.attribute_proto))
        if undefined := body.captured.keys() - set(links.reads):
            raise ModelError(f"{subject}, which reads {min(undefined)!r} and does not define it.")
        outputs = list(filter(None, proto.output))
        nodes = inlined(body, proto.input, outputs, outputs[0])
        return [replace(node, name=f"{links.name}/{node.name}") for node in nodes]

    def _node(self, proto: onnx.NodeProto, links: Links) -> Node:
        domain = _domain(proto.domain)
        if domain not in self._opsets:
            raise ModelError(
                f"node {links.name!r} ({proto.op_type}) is of the domain {domain or 'ai.onnx'!r}, "
                "for which the model imports no opset."
            )
        outputs = tuple(links.defines)
        attributes = {}
        for attribute in proto.attribute:
            try:
                value = onnx.helper.get_attribute_value(attribute)
            except ValueError:
                value = None
            if value is None:
                raise ModelError(
                    f"node {links.name!r} ({proto.op_type}): the attribute {attribute.name!r} has no value."
                )
            if isinstance(value, onnx.GraphProto):
                serialised = b"" if proto.op_type in _CONTROL_FLOW else value.SerializeToString()
                attributes[attribute.name] = replace(self.subgraph(value), serialised=serialised)
            else:
                attributes[attribute.name] = self._plain(value, outputs[0] or links.name)
        op = "Identity" if proto.op_type in _COPIES and not domain else proto.op_type
        node = Node(links.name, op, domain, self._opsets[domain], tuple(proto.input), outputs, attributes)
        if node.op == "Constant" and not domain:
            return self._constant(outputs[0], _constant(node, self._tensors))
        return node

    def subgraph(self, graph: onnx.GraphProto) -> Subgraph:
        _refuse_repeats((value.name for value in graph.input), "inputs")
        initializers, protos = _initializers(graph, self._tensors), graph.node[:]
        inputs = tuple(_info(value) for value in graph.input if value.name not in initializers)
        outputs = tuple(map(_info, graph.output))
        links = _links_of(graph, 0)
        own = {*initializers, *(info.name for info in inputs)}
        outer = _outer(graph, links)
        order = needed_order(links, [*own, *outer], [info.name for info in outputs])
        needed = {info.name for info in outputs}.union(*(links[index].reads for index in order))
        nodes = (
            *(self._constant(name, self._tensors.read(t, name)) for name, t in initializers.items() if name in needed),
            *(node for index in order for node in self.nodes(protos[index], links[index])),
        )
        captured = {name: name for name in outer if name in needed}
        return Subgraph(inputs, outputs, nodes, captured, self._opsets.get("", onnx.defs.onnx_opset_version()))

    def _constant(self, name: str, stored: Stored) -> Node:
        return Node(name, "Constant", "", self._opsets.get("", 0), (), (name,), {"value": stored})

    def _plain(self, value: Any, name: str) -> Any:
        if isinstance(value, list):
            return tuple(self._plain(item, name) for item in value)
        if isinstance(value, bytes):
            return value.decode(errors="surrogateescape")
        return self._tensors.read(value, name) if isinstance(value, onnx.TensorProto) else value


def _constant(node: Node, tensors: TensorReader) -> Stored:
    if len(node.attributes) == len(node.outputs) == 1:
        ((form, value),), name = node.attributes.items(), node.outputs[0]
        sample = value[0] if isinstance(value, tuple) and value else value
        if form == "value" and isinstance(value, Stored):
            return value
        if form == "sparse_value" and isinstance(value, onnx.SparseTensorProto):
            return tensors.read(value, name)
        if form in _CONSTANT_NUMBERS and isinstance(sample, int | float | tuple):
            return Stored.of(np.array(value, _CONSTANT_NUMBERS[form]), name)
        if form in ("value_string", "value_strings"):
            return tensors.read(onnx.TensorProto(data_type=onnx.TensorProto.STRING, dims=np.shape(value)), name)
    raise ModelError(f"{node} must have one output, and one value attribute of the type that its name says.")
