"""The operators that ONNX Runtime's optimizers emit: against its CPU provider, or the nodes that they stand for."""

import math

import numpy as np
import onnxruntime
import pytest

import cudaep
from tests.models import codes, draw, model_for


def outcomes(body, inputs, outputs="y", plain=None, **constants):
    """Ours, and ONNX Runtime's for the same nodes, or for the `plain` ones."""
    ours = cudaep.run(model_for(f"{outputs} = com.microsoft.{body}", inputs, 21, outputs, **constants), inputs)
    theirs = model_for(plain or f"{outputs} = com.microsoft.{body}", inputs, 21, outputs, **constants)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.x64quantprecision", "1")  # or processors without VNNI saturate
    session = onnxruntime.InferenceSession(theirs.SerializeToString(), options, ["CPUExecutionProvider"])
    return zip(ours.values(), session.run(None, inputs), strict=True)


def agree(*arguments, **more):
    for got, want in outcomes(*arguments, **more):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        np.testing.assert_allclose(got, want, rtol=2e-5, atol=1 if got.itemsize == 1 else 2e-5)
        assert got.itemsize > 1 or np.mean(got != want) < 0.05  # a tie may round the other way


@pytest.mark.parametrize(
    ("body", "a", "b"),
    [
        ("FusedMatMul<alpha=0.5, transB=1>(a, b)", (2, 3, 4, 8), (3, 5, 8)),
        ("FusedMatMul<transA=1, transBatchA=1, transBatchB=1>(a, b)", (8, 2, 3, 4), (8, 2, 3, 5)),
        ("TransposeMatMul<alpha=2.0, transA=1>(a, b)", (8,), (8, 5)),
        ('FusedGemm<activation="LeakyRelu", activation_alpha=0.3, transB=1, beta=2.0>(a, b, c)', (3, 8), (4, 8)),
        ('FusedGemm<activation="Relu">(a, b)', (3, 8), (8, 4)),
        (
            'FusedConv<activation="Clip", activation_params=[0.0, 6.0], pads=[1, 1, 0, 0]>(a, b, c)',
            (2, 8, 5, 5),
            (4, 8, 2, 2),
        ),
        ('FusedConv<activation="HardSigmoid", activation_params=[0.1, 0.4]>(a, b, c, a)', (1, 4, 5, 5), (4, 4, 1, 1)),
        ("SwiGLU<limit=1.0, activation_beta=1.0>(a)", (2, 16), ()),
        ("GatedRMSNorm(a, c, b)", (2, 3, 8), (2, 3, 8)),
    ],
)
def test_products_and_gates(body, a, b):
    plain = None
    if body.startswith("SwiGLU"):
        plain = """g, u = Split<axis=1, num_outputs=2>(a) one = Constant<value_float=1.0>() low = Neg(one)
            h = Min(g, one) l = Clip(u, low, one) s = Sigmoid(h) m = Mul(h, s) p = Add(l, one) y = Mul(m, p)"""
    agree(body, {"a": draw(*a), "b": draw(*b, seed=1)}, plain=plain, c=draw(4))


NHWC, NCHW = "Transpose<perm=[0, 2, 3, 1]>", "Transpose<perm=[0, 3, 1, 2]>"
GROUPS = "GroupNormalization<num_groups=4>"


@pytest.mark.parametrize(
    ("body", "plain"),
    [
        (
            "NhwcConv<pads=[1, 1, 1, 1]>(x, w, a)",
            f"t = {NCHW}(x) u = {NCHW}(w) c = Conv<pads=[1, 1, 1, 1]>(t, u, a) y = {NHWC}(c)",
        ),
        (
            'NhwcFusedConv<activation="Relu">(x, point, a, x)',
            f"t = {NCHW}(x) c = Conv(t, point, a) n = {NHWC}(c) s = Add(n, x) y = Relu(s)",
        ),
        (
            "GroupNorm<groups=4, activation=1>(x, a, b)",
            f"t = {NCHW}(x) g = {GROUPS}(t, a, b) s = Sigmoid(g) m = Mul(g, s) y = {NHWC}(m)",
        ),
        ("GroupNorm<groups=4, activation=0, channels_last=0>(w, a3, b3)", None),
        (
            "SkipGroupNorm<groups=4, activation=0>(x, a, b, skip, b)",
            f"k = Unsqueeze(skip, axes) s = Sum(x, k, b) t = {NCHW}(s) g = {GROUPS}(t, a, b) y = {NHWC}(g)",
        ),
        ("BiasAdd(x, a, x)", "y = Sum(x, a, x)"),
        ("BiasDropout(x, a, x)", "y = Sum(x, a, x)"),
        ("BiasSplitGelu(x, a)", "s = Add(x, a) l, r = Split<axis=3, num_outputs=2>(s) g = Gelu(r) y = Mul(l, g)"),
        ("GemmFastGelu(x, square, a)", 'm = MatMul(x, square) s = Add(m, a) y = Gelu<approximate="tanh">(s)'),
        (
            "BiasSoftmax<axis=3, is_inner_broadcast=1>(x, skip)",
            "k = Unsqueeze(skip, axes) s = Add(x, k) y = Softmax(s)",
        ),
        ("BiasSoftmax<axis=3, is_inner_broadcast=0>(x, rows)", "s = Add(x, rows) y = Softmax(s)"),
    ],
)
def test_operators_that_only_its_gpu_provider_has(body, plain):
    constants = {"a": draw(8), "b": draw(8, seed=1), "w": draw(8, 4, 3, 8) / 4, "point": draw(8, 8, 1, 1)}
    constants |= {
        "a3": draw(4),
        "b3": draw(4, seed=1),
        "axes": np.array([1, 2]),
        "square": draw(8, 8),
        "rows": draw(5, 8),
    }
    agree(body, {"x": draw(2, 3, 5, 8), "skip": draw(2, 8)}, plain=plain or f"y = {GROUPS}(w, a3, b3)", **constants)


IDS = {"ids": np.array([[3, 0, 49, 7], [1, 1, 2, 5]], np.int32), "kinds": np.array([[0, 0, 1, 1]] * 2, np.int32)}
IDS["mask"] = np.array([[1, 1, 1, 1], [1, 1, 0, 0]], np.int32)
TABLES = {"words": (50, 16), "places": (8, 16), "segments": (2, 16), "gain": (16,), "shift": (16,)}


@pytest.mark.parametrize(
    "operands",
    ["ids, kinds, words, places, segments, gain, shift, mask", "ids, , words, places, , gain, shift, , kinds"],
)
def test_embed_layer_normalization(operands):
    tables = {name: draw(*shape, seed=len(name)) for name, shape in TABLES.items()}
    agree(f"EmbedLayerNormalization({operands})", IDS, "y, lengths, total", **tables)


def test_more_tokens_than_positions_are_refused():
    tables = {name: draw(*shape) for name, shape in (TABLES | {"places": (3, 16)}).items()}
    proto = model_for("y = com.microsoft.EmbedLayerNormalization(ids, , words, places, , gain, shift)", IDS, **tables)
    with pytest.raises(cudaep.Error, match="4 tokens are more than its 3 positions"):
        cudaep.run(proto, IDS)


def test_quantized_embed_layer_normalization():
    tables = {name: codes(np.uint8, *shape, seed=len(name)) for name, shape in TABLES.items()}
    operands = "ids, kinds, words, places, segments, gain, shift, mask, s, t, s, t, s, z, z, z, z, z"
    numbers = {"s": np.float32(0.01), "t": np.float32(0.02), "z": np.uint8(120)}
    agree(f"QEmbedLayerNormalization({operands})", IDS, "y, lengths", **tables, **numbers)


@pytest.mark.parametrize("both_ways", [0, 1])
def test_relative_position_bias_is_that_of_t5(both_ways):
    def bucket(ahead):
        count = 16 if both_ways else 32
        distance, exact = abs(ahead) if both_ways else max(-ahead, 0), count // 2
        if distance >= exact:
            distance = min(exact + int(math.log(distance / exact) / math.log(50 / exact) * exact), count - 1)
        return distance + count * (both_ways and ahead > 0)

    table, length = draw(32, 2), {"n": np.array(70)}
    body = f"y = com.microsoft.RelativePositionBias<max_distance=50, is_bidirectional={both_ways}>(table, n, n)"
    want = table.reshape(2, 32)[:, [[bucket(key - query) for key in range(70)] for query in range(70)]]
    np.testing.assert_array_equal(cudaep.run(model_for(body, length, table=table), length)["y"], want[None])


def test_gated_relative_position_bias():
    given = {
        "q": draw(2, 5, 24),
        "qb": draw(24),
        "r": draw(1, 3, 5, 5),
        "w": draw(8, 4),
        "b": draw(4),
        "a": draw(1, 3, 1, 1),
    }
    proto = model_for("y = com.microsoft.GatedRelativePositionBias<num_heads=3>(q, qb, r, w, b, a)", given)
    projected = (given["q"] + given["qb"]).reshape(2, 5, 3, 8).swapaxes(1, 2) @ given["w"] + given["b"]
    update, reset = np.split(1 / (1 + np.exp(-projected.reshape(2, 3, 5, 2, 2).sum(-1))), 2, -1)
    want = (update * (reset * given["a"] - 1) + 2) * given["r"]
    np.testing.assert_allclose(cudaep.run(proto, given)["y"], want, rtol=1e-5, atol=1e-5)


def test_gemma_rotary_embedding():
    given = {"e": draw(2, 3, 8)} | {name: draw(2, 4, 3, 8, seed=i) for i, name in enumerate("abcd")}
    plain = """u = Unsqueeze(e, one) s = Sin(u) o = Cos(u) ao = Mul(a, o) bs = Mul(b, s) y = Add(ao, bs)
        co = Mul(c, o) ds = Mul(d, s) z = Add(co, ds)"""
    agree("GemmaRotaryEmbedding(e, a, b, c, d)", given, "y, z", plain, one=np.array([1]))


@pytest.mark.parametrize(
    ("body", "dtype"),
    [
        ("QLinearAdd(x, s, z, row, t, z, u, z)", np.uint8),
        ("QLinearMul(x, s, z, x, t, z, u)", np.int8),
        ("QLinearSigmoid(x, s, z, fine, z)", np.uint8),
        ("QLinearLeakyRelu<alpha=0.2>(x, s, , t, z)", np.int8),
        ("QLinearSoftmax<opset=13>(x, s, z, fine, z)", np.uint8),
        ("QLinearSoftmax<opset=11, axis=2>(x, s, z, fine, z)", np.int8),
        ("QLinearAveragePool<kernel_shape=[3, 3], pads=[1, 1, 1, 1], channels_last=1>(x, s, z, t, z)", np.uint8),
        ("QLinearGlobalAveragePool(x, s, z, t, z)", np.int8),
        ("QLinearConcat<axis=-1>(t, z, x, s, z, x, t, z)", np.uint8),
        ("QLinearWhere(choice, x, s, z, row, t, z, u, z)", np.uint8),
        ("NhwcMaxPool<kernel_shape=[2, 2], strides=[2, 2]>(x)", np.int8),
        ("QLinearConv<channels_last=1>(x, fine, z, w, scales, zero, u, z, sums)", np.uint8),
        ("QGemm<alpha=0.5, transB=1>(a, fine, z, b, scales, zeros, sums, u, z)", np.uint8),
        ("QGemm<transA=1>(a, fine, z, b, t, zero)", np.uint8),
        ("MatMulIntegerToFloat(x, b, s, scales, z, zeros, scales)", np.uint8),
        ("DynamicQuantizeMatMul(real, b, scales, zeros, scales)", np.uint8),
        ("QAttention<num_heads=2>(tokens, qkv, bias, fine, fine, lengths, z, zero)", np.uint8),
        ("QuantizeLinear(real, s, z)", np.int16),
        ("DequantizeLinear<axis=3>(x, scales)", np.int8),
        ("MatMulInteger16(a, a)", np.int16),
    ],
)
def test_operators_on_codes(body, dtype):
    given = {
        "x": codes(dtype, 2, 4, 6, 8),
        "a": codes(dtype, 8, 8),
        "tokens": codes(dtype, 2, 5, 8),
        "real": draw(3, 8),
    }
    constants = {
        name: np.float32(scale) for name, scale in {"s": 0.031, "t": 0.0473, "u": 0.11, "fine": 1 / 256}.items()
    }
    constants |= {"z": dtype(100), "zero": np.int8(0), "zeros": codes(np.int8, 8) // 16, "row": codes(dtype, 8)}
    constants |= {"w": codes(np.int8, 8, 8, 3, 3), "b": codes(np.int8, 8, 8, seed=1), "qkv": codes(np.int8, 8, 48)}
    constants |= {
        "scales": abs(draw(8)) / 50,
        "sums": codes(np.int32, 8) * 50,
        "bias": draw(48),
        "choice": draw(6, 1) > 0,
    }
    agree(body, given, lengths=np.array([5, 2], np.int32), **constants)


@pytest.mark.parametrize(
    ("body", "want"),
    [
        ("MulInteger(x, z, x)", [[-1, 0], [3, 39_600]]),
        ("ReduceSumInteger<axes=[1], keepdims=0>(x)", [3, 203]),
        ("QLinearReduceMean<axes=[0], keepdims=1>(x, s, z, s)", [[0, 99]]),
    ],
)
def test_operators_that_it_specifies_but_cannot_run(body, want):
    x = {"x": np.array([[1, 2], [3, 200]], np.uint8)}
    proto = model_for(f"y = com.microsoft.{body}", x, z=np.uint8(2), s=np.float32(0.5))
    assert cudaep.run(proto, x)["y"].tolist() == want


@pytest.mark.parametrize("each", [(2,), (2, 32)])
def test_a_quantized_lstm(each):
    """It also quantizes the input and the state, and we do not."""
    constants = {"w": codes(np.int8, 2, 12, 32), "r": codes(np.int8, 2, 8, 32), "b": draw(2, 64)}
    constants |= {"s": np.tanh(draw(*each)) ** 2 / 300, "z": np.zeros(each, np.int8), "z2": np.zeros(each, np.int8)}
    body = 'DynamicQuantizeLSTM<hidden_size=8, direction="bidirectional">(x, w, r, b, , , , , s, z, s, z2)'
    for got, want in outcomes(body, {"x": draw(5, 3, 12)}, "y, h, c", **constants):
        np.testing.assert_allclose(got, want, atol=0.03)


@pytest.mark.parametrize(
    "body", ["GatherND(x, at)", "GridSample(x, x)", "Trilu<upper=0>(x)", "Range(one, nine)", "ExpandDims(x, one)"]
)
def test_forerunners_of_onnx_operators(body):
    agree(body, {"x": draw(2, 3, 4, 2)}, at=np.array([[1, 2]]), one=np.int32(1), nine=np.int32(9))
