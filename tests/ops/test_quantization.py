"""Between real numbers and codes."""

import ml_dtypes
import numpy as np
import onnx
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import cudaep
from cudaep.ops.gguf import FORMATS
from tests.models import compute, draw, explained, model_for


def codes(dtype, *shape):
    limits = ml_dtypes.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max + 1, shape).astype(dtype)


@pytest.mark.parametrize("scale", [0.1, 0.0235, 1 / 3, 1.9999999, 3e-30])
def test_rounding_is_that_of_a_true_division(scale):
    """Each half-way point, and the numbers on either side of it."""
    scale = np.float32(scale)
    ties = (np.arange(-33_000, 33_000, dtype=np.float32) + 0.5) * scale
    x = np.concatenate(
        [np.nextafter(ties, -np.inf), ties, np.nextafter(ties, np.inf), np.float32([np.inf, -np.inf, 3e38])]
    )
    with np.errstate(over="ignore"):
        want = np.clip(np.rint(x / scale) + 3, -32768, 32767)
    np.testing.assert_array_equal(compute("y = QuantizeLinear(x, s, z)", {"x": x}, s=scale, z=np.int16(3)), want)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, ml_dtypes.int4, ml_dtypes.uint2])
@pytest.mark.parametrize(
    ("attributes", "each"),
    [("", ()), ("<axis=-1>", (70,)), ("<axis=0, block_size=16>", (4, 70)), ("<block_size=32>", (64, 3))],
)
def test_every_granularity(dtype, attributes, each):
    constants = {"s": abs(draw(*each)) / 8 + 0.01, "z": np.asarray(codes(dtype, *each)), "w": codes(dtype, 64, 70)}
    body = f"""q = QuantizeLinear{attributes}(x, s, z) r = DequantizeLinear{attributes}(q, s, z)
        v = DequantizeLinear{attributes}(w, s, z) y = Concat<axis=0>(r, v)"""
    x = {"x": draw(64, 70)}
    proto = model_for(body, x, 25, **constants)
    np.testing.assert_array_equal(cudaep.run(proto, x)["y"], ReferenceEvaluator(proto).run(None, x)[0])


@pytest.mark.parametrize(
    "x", [draw(3, 1001), abs(draw(7)), -abs(draw(2, 3, 4, 5)), draw(), draw(1100, 1100)],
    ids=lambda x: str(x.shape),
)  # fmt: skip
def test_dynamic_quantization(x):
    proto = model_for("y, s, z = DynamicQuantizeLinear(x)", {"x": x}, outputs="y, s, z")
    for got, want in zip(
        cudaep.run(proto, {"x": x}).values(), ReferenceEvaluator(proto).run(None, {"x": x}), strict=True
    ):
        np.testing.assert_array_equal(got, want, strict=True)


def test_an_empty_range_has_the_scale_1():
    x = {"x": np.zeros(5, np.float32)}
    found = cudaep.run(model_for("y, s, z = DynamicQuantizeLinear(x)", x, outputs="y, s, z"), x)
    assert [array.tolist() for array in found.values()] == [[0] * 5, 1, 0]


def test_a_nan_reaches_the_dynamic_scale():
    assert np.isnan(compute("q, y, z = DynamicQuantizeLinear(x)", {"x": np.float32([1, np.nan, 2])}))


def test_a_lookup_reads_the_codes_of_a_dequantized_table():
    table, scales, at = codes(np.int8, 500, 32), draw(500), np.array([[499, 0, -2]])
    got, steps = explained(
        "t = DequantizeLinear<axis=0>(table, s) y = Gather(t, at)", {"at": at}, table=table, s=scales
    )
    np.testing.assert_array_equal(got, (table * scales[:, None])[at])
    assert len(steps) == 1


@pytest.mark.parametrize(("axis", "on_codes"), [(1, True), (0, False)])
def test_a_product_runs_on_codes_unless_scales_change_along_its_depth(axis, on_codes):
    x, w, scales = {"x": codes(np.uint8, 2, 3, 80)}, codes(np.int8, 80, 80), draw(80)
    body = f"a = DequantizeLinear(x, s, z) b = DequantizeLinear<axis={axis}>(w, scales) y = MatMul(a, b)"
    got, steps = explained(body, x, w=w, scales=scales, s=np.float32(0.5), z=np.uint8(100))
    want = (x["x"] - 100.0) / 2 @ (w * np.expand_dims(scales, 1 - axis).astype(float))
    np.testing.assert_allclose(got, want, rtol=1e-5, atol=0.05)
    assert (len(steps) == 1 and "integer product" in steps[0]) == on_codes


def test_dequantized_weights_stay_codes_in_memory():
    x, w = {"x": draw(1, 512)}, codes(ml_dtypes.int4, 512, 512)
    body = "b = DequantizeLinear<axis=0, block_size=128>(w, s) y = MatMul(x, b)"
    with cudaep.Session(model_for(body, x, w=w, s=np.full((4, 512), 0.5, np.float32))) as session:
        np.testing.assert_allclose(session.run(x)["y"], x["x"] @ w.astype(float) / 2, atol=1e-3)
        assert session.metrics().resident_bytes < 1.1 * w.size / 2


@pytest.mark.parametrize("name", FORMATS)
def test_gguf_formats(name):
    if not onnx.defs.has("DequantizePacked"):
        pytest.skip("this onnx has no reference for it")
    elements, nbytes, _ = FORMATS[name]
    x = {"x": codes(np.uint8, 6 * nbytes)}
    proto = model_for(
        f'y = DequantizePacked<format="gguf:{name}", shape=[3, {2 * elements}], output_dtype=1>(x)', x, 29
    )
    with np.errstate(all="ignore"):
        np.testing.assert_allclose(cudaep.run(proto, x)["y"], ReferenceEvaluator(proto).run(None, x)[0], rtol=1e-6)


@pytest.mark.parametrize(("kind", "depth"), [(0, 64), (1, 35)])
def test_bitsandbytes_weights(kind, depth):
    x, size = {"x": draw(3, depth)}, 129 * depth
    body = f"y = com.microsoft.MatMulBnb4<K={depth}, N=129, block_size=32, quant_type={kind}>(x, w, s)"
    proto = model_for(body, x, w=codes(np.uint8, -(-size // 2)), s=draw(-(-size // 32)))
    (want,) = onnxruntime.InferenceSession(proto.SerializeToString()).run(None, x)
    np.testing.assert_allclose(cudaep.run(proto, x)["y"], want, atol=1e-5)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = QuantizeLinear(x, three)", r"scale of shape \[3\] does not fit axis 1"),
        ("y = QuantizeLinear<block_size=2>(x, x)", "in blocks of 2"),
        ("y = QuantizeLinear<output_dtype=3>(x, one, z)", "their zero point is uint8"),
        ("y = DequantizeLinear(x, one)", "it gets float32"),
        ('y = DequantizePacked<format="gguf:iq2_s", shape=[256], output_dtype=1>(z)', "gguf:iq2_s"),
    ],
)
def test_misfits_are_refused(body, message):
    with pytest.raises(cudaep.Error, match=message):
        compute(body, {"x": draw(2, 4)}, 29, three=draw(3), one=np.float32(1), z=np.uint8(0))
