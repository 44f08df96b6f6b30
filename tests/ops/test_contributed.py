"""ONNX Runtime's own operators, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest

import cudaep
from tests.models import draw, explained, model_for


def agree(body, inputs, outputs="y", **initializers):
    proto = model_for(body, inputs, outputs=outputs, **initializers)
    for output in proto.graph.output:
        output.type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    expected = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, inputs)
    for got, wanted in zip(cudaep.run(proto, inputs).values(), expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "outputs"),
    [
        ("y, , , z = com.microsoft.SkipLayerNormalization(x, skip, a, b, c)", "y, z"),
        ("y, , , z = com.microsoft.SkipSimplifiedLayerNormalization<epsilon=0.1>(x, skip, a, b)", "y, z"),
        ("y = SimplifiedLayerNormalization<axis=-1>(x, a)", "y"),
        ("y = com.microsoft.Gelu(x)", "y"),
        ("y = com.microsoft.BiasGelu(x, a)", "y"),
        ("y = com.microsoft.FastGelu(x, a)", "y"),
        ("y = com.microsoft.QuickGelu<alpha=1.5>(x)", "y"),
    ],
)
def test_norms_and_activations(body, outputs):
    vectors = {name: draw(24, seed=seed) for seed, name in enumerate("abc")}
    agree(body, {"x": draw(2, 3, 24), "skip": draw(1, 3, 24)}, outputs, **vectors)


@pytest.mark.parametrize("with_zeros", [False, True])
@pytest.mark.parametrize(("dtype", "bits"), [(np.uint8, 4), (np.uint8, 8), (ml_dtypes.int4, 4), (ml_dtypes.uint4, 4)])
def test_gather_block_quantized(dtype, bits, with_zeros):
    rng = np.random.default_rng(0)
    per = 8 // bits if dtype == np.uint8 else 1

    def codes(*shape):
        return rng.integers(0, 256, shape).astype(np.uint8).astype(dtype)

    constants = {"table": codes(150, 48 // per), "scales": draw(150, 3)}
    constants |= {"zeros": codes(150, -(-3 // per))} if with_zeros else {}
    operands = "table, at, scales, zeros" if with_zeros else "table, at, scales"
    body = f"y = com.microsoft.GatherBlockQuantized<bits={bits}, block_size=16>({operands})"
    agree(body, {"at": np.array([[0, 149, -1], [7, 8, -150]])}, **constants)


def test_gather_block_quantized_gives_zeros_out_of_range():
    at = {"at": np.array([2, 1, -3])}
    body = "y = com.microsoft.GatherBlockQuantized<bits=8, block_size=16>(table, at, scales)"
    proto = model_for(body, at, table=np.full((2, 16), 130, np.uint8), scales=np.array([[1], [3]], np.float32))
    assert cudaep.run(proto, at)["y"].tolist() == [[0] * 16, [6] * 16, [0] * 16]


def test_a_quantized_embedding_takes_one_kernel():
    body = "y = com.microsoft.GatherBlockQuantized<block_size=32>(table, at, scales)"
    _, steps = explained(body, {"at": np.array([[5]])}, table=np.ones((300, 64), np.uint8), scales=draw(300, 4))
    assert len(steps) == 1
