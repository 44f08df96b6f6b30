"""Small models that ask for too much. `python -m` it to open each under a cap on memory and time."""

import json
import resource
import time

import numpy as np
import onnx
from onnx import helper

import cudaep
from cudaep.graph.wire import _field
from tests.models import model

MOST_BYTES, MOST_SECONDS = 2 << 30, 60


def chain(count, node, first="float[N, 4] x0", **constants):
    nodes = " ".join(node.format(x=f"x{i}", y=f"x{i + 1}") for i in range(count))
    return model(f"({first}) => (x{count}) {{ {nodes} }}", **constants)


def empty_nodes(count):
    """Two bytes each."""
    return chain(1, "{y} = Neg({x})").SerializeToString() + _field(7, _field(1, b"") * count)


def branches(depth):
    proto = model("(float[N] x, bool c) => (y) { y = Neg(x) }")
    graph = proto.graph
    for level in range(depth):
        (node,) = graph.node
        node.op_type, node.input[0] = "If", "c"
        for name in "else_branch", "then_branch":
            graph = node.attribute.add(name=name, type=onnx.AttributeProto.GRAPH).g
            graph.node.append(helper.make_node("Neg", ["x"], [f"{name}{level}"]))
            graph.output.add(name=f"{name}{level}")
    return proto


def calls(depth, each):
    """Every function calls the next `each` times."""
    proto = model("(float[N] x) => (y) { y = own.F0(x) }")
    proto.opset_import.add(domain="own", version=1)
    for level in range(depth):
        op, domain = (f"F{level + 1}", "own") if level < depth - 1 else ("Neg", "")
        nodes = [helper.make_node(op, [f"v{i}"], [f"v{i + 1}"], domain=domain) for i in range(each)]
        proto.functions.append(
            helper.make_function("own", f"F{level}", ["v0"], [f"v{each}"], nodes, proto.opset_import)
        )
    return proto


def sparse(elements):
    proto = model("(float[1] x) => (y) { y = Add(x, s) }")
    values, indices = (onnx.numpy_helper.from_array(np.zeros(1, kind), "s") for kind in (np.float32, np.int64))
    proto.graph.sparse_initializer.append(helper.make_sparse_tensor(values, indices, [elements]))
    return proto


_SQUARING = "s{y} = Size({x}) p{y} = Mul(s{y}, s{y}) v{y} = Reshape(p{y}, one) {y} = ConstantOfShape(v{y})"
_EINSUM = f'{{y}} = Einsum<equation="{",".join(["ab"] * 5000)}">({", ".join(["{x}"] * 5000)})'

# By what the refusal says.
MODELS = {
    "has over 1,000,000 nodes": lambda: empty_nodes(20_000_000),
    "functions inlined": lambda: calls(40, 2),
    "calls nest over 64 deep": lambda: calls(2000, 1),
    "subgraphs and function calls nest over 64": lambda: branches(500),
    "33 axes, where up to 32": lambda: chain(70, "{y} = Unsqueeze({x}, axis)", axis=[0]),
    "a product of sizes has over": lambda: chain(40, _SQUARING, one=[1]),
    "over 256 MiB of small constants": lambda: chain(20_000, "{y} = Neg({x})", "float u", x0=np.arange(4096)),
    "sparse tensors take over 2 GiB": lambda: sparse(1 << 40),
    "no device has room": lambda: chain(1, "{y} = Expand({x}, huge)", "float[1] x0", huge=[1 << 28, 1 << 28]),
    "5000 inputs, where up to 256": lambda: chain(1, _EINSUM),
    "100000000 tensors": lambda: chain(1, "s = SplitToSequence({x}) {y} = SequenceLength(s)", "float[100000000] x0"),
}

if __name__ == "__main__":
    resource.setrlimit(resource.RLIMIT_DATA, (MOST_BYTES, MOST_BYTES))
    resource.setrlimit(resource.RLIMIT_CPU, (MOST_SECONDS, MOST_SECONDS))
    for name, make in MODELS.items():
        graph, began = make(), time.process_time()
        try:
            cudaep.Session(graph, device="emulator")
        except cudaep.Error as error:
            print(json.dumps([name, round(time.process_time() - began, 2), str(error)]), flush=True)
