"""Convolution and its transpose, in each kernel that serves them, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cudaep
from cudaep.device import open_device
from cudaep.device.emulator.device import Emulator
from cudaep.kernels import convolution_patches, convolution_small
from cudaep.plan.traits import Traits
from tests.models import compute, declare, draw, explained, model, model_for
from tests.random_graphs import convolve

HALF, BRAIN = np.float16, ml_dtypes.bfloat16
TOLERANCE = {np.float64: 1e-12, np.float32: 3e-6, HALF: 4e-3, BRAIN: 3e-2}


def operands(shape, w_shape, dtype):
    w = (draw(*w_shape) / np.sqrt(np.prod(w_shape[1:]))).astype(dtype)
    return draw(*shape, dtype=dtype), w, draw(w_shape[0], dtype=dtype)


def expected(x, w, b, group=1, strides=None, dilations=None, pads=None):
    ones = [1] * (x.ndim - 2)
    y = convolve(
        x.astype(float), w.astype(float), group, strides or ones, dilations or ones, pads or [0] * 2 * len(ones)
    )
    return y + b.astype(float).reshape(-1, *ones)


def spelled(attributes):
    return f"<{', '.join(f'{name}={value}' for name, value in attributes.items())}>" if attributes else ""


@pytest.mark.parametrize(
    ("shape", "w_shape", "dtype", "attributes"),
    [
        ((2, 12, 75), (70, 12, 5), np.float32, {"dilations": [3], "pads": [7, 2]}),
        ((1, 96, 20), (29, 96, 7), np.float32, {"strides": [2]}),  # blocks share the depth
        ((1, 32, 40), (1, 32, 7), HALF, {"pads": [3, 3]}),
        ((2, 5, 33), (16, 5, 3), BRAIN, {}),
        ((1, 48, 30), (48, 24, 16), HALF, {"group": 2, "pads": [8, 8]}),
        ((2, 3, 11, 9), (40, 3, 3, 4), np.float32, {"strides": [2, 1], "pads": [1, 2, 0, 1]}),
        ((2, 3, 21, 37), (72, 3, 7, 7), HALF, {"strides": [2, 2], "pads": [3] * 4}),
        ((1, 4, 12, 20), (13, 4, 2, 3), BRAIN, {"dilations": [2, 3]}),
        ((1, 2, 9, 9), (6, 2, 7, 7), np.float32, {"pads": [3] * 4}),
        ((1, 136, 9), (40, 136, 20), HALF, {"pads": [9, 10]}),
        ((1, 8, 4, 5, 6), (8, 8, 2, 3, 2), np.float32, {"dilations": [1, 1, 2], "pads": [1] * 6}),
        ((2, 24, 9, 10), (24, 1, 3, 3), HALF, {"group": 24, "pads": [1] * 4}),
        ((1, 12, 11, 13), (12, 1, 5, 5), np.float32, {"group": 12, "strides": [2, 2], "pads": [2] * 4}),
        ((2, 3, 9, 16), (3, 1, 3, 3), HALF, {"group": 3, "pads": [1] * 4}),  # as the caller's planes lie
        ((1, 2, 6, 4), (2, 1, 2, 7), np.float32, {"group": 2, "pads": [0, 5, 1, 1]}),
        ((1, 3, 9, 16), (3, 1, 3, 3), HALF, {"group": 3, "strides": [2, 2], "pads": [1] * 4}),
        ((2, 6, 50), (12, 1, 3), np.float32, {"group": 6, "dilations": [9], "pads": [9, 9]}),
        ((1, 1, 200), (16, 1, 80), np.float32, {"strides": [5]}),
        ((1, 16, 6, 7), (16, 4, 3, 3), HALF, {"group": 4, "pads": [1] * 4}),
        ((1, 9, 3, 4, 5), (15, 3, 2, 3, 2), np.float64, {"group": 3, "pads": [1, 0, 1, 0, 1, 1]}),
    ],
)
def test_convolution(shape, w_shape, dtype, attributes, convolution_size):
    x, w, b = operands(shape, w_shape, dtype)
    y, steps = explained(f"y = Conv{spelled(attributes)}(x, w, b)", {"x": x}, 22, w=w, b=b)
    assert any("own convolution" in step for step in steps)
    assert_allclose(y.astype(float), expected(x, w, b, **attributes), TOLERANCE[dtype], TOLERANCE[dtype])


@pytest.mark.parametrize(("arch", "shared_kib"), [(75, 64), (80, 163), (90, 227)])
def test_blocks_take_several_tiles_on_every_architecture(arch, shared_kib, monkeypatch):
    monkeypatch.setitem(cudaep.device._opened, "emulator", Emulator(traits=Traits(arch, 1, shared_kib << 10)))
    monkeypatch.setenv("CUDAEP_DEVICE", "emulator")
    x, w, b = operands((2, 20, 125), (120, 20, 3), np.float32)
    y, steps = explained("y = Conv(x, w, b)", {"x": x}, w=w, b=b)
    assert any(f"tiles of {128 if arch == 90 else 64}" in step for step in steps)
    assert_allclose(y, expected(x, w, b), 3e-6, 3e-6)


@pytest.fixture
def in_patches(device, monkeypatch):
    if open_device(device).traits.arch != 90:
        pytest.skip("only sm_90 has the copy engine")
    if device == "emulator":  # so that each block takes several tasks
        monkeypatch.setitem(cudaep.device._opened, device, Emulator(traits=Traits(90, 2, 227 << 10)))
    for name in "LEAST_PERCENT_USED", "LEAST_PERCENT_BESIDE_CUDNN":
        monkeypatch.setattr(convolution_patches, name, 0)
    monkeypatch.setattr("cudaep.schedule.convolution.is_small", lambda *_: 0)


@pytest.mark.parametrize(
    ("shape", "w_shape", "dtype", "attributes"),
    [
        ((2, 40, 18, 19), (64, 40, 3, 3), np.float32, {"pads": [1] * 4}),
        ((1, 72, 15, 35), (24, 72, 2, 3), HALF, {"pads": [0, 3, 2, 1], "dilations": [3, 2]}),
        ((1, 8, 9, 20), (3, 8, 5, 5), BRAIN, {}),
        ((2, 8, 3, 5, 6), (5, 8, 3, 2, 3), np.float32, {"pads": [2, 0, 1, 1, 1, 1], "dilations": [2, 1, 1]}),
    ],
)
def test_convolution_in_patches(shape, w_shape, dtype, attributes, in_patches):
    x, w, b = operands(shape, w_shape, dtype)
    y, steps = explained(f"c = Conv{spelled(attributes)}(x, w, b) y = Relu(c)", {"x": x}, 22, w=w, b=b)
    assert any("in patches" in step for step in steps)
    assert_allclose(y.astype(float), expected(x, w, b, **attributes).clip(0), TOLERANCE[dtype], TOLERANCE[dtype])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float32, HALF])
def test_one_plan_serves_images_with_and_without_patches(dtype):
    _, w, b = operands((), (32, 64, 3, 3), dtype)
    x = declare("x", w, ["N", 64, "H", "W"])
    text = f"({x}) => (y) {{ c = Conv<pads=[1, 1, 1, 1]>(x, w, b) y = LeakyRelu<alpha=0.5>(c) }}"
    with cudaep.Session(model(text, w=w, b=b)) as session:
        for shape in (1, 64, 9, 9), (40, 64, 17, 17), (2, 64, 250, 251):
            c = expected(x := draw(*shape, dtype=dtype), w, b, pads=[1] * 4)
            assert_allclose(session.run({"x": x})["y"], np.maximum(c, c / 2), TOLERANCE[dtype], TOLERANCE[dtype])


def test_patches_read_a_slice_and_keep_a_nan_to_its_windows(in_patches):
    x, w, b = operands((1, 7, 18, 24), (8, 8, 3, 3), np.float32)
    x[0, 3, 16, 9], x[..., 8 - 1], x[..., 16] = np.nan, np.nan, np.inf
    body = "t = Transpose<perm=[0, 3, 1, 2]>(x) l, m, r = Split<axis=1, num_outputs=3>(t) y = Conv(m, w, b)"
    y, steps = explained(body, {"x": x}, w=w, b=b)
    assert "in patches" in steps[0]
    assert_allclose(y, expected(x.transpose(0, 3, 1, 2)[:, 8:16], w, b), 3e-6, 3e-6)


@pytest.mark.parametrize(("channels", "last"), [(40, "in tiles of 64"), (136, "cuDNN")])
def test_one_plan_takes_each_batch_to_its_kernel(channels, last, device, monkeypatch):
    multiprocessors = open_device(device).traits.multiprocessors
    if device == "emulator":
        monkeypatch.setitem(cudaep.device._opened, device, Emulator(traits=Traits(90, multiprocessors := 4, 227 << 10)))
    monkeypatch.setattr(convolution_small, "MOST_WORK", 160 * 40 * 9 * channels // 4 * 2)
    _, w, b = operands((), (40, channels, 3, 3), HALF)
    body = "c = Conv<pads=[1, 1, 1, 1]>(x, w, b) y = Tanh(c) z = Conv<pads=[1, 1, 1, 1]>(y, v)"
    proto = model(f"(float16[N, {channels}, 3, 5] x) => (z) {{ {body} }}", w=w, b=b, v=w[:8, :40] * 2)
    with cudaep.Session(proto) as session:
        for batch in 1, *(multiprocessors * quarters // 4 for quarters in (4, 6, 10, 24)):
            x = draw(batch, channels, 3, 5, dtype=HALF)
            z = expected(np.tanh(expected(x, w, b, pads=[1] * 4)), w[:8, :40] * 2, np.zeros(8), pads=[1] * 4)
            assert_allclose(session.run({"x": x})["z"], z, 4e-3, 4e-3)
        kernels = [f"in small tiles of {rows}" for rows in (16, 32, 64)] + [last]
        assert open_device(device).traits.arch != 90 or all(kernel in session.explain() for kernel in kernels)
        assert session.metrics().as_dict()["plans"] == 1


def test_tf32_rounds_both_operands_to_the_nearest(convolution_size):
    x, w = np.full((1, 32, 9), 1 + 7 / 8192, "f"), np.full((8, 32, 1), 1 + 7 / 8192, "f")
    with cudaep.Session(model_for("y = Conv(x, w)", {"x": x}, w=w), allow_tf32=True) as session:
        assert_allclose(session.run({"x": x})["y"], 32 * (1 + 7 / 8192) ** 2, 3e-4)


def test_a_bank_of_long_filters_is_a_product():
    x, w, b = operands((2, 1, 200), (34, 1, 64), np.float32)
    y, steps = explained("y = Conv<strides=[16], pads=[32, 32]>(x, w, b)", {"x": x}, w=w, b=b)
    assert not any("convolution" in step for step in steps)
    assert_allclose(y, expected(x, w, b, strides=[16], pads=[32, 32]), 1e-5, 1e-5)


def test_one_plan_serves_every_length_of_a_sound(device):
    _, w, b = operands((), (128, 64, 7), np.float32)
    text = "(float[N, 64, L] x) => (y) { y = Conv<pads=[3, 3]>(x, w, b) }"
    with cudaep.Session(model(text, w=w, b=b)) as session:
        for batch, length in [(1, 1), (2, 37), (1, 130)] + [(3, 1001), (1, 50000)] * (device != "emulator"):
            x = draw(batch, 64, length)
            assert_allclose(session.run({"x": x})["y"], expected(x, w, b, pads=[3, 3]), 3e-6, 3e-6)
        assert "cuDNN" not in session.explain()


@pytest.mark.parametrize(("group", "dtype"), [(1, np.float32), (1, HALF), (16, np.float32)])
def test_the_functions_after_a_convolution_join_it(group, dtype, device, convolution_size):
    x, w, b = operands((2, 16, 5, 6), (16, 16 // group, 3, 3), dtype)
    shift = draw(2, 16, 1, 1, dtype=dtype)
    body = f"c = Conv<pads=[1, 1, 1, 1], group={group}>(x, w, b) s = Add(c, t) g = Sigmoid(s) m = Mul(s, g) "
    y, steps = explained(
        body + "y = Conv(m, v)", {"x": x, "t": shift}, w=w, b=b, v=np.eye(16, dtype=dtype)[..., None, None]
    )
    joined = any("own convolution" in step and "Sigmoid" in step for step in steps)
    assert joined == (dtype != HALF or open_device(device).traits.arch == 90) or open_device(device).traits.arch > 90
    s = expected(x, w, b, group, pads=[1] * 4) + shift
    assert_allclose(y, s / (1 + np.exp(-s)), 2 * TOLERANCE[dtype], 2 * TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("joined", "kernels"), [("l, r, m", 0), ("m, l, r", 0), ("m, r", 1), ("m, t, m", 1), ("r, l, m", 1), ("x, m", 1)]
)
def test_convolutions_read_and_write_slices_of_channels(joined, kernels, convolution_size):
    dtype = HALF if joined == "m, l, r" else np.float32
    x, w, b = operands((2, 16, 5, 6), (16, 16, 1, 1), dtype)
    u = operands((), (8, 8, 3, 3), dtype)[1]
    t = np.tanh(expected(x, w, b))
    parts = {"x": x, "t": t, "l": t[:, :8], "r": t[:, 8:]}
    parts["m"] = np.tanh(expected(parts["r"], u, np.zeros(8), pads=[1] * 4)) + parts["r"]
    j = np.concatenate([parts[name] for name in joined.split(", ")], 1)
    v = operands((), (16, j.shape[1], 1, 1), dtype)[1]
    body = f"""c = Conv(x, w, b) t = Tanh(c) l, r = Split<axis=1, num_outputs=2>(t) d = Conv<pads=[1, 1, 1, 1]>(r, u)
        e = Tanh(d) m = Add(e, r) j = Concat<axis=1>({joined}) y = Conv(j, v, b)"""
    y, steps = explained(body, {"x": x}, w=w, b=b, u=u, v=v)
    assert_allclose(y, expected(j, v, b), 2 * TOLERANCE[dtype], 2 * TOLERANCE[dtype])
    assert dtype == HALF or sum("convolution" not in step for step in steps) == 2 + kernels  # two change the layout


@pytest.mark.parametrize("convolution_size", ["large"], indirect=True)
def test_cudnn_gets_a_copy_of_a_slice(convolution_size):
    x, w, b = operands((2, 4, 5, 32), (16, 16, 3, 3), HALF)
    body = "t = Transpose<perm=[0, 3, 1, 2]>(x) l, r = Split<axis=1, num_outputs=2>(t) y = Conv(r, w, b)"
    y, steps = explained(body, {"x": x}, w=w, b=b)
    assert any("cuDNN reads no slice" in step for step in steps)
    assert_allclose(y, expected(x.transpose(0, 3, 1, 2)[:, 16:], w, b), 4e-3, 4e-3)


def test_an_infinity_stays_one_in_split_products(convolution_size):
    x, w, b = operands((1, 12, 75), (70, 12, 5), np.float32)
    x[0, 3, 40] = np.inf
    y = compute("y = Conv(x, w, b)", {"x": x}, w=w, b=b)
    assert_array_equal(y[0, :, 36:41], np.sign(w[:, 3, ::-1]) * np.inf)
    assert np.isfinite(np.delete(y, range(36, 41), 2)).all()
    x[0, 3, 40], w[9, 2, 0] = 1, -np.inf
    y = compute("y = Conv(x, w, b)", {"x": x}, w=w, b=b)
    assert_array_equal(y[0, 9], np.sign(x[0, 2, :71]) * -np.inf)
    assert np.isfinite(np.delete(y, 9, 1)).all()
    x[0, 2, [20, 30, 50]] = np.inf, -np.inf, 0
    y = compute("y = Conv(x, w, b)", {"x": x}, w=w, b=b)
    assert_array_equal(y[0, 9, [20, 30, 50]], [-np.inf, np.inf, np.nan])


def transposed(x, w, b, group=1, strides=None, dilations=None, pads=None, output_padding=None):
    n = x.ndim - 2
    strides, dilations, pads, extra = strides or [1] * n, dilations or [1] * n, pads or [0] * 2 * n, output_padding
    full = np.multiply(np.subtract(x.shape[2:], 1), strides) + np.multiply(np.subtract(w.shape[2:], 1), dilations) + 1
    y = np.zeros((len(x), group, w.shape[1], *(full + (extra or 0))))
    xs, ws = x.astype(float).reshape(len(x), group, -1, *x.shape[2:]), w.astype(float).reshape(group, -1, *w.shape[1:])
    for tap in np.ndindex(*w.shape[2:]):
        where = [
            slice(t * d, t * d + (m - 1) * s + 1, s)
            for t, d, m, s in zip(tap, dilations, x.shape[2:], strides, strict=True)
        ]
        y[..., *where] += np.einsum("ngc...,gcf->ngf...", xs, ws[..., *tap])
    y = y[..., *(slice(pads[i], y.shape[3 + i] - pads[n + i]) for i in range(n))]
    return y.reshape(len(x), -1, *y.shape[3:]) + b.astype(float).reshape(-1, *[1] * n)


@pytest.mark.parametrize(
    ("shape", "w_shape", "attributes"),
    [
        ((2, 16, 9), (16, 8, 16), {"strides": [8], "pads": [4, 4]}),
        ((1, 8, 4, 5), (8, 3, 4, 4), {"strides": [2, 2], "pads": [1, 3, 2, 1], "group": 2}),
        ((1, 8, 4, 5), (8, 6, 3, 3), {"strides": [2, 2], "pads": [1] * 4, "output_padding": [1, 1]}),
        ((2, 4, 7), (4, 1, 3), {"strides": [2], "dilations": [3], "group": 4}),
        ((1, 8, 7), (8, 4, 1), {"strides": [3]}),
    ],
)
def test_transposed_convolution_keeps_a_nan_to_its_own_window(shape, w_shape, attributes):
    x, w, _ = operands(shape, w_shape, np.float32)
    x.reshape(-1)[3] = np.nan
    b = draw(w_shape[1] * attributes.get("group", 1))
    sizes = ["N", shape[1], *"HW"[: len(shape) - 2]]
    text = f"({declare('x', x, sizes)}) => (y) {{ y = ConvTranspose{spelled(attributes)}(x, w, b) }}"
    assert_allclose(cudaep.run(model(text, w=w, b=b), {"x": x})["y"], transposed(x, w, b, **attributes), 1e-5, 1e-5)


@pytest.mark.gpu
@pytest.mark.parametrize("group", [1, 64])
def test_a_sound_of_more_than_2_to_the_31_values(group):
    torch = pytest.importorskip("torch")
    _, w, b = operands((), (64, 64 // group, 3), HALF)
    x = torch.randn(1, 64, 2**25 + 1000, dtype=torch.float16, device="cuda")
    with cudaep.Session(model(f"(float16[1, 64, L] x) => (y) {{ y = Conv<group={group}>(x, w, b) }}", w=w, b=b)) as s:
        y = torch.from_dlpack(s.run({"x": x})["y"])
        assert_allclose(y[..., -1998:].cpu().numpy(), expected(x[..., -2000:].cpu().numpy(), w, b, group), 4e-3, 4e-3)
    del x, y
    torch.cuda.empty_cache()


def test_a_map_of_classes_grows_in_planes():
    x, w, b = operands((2, 8, 5, 6), (3, 8, 1, 1), np.float32)
    y, steps = explained("c = Conv(x, w, b) y = Resize(c, , s)", {"x": x}, w=w, b=b, s=np.float32([1, 1, 4, 4]))
    assert any("resize planes" in step for step in steps)
    assert_allclose(y, expected(x, w, b).repeat(4, 2).repeat(4, 3), 3e-6, 3e-6)
