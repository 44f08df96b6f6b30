"""Small ONNX models for tests, written in ONNX's textual syntax."""

import re

import numpy as np
import onnx
import onnx.parser

import cudaep


def model(text, opset=21, **initializers):
    """A model from its graph, e.g. `model("(float[N, 4] x) => (float[N, 4] y) { y = Add(x, b) }", b=array)`.

    An output may be a bare name, as in `=> (y)`, since the engine infers its type.
    """
    contributed = ', "com.microsoft" : 1' if "com.microsoft." in text else ""
    proto = onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["" : {opset}{contributed}]> test {text}')
    proto.graph.initializer.extend(onnx.numpy_helper.from_array(np.asarray(v), k) for k, v in initializers.items())
    return proto


def declare(name, array, shape=None):
    """The declaration of an input like `array`, e.g. `float[2,3] x`. `shape` may name its dimensions."""
    kind = onnx.TensorProto.DataType.Name(onnx.helper.np_dtype_to_tensor_dtype(array.dtype)).lower()
    dims = ",".join(map(str, array.shape if shape is None else shape))
    return f"{kind}[{dims}] {name}" if dims else f"{kind} {name}"


def model_for(body, inputs, opset=21, outputs="y", **initializers):
    """A model of the nodes in `body`, whose inputs have the dtypes and fixed shapes of the arrays in `inputs`."""
    declared = ", ".join(declare(name, array) for name, array in inputs.items())
    return model(f"({declared}) => ({outputs}) {{ {body} }}", opset, **initializers)


def compute(body, inputs, opset=21, **initializers):
    """The value `y` that the nodes in `body` give on the default device."""
    with cudaep.Session(model_for(body, inputs, opset, **initializers)) as session:
        return session.run(inputs)["y"]


def draw(*shape, dtype=np.float32, seed=0):
    """Normally distributed values, the same for the same shape and seed."""
    return np.asarray(np.random.default_rng([seed, *shape]).standard_normal(shape)).astype(dtype)


def codes(dtype, *shape, seed=0):
    """As `draw`, for 8-bit integers over their whole range."""
    return np.asarray(np.random.default_rng([seed, *shape]).integers(0, 256, shape)).astype(dtype)


def explained(body, inputs, opset=21, **initializers):
    """As `compute`, and also the steps that `explain()` lists for those inputs."""
    with cudaep.Session(model_for(body, inputs, opset, **initializers)) as session:
        result = session.run(inputs)["y"]
        steps = re.findall(r"^ +\d+  (.*)$", session.explain(), re.MULTILINE)
    return result, [step for step in steps if not step.endswith("(for other sizes)")]
