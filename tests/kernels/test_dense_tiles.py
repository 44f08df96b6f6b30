"""Hopper's product for plain weights, in each of its tiles, against float64."""

import dataclasses
import itertools
import re

import numpy as np
import pytest

import cudaep
from cudaep.device import open_device
from cudaep.dtypes import BFLOAT16, FLOAT16, FLOAT32
from cudaep.graph.read import open_model
from cudaep.kernels import dense_tiles
from cudaep.kernels.dense_tiles import DenseTiles
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.kernels.weight_form import Form
from cudaep.plan.steps import Gemm, Launch
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner
from tests.models import declare, draw, model

H100 = Traits(90, 132, 227 << 10)
TOLERANCE = {FLOAT16: 1e-3, BFLOAT16: 8e-3, FLOAT32: 5e-7}


def form(dtype, features, depth, parts=1):
    return Form(dtype, features, depth, 8 * dtype.itemsize, 1, 0, parts, False, False)


def shapes(dtype, tf32=False, parts=1):
    return [shape for shape, _ in dense_tiles._shapes(form(dtype, 768, 768, parts), tf32)]


@pytest.fixture
def only(device, monkeypatch):
    """Gives one tile all products, in a grid of two blocks, so that a small product takes each through several."""
    if open_device(device).traits.arch != 90:
        pytest.skip("it needs sm_90")

    def choose(shape):
        monkeypatch.setattr(
            "cudaep.kernels.product_tiles.variants", lambda w, traits, tf32, _: (shape.fitted(w, traits, tf32),)
        )
        monkeypatch.setattr(DenseTiles, "blocks", lambda *_: 2)

    return choose


def proto(body, x, **initializers):
    return model(f"({declare('x', x, ['N', x.shape[1]])}) => (y) {{ {body} }}", **initializers)


def run(body, x, tf32=False, **initializers):
    with cudaep.Session(proto(body, x, **initializers), allow_tf32=tf32) as session:
        return session.run({"x": x})["y"].astype(np.float64), session.explain()


def weight(depth, features, dtype, seed=0):
    return (draw(depth, features, seed=seed) / depth**0.5).astype(dtype)


def distance(y, wanted):
    return np.linalg.norm(y - wanted) / np.linalg.norm(wanted)


@pytest.mark.parametrize(
    ("dtype", "tf32", "shape"),
    [
        *((FLOAT16, False, shape) for shape in shapes(FLOAT16)),
        *((FLOAT32, False, shape) for shape in shapes(FLOAT32)),
        (BFLOAT16, False, dense_tiles._shapes(form(BFLOAT16, 1024, 1024), False)[-1][0]),
        (FLOAT32, True, shapes(FLOAT32, tf32=True)[2]),
    ],
)
def test_every_tile_with_bias_residual_and_activation(only, dtype, tf32, shape):
    only(shape)
    x, w, b = draw(2 * shape.tokens + 5, 224, dtype=dtype), weight(224, 224, dtype), draw(224, dtype=dtype)
    y, _ = run("p = MatMul(x, w) q = Add(p, b) r = Add(q, x) y = Relu(r)", x, tf32, w=w, b=b)
    x, w, b = (each.astype(np.float64) for each in (x, w, b))
    assert distance(y, np.maximum(x @ w + b + x, 0)) < (3e-4 if tf32 else TOLERANCE[dtype])


@pytest.mark.parametrize(
    ("dtype", "features"), [(FLOAT16, 48), (FLOAT16, 70), (FLOAT16, 73), (FLOAT32, 38), (FLOAT32, 39)]
)
def test_features_that_allow_only_short_runs(only, dtype, features):
    only(shapes(dtype)[0])
    x, w, b = draw(70, 72, dtype=dtype), weight(72, features, dtype), draw(features, dtype=dtype)
    y, _ = run("p = MatMul(x, w) q = Add(p, b) y = Greater(q, b)", x, w=w, b=b)
    assert np.mean(y != (x.astype(np.float64) @ w > 0)) < 2e-3


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_the_sums_of_two_matrices_meet(only, dtype):
    only(shapes(dtype, parts=2)[1])
    x, gate, up = draw(70, 72, dtype=dtype), weight(72, 96, dtype), weight(72, 96, dtype, seed=1)
    y, explained = run("g = MatMul(x, gate) u = MatMul(x, up) a = Relu(g) y = Mul(a, u)", x, gate=gate, up=up)
    x = x.astype(np.float64)
    assert distance(y, np.maximum(x @ gate, 0) * (x @ up)) < TOLERANCE[dtype]
    assert "then generated" in explained


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize("alone", [True, False])
def test_a_norm_that_alone_reads_split_sums_adds_them(only, dtype, alone):
    only(dataclasses.replace(shapes(dtype)[0], splits=4))
    x, w, scale = draw(70, 584, dtype=dtype), weight(584, 64, dtype), draw(64, dtype=dtype)
    ending = "y = Identity(n)" if alone else "t = Transpose(n) u = MatMul(t, p) y = Identity(u)"
    y, explained = run(f"p = MatMul(x, w) n = SimplifiedLayerNormalization(p, scale) {ending}", x, w=w, scale=scale)
    p = x.astype(np.float64) @ w
    n = p / np.sqrt((p * p).mean(-1, keepdims=True) + 1e-5) * scale
    assert distance(y, n if alone else n.T @ p) < 2 * TOLERANCE[dtype]
    (adding,) = (line for line in explained.splitlines() if "partial sums" in line)
    assert ("SimplifiedLayerNormalization" in adding) == alone


def test_a_norm_may_read_two_products_with_split_sums(only):
    only(dataclasses.replace(shapes(FLOAT16)[0], splits=2))
    x, v, w = draw(20, 128, dtype=FLOAT16), weight(128, 32, FLOAT16), weight(128, 32, FLOAT16, seed=1)
    y, _ = run("a = MatMul(x, v) r = Relu(x) b = MatMul(r, w) m = Mul(a, b) y = LogSoftmax(m)", x, v=v, w=w)
    x = x.astype(np.float64)
    m = (x @ v) * (np.maximum(x, 0) @ w)
    assert distance(y, m - np.log(np.exp(m).sum(-1, keepdims=True))) < TOLERANCE[FLOAT16]


def test_float32_is_accurate_at_any_scale_and_over_a_long_depth(only):
    only(shapes(FLOAT32)[0])
    rng = np.random.default_rng(0)
    along = 10 ** rng.uniform(-15, 15, 4096)
    x = (rng.uniform(1, 2, (9, 4096)) * along * 10 ** rng.uniform(-15, 15, (9, 1))).astype(np.float32)
    w = (rng.uniform(1, 2, (4096, 32)) / along[:, None]).astype(np.float32)
    np.testing.assert_allclose(run("y = MatMul(x, w)", x, w=w)[0], x.astype(np.float64) @ w, rtol=1.5e-6)


@pytest.mark.parametrize("splits", [1, 2])
def test_float32_gives_infinities_and_nan_where_plain_products_do(only, splits):
    only(dataclasses.replace(shapes(FLOAT32)[1], splits=splits))
    x, w = draw(20, 72), np.round(weight(72, 80, FLOAT32) * 64) / 64  # no low parts, and some zeros
    x[1, 7], x[2, 70], x[2, 3], x[11, 40], x[13, 9] = np.inf, -np.inf, np.inf, np.nan, np.finfo(np.float32).max
    w[3, 5], w[50, 77], w[60, 33] = np.nan, np.inf, -np.inf
    with np.errstate(invalid="ignore"):
        wanted = (x.astype(np.float64)[:, :, None] * w).sum(1)
    np.testing.assert_allclose(run("y = MatMul(x, w)", x, w=w)[0], wanted, rtol=1e-6, atol=1e-5)


@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
@pytest.mark.parametrize(("tokens", "features"), [(40, 131), (70, 193), (129, 300)])
def test_sizes_that_no_tile_divides(dtype, tokens, features):
    x, w, b = draw(tokens, 128, dtype=dtype), weight(128, features, dtype), draw(features, dtype=dtype)
    y, _ = run("p = MatMul(x, w) y = Add(p, b)", x, w=w, b=b)
    assert distance(y, x.astype(np.float64) @ w + b) < TOLERANCE[dtype]


def test_one_plan_goes_through_its_tiles_as_the_tokens_grow():
    x, w = draw(700, 512, dtype=FLOAT16), weight(512, 256, FLOAT16)
    with cudaep.Session(proto("y = MatMul(x, w)", x, w=w)) as session:
        for tokens in (3, 9, 700):
            y = session.run({"x": x[:tokens]})["y"]
            assert distance(y, x[:tokens].astype(np.float64) @ w) < TOLERANCE[FLOAT16]
        assert session.metrics().plans == 1


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT32], ids=str)
def test_the_tiles_compile_and_leave_nothing_to_the_library(dtype):
    source = proto("y = MatMul(x, w)", draw(1, 384, dtype=dtype), w=weight(384, 384, dtype))
    planner = Planner(open_model(source).model, H100, tf32=False)
    steps = planner.plan(planner.nominal()).steps
    assert not any(isinstance(step, Gemm) for step in steps)
    tiles = [step for step in steps if isinstance(step, Launch) and step.kernel.name == DenseTiles.source]
    assert len(tiles) >= 3 and max(tile.shared_bytes for tile in tiles) <= H100.shared_bytes
    assert all(compile_kernels([tile.kernel for tile in tiles], 90)[0])


@pytest.mark.parametrize(("dtype", "tf32"), [(FLOAT16, False), (FLOAT32, True), (FLOAT32, False)], ids=str)
def test_the_tiles_compile_for_each_width(dtype, tf32):
    """The emulator has no limit on registers."""
    kernels = {}
    for depth, features in itertools.product((768, 2048), (320, 384, 512)):
        source = proto("y = MatMul(x, w)", draw(1, depth, dtype=dtype), w=weight(depth, features, dtype))
        planner = Planner(open_model(source).model, H100, tf32)
        for step in planner.plan(planner.nominal()).steps:
            if isinstance(step, Launch) and step.kernel.name == DenseTiles.source:
                shape = re.findall(
                    r"int (?:TEAMS|TEAM_GROUPS|ROW_TILES|COLUMNS|RESIDENT_BLOCKS) = (\d+)", step.kernel.source
                )
                kernels[tuple(shape)] = step.kernel
    assert len(kernels) >= 6 and all(compile_kernels(list(kernels.values()), 90)[0])


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [FLOAT16, FLOAT32], ids=str)
def test_a_chain_of_short_launches_gives_the_same_bits_on_every_replay(dtype):
    """Each cluster's blocks end while the next launch's begin."""
    weights = {"up": weight(768, 2304, dtype), "down": weight(2304, 768, dtype)}
    layers = " ".join(f"h{i} = MatMul(x{i}, up) x{i + 1} = MatMul(h{i}, down)" for i in range(6))
    x = draw(4100, 768, dtype=dtype)
    both = weights["up"].astype(np.float64) @ weights["down"]
    wanted = x @ np.linalg.matrix_power(both, 6)
    with cudaep.Session(proto(f"x0 = Identity(x) {layers} y = Identity(x6)", x, **weights)) as session:
        for tokens in (33, 77, 197, 600, 1025, 4100):
            first = session.run({"x": x[:tokens]})["y"]
            assert distance(first, wanted[:tokens]) < 4 * TOLERANCE[dtype]
            assert all(np.array_equal(session.run({"x": x[:tokens]})["y"], first) for _ in range(40))
