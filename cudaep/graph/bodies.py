"""The function bodies by which ONNX defines some operators through others."""

from collections.abc import Sequence
from dataclasses import replace

import onnx

from cudaep.dtypes import DType
from cudaep.errors import ModelError, UnsupportedError
from cudaep.graph.convert import Converter, opsets_of
from cudaep.graph.external import DataFiles
from cudaep.graph.inline import body_for, inlined
from cudaep.graph.model import Node, Stored, Subgraph
from cudaep.graph.tensors import TensorReader

TensorType = tuple[DType, Sequence[int | None]]


def schema_of(node: Node) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(node.op, node.opset, node.domain)
    except onnx.defs.SchemaError:
        return None


def has_definition(node: Node) -> bool:
    schema = schema_of(node)
    return schema is not None and bool(_versions(schema))


def _versions(schema: onnx.defs.OpSchema) -> list[int]:
    return [*schema.function_opset_versions, *schema.context_dependent_function_opset_versions]  # type: ignore[attr-defined, unused-ignore]


def node_proto(node: Node) -> onnx.NodeProto:
    """With inputs and outputs that are named by position."""
    schema = schema_of(node)
    inputs = [name and f"input{i}" for i, name in enumerate(node.inputs)]
    outputs = [name and f"output{i}" for i, name in enumerate(node.outputs)]
    proto = onnx.helper.make_node(node.op, inputs, outputs, domain=node.domain)
    for name, value in node.attributes.items():
        if isinstance(value, Stored):
            value = onnx.numpy_helper.from_array(value.read())
        elif isinstance(value, Subgraph):
            value = onnx.GraphProto.FromString(value.serialised)
        kind = int(schema.attributes[name].type) if schema and name in schema.attributes else None  # type: ignore[call-overload]
        try:
            proto.attribute.append(onnx.helper.make_attribute(name, value, attr_type=kind))  # type: ignore[arg-type, unused-ignore]
        except (TypeError, ValueError):
            raise ModelError(f"the attribute {name!r} has a type that ONNX does not allow for it") from None
    return proto


def check_against_schema(node: Node) -> None:
    """All that needs no types, for an operator that has a definition."""
    schema = schema_of(node)
    assert schema is not None
    if unknown := node.attributes.keys() - schema.attributes.keys():
        raise UnsupportedError(f"the attribute {min(unknown)!r} is not implemented")
    if missing := [name for name, kind in schema.attributes.items() if kind.required and name not in node.attributes]:
        raise ModelError(f"the attribute {missing[0]!r} is missing")
    if len(node.inputs) < schema.min_input or not all(node.inputs[: schema.min_input]):
        raise ModelError("a required input is missing")
    if len(node.inputs) > schema.max_input:
        raise ModelError(f"it has {len(node.inputs)} inputs, where at most {schema.max_input} are accepted")
    if any(node.outputs[schema.max_output :]):
        raise ModelError(f"it has {len(node.outputs)} outputs, where ONNX defines at most {schema.max_output}")


def defined(node: Node, types: Sequence[TensorType | None]) -> list[Node]:
    """The nodes by which ONNX defines the operator, for inputs of these types."""
    schema = schema_of(node)
    assert schema is not None
    proto = node_proto(node)
    function = _function(schema, node.opset, proto, types)
    body = body_for(function, proto, (kind.default_value for kind in schema.attributes.values()))
    opsets = {"": onnx.defs.onnx_opset_version(), node.domain: node.opset, **opsets_of(function)}
    graph = Converter(opsets, TensorReader(DataFiles(None, {}))).subgraph(body)
    outer = {inner: name for own in node.subgraphs for inner, name in own.captured.items()}
    if undefined := graph.captured.keys() ^ outer.keys():
        raise UnsupportedError(f"ONNX's definition of it does not resolve the name {min(undefined)!r}")
    graph = replace(graph, captured=outer)
    nodes = inlined(graph, node.inputs, list(filter(None, node.outputs)), node.scope)
    return [replace(inner, within=node.within or node) for inner in nodes]


def _type_proto(kind: TensorType | None) -> onnx.TypeProto:
    if kind is None:
        return onnx.TypeProto()
    if kind[0].hasobject:  # a sequence, whose elements' type no definition asks for
        return onnx.helper.make_sequence_type_proto(onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None))
    return onnx.helper.make_tensor_type_proto(onnx.helper.np_dtype_to_tensor_dtype(kind[0]), kind[1])


def _function(
    schema: onnx.defs.OpSchema, opset: int, node: onnx.NodeProto, types: Sequence[TensorType | None]
) -> onnx.FunctionProto:
    versions = _versions(schema)
    version = max((version for version in versions if version <= opset), default=min(versions))
    if version not in schema.context_dependent_function_opset_versions:  # type: ignore[attr-defined, unused-ignore]
        fixed: onnx.FunctionProto = onnx.FunctionProto.FromString(schema.get_function_with_opset_version(version))  # type: ignore[attr-defined, unused-ignore]
        return fixed
    protos = list(map(_type_proto, types))
    try:
        data = schema.get_context_dependent_function_with_opset_version(  # type: ignore[attr-defined, unused-ignore]
            version, node.SerializeToString(), [proto.SerializeToString() for proto in protos]
        )
    except (RuntimeError, ValueError, IndexError, onnx.shape_inference.InferenceError) as error:
        raise ModelError(f"ONNX does not define it for these inputs and attributes: {error}") from None
    function: onnx.FunctionProto = onnx.FunctionProto.FromString(data)
    if not function.output:  # a builder that gives up leaves the nodes that it had written
        raise UnsupportedError("ONNX does not define it for these inputs and attributes")
    return function
