"""Products with weights, in every variant, against float64."""

import ml_dtypes
import numpy as np
import pytest

import cudaep
from cudaep.graph.read import open_model
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.steps import Launch
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner
from tests.models import declare, draw, model

BFLOAT16 = ml_dtypes.bfloat16
TOLERANCE = {np.float16: 2e-3, BFLOAT16: 1.5e-2, np.float32: 2e-6}


@pytest.fixture(params=["small", "large"])
def either_size(request, monkeypatch):
    """Weights as large as the tiled kernel wants would take the emulator minutes."""
    if request.param == "large":
        monkeypatch.setattr("cudaep.kernels.weight_form.SMALL_WEIGHT", 0)
        monkeypatch.setattr("cudaep.kernels.product_tiles.SHORT_DEPTH", 0)
        monkeypatch.setattr("cudaep.kernels.many_tokens.LEAST_SHARE", 128)


def open_session(body, depth, dtype, **initializers):
    proto = model(f"({declare('x', np.zeros(0, dtype), ['B', 'S', depth])}) => (y) {{ {body} }}", **initializers)
    return cudaep.Session(proto)


def check(session, depth, dtype, expected, counts):
    for batch, length in counts:
        x = draw(batch, length, depth, dtype=dtype)
        y, wanted = session.run({"x": x})["y"].astype(np.float64), expected(x.astype(np.float64))
        assert np.linalg.norm(y - wanted) <= TOLERANCE[dtype] * np.linalg.norm(wanted), (batch, length)


def weight(depth, features, dtype, seed=0):
    return (draw(depth, features, seed=seed) / depth**0.5).astype(dtype)


def quantized(depth, features, dtype, bits=4, block=32, zeros=None, seed=0):
    """The operator's inputs, and the matrix that they stand for."""
    rng = np.random.default_rng(seed)
    blocks = -(-depth // block)

    def packed(codes):
        codes = np.pad(codes, [(0, 0), (0, -codes.shape[1] % (8 // bits))]).reshape(features, -1, 8 // bits)
        return (codes << bits * np.arange(8 // bits)).sum(-1).astype(np.uint8)

    codes, points = (rng.integers(0, 1 << bits, (features, n)) for n in (blocks * block, blocks))
    scales = (rng.standard_normal((features, blocks)) / depth**0.5 / 2**bits * 3).astype(dtype)
    inputs = [packed(codes).reshape(features, blocks, -1), scales]
    if zeros == "float":
        points = (points + 0.25).astype(dtype)
    if zeros:
        inputs.append(points if zeros == "float" else packed(points))
    offsets = points.astype(np.float64).repeat(block, 1) if zeros else 1 << bits - 1
    return inputs, ((codes - offsets) * scales.astype(np.float64).repeat(block, 1))[:, :depth].T


def n_bits(name, depth, features, inputs, bits=4, block=32, x="x"):
    names = [f"{name}_{i}" for i in range(len(inputs))]
    attributes = f"K={depth}, N={features}, bits={bits}, block_size={block}, accuracy_level=4"
    return f"{name} = com.microsoft.MatMulNBits<{attributes}>({x}, {', '.join(names)}) ", dict(
        zip(names, inputs, strict=True)
    )


@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32])
@pytest.mark.parametrize(("depth", "features"), [(1096, 37), (72, 72)])
def test_bias_and_activation_are_right_for_any_number_of_tokens_from_one_plan(dtype, depth, features):
    w, b = weight(depth, features, dtype), draw(features, dtype=dtype)
    with open_session("p = MatMul(x, w) q = Add(p, b) y = Tanh(q)", depth, dtype, w=w, b=b) as session:
        counts = [(1, 1), (1, 3), (2, 4), (3, 3), (1, 70), (3, 89)]
        check(session, depth, dtype, lambda x: np.tanh(x @ w.astype(np.float64) + b.astype(np.float64)), counts)
        assert session.metrics().plans <= 2


@pytest.mark.parametrize(("arch", "shared_kib"), [(75, 64), (80, 163), (89, 99), (90, 227), (120, 99)])
@pytest.mark.parametrize("either_size", ["large"], indirect=True)
def test_every_variant_compiles_and_fits(arch, shared_kib, either_size):
    dtype = {75: np.float16, 80: np.float32}.get(arch, BFLOAT16)
    node, initializers = n_bits("p", 512, 64, quantized(512, 64, dtype, zeros="packed")[0], x="n")
    body = f"n = SimplifiedLayerNormalization(x, scale) {node} y = MatMul(p, w)"
    initializers |= {"scale": draw(512, dtype=dtype), "w": weight(64, 72, dtype)}
    proto = model(f"({declare('x', np.zeros(0, dtype), ['N', 512])}) => (y) {{ {body} }}", **initializers)
    planner = Planner(open_model(proto).model, Traits(arch, 64, shared_kib << 10), tf32=False)
    launches = [step for step in planner.plan(planner.nominal()).steps if isinstance(step, Launch)]
    assert {"few_tokens", "warpgroup_product" if arch == 90 else "many_tokens"} <= {
        launch.kernel.name for launch in launches
    }
    assert max(launch.shared_bytes for launch in launches) <= shared_kib << 10
    assert all(compile_kernels([launch.kernel for launch in launches], arch)[0])


@pytest.mark.parametrize("either_size", ["large"], indirect=True)
@pytest.mark.parametrize("bits", [4, 16])
def test_cards_without_warpgroups(bits, either_size, monkeypatch):
    monkeypatch.setattr("cudaep.kernels.product_tiles.warpgroups", lambda *_: [])
    test_a_gated_block_is_two_kernels_for_one_token(np.float16, bits)
    test_large_narrow_weights_with_and_without_a_split_depth(np.float16, 448, 136, either_size)


def test_explain_marks_the_variants_that_have_no_work():
    proto = model("(float16[N, 96] x) => (y) { y = MatMul(x, w) }", w=weight(96, 96, np.float16))
    with cudaep.Session(proto) as session:
        session.run({"x": draw(2, 96, dtype=np.float16)})
        library, own = session.explain().splitlines()[-2:]
    assert "cuBLASLt" in library and library.endswith("(for other sizes)")
    assert "own product" in own and not own.endswith("(for other sizes)")


@pytest.mark.parametrize(("dtype", "depth", "features"), [(np.float16, 448, 136), (BFLOAT16, 128, 200)])
@pytest.mark.parametrize("either_size", ["large"], indirect=True)
def test_large_narrow_weights_with_and_without_a_split_depth(dtype, depth, features, either_size):
    w, b = weight(depth, features, dtype), draw(features, dtype=dtype)
    with open_session("p = MatMul(x, w) q = Add(p, b) y = Tanh(q)", depth, dtype, w=w, b=b) as session:
        counts = [(1, 9), (3, 11), (1, 64), (1, 65), (1, 150), (1, 257)]
        check(session, depth, dtype, lambda x: np.tanh(x @ w.astype(np.float64) + b.astype(np.float64)), counts)


def test_a_block_takes_several_tiles():
    w = weight(136, 16 * 140 + 1, np.float32)  # odd, so that float32_tiles.cu has it
    with open_session("y = MatMul(x, w)", 136, np.float32, w=w) as session:
        check(session, 136, np.float32, lambda x: x @ w.astype(np.float64), [(1, 130)])


@pytest.mark.parametrize(
    ("dtype", "bits", "block", "zeros", "depth"),
    [
        (np.float16, 4, 32, None, 2208),
        (np.float16, 4, 16, "packed", 208),
        (np.float16, 4, 128, "packed", 1096),
        (np.float16, 8, 64, "packed", 1344),
        (np.float16, 4, 2048, "float", 4096),
        (BFLOAT16, 4, 256, "packed", 2304),
        (BFLOAT16, 8, 32, None, 96),
        (np.float32, 4, 32, None, 576),
        (np.float32, 8, 128, "float", 320),
        (np.float16, 2, 16, "packed", 80),
        (np.float32, 4, 16, "packed", 35),
    ],
)
@pytest.mark.usefixtures("either_size")
def test_quantized_weights_in_every_format(dtype, bits, block, zeros, depth):
    inputs, w = quantized(depth, 40, dtype, bits, block, zeros)
    body, initializers = n_bits("y", depth, 40, inputs, bits, block)
    with open_session(body, depth, dtype, **initializers) as session:
        check(session, depth, dtype, lambda x: x @ w, [(1, 1), (1, 7), (2, 9), (1, 41), (1, 67), (1, 131)])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, BFLOAT16, np.float32])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("block", [16, 32, 64, 128, 256])
@pytest.mark.usefixtures("either_size")
def test_the_compiler_gets_every_block_size_right(dtype, bits, block):
    test_quantized_weights_in_every_format(dtype, bits, block, "packed", 2400)


def test_quantized_weights_are_not_held_expanded_for_few_tokens():
    inputs, _ = quantized(4096, 2048, np.float16)
    body, initializers = n_bits("y", 4096, 2048, inputs)
    with open_session(body, 4096, np.float16, **initializers) as session:
        session.run({"x": draw(1, 1, 4096, dtype=np.float16)})
        assert session.metrics().resident_bytes == pytest.approx(sum(array.nbytes for array in inputs), abs=64)
        assert session.metrics().peak_device_bytes < 4096 * 2048 * 2


def test_groups_choose_the_scales():
    (codes, scales), w = quantized(64, 8, np.float32)
    groups = np.random.default_rng(0).integers(0, 2, 64).astype(np.int32)
    w = w / scales.repeat(32, 1).T * scales[:, groups].T
    body = 'y = com.microsoft.MatMulNBits<K=64, N=8, block_size=32>(x, c, s, "", g)'
    with open_session(body, 64, np.float32, c=codes, s=scales, g=groups) as session:
        check(session, 64, np.float32, lambda x: x @ w, [(1, 3)])


@pytest.mark.parametrize(
    ("dtype", "bits"), [(np.float16, 16), (np.float16, 4), (BFLOAT16, 16), (np.float32, 32), (np.float32, 4)]
)
@pytest.mark.usefixtures("either_size")
def test_a_gated_block_is_two_kernels_for_one_token(dtype, bits):
    depth, inner = {4: 352, 16: 320, 32: 328}[bits], 224
    scale = draw(depth, dtype=dtype)
    body, initializers, matrices = "n = SimplifiedLayerNormalization<epsilon=1e-6>(x, scale) ", {"scale": scale}, []
    for seed, (name, x, shape) in enumerate(
        [("g", "n", (depth, inner)), ("u", "n", (depth, inner)), ("d", "h", (inner, depth))]
    ):
        if name == "d":
            body += "s = Sigmoid(g) a = Mul(g, s) h = Mul(a, u) "
        if bits == 4:
            inputs, w = quantized(*shape, dtype, seed=seed)
            node, given = n_bits(name, *shape, inputs, x=x)
        else:
            w = weight(*shape, dtype, seed)
            node, given = f"{name} = MatMul({x}, w{name}) ", {f"w{name}": w}
        body, initializers = body + node, initializers | given
        matrices.append(w.astype(np.float64))

    def expected(x):
        n = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * scale.astype(np.float64)
        gate = n @ matrices[0]
        return x + (gate / (1 + np.exp(-gate)) * (n @ matrices[1])) @ matrices[2]

    with open_session(body + "y = Add(x, d)", depth, dtype, **initializers) as session:
        check(session, depth, dtype, expected, [(1, 1), (2, 1), (1, 20), (1, 40), (1, 77), (1, 260)])
        fused = [line for line in session.explain().splitlines() if "for 1 token" in line]
        assert len(fused) == 1
        assert "SimplifiedLayerNormalization" in fused[0] and "Sigmoid" in fused[0]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_infinity_and_nan_stay_in_their_own_row_and_column(dtype):
    w = np.abs(weight(80, 24, dtype)) + dtype(0.01)
    w[3, 5] = np.nan
    x = draw(1, 3, 80, dtype=dtype)
    x[0, 1, 7] = np.inf
    with open_session("y = MatMul(x, w)", 80, dtype, w=w) as session:
        y = session.run({"x": x})["y"]
    np.testing.assert_allclose(y, x.astype(np.float64) @ w.astype(np.float64), atol=5e-3)
