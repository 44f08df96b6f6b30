"""Models that reach every family of kernel, at sizes that end within a tile. Most are too large to emulate."""

import functools
import re

import numpy as np
import onnx

import cudaep
from cudaep.ops.registry import NEWEST_OPSET
from cudaep.residency.placement import Place
from tests.generation import decoders
from tests.models import declare, model
from tests.reliability import unplanned
from tests.residency.paged import at_random, everywhere
from tests.runtime.cases import View


def drawn(declaration, rng, **sizes):
    """An array for a text like `float16[N, 8] x`. Integers lie below the number after their name, as in `i<9`."""
    kind, axes, name, bound = re.fullmatch(r"(\w+)\[(.*)\] (\w+)(?:<(\d+))?", declaration).groups()
    dtype = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.DataType.Value(kind.upper()))
    axes = re.findall(r"\w+", axes)
    shape = [sizes.get(axis) or int(axis) for axis in axes]
    if dtype.kind in "iub":
        return name, axes, rng.integers(0, int(bound or (2 if dtype.kind == "b" else 127)), shape, dtype)
    bits = np.array(0.05 * rng.standard_normal(shape, np.float32)).view(np.uint32)
    return name, axes, np.array(bits & 0xFFFF0000, np.uint32).view(np.float32).astype(dtype)  # so that weights pack


def session(inputs, body, weights="", sizes=(3,), constants=None, **options):
    """Runs `body` once for each size of the axis N."""

    def run():
        rng = np.random.default_rng(0)
        calls = [[drawn(each, rng, N=size) for each in inputs.split("; ")] for size in sizes]
        stored = {name: array for name, _, array in (drawn(each, rng) for each in weights.split("; ") if each)}
        declared = ", ".join(declare(name, array, axes) for name, axes, array in calls[0])
        graph = model(f"({declared}) => (y) {{ {body} }}", NEWEST_OPSET, **stored, **constants or {})
        with cudaep.Session(graph, allocator="plain", capture="off", **options) as opened:
            for call in calls:
                opened.run({name: array for name, _, array in call})

    return run


def generation(form, **options):
    def run():
        with cudaep.Generator(decoders.decoder(form), **options) as generator:
            list(generator.generate(decoders.prompt_of(21), max_new_tokens=4))
            list(generator.generate(decoders.prompt_of(5), max_new_tokens=3, temperature=0.8, top_k=20, top_p=0.9))

    return run


def product(kind, depth, features, sizes, **options):
    """A norm, a gate and a residual, as in a decoder."""
    body = """n = RMSNormalization(x, scale) g = MatMul(n, gate) u = MatMul(n, up) s = Sigmoid(g) m = Mul(s, u)
        d = MatMul(m, down) y = Add(d, x)"""
    wide, narrow = f"{kind}[{depth}, {features}]", f"{kind}[{features}, {depth}]"
    return session(
        f"{kind}[N, {depth}] x", body, f"{kind}[{depth}] scale; {wide} gate; {wide} up; {narrow} down", sizes, **options
    )


def quantized(depth, features, sizes, bits=4, block=32):
    attributes, blocks = f"K={depth}, N={features}, bits={bits}, block_size={block}", f"{features}, {depth // block}"
    body = f"p = com.microsoft.MatMulNBits<{attributes}>(x, w, s) y = Relu(p)"
    weights = f"uint8[{blocks}, {block * bits // 8}] w<255; float16[{blocks}] s"
    return session(f"float16[N, {depth}] x", body, weights, sizes)


def attention(kind, head, sizes, keys="N", attributes="", mask=""):
    inputs = f"{kind}[2, 4, N, {head}] q; {kind}[2, 2, {keys}, {head}] k; {kind}[2, 2, {keys}, {head}] v"
    return session(
        inputs + (mask and f"; {mask} m"), f"y = Attention{attributes}(q, k, v{mask and ', m'})", sizes=sizes
    )


def grouped(queries, past, head=128):
    cache, table = f"bfloat16[2, 2, {past}, {head}]", f"bfloat16[{past + queries}, {head // 2}]"
    body = """y, a, b = com.microsoft.GroupQueryAttention<num_heads=8, kv_num_heads=2, do_rotary=1>(
        x, "", "", k, v, last, total, cos, sin)"""
    lengths = {"last": np.full(2, past + queries - 1, np.int32), "total": np.int32(past + queries)}
    inputs = f"bfloat16[2, {queries}, {12 * head}] x; {cache} k; {cache} v"
    return session(inputs, body, f"{table} cos; {table} sin", constants=lengths)


def convolution(kind, x, w, attributes="", then="Relu(c)", operator="Conv", sizes=(3,)):
    return session(f"{kind}[N, {x}] x", f"c = {operator}{attributes}(x, w) y = {then}", f"{kind}[{w}] w", sizes)


def strided():
    x, y = (View(np.ones((37, 301), np.float32), np.transpose) for _ in range(2))
    with cudaep.Session(model("(float[M, N] x) => (y) { y = Relu(x) }"), allocator="plain") as opened:
        opened.run({"x": x}, out={"y": y})


_PADDED = "<pads=[1, 1, 1, 1]>"
_packed = functools.partial(product, weight_compression="always")
_raw = functools.partial(product, weight_compression="off")

# The slowest come first.
CASES = {
    "small products of many tokens": _raw("float16", 392, 1544, (1100,)),
    "int4 products of many tokens": quantized(1088, 8200, (300,)),
    "packed products of many tokens": _packed("bfloat16", 1024, 4224, (300,)),
    "packed products": _packed("float16", 1024, 4224, (1, 7, 61)),
    "raw products": _raw("float16", 1024, 4232, (1, 21, 77)),
    "int4 products": quantized(2048, 2056, (1, 7, 61)),
    "large float32 products": _raw("float", 1024, 4232, (21, 61)),
    "large packed float32 products": _packed("float", 1024, 4224, (21,)),
    "int4 products of short blocks": quantized(2064, 8200, (9, 61), block=16),
    "small products": _raw("float16", 392, 1544, (1, 7, 77)),
    "float32 products": _raw("float", 136, 200, (1, 7, 77, 1100)),
    "packed float32 products": _packed("float", 128, 136, (1, 77)),
    "small int8 products": quantized(896, 136, (1, 7, 21, 77), bits=8),
    "experts": session(
        "float16[N, 136] x; float16[N, 5] r",
        'y = com.microsoft.MoE<k=2, activation_type="silu">(x, r, up, "", down)',
        "float16[5, 200, 136] up; float16[5, 136, 200] down",
        (1, 77),
    ),
    "paged decode": generation("grouped", allocator="plain", placement=everywhere(Place.STREAM, 60_000)),
    "partly paged decode": generation("concat", placement=at_random(1, (Place.KEEP, Place.STREAM))),
    "resident decode": generation("grouped", allocator="plain", capture="off"),
    "causal attention": attention("bfloat16", 128, (9, 33, 300), attributes="<is_causal=1>"),
    "long attention": attention("float16", 128, (4300,), keys=300, attributes="<is_causal=1>"),
    "linear attention": session(
        "float16[2, N, 136] q; float16[2, N, 144] v",
        'y, s = com.microsoft.LinearAttention<update_rule="linear", q_num_heads=2, kv_num_heads=2>(q, q, v)',
        sizes=(1, 37),
    ),
    "masked attention": attention("float16", 64, (9, 77, 300), mask="float16[2, 1, 1, N]"),
    "narrow attention": attention("float16", 40, (3, 77), keys=131, mask="bool[N, 131]"),
    "float32 attention": attention("float", 32, (1, 77), keys=131),
    "attention over a cache": grouped(1, 2001),
    "attention of a prompt": grouped(77, 0, head=64),
    "convolution": convolution("float16", "64, 19, 23", "72, 64, 3, 3", _PADDED, "Tanh(c)"),
    "convolutions in a row": session(
        "float16[N, 64, 19, 23] x",
        f"a = Conv{_PADDED}(x, u) t = Tanh(a) b = Conv(t, v) s = Sigmoid(b) y = GlobalAveragePool(s)",
        "float16[72, 64, 3, 3] u; float16[136, 72, 1, 1] v",
        (1, 40),
    ),
    "deep convolution": convolution("float16", "512, 7, 7", "512, 512, 3, 3", _PADDED, sizes=(3, 130)),
    "float32 convolution": convolution("float", "256, 7, 5", "40, 256, 3, 3", _PADDED),
    "convolution in patches": convolution("float", "32, 61, 63", "24, 32, 3, 3", _PADDED, sizes=(8,)),
    "convolution of one axis": convolution("float16", "24, 301", "40, 24, 5", "<dilations=[3], pads=[6, 6]>"),
    "first convolution": convolution("float16", "3, 45, 45", "64, 3, 7, 7", "<strides=[2, 2], pads=[3, 3, 3, 3]>"),
    "depthwise convolution": convolution("float16", "24, 19, 23", "24, 1, 3, 3", "<group=24, strides=[2, 2]>"),
    "planar convolution": convolution(
        "float", "5, 19, 24", "5, 1, 3, 3", "<group=5, pads=[1, 1, 1, 1]>", "Identity(c)"
    ),
    "transposed convolution": convolution(
        "float16", "16, 9, 7", "16, 24, 3, 3", "<strides=[2, 2]>", operator="ConvTranspose"
    ),
    "integer products": session(
        "float[N, 1544] x",
        "q, s, z = DynamicQuantizeLinear(x) y = MatMulInteger(q, w, z)",
        "int8[1544, 200] w",
        (3, 300, 1100),
    ),
    "integer convolution": session("uint8[N, 32, 19, 23] x", f"y = ConvInteger{_PADDED}(x, w)", "int8[40, 32, 3, 3] w"),
    "recurrence": session(
        "float[7, N, 24] x",
        'y = LSTM<hidden_size=72, direction="bidirectional">(x, w, r)',
        "float[2, 288, 24] w; float[2, 288, 72] r",
        (3, 37),
    ),
    "recurrence in two phases": session(
        "float16[7, N, 24] x; int32[N] n<8",
        "y = GRU(x, w, r, b, n)",
        "float16[1, 111, 24] w; float16[1, 111, 37] r; float16[1, 222] b",
        (3, 37),
    ),
    "packed table": session(
        "int64[N] i<300",
        "e = Gather(w, i) t = Transpose(w) y = MatMul(e, t)",
        "bfloat16[300, 256] w",
        weight_compression="always",
    ),
    "elements": session(
        "float16[N, 37] x; float16[37] b", "a = Add(x, b) g = Gelu(a) y = Cast<to=3>(g)", sizes=(1, 1001)
    ),
    "transposes": session("float16[N, 67, 131] x", "y = Transpose<perm=[0, 2, 1]>(x)"),
    "joins and gathers": session("uint8[N, 7] x; int32[33] i<6", "c = Concat<axis=0>(x, x) y = Gather(c, i)"),
    "short rows": session("float16[N, 77] x", "y = Softmax(x)", sizes=(1, 301)),
    "rows across warps": session("bfloat16[N, 4104] x; bfloat16[4104] g", "y = LayerNormalization(x, g)"),
    "rows in a loop": session("double[N, 20001] x", "y = Softmax(x)"),
    "rows in two stages": session("float[1, 100001] x", "y = ArgMax<axis=1>(x)"),
    "columns": session("float[1001, 67] x", "y = Softmax<axis=0>(x)"),
    "windows": session("float16[N, 8, 31, 33] x", "y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)"),
    "moments": session(
        "float16[N, 8, 33, 35] x",
        "c = Conv(x, w) y = GroupNormalization<num_groups=8>(c, g, g)",
        "float16[64, 8, 1, 1] w; float16[64] g",
    ),
    "strided arrays": strided,
    "restriding": unplanned.restriding,
    "laying weights out": unplanned.laying_out,
    "packing weights": unplanned.packing_weights,
    "clocks": unplanned.clocks,
    "resizing": session(
        "float[N, 3, 19, 22] x", 'y = Resize<mode="linear">(x, "", s)', constants={"s": np.float32([1, 1, 2, 2])}
    ),
    "sampling": session("float[N, 3, 19, 23] x; float[N, 7, 9, 2] g", "y = GridSample(x, g)"),
    "regions": session("float[2, 8, 19, 23] x; float[N, 4] r; int64[N] i<2", "y = RoiAlign<output_height=3>(x, r, i)"),
    "scans": session("float[N, 40001] x", "y = CumSum(x, one)", constants={"one": 1}),
    "selection": session("float[N, 70001] x", "v, y = TopK(x, k)", constants={"k": [5]}),
    "sorting": session("float16[N, 9001] x", "v, y = TopK(x, k)", constants={"k": [5001]}),
    "scatters": session(
        "float16[9, 8] x; int64[5001, 1] i<9; float16[5001, 8] u",
        's = ScatterND(x, i, u) y = ScatterND<reduction="add">(s, i, u)',
    ),
    "scattered elements": session(
        "float[33, 77] x; int64[33, 51] i<77; float[33, 51] u", 'y = ScatterElements<axis=1, reduction="add">(x, i, u)'
    ),
    "nonzero": session("bool[N, 1001] x", "y = NonZero(x)"),
    "suppression": session(
        "float[2, 301, 4] b; float[2, 3, 301] s",
        "y = NonMaxSuppression(b, s, most, overlap)",
        constants={"most": [50], "overlap": np.float32([0.5])},
    ),
    "determinants": session("float[N, 21, 21] x", "y = Det(x)"),
    "Fourier transforms": session("float[N, 400, 1] x", "y = DFT(x)"),
    "random numbers": session("float[N, 7] x", "y = RandomNormalLike(x)"),
}
