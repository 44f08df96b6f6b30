"""A decoder's large products on sm_90: every width of tile, several rounds of them, and a split depth."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import cudaep
from cudaep.graph.model import Model
from tests.kernels.test_product import TOLERANCE, check, n_bits, open_session, quantized
from tests.models import declare, draw, model
from tests.packing.matrices import BF16, assert_same_bits, matrix


@pytest.fixture(autouse=True)
def as_a_large_decoder(monkeypatch):
    monkeypatch.setattr("cudaep.kernels.weight_form.SMALL_WEIGHT", 0)
    monkeypatch.setattr(Model, "is_decoder", True)


@pytest.fixture
def few_blocks(monkeypatch):
    """So that small weights take several rounds."""
    monkeypatch.setattr("cudaep.kernels.warpgroup_product.Warpgroups.blocks", lambda *_: 4)


def gated(depth, features, dtype, kind="normal"):
    gate, up = (matrix(depth, features, np.dtype(dtype), kind, seed) for seed in range(2))
    body = "g = MatMul(x, gate) u = MatMul(x, up) s = Sigmoid(g) y = Mul(s, u)"
    return model(f"({declare('x', gate, ['N', depth])}) => (y) {{ {body} }}", gate=gate, up=up), gate, up


def check_gated(depth, features, dtype, counts):
    graph, gate, up = gated(depth, features, dtype)
    with cudaep.Session(graph) as session:
        for tokens in counts:
            x = draw(tokens, depth, dtype=dtype)
            wide = x.astype(np.float32)
            expected = wide @ up.astype(np.float32) / (1 + np.exp(-wide @ gate.astype(np.float32)))
            errors = np.linalg.norm(session.run({"x": x})["y"] - expected, axis=1) / np.linalg.norm(expected, axis=1)
            assert errors.max() < TOLERANCE[np.dtype(dtype).type], tokens
        assert "cuBLASLt" not in session.explain() and "unpack" not in session.explain()


@pytest.mark.usefixtures("few_blocks")
def test_rounds_of_tiles():
    check_gated(128, 336, BF16, (33, 100, 150, 530))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [np.float16, BF16])
@pytest.mark.parametrize(("depth", "features"), [(4096, 1040), (448, 9008)])
def test_every_division(dtype, depth, features):
    check_gated(depth, features, dtype, (*range(9, 600, 23), 1024, 2049, 5000))


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize("features", [37, 600])
def test_a_split_last_round_with_a_bias(features):
    w, b = matrix(1024, features, np.dtype("f2")), draw(features, dtype=np.float16)
    with open_session("p = MatMul(x, w) y = Add(p, b)", 1024, np.float16, w=w, b=b) as session:
        check(session, 1024, np.float16, lambda x: x @ w.astype(np.float64) + b, [(1, 9), (1, 65)])


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize("decoder", [True, False])
def test_a_weight_in_parts_takes_in_its_reader_unless_a_part_needs_the_library(decoder, monkeypatch):
    monkeypatch.setattr("cudaep.schedule.products.PART_BYTES", 128 * 256 * 2)
    monkeypatch.setattr("cudaep.kernels.dense_tiles.LEAST_WEIGHT", 1 << 30)
    monkeypatch.setattr(Model, "is_decoder", decoder)
    w, scale = matrix(128, 600, np.dtype("f2")), draw(600, dtype=np.float16)
    body = "p = MatMul(x, w) q = Mul(p, scale) y = Cast<to=1>(q)"
    with cudaep.Session(model(f"({declare('x', w, ['N', 128])}) => (y) {{ {body} }}", w=w, scale=scale)) as session:
        for tokens in (1, 70):
            x = draw(tokens, 128, dtype=np.float16)
            expected = x.astype(np.float32) @ w.astype(np.float32) * scale
            np.testing.assert_allclose(session.run({"x": x})["y"], expected, rtol=3e-3, atol=1e-3)
        assert ("; then" in session.explain()) == decoder


@pytest.mark.usefixtures("few_blocks")
@pytest.mark.parametrize("kind", ["heavy tails", "infinities"])
def test_packed_weights_give_the_same_bits(kind, monkeypatch):
    monkeypatch.setattr("cudaep.residency.packer.escapes_per_tile", lambda *_: 0.0)
    feeds = [{"x": draw(tokens, 192, dtype=BF16)} for tokens in (40, 140)]
    assert assert_same_bits(gated(192, 176, BF16, kind)[0], feeds).packed_bytes


@pytest.mark.parametrize(
    ("dtype", "bits", "block", "zeros"),
    [
        (np.float16, 4, 32, "packed"),
        (np.float16, 4, 64, "packed"),
        (BF16.type, 4, 32, "float"),
        (np.float16, 8, 32, "packed"),
        (BF16.type, 8, 128, None),
    ],
)
@pytest.mark.parametrize("depth", [576, 640])
def test_quantized_formats(dtype, bits, block, zeros, depth):
    inputs, w = quantized(depth, 40, dtype, bits, block, zeros)
    body, initializers = n_bits("y", depth, 40, inputs, bits, block)
    with open_session(body, depth, dtype, **initializers) as session:
        check(session, depth, dtype, lambda x: x @ w, [(1, 41), (1, 67)])
        assert "expand" not in session.explain()


@pytest.mark.parametrize(
    ("node", "expected"), [("Gemm<alpha=0.0625>(x, w)", 4400), ("Gemm(x, w, b)", 60_160), ("Gemm(x, w, c)", 60_160)]
)
def test_a_sum_beyond_float16_that_its_node_brings_back(node, expected):
    x, w = np.full((20, 64), 100, np.float16), np.full((64, 16), 11, np.float16)
    c = np.full((20, 16), -10_240, np.float16)
    with cudaep.Session(model(f"(float16[20, 64] x) => (y) {{ y = {node} }}", w=w, b=c[0], c=c)) as session:
        assert (session.run({"x": x})["y"] == expected).all()


@pytest.mark.gpu
def test_split_tiles_keep_their_bits_while_sessions_compete_for_the_card():
    graph = gated(4096, 1040, np.float16)[0]
    feeds = [{"x": draw(tokens, 4096, dtype=np.float16)} for tokens in (24, 77, 231)]
    with cudaep.Session(graph) as alone:
        expected = [alone.run(feed)["y"] for feed in feeds]

    def repeat(_):
        with cudaep.Session(graph) as session:
            for _ in range(200):
                for feed, y in zip(feeds, expected, strict=True):
                    np.testing.assert_array_equal(session.run(feed)["y"].view(np.uint16), y.view(np.uint16))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(repeat, range(4)))
