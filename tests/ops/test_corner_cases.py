"""Literal answers where engines tend to go wrong."""

import numpy as np
import pytest
from numpy import inf, nan
from numpy.testing import assert_allclose, assert_array_equal

import cudaep
from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from tests.models import compute, draw, model
from tests.random_graphs import convolve

each_float = pytest.mark.parametrize("dtype", [FLOAT32, FLOAT16, BFLOAT16], ids=str)
LEAST, MOST = -(2**63), 2**63 - 1


@pytest.fixture(params=["kernel", "folded"])
def answer(request):
    """Computes a body of `x`, which is an input, or a constant that the host folds."""

    def run(body, x, **constants):
        if request.param == "kernel":
            return compute(body, {"x": x}, **constants)
        return compute(body, {}, x=x, **constants)

    return run


def equal(got, expected):
    assert_array_equal(got.astype(float), np.array(expected, float), strict=True)


@each_float
@pytest.mark.parametrize(
    ("body", "x", "expected"),
    [
        ("y = ReduceMax(x)", [-inf, -inf], [-inf]),
        ("y = ReduceMin(x)", [inf, inf], [inf]),
        ("y = ReduceMax(x)", [1, nan, 2], [nan]),
        ("n = Neg(x) y = ReduceMin(n)", [1] * 99 + [nan], [nan]),
        ("y = ReduceLogSumExp(x)", [-inf, -inf], [-inf]),
        ("y = ReduceLogSumExp(x)", [inf, 1], [inf]),
        ("y = ArgMax(x)", [1, nan, inf, nan], [1]),
        ("y = ArgMax(x)", [inf, -nan, nan], [1]),
        ("y = ArgMax(x)", [-1, -0.0, 0, -1e-45], [1]),
        ("y = Relu(x)", [nan, -1, 2], [nan, 0, 2]),
        ("n = Neg(x) y = Relu(n)", [nan, 1, -2], [nan, 0, 2]),
        ("r = Relu(x) n = Neg(r) y = Clip(x, n, r)", [nan, -1, 2], [nan, 0, 2]),
        ("y = HardSigmoid(x)", [nan, -inf, inf], [nan, 0, 1]),
        ("y = Sigmoid(x)", [nan, -inf, inf, -200], [nan, 0, 1, 0]),
        ("y = Softplus(x)", [nan, -inf, inf, 200], [nan, 0, inf, 200]),
        ("y = Sign(x)", [nan, -inf, 0, 3], [nan, -1, 0, 1]),
        ("y = Round(x)", [0.5, 1.5, 2.5, -inf], [0, 2, 2, -inf]),
        ("y = Softmax(x)", [-inf, 60000, 60000], [0, 0.5, 0.5]),
        ("y = Softmax(x)", [-inf, -inf], [nan, nan]),
        ("y = LogSoftmax(x)", [-inf, 1000], [-inf, 0]),
        ("y = MaxPool<kernel_shape=[2], pads=[1, 1]>(x)", [[[-inf, -3, nan]]], [[[-inf, -3, nan, nan]]]),
        ("y = GlobalMaxPool(x)", [[[1, nan], [-inf, -inf]]], [[[nan], [-inf]]]),
        ("y = ArgMax(x)", [1, 3, 3, 3], [1]),
        ("y = ArgMax<select_last_index=1>(x)", [1, 3, 3, 3], [3]),
        ("y = ArgMin(x)", [2] * 700 + [1] * 700, [700]),
    ],
)
def test_nan_infinity_and_ties(answer, body, x, expected, dtype):
    equal(answer(body, np.array(x, dtype)), expected)


def test_softmax_of_huge_products_stays_finite():
    x = np.array([[-3e38, -3e38], [1e30, 3e30]], FLOAT32)
    equal(compute("s = Mul(x, c) y = Softmax(s)", {"x": x}, c=np.float32(0.1)), [[0.5, 0.5], [0, 1]])


@each_float
@pytest.mark.parametrize("fed", [False, True], ids=["weight", "input"])
def test_nan_passes_relu_behind_gemm(fed, dtype):
    x, w = np.array([[nan], [-1], [2]], dtype).repeat(64, 1), np.eye(64, dtype=dtype)
    inputs, weights = ({"x": x, "w": w}, {}) if fed else ({"x": x}, {"w": w})
    y = compute("g = Gemm(x, w, b) y = Relu(g)", inputs, b=np.zeros(64, dtype), **weights)
    equal(y, [[nan] * 64, [0] * 64, [2] * 64])


@each_float
@pytest.mark.parametrize("residual", [False, True], ids=["plain", "residual"])
@pytest.mark.parametrize(
    ("shape", "filters", "group", "taps"),
    [
        ((2, 64, 14, 14), 64, 1, 3),
        ((2, 64, 14, 14), 128, 1, 1),
        ((1, 3, 20, 20), 16, 1, 3),
        ((1, 9, 7, 7), 5, 1, 3),
        ((2, 32, 9, 9), 32, 4, 3),
        ((2, 32, 9, 9), 32, 2, 3),
        ((2, 32, 9, 9), 32, 32, 3),
        ((2, 16, 33), 16, 1, 3),
        ((1, 8, 5, 6, 7), 8, 1, 3),
    ],
    ids=["dense", "pointwise", "image", "odd", "groups", "wide groups", "depthwise", "1d", "3d"],
)
def test_nan_passes_relu_behind_conv(shape, filters, group, taps, residual, dtype, convolution_size):
    rank = len(shape) - 2
    x, w = np.sign(draw(*shape)), np.sign(draw(filters, shape[1] // group, *[taps] * rank))
    x.flat[0] = nan
    ones, pads = [1] * rank, [taps // 2] * 2 * rank
    b, r = np.sign(draw(filters)), np.sign(draw(shape[0], filters, *shape[2:]))
    r.flat[-1] = nan
    body = f"c = Conv<group={group}, pads={pads}>(x, w, b) s = {'Add(c, r)' if residual else 'Identity(c)'} y = Relu(s)"
    y = compute(body, {"x": x.astype(dtype), "r": r.astype(dtype)}, w=w.astype(dtype), b=b.astype(dtype))
    expected = convolve(x, w, group, ones, ones, pads) + b.reshape(-1, *ones) + (r if residual else 0)
    assert_allclose(y.astype(float), np.maximum(expected, 0), atol=1e-3)


@each_float
@pytest.mark.parametrize(
    ("body", "shape", "expected"),
    [
        ("y = ReduceSum<keepdims=0>(x, one)", (1, 0), [0]),
        ("y = ReduceMax<keepdims=0>(x, one)", (2, 0), [-inf, -inf]),
        ("y = ReduceProd<keepdims=0>(x, one)", (1, 0), [1]),
        ("y = ReduceMean<keepdims=0>(x, one)", (1, 0), [nan]),
        ("t = Transpose(x) y = MatMul(x, t)", (16, 0), np.zeros((16, 16))),
        ("y = Gemm<transB=1>(x, x, c)", (2, 0), [[7, 7], [7, 7]]),
        ("y = Softmax(x)", (2, 0), np.zeros((2, 0))),
        ("y = LayerNormalization(x, c)", (0, 3), np.zeros((0, 3))),
        ("y = MaxPool<kernel_shape=[2]>(x)", (0, 3, 4), np.zeros((0, 3, 3))),
        ("y = AveragePool<kernel_shape=[2]>(x)", (0, 3, 4), np.zeros((0, 3, 3))),
        ("p = Concat<axis=0>(one, one) y = Pad(x, p, c)", (0,), [7, 7]),
    ],
)
def test_empty_tensors(body, shape, expected, dtype):
    equal(compute(body, {"x": np.zeros(shape, dtype)}, one=[1], c=np.array(7, dtype)), expected)


@pytest.mark.parametrize(
    ("body", "dtype", "x", "c", "expected"),
    [
        ("y = ReduceSum(x)", "i8", [2**53, 1], 0, [2**53 + 1]),
        ("y = ReduceMean(x)", "i4", [2**31 - 1] * 2, 0, [2**31 - 1]),
        ("y = ReduceMean(x)", "u4", [2**32 - 1] * 2, 0, [2**32 - 1]),
        ("y = ReduceMax(x)", "u8", [2**64 - 1, 2**64 - 2], 0, [2**64 - 1]),
        ("y = MatMul(x, c)", "i8", [[2**53, 1]], [1, 1], [2**53 + 1]),
        ("y = Div(x, c)", "i8", [2**53 + 1, -7, 7, LEAST, 5], [1, 2, -2, -1, 0], [2**53 + 1, -3, -3, LEAST, 0]),
        ("y = Mod(x, c)", "i8", [-7, 7, LEAST, 5], [2, -2, -1, 0], [1, -1, 0, 0]),
        ("y = Mod<fmod=1>(x, c)", "i4", [-7, 7, -(2**31), 5], [2, -2, -1, 0], [-1, 1, 0, 0]),
        ("y = Pow(x, c)", "i8", [3, -1, 2, 1], [39, -3, -1, LEAST], [3**39, -1, 0, 1]),
        ("s = Add(x, c) y = Div(s, c)", "u1", [200], [100], [0]),
        ("y = Abs(x)", "i1", [-128, -3], 0, [-128, 3]),
        ("s = Mul(x, c) y = Div(s, c)", "i4", [0x1FFFF, 5], 1 << 16, [-1, 5]),
        ("s = Add(x, c) y = Max(s, x)", "i8", [MOST, 5], 1, [MOST, 6]),
        ("s = Sub(x, c) y = Min(s, x)", "i4", [-(2**31), 5], 1, [-(2**31), 4]),
        ("n = Neg(x) y = Sign(n)", "i4", [-(2**31), 5], 0, [-1, -1]),
    ],
)
def test_integers_are_exact(answer, body, dtype, x, c, expected):
    assert_array_equal(answer(body, np.array(x, dtype), c=np.array(c, dtype)), np.array(expected, dtype), strict=True)


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        ("i8", [0, MOST, LEAST, MOST, -1, 300]),
        ("i4", [0, 2**31 - 1, -(2**31), 2**31 - 1, -1, 300]),
        ("u8", [0, 2**64 - 1, 0, 2**63, 0, 300]),
        ("u1", [0, 255, 0, 255, 255, 44]),
        ("?", [True] * 6),
    ],
)
def test_casts_out_of_range_are_the_same_folded_or_not(answer, dtype, expected):
    y = answer("y = CastLike(x, c)", np.array([nan, inf, -inf, 2.0**63, -1.9, 300], FLOAT32), c=np.zeros(1, dtype))
    assert y.tolist() == expected


@pytest.mark.parametrize("dtype", ["f4", "f8"])
def test_equal_products_cancel(dtype):
    x = draw(100, dtype=dtype)
    equal(compute("a = Mul(x, x) b = Mul(z, z) d = Sub(a, b) y = Sqrt(d)", {"x": x, "z": x}), np.zeros(100))


def test_a_large_odd_exponent_keeps_the_sign(answer):
    x, c = np.array([-1, -1, -2, -2, -inf], FLOAT32), np.array([2**24 + 1, 2**24, -3, 4, 0])
    equal(answer("y = Pow(x, c)", x, c=c), [-1, 1, -0.125, 16, 1])


@pytest.mark.parametrize(("dtype", "most"), [("f2", inf), ("f4", np.finfo("f4").max)])
def test_an_old_clip_has_the_bounds_of_float32(dtype, most):
    equal(compute("y = Clip<min=0.0>(x)", {"x": np.array([-inf, 1, inf], dtype)}, 9), [0, 1, most])


def test_a_fused_cast_still_rounds(answer):
    equal(answer("h = Cast<to=10>(x) y = Cast<to=1>(h)", np.array([2049, 1e5], FLOAT32)), [2048, inf])
    equal(answer("s = Add(x, c) y = Equal(s, x)", np.array([2048, 1], FLOAT16), c=np.float16(0.5)), [True, False])


@pytest.mark.parametrize(
    "body",
    [
        "y = RMSNormalization(x, g)",
        "s = Mul(x, x) m = ReduceMean(s) r = Sqrt(m) y = Div(x, r)",
        "m = ReduceMean(x) y = Div(x, m)",
    ],
)
def test_sums_of_narrow_floats_do_not_overflow(body):
    equal(compute(body, {"x": np.full(1024, 10_000, FLOAT16)}, 23, g=np.ones(1024, FLOAT16)), [1] * 1024)


@pytest.mark.parametrize(
    "body",
    [
        "y = LayerNormalization(x, g)",
        "y = InstanceNormalization(x, one, zero)",
        "m = ReduceMean(x) d = Sub(x, m) s = Mul(d, d) v = ReduceMean(s) r = Sqrt(v) y = Div(d, r)",
    ],
)
def test_variance_does_not_cancel(answer, body):
    x = np.array([[[40000, 40001, 40002, 40003]]], FLOAT32)
    y = answer(body, x, g=np.ones(4, FLOAT32), one=np.ones(1, FLOAT32), zero=np.zeros(1, FLOAT32))
    assert_allclose(y, [[[-1.3416, -0.4472, 0.4472, 1.3416]]], atol=1e-4)


@each_float
@pytest.mark.parametrize(
    ("counted", "expected"),
    [(1, [[1.5556, 3.3333, 2], [6.3333, 11, 6], [4.5, 7.5, 4]]), (0, [[3.5, 5, 6], [9.5, 11, 12], [13.5, 15, 16]])],
)
def test_a_last_window_counts_padding_but_not_overhang(answer, counted, expected, dtype):
    window = "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1], ceil_mode=1"
    x = np.arange(1, 17).reshape(1, 1, 4, 4).astype(dtype)
    y = answer(f"y = AveragePool<{window}, count_include_pad={counted}>(x)", x)
    assert_allclose(y[0, 0].astype(float), expected, 1e-4 if dtype == FLOAT32 else 4e-3)


@pytest.mark.parametrize(
    ("start", "end", "step", "expected"),
    [
        (-1, LEAST, -1, [4, 3, 2, 1]),
        (MOST, LEAST, -3, [4, 1]),
        (LEAST, MOST, 1, [1, 2, 3, 4]),
        (1, MOST, MOST, [2]),
        (MOST, LEAST, LEAST, [4]),
        (MOST, MOST, 1, []),
        (0, MOST, 2**40, [1]),
    ],
)
@pytest.mark.parametrize("length", [4, "N"])
def test_slices_with_extreme_bounds(length, start, end, step, expected):
    text = f"(float[{length}] x) => (y) {{ y = Slice(x, s, e, a, t) }}"
    with cudaep.Session(model(text, s=[start], e=[end], a=[0], t=[step])) as session:
        equal(session.run({"x": np.array([1, 2, 3, 4], FLOAT32)})["y"], expected)


@pytest.mark.parametrize("bad", [3, -4, 2**40, LEAST])
@pytest.mark.parametrize("op", ["Gather", "GatherElements", "GatherND"])
@pytest.mark.parametrize("after", ["Identity", "Relu"])
def test_a_bad_index_names_its_node_and_the_next_run_works(op, after, bad):
    text = f"(float[3, 1] x, int64[N, 1] i) => (y) {{ picked = {op}(x, i) y = {after}(picked) }}"
    x = np.array([[1], [2], [3]], FLOAT32)
    with cudaep.Session(model(text)) as session:
        for _ in range(3):  # launched, captured, replayed
            with pytest.raises(cudaep.InputError, match=rf"'picked' \({op}\).*out of range for an axis of size 3"):
                session.run({"x": x, "i": np.array([[0], [bad]])})
            equal(session.run({"x": x, "i": np.array([[2], [-3]])})["y"].ravel(), [3, 1])


def test_shapes_follow_the_input_that_gives_them():
    text = "(float[12] x, int64[2] s) => (y) { r = Reshape(x, s) y = ReduceSum<keepdims=0>(r, a) }"
    x = np.arange(12, dtype=FLOAT32)
    with cudaep.Session(model(text, a=[0])) as session:
        for shape in [[3, 4], [3, 4], [3, 4], [4, 3], [-1, 6], [1, 12], [12, 1], [3, 4]]:
            equal(session.run({"x": x, "s": np.array(shape)})["y"], x.reshape(shape).sum(0))


def test_a_long_range_from_a_symbolic_start():
    text = "(float[N] x) => (y) { n = Size(x) e = Add(n, c) r = Range(n, e, one) y = Mul(r, r) }"
    with cudaep.Session(model(text, c=3000, one=1)) as session:
        for n in 5, 9:
            equal(session.run({"x": draw(n)})["y"], np.arange(n, n + 3000) ** 2)
        assert session.metrics().plans == 1


@pytest.mark.parametrize(("channels", "per_group", "taps"), [(48, 1, 3), (128, 1, 7), (160, 4, 3), (32, 8, 3)])
def test_narrow_groups_over_many_positions(channels, per_group, taps):
    x, w, b = draw(1, channels, 24, 23), draw(channels, per_group, taps, taps), draw(channels)
    group, pads = channels // per_group, [taps // 2] * 4
    y = compute(f"y = Conv<group={group}, pads={pads}>(x, w, b)", {"x": x}, w=w, b=b)
    assert_allclose(y, convolve(x, w, group, [1, 1], [1, 1], pads) + b[:, None, None], atol=1e-4)


def test_a_dynamic_scale_sees_the_whole_batch_and_nothing_else():
    x = np.float32([[0, 51], [0, 255], [0, 510]])
    with cudaep.Session(model("(float[N, 2] x) => (y, s) { y, s, z = DynamicQuantizeLinear(x) }")) as session:
        for rows, scale, code in [(3, 2, 26), (2, 1, 51), (1, 0.2, 255)] * 2:
            found = session.run({"x": x[:rows]})
            assert (found["s"], found["y"][0, 1]) == (np.float32(scale), code)


@pytest.mark.parametrize(
    ("shape", "asked", "expected"),
    [((0, 12, 64), [0, 12, -1, 32], (0, 12, 2, 32)), ((2, 0), [-1, 0], (2, 0)), ((0, 0, 6), [0, -1, 2], (0, 3, 2))],
)
def test_an_empty_tensor_is_reshaped_by_its_other_axes(shape, asked, expected):
    assert compute("y = Reshape<allowzero=1>(x, s)", {"x": np.zeros(shape, np.float32)}, s=asked).shape == expected


def test_the_copies_that_onnx_runtime_saves_for_a_gpu_change_nothing():
    body = "h = MemcpyToHost(x) s = Shape(h) d = MemcpyFromHost(s) y = Add(x, d)"
    assert compute(body, {"x": np.array([5, 7])}).tolist() == [7, 9]


@pytest.mark.parametrize("end", [2**31 - 1, 2**63 - 1])
def test_the_largest_end_leaves_a_backward_slice_open(end):
    assert compute("y = Slice(x, m, end, a, m)", {"x": np.arange(3)}, m=[-1], end=[end], a=[0]).tolist() == [2, 1, 0]


def test_onnx_runtimes_operators_need_no_import():
    graph = model("(float[1] x) => (y) { y = com.microsoft.Gelu(x) }")
    graph.opset_import.pop()
    with cudaep.Session(graph) as session:
        assert session.run({"x": [20]})["y"].tolist() == [20]
