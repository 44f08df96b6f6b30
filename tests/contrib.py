"""One com.microsoft node, run by cudaep and by ONNX Runtime's CPU provider."""

import numpy as np
import onnx
import pytest

import cudaep
from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, FLOATS

TOLERANCE = {FLOAT16: 6e-3, BFLOAT16: 5e-2, FLOAT32: 2e-5, FLOAT64: 2e-5}


def node_model(op, slots, given, outputs, constants=(), **attributes):
    """`slots` names the operator's inputs in order, and `given` has some. Those not in `constants` are the model's."""
    names = [slot if slot in given else "" for slot in slots.split()]
    while not names[-1]:
        names.pop()
    results = [f"y{i}" for i in range(outputs)]
    inputs = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), array.shape)
        for name, array in given.items()
        if name not in constants
    ]
    kind = onnx.helper.np_dtype_to_tensor_dtype(given[names[0]].dtype)
    graph = onnx.helper.make_graph(
        [onnx.helper.make_node(op, names, results, "node", domain="com.microsoft", **attributes)],
        "test",
        inputs,
        [onnx.helper.make_tensor_value_info(name, kind, None) for name in results],
        [onnx.numpy_helper.from_array(given[name], name) for name in constants if name in given],
    )
    opsets = [onnx.helper.make_opsetid("", 21), onnx.helper.make_opsetid("com.microsoft", 1)]
    return onnx.helper.make_model(graph, ir_version=10, opset_imports=opsets)


def typed(given, dtype):
    return {name: array.astype(dtype) if array.dtype in FLOATS else array for name, array in given.items()}


def ours(op, slots, given, outputs, constants=(), **attributes):
    with cudaep.Session(node_model(op, slots, given, outputs, constants, **attributes)) as session:
        return list(session.run({name: given[name] for name in given if name not in constants}).values())


def theirs(op, slots, given, outputs, **attributes):
    """In float32, whatever type the inputs have."""
    runtime, given = pytest.importorskip("onnxruntime"), typed(given, FLOAT32)
    model = node_model(op, slots, given, outputs, **attributes).SerializeToString()
    return runtime.InferenceSession(model, providers=["CPUExecutionProvider"]).run(None, given)


def assert_close(got, want):
    assert got.shape == want.shape
    tolerance = TOLERANCE[got.dtype]
    np.testing.assert_allclose(got.astype(float), want.astype(float), tolerance, tolerance, equal_nan=False)
