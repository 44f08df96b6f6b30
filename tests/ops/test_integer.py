"""Integer products are exact, for every type, zero point and tile."""

from contextlib import closing

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import cudaep
from cudaep.device import open_device
from cudaep.graph.read import open_model
from cudaep.kernels import integer_product
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner
from tests.models import codes, compute, draw, explained, model, model_for

U8, I8 = np.uint8, np.int8
TILES = {name: getattr(integer_product, name) for name in ("SMALL", "MEDIUM", "NARROW", "SLIM", "LARGE", "HOPPER")}


def centred(x, zero):
    return x.astype(np.int64) - zero


@pytest.fixture(params=TILES)
def tile(request, monkeypatch, device):
    """Small tensors would only ever meet the smallest."""
    if request.param == "HOPPER" and open_device(device).traits.arch != 90:
        pytest.skip("wgmma is in sm_90 alone")
    monkeypatch.setattr(integer_product, "_tiles", lambda *_: [TILES[request.param]])


@pytest.mark.parametrize(("left", "right"), [(U8, U8), (U8, I8), (I8, U8), (I8, I8)])
def test_every_pair_of_types(left, right):
    a, b, za, zb = codes(left, 5, 160), codes(right, 160, 40), codes(left, seed=1), codes(right, 40)
    got = compute("y = MatMulInteger(a, b, za, zb)", {"a": a, "za": za}, b=b, zb=zb)
    np.testing.assert_array_equal(got, centred(a, za) @ centred(b, zb))


@pytest.mark.parametrize(
    ("left", "right", "left_zero", "right_zero"),
    [
        ((3, 7, 21), (21, 13), (), ()),
        ((37, 1200), (1200, 24), (37,), (24,)),
        ((2, 3, 33, 20), (3, 20, 35), (2, 3, 33, 1), (3, 1, 35)),
        ((24,), (2, 24, 5), (), (2, 1, 5)),
        ((4, 8), (8,), (4,), ()),
    ],
)
def test_shapes_and_zero_points(left, right, left_zero, right_zero):
    given = {"a": codes(U8, *left), "b": codes(I8, *right), "za": codes(U8, *left_zero), "zb": codes(I8, *right_zero)}
    za = given["za"][:, None] if len(left_zero) == 1 else given["za"]
    want = centred(given["a"], za) @ centred(given["b"], given["zb"])
    np.testing.assert_array_equal(compute("y = MatMulInteger(a, b, za, zb)", given), want)


def test_one_plan_serves_every_size():
    with cudaep.Session(
        model("(uint8[M, K] a, int8[K, N] b) => (y) { y = MatMulInteger(a, b, z) }", z=U8(9))
    ) as session:
        for m, k, n in (3, 16, 8), (1, 1, 1), (40, 131, 33), (2, 0, 2):
            a, b = codes(U8, m, k), codes(I8, k, n)
            np.testing.assert_array_equal(session.run({"a": a, "b": b})["y"], centred(a, 9) @ b)


def test_sums_past_the_precision_of_float32():
    a, b = np.full((1, 1025), 255, U8), np.full((1025, 1), 255, U8)
    assert compute("y = MatMulInteger(a, b)", {"a": a}, b=b).item() == 255 * 255 * 1025


def convolution_agrees(x_shape, w_shape, attributes):
    x, constants = {"x": codes(I8, *x_shape)}, {"w": codes(U8, *w_shape), "zx": I8(-7), "zw": codes(U8, w_shape[0])}
    got = compute(f"y = ConvInteger{attributes}(x, w, zx, zw)", x, **constants)
    w = centred(constants["w"].T, constants["zw"]).T.astype(float)
    real = {"x": centred(x["x"], -7).astype(float)}
    (want,) = ReferenceEvaluator(model_for(f"y = Conv{attributes}(x, w)", real, w=w)).run(None, real)
    np.testing.assert_array_equal(got, want)


def test_every_tile(tile):
    convolution_agrees((2, 64, 9, 8), (136, 64, 3, 3), "<pads=[1, 1, 1, 1]>")


@pytest.mark.parametrize(
    ("x_shape", "w_shape", "attributes"),
    [
        ((2, 3, 11, 9), (10, 3, 7, 7), "<pads=[3, 3, 3, 3], strides=[2, 2]>"),
        ((1, 24, 6, 6), (16, 24, 1, 1), "<strides=[2, 1]>"),
        ((2, 32, 20), (12, 16, 3), "<group=2, dilations=[2], pads=[0, 3]>"),
        ((1, 5, 4, 5, 6), (3, 5, 2, 3, 2), '<auto_pad="SAME_LOWER">'),
        ((2, 16, 7, 7), (32, 1, 3, 3), "<group=16, pads=[1, 1, 1, 1], strides=[2, 2]>"),
        ((1, 20, 5, 5), (4, 10, 2, 2), "<group=2>"),
    ],
)
def test_convolutions(x_shape, w_shape, attributes):
    convolution_agrees(x_shape, w_shape, attributes)


def test_products_of_one_input_share_a_kernel_with_their_scales_and_biases():
    body, constants, x = "q, s, z = DynamicQuantizeLinear(x)", {}, {"x": draw(2, 5, 128)}
    for i, (width, each) in enumerate([(48, (48,)), (64, ()), (80, (80,))]):
        body += f" p{i} = MatMulInteger(q, w{i}, z, z{i}) f{i} = Cast<to=1>(p{i}) m{i} = Mul(s, s{i})"
        body += f" r{i} = Mul(f{i}, m{i}) y{i} = Add(b{i}, r{i})"
        constants |= {f"w{i}": codes(I8, 128, width), f"z{i}": codes(I8, *each, seed=i)}
        constants |= {f"s{i}": draw(*each, seed=i) / 100, f"b{i}": draw(width)}
    body += " y = Concat<axis=2>(y2, y0, y1)"
    got, steps = explained(body, x, **constants)
    (want,) = ReferenceEvaluator(model_for(body, x, **constants)).run(None, x)
    np.testing.assert_allclose(got, want, rtol=1e-6, atol=1e-5)
    assert len(steps) == 4 and "Cast" in steps[2] and "Add" in steps[2]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = MatMulInteger(a, a)", "cannot multiply"),
        ("y = MatMulInteger(a, b, three)", "zero point of shape"),
        ("y = MatMulInteger(a, b, signed)", "their zero point is int8"),
        ("y = MatMulInteger(a, b, a)", "changes along the axis that is summed"),
    ],
)
def test_misfits_are_refused(body, message):
    with pytest.raises(cudaep.Error, match=message):
        compute(body, {"a": codes(U8, 2, 4)}, b=codes(U8, 4, 2), three=codes(U8, 3), signed=I8(1))


@pytest.mark.parametrize("arch", [75, 80, 90, 120])
def test_the_kernels_compile_for_every_gpu(arch):
    body = """q, s, z = DynamicQuantizeLinear(x) i = ConvInteger<pads=[1, 1, 1, 1]>(q, w, z, zero)
        f = Cast<to=1>(i) y = QuantizeLinear(f, scale)"""
    proto = model(
        f"(float[N, 8, 16, 16] x) => (y) {{ {body} }}", w=codes(I8, 128, 8, 3, 3), zero=I8(1), scale=np.float32(3)
    )
    with closing(open_model(proto, None)) as source:
        planner = Planner(source.model, Traits(arch, multiprocessors=64, shared_bytes=64 << 10), tf32=False)
        steps = planner.plan(planner.nominal()).steps
    assert all(step.shared_bytes <= 64 << 10 for step in steps)
    cubins, _ = compile_kernels([step.kernel for step in steps], arch)
    assert len(cubins) >= 5 and all(cubin.startswith(b"\x7fELF") for cubin in cubins)


@pytest.mark.parametrize(("features", "kind"), [(72, U8), (44, np.float32), (35, np.float16)])
def test_every_tile_with_an_epilogue(tile, features, kind):
    x = {"a": codes(U8, 19, 48), "r": codes(U8, 19, features)}
    constants = {"b": codes(I8, 48, features), "s": 2.0 ** -codes(U8, features).astype(np.float32).clip(10, 12)}
    last = "QuantizeLinear(t, one)" if kind is U8 else f"Cast<to={1 if kind is np.float32 else 10}>(t)"
    body = f"p = MatMulInteger(a, b) f = Cast<to=1>(p) m = Mul(f, s) g = Cast<to=1>(r) t = Add(m, g) y = {last}"
    got, steps = explained(body, x, one=np.float32(1), **constants)
    want = centred(x["a"], 0) @ constants["b"] * constants["s"] + x["r"]
    np.testing.assert_array_equal(got, (np.rint(want).clip(0, 255) if kind is U8 else want).astype(kind))
    assert len(steps) == 1
