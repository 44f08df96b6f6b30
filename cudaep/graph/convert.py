"""Turns a `ModelProto` into a `Model`, leaving the proto as it is."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx.inliner

from cudaep.cancellation import checkpoint
from cudaep.dtypes import FLOAT32, INT64
from cudaep.errors import ModelError
from cudaep.graph.model import Model, Node, Stored, TensorInfo
from cudaep.graph.order import Links, needed_order
from cudaep.graph.overrides import replacements
from cudaep.graph.tensors import TensorReader, dtype_of

_CONSTANT_NUMBERS = {"value_float": FLOAT32, "value_floats": FLOAT32, "value_int": INT64, "value_ints": INT64}
_SUBGRAPHS = (onnx.AttributeProto.GRAPH, onnx.AttributeProto.GRAPHS)


def convert(proto: onnx.ModelProto, tensors: TensorReader, overrides: Mapping[str, Any]) -> Model:
    graph = proto.graph
    if not graph.output:
        raise ModelError("the model has no outputs, so there is nothing to run.")
    if not proto.opset_import:
        raise ModelError("the model imports no opset. If its file is truncated, download or export it again.")
    initializers = _initializers(graph)
    _refuse_repeats((value.name for value in graph.input), "inputs")
    inputs = tuple(_info(value) for value in graph.input if value.name not in initializers)
    outputs = tuple(_info(value) for value in graph.output)

    protos = _inlined(proto, initializers) if proto.functions else graph.node[:]
    links = [_links(node) for node in protos]
    needed = {info.name for info in outputs}
    order = needed_order(links, [*initializers, *(info.name for info in inputs)], [info.name for info in outputs])
    needed.update(*(links[index].reads for index in order))

    replaced = replacements(overrides, initializers, tensors)
    constants = {
        name: replaced.get(name) or tensors.read(tensor, name)
        for name, tensor in initializers.items()
        if name in needed
    }
    opsets = {
        _domain(opset.domain): opset.version for owner in (*proto.functions, proto) for opset in owner.opset_import
    }
    nodes = []
    for index in order:
        checkpoint()
        node = _node(protos[index], links[index], opsets, tensors)
        if node.op == "Constant" and not node.domain:
            constants[node.outputs[0]] = _constant(node, tensors)
        else:
            nodes.append(node)
    return Model(inputs, outputs, constants, tuple(nodes))


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _refuse_repeats(names: Iterable[str], kind: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise ModelError(f"{name!r} is defined twice among the model's {kind}.")


def _initializers(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto | onnx.SparseTensorProto]:
    named: list[tuple[str, onnx.TensorProto | onnx.SparseTensorProto]] = [
        *((tensor.name, tensor) for tensor in graph.initializer),
        *((tensor.values.name, tensor) for tensor in graph.sparse_initializer),
    ]
    _refuse_repeats((name for name, _ in named), "initializers")
    return dict(named)


def _info(value: onnx.ValueInfoProto) -> TensorInfo:
    tensor = value.type.tensor_type
    shape = tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else dim.dim_param or None
        for dim in tensor.shape.dim
    )
    return TensorInfo(value.name, dtype_of(tensor.elem_type), shape if tensor.HasField("shape") else None)


def _inlined(proto: onnx.ModelProto, initializers: Iterable[str]) -> Sequence[onnx.NodeProto]:
    # The inliner copies its model several times, and needs only the initializers' names, to avoid them.
    names = [onnx.TensorProto(name=name) for name in initializers]
    graph = onnx.GraphProto(
        node=proto.graph.node, input=proto.graph.input, output=proto.graph.output, initializer=names
    )
    bare = onnx.ModelProto(
        ir_version=proto.ir_version, opset_import=proto.opset_import, functions=proto.functions, graph=graph
    )
    try:
        return list(onnx.inliner.inline_local_functions(bare).graph.node)
    except (RuntimeError, ValueError, onnx.checker.ValidationError) as error:
        raise ModelError(f"the model's functions cannot be inlined: {error}") from error


def _links(node: onnx.NodeProto) -> Links:
    reads, defines = node.input[:], node.output[:]
    for attribute in node.attribute:
        if attribute.type in _SUBGRAPHS:
            for graph in (attribute.g, *attribute.graphs):
                reads += _captured(graph)
    return Links(node.name or next(filter(None, defines), node.op_type), reads, defines)


def _captured(graph: onnx.GraphProto) -> list[str]:
    """The values of enclosing graphs that a subgraph reads."""
    links = [_links(node) for node in graph.node]
    own = {*_initializers(graph), *(value.name for value in graph.input)}.union(*(node.defines for node in links))
    reads = [*(name for node in links for name in node.reads), *(value.name for value in graph.output)]
    return [name for name in reads if name not in own]


def _node(proto: onnx.NodeProto, links: Links, opsets: dict[str, int], tensors: TensorReader) -> Node:
    domain = _domain(proto.domain)
    if domain not in opsets:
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
            raise ModelError(f"node {links.name!r} ({proto.op_type}): the attribute {attribute.name!r} has no value.")
        attributes[attribute.name] = _plain(value, outputs[0] or links.name, tensors)
    return Node(links.name, proto.op_type, domain, opsets[domain], tuple(proto.input), outputs, attributes)


def _plain(value: Any, name: str, tensors: TensorReader) -> Any:
    if isinstance(value, list):
        return tuple(_plain(item, name, tensors) for item in value)
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return tensors.read(value, name) if isinstance(value, onnx.TensorProto) else value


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
