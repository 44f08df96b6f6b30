"""Random graphs of QuantizeLinear and DequantizeLinear pairs. Scales are powers of two, so every way is exact."""

import os

import numpy as np
import pytest
from onnx.reference import ReferenceEvaluator

import cudaep
from cudaep.residency.placement import Place
from tests.models import compute, model
from tests.residency.paged import everywhere

WIDTH = 16


class Graph:
    """Every tensor is [N, WIDTH, 4, WIDTH], and has just been dequantized."""

    def __init__(self, seed):
        self.rng, self.lines, self.constants = np.random.default_rng(seed), [], {}
        self.tensors = [self.requantized("x")]

    def node(self, op, *inputs):
        names = [each if isinstance(each, str) else f"c{len(self.lines)}_{i}" for i, each in enumerate(inputs)]
        self.constants |= {name: each for name, each in zip(names, inputs, strict=True) if name is not each}
        self.lines.append(f"v{len(self.lines)} = {op}({', '.join(names)})")
        return f"v{len(self.lines) - 1}"

    def parameters(self, least, *shape):
        kind = (np.uint8, np.int8)[self.rng.integers(2)]
        zero = self.rng.integers(0, 3, shape) * 5 + 128 * (kind is np.uint8)
        return np.asarray(2.0 ** -self.rng.integers(least, least + 2, shape), np.float32), np.asarray(zero, kind)

    def requantized(self, x):
        parameters = self.parameters(3)
        return self.node("DequantizeLinear", self.node("QuantizeLinear", x, *parameters), *parameters)

    def weight(self, axis, *shape):
        scale, zero = self.parameters(6, *shape[axis : axis + self.rng.integers(2)])
        codes = self.rng.integers(-20, 20, shape) + 128 * (zero.dtype == np.uint8)
        return self.node(f"DequantizeLinear<axis={axis}>", codes.astype(zero.dtype), scale, zero)

    def grow(self):
        x, other = self.tensors[-self.rng.integers(1, min(len(self.tensors), 2) + 1)], self.rng.choice(self.tensors)
        match self.rng.integers(8):
            case 0:
                group = self.rng.choice([1, 2, WIDTH])
                w = self.weight(0, WIDTH, WIDTH // group, 3, 1)
                y = self.node(f"Conv<pads=[1, 0, 1, 0], group={group}>", x, w, self.weight(0, WIDTH))
            case 1:  # weights large enough to be merged
                a, b = (self.node("MatMul", x, self.weight(1, WIDTH, 17 * WIDTH)) for _ in range(2))
                a, b = (self.requantized(self.node("Add", each, self.weight(0, 17 * WIDTH))) for each in (a, b))
                y = self.node("Slice", self.node("Sub", a, b), *(np.array([n]) for n in (7, 7 + WIDTH, 3)))
            case 2:
                y = self.node("Add", self.node("MatMul", x, self.weight(1, WIDTH, WIDTH)), other)
            case 3:
                scores = self.node("MatMul", x, self.node("Transpose<perm=[0, 1, 3, 2]>", other))
                y = self.node("MatMul", self.requantized(self.node("Mul", scores, np.float32(1 / 64))), other)
            case 4:
                y = self.node("Add", x, other)
            case 5:
                y = self.node("Transpose<perm=[0, 3, 2, 1]>", x)
            case 6:
                y = self.node("MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>", x)
            case _:
                y = self.node("Gather<axis=1>", self.node("Relu", x) if x == other else x, self.rng.permutation(WIDTH))
        self.tensors.append(self.requantized(y))


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUDAEP_TEST_SEEDS", "3"))))
def test_against_the_reference(seed):
    graph = Graph(seed)
    for _ in range(5):
        graph.grow()
    outputs = ", ".join(dict.fromkeys([graph.tensors[-1], graph.rng.choice(graph.tensors)]))
    proto = model(f"(float[N, {WIDTH}, 4, {WIDTH}] x) => ({outputs}) {{ {' '.join(graph.lines)} }}", **graph.constants)
    x = {"x": graph.rng.standard_normal((1 + seed % 2, WIDTH, 4, WIDTH), np.float32) * 3}
    for got, want in zip(cudaep.run(proto, x).values(), ReferenceEvaluator(proto).run(None, x), strict=True):
        np.testing.assert_array_equal(got, want)


def test_streamed_weights_give_the_same_bits():
    graph = Graph(0)
    y = graph.tensors[0]
    for depth, features in (WIDTH, 320), (320, 48), (48, 96):
        y = graph.requantized(graph.node("MatMul", y, graph.weight(1, depth, features)))
    proto = model(f"(float[N, {WIDTH}] x) => ({y}) {{ {' '.join(graph.lines)} }}", **graph.constants)
    x = {"x": graph.rng.standard_normal((5, WIDTH), np.float32) * 3}
    (want,) = ReferenceEvaluator(proto).run(None, x)
    with cudaep.Session(proto, placement=everywhere(Place.STREAM)) as session:
        for _ in range(3):
            np.testing.assert_array_equal(session.run(x)[y], want)
        assert session.metrics().streamed_bytes > 320 * 48


@pytest.mark.parametrize(("op", "shapes"), [("MatMul", [(1, -1), (-1, 1)]), ("Conv", [(1, -1, 1, 1)] * 2)])
def test_a_product_of_real_numbers_does_not_wrap_where_its_codes_would(op, shapes):
    inputs = {name: np.full(40_000, 255, np.uint8).reshape(shape) for name, shape in zip("xw", shapes, strict=True)}
    y = compute(f"a = DequantizeLinear(x, s) b = DequantizeLinear(w, s) y = {op}(a, b)", inputs, s=np.float32(1 / 255))
    assert y.item() == pytest.approx(40_000, 1e-3)


def test_codes_are_rounded_on_their_way_through_a_narrow_float():
    body = "h = DequantizeLinear<output_dtype=10>(x, s, z) y = QuantizeLinear(h, s, z)"
    y = compute(body, {"x": np.array([2049, 4099], np.uint16)}, 23, s=np.float32(1), z=np.uint16(0))
    assert y.tolist() == [2048, 4100]
