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


def agrees(path, operators):
    """One code that rounds the other way grows to a tenth of the answer. So all that either engine quantizes is an
    output, and we quantize ONNX Runtime's numbers in place of our own."""
    proto = onnx.load(path)
    graph, kind = proto.graph, onnx.TensorProto.FLOAT
    assert operators <= {node.op_type for node in graph.node}
    quantizers = [node for node in graph.node if node.op_type.startswith("DynamicQuantize")]
    graph.output.extend(onnx.helper.make_tensor_value_info(node.input[0], kind, None) for node in quantizers)
    theirs = reference(proto.SerializeToString())
    given = {x.name: TOKENS[x.name].astype(x.type[7:-1]) for x in theirs.get_inputs()}
    expected = dict(zip((y.name for y in graph.output), theirs.run(None, given), strict=True))
    for node in quantizers:
        node.input[0], numbers = f"their {node.input[0]}", expected[node.input[0]]
        graph.input.append(onnx.helper.make_tensor_value_info(node.input[0], kind, numbers.shape))
        given[node.input[0]] = numbers
    for name, got in cudaep.run(proto, given).items():
        assert np.linalg.norm(got - expected[name]) < 1e-5 * np.linalg.norm(expected[name]), name


def test_as_published():
    agrees(fetch("onnx/model_quantized.onnx"), {"DynamicQuantizeLinear", "MatMulInteger"})


@pytest.mark.real
def test_after_the_graph_optimizer(tmp_path):
    reference(fetch("onnx/model_quantized.onnx"), tmp_path / "model.onnx")
    agrees(tmp_path / "model.onnx", {"DynamicQuantizeMatMul", "MatMulIntegerToFloat", "FusedMatMul"})


@pytest.mark.real
def test_after_the_transformer_optimizer_and_then_the_quantizer(tmp_path):
    fused, quantized = tmp_path / "fused.onnx", tmp_path / "quantized.onnx"
    optimize_model(fetch("onnx/model.onnx"), "bert", opt_level=0).save_model_to_file(str(fused))
    agrees(fused, {"EmbedLayerNormalization", "Attention", "SkipLayerNormalization", "BiasGelu"})
    quantize_dynamic(fused, quantized, extra_options={"DefaultTensorType": onnx.TensorProto.FLOAT})
    agrees(quantized, {"QEmbedLayerNormalization", "QAttention"})
