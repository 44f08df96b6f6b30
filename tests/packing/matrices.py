"""Weights that hold bf16 values, friendly and hostile, and models that read them."""

import ml_dtypes
import numpy as np

import cudaep
from tests.models import declare, model

BF16 = np.dtype(ml_dtypes.bfloat16)
DTYPES = {"bf16": BF16, "f16": np.dtype("f2"), "f32": np.dtype("f4")}
HOSTILE = ["heavy tails", "sparse rows", "one huge outlier", "infinities", "tiny", "any bits"]


def matrix(rows, columns, dtype=BF16, kind="normal", seed=0):
    rng = np.random.default_rng([seed, rows, columns])
    values = 0.02 * (rng.standard_cauchy if kind == "heavy tails" else rng.standard_normal)((rows, columns))
    spots = tuple(rng.integers(0, size, 6) for size in values.shape)
    match kind:
        case "sparse rows":
            values[spots[0]] *= rng.random((6, columns)) < 0.1
        case "one huge outlier":
            values[spots[0][0], spots[1][0]] = 6e4
        case "infinities":
            values[spots] = np.inf, -np.inf, np.nan, 0.0, -0.0, ml_dtypes.finfo(dtype).smallest_subnormal
        case "tiny":
            values *= 100 * float(ml_dtypes.finfo(dtype).smallest_normal)
        case "any bits":
            return rng.integers(0, 256, (rows, columns * dtype.itemsize), np.uint8).view(dtype)
    return values.astype(BF16).astype(dtype)


def layer(dtype=BF16, kind="normal", width=128):
    """Merged products of which one is stored the other way round, a gate, and a last product with a residual."""
    shapes = {"q": (width, 72), "k": (40, width), "gate": (width, 192), "up": (width, 192), "down": (192, width)}
    weights = {name: matrix(*shape, dtype, kind, seed) for seed, (name, shape) in enumerate(shapes.items())}
    x = declare("x", weights["q"], ["N", width])
    body = """a = MatMul(x, q) turned = Transpose(k) b = MatMul(x, turned) r = Relu(x)
        g = MatMul(r, gate) u = MatMul(r, up) m = Mul(g, u) d = MatMul(m, down) y = Add(d, x)"""
    return model(f"({x}) => (a, b, y) {{ {body} }}", **weights)


def tied(table, then="y = Identity(e)"):
    """An embedding that is the head too."""
    body = f"e = Gather(table, ids) {then} turned = Transpose(table) logits = MatMul(y, turned)"
    return model(f"(int64[N] ids) => (y, logits) {{ {body} }}", table=table, gains=np.ones(table.shape[1], table.dtype))


def answers(graph, calls, **options):
    """The bytes of every output of each call, and the metrics."""
    with cudaep.Session(graph, **options) as session:
        return [array.tobytes() for feeds in calls for array in session.run(feeds).values()], session.metrics()


def assert_same_bits(graph, calls, **options):
    packed, metrics = answers(graph, calls, **{"weight_compression": "always", **options})
    raw, plain = answers(graph, calls, weight_compression="off", initializers=options.get("initializers"))
    assert packed == raw
    assert (plain.packed_bytes, plain.compression_ratio, metrics.load_fallbacks) == (0, 1, 0)
    return metrics
