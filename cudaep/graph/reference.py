"""Running single nodes on `onnx.reference`."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from cudaep.errors import Error, InputError
from cudaep.graph.bodies import node_proto
from cudaep.graph.model import Node


def runner(node: Node) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the node's inputs to its outputs, with None for those that it leaves out."""
    proto = node_proto(node)
    inputs, outputs = list(filter(None, proto.input)), list(filter(None, proto.output))
    graph = onnx.GraphProto(
        node=[proto],
        input=[onnx.ValueInfoProto(name=name) for name in inputs],
        output=[onnx.ValueInfoProto(name=name) for name in outputs],
    )
    evaluator = ReferenceEvaluator(graph, opsets={"": onnx.defs.onnx_opset_version(), node.domain: node.opset})

    def run(given: Sequence[Any]) -> list[Any]:
        try:
            with np.errstate(all="ignore"):
                results = iter(evaluator.run(None, {k: v for k, v in zip(proto.input, given, strict=True) if k}))
        except Exception as error:  # it has no errors of its own
            raise InputError(f"{node} failed on onnx.reference: {error.__cause__ or error}") from error
        return [next(results) if name else None for name in proto.output]

    return run


def can_run(node: Node) -> bool:
    if node.subgraphs:
        return False
    try:
        runner(node)
    except (Error, RuntimeError, NotImplementedError, ValueError, TypeError, ImportError):
        return False
    return True
