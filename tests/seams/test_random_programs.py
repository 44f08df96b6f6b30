"""Random programs over vectors whose lengths depend on data, against ONNX Runtime."""

import itertools
import os
import random

import numpy as np
import onnxruntime
import pytest

import cudaep
from tests.models import model

CONSTANTS = {
    "zero": np.float32(0),
    "one": np.float32(1),
    "three": np.float32(3),
    "w": np.float32(np.arange(100) % 7 - 3),
    "i0": 0,
    "i1": 1,
    "i3": 3,
    "v0": [0],
    "v1": [1],
    "v4": [4],
    "flat": [-1],
    "yes": True,
}


class Program:
    """Every vector holds small whole numbers, so that both engines take the same branches."""

    def __init__(self, seed):
        self.random, self.names = random.Random(seed), itertools.count()

    def block(self, vectors, length, depth):
        """Its lines, and the vectors that it can see afterwards."""
        lines, vectors = [], list(vectors)
        for _ in range(length):
            a, b = (self.random.choice(vectors[-3:] if self.random.random() < 0.7 else vectors) for _ in "ab")
            t = f"t{next(self.names)}"
            lines.append(self.step(a, b, t, vectors, depth).replace("$", t))
            vectors.append(t)
        return " ".join(lines), vectors

    def body(self, vectors, depth):
        lines, seen = self.block(vectors, self.random.randint(1, 3), depth + 1)
        return lines, seen[-1]

    def step(self, a, b, t, vectors, depth):
        small = f"$s = ReduceSum<keepdims=0>({b}) $a = Abs($s) $i = Cast<to=7>($a) $n = Mod($i, i3) "
        kind = self.random.randrange(14 if depth < 2 else 11)
        if kind == 11:
            (first, x), (second, y) = self.body(vectors, depth), self.body(vectors, depth)
            yes, no = f"g () => (float[] {x}) {{ {first} }}", f"g () => (float[] {y}) {{ {second} }}"
            return f"{small} $c = Equal($n, i1) $ = If($c) <then_branch = {yes}, else_branch = {no}>"
        if kind > 11:
            lines, result = self.body([*vectors, f"{t}v"], depth)
            head = "(int64 $j, bool $c, float[] $v) => (bool $d, float[] $r, float $e)"
            tail = f"$r = Slice({result}, v0, v4) $e = ReduceSum<keepdims=0>($r) $d = Identity($c)"
            loop = f"$l, $t = Loop({'$n' if kind == 12 else 'i3'}, yes, {a}) <body = g {head} {{ {lines} {tail} }}>"
            return f"{small} {loop} $f = Reshape($t, flat) $ = Concat<axis=0>($l, $f)"
        return [
            f"$ = Neg({a})",
            f"$ = Concat<axis=0>({a}, {b})",
            f"$k = Greater({a}, zero) $ = Compress({a}, $k)",
            f"$k = NonZero({a}) $f = Reshape($k, flat) $ = Cast<to=1>($f)",
            f"$ = Unique({a})",
            f"{small} $e = Unsqueeze($n, v0) $ = Slice({a}, $e, v4)",
            f"{small} $r = Range(i0, $n, i1) $f = Cast<to=1>($r) $ = Concat<axis=0>($f, {a})",
            f"$s = ReduceSum({b}) $m = Mod<fmod=1>($s, three) $ = Sub({a}, $m)",
            f"$n = Shape({a}) $ = Slice(w, v0, $n)",
            f"$n = Shape({a}) $m = Shape({b}) $k = Min($n, $m) "
            f"$x = Slice({a}, v0, $k) $y = Slice({b}, v0, $k) $ = Add($x, $y)",
            f"$ = Identity({a})",
        ][kind]


@pytest.mark.parametrize("seed", range(int(os.environ.get("CUDAEP_RANDOM_PROGRAMS", 8))))
def test_a_program_agrees_with_onnx_runtime(seed):
    lines, vectors = Program(seed).block(["x", "z"], 6, 0)
    outputs = ", ".join(f"float[] {name}" for name in vectors[-3:])
    proto = model(f"(float[N] x, float[M] z) => ({outputs}) {{ {lines} }}", **CONSTANTS)
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    peer, rng = onnxruntime.InferenceSession(proto.SerializeToString(), options), np.random.default_rng(seed)
    with cudaep.Session(proto) as session:
        feeds = [{name: np.float32(rng.integers(-2, 4, rng.integers(1, 7))) for name in "xz"} for _ in range(3)]
        for feed in feeds * 2:
            for got, expected in zip(session.run(feed).values(), peer.run(None, feed), strict=True):
                np.testing.assert_array_equal(got, expected, strict=True)
