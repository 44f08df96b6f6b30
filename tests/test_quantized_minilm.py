"""A published model as ONNX Runtime's optimizers and quantizers leave it, against its CPU provider."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime.quantization import quantize_dynamic
from onnxruntime.transformers.optimizer import optimize_model

import cudaep
from tests.test_real_models import fetch

MASK = np.array([[1, 1, 1, 1, 1], [1, 1, 1, 0, 0]])
TOKENS = {"input_ids": np.array([[101, 7592, 2088, 999, 102], [101, 2748, 102, 0, 0]]), "attention_mask": MASK}
TOKENS["token_type_ids"] = 0 * MASK


def reference(path, saved=None):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.x64quantprecision", "1")  # or processors without VNNI saturate
    if saved:
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
        options.optimized_model_filepath = str(saved)
    return onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])


def agrees(path, operators, limit):
    """Where one code rounds the other way, all that follows moves by a share of the quantization's own error."""
    assert operators <= {node.op_type for node in onnx.load(path).graph.node}
    with cudaep.Session(path) as session:
        tokens = {info.name: TOKENS[info.name].astype(info.dtype) for info in session.inputs}
        (got,), (want,) = session.run(tokens).values(), reference(path).run(None, tokens)
    assert np.linalg.norm(got - want) < limit * np.linalg.norm(want)


def test_as_published():
    agrees(fetch("onnx/model_quantized.onnx"), {"DynamicQuantizeLinear", "MatMulInteger"}, 5e-2)


@pytest.mark.real
def test_after_the_graph_optimizer(tmp_path):
    reference(fetch("onnx/model_quantized.onnx"), tmp_path / "model.onnx")
    agrees(tmp_path / "model.onnx", {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "FusedMatMul"}, 5e-2)


@pytest.mark.real
def test_after_the_transformer_optimizer_and_then_the_quantizer(tmp_path):
    fused, quantized = tmp_path / "fused.onnx", tmp_path / "quantized.onnx"
    optimize_model(fetch("onnx/model.onnx"), "bert", opt_level=0).save_model_to_file(str(fused))
    agrees(fused, {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"}, 1e-4)
    quantize_dynamic(fused, quantized, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    agrees(quantized, {"QEmbedLayerNormalization", "QAttention"}, 5e-2)
