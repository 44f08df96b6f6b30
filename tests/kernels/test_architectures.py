"""Every family of kernel that a session generates compiles for each supported GPU. No driver is needed."""

from contextlib import closing

import pytest

from cudaep.graph.read import open_model
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.kernels.scatter import scatter
from cudaep.kernels.transfer import restride, transfer
from cudaep.ops.elementwise import UNARY
from cudaep.ops.registry import NEWEST_OPSET
from cudaep.plan.steps import Given
from cudaep.plan.traits import Traits
from cudaep.runtime.planner import Planner
from tests.models import model

EVERY_FUNCTION = " ".join(f"f{name} = {name}(x)" for name in UNARY if name not in ("BitwiseNot", "Not"))
FLOATS = f"""{EVERY_FUNCTION} g = Gelu(x) p = Pow(x, x) m = Mod(x, g) r = Mod<fmod=1>(x, g)
    y = Sum(p, m, r, {", ".join(f"f{name}" for name in UNARY if name not in ("BitwiseNot", "Not"))})"""
INTEGERS = "a = Abs(x) s = Sign(x) d = Div(x, a) m = Mod(x, a) p = Pow(x, d) y = Max(s, m, p)"
FAMILIES = {
    "functions of float16": ("float16[N] x", FLOATS),
    "functions of float64": ("double[N] x", FLOATS),
    "functions of integers": ("int32[N] x", INTEGERS),
    "casts": ("double[N, 8] x", "b = Cast<to=16>(x) i = Cast<to=3>(b) u = Cast<to=13>(x) t = Cast<to=9>(i)"
              " h = Cast<to=10>(u) f = Cast<to=10>(t) y = Where(t, h, f)"),
    "64-bit offsets": ("bfloat16[65536, 65536] x", "y = Relu(x)"),
    "transpose": ("float16[M, N] x", "y = Transpose(x)"),
    "concat": ("uint8[N, 8] x", "y = Concat<axis=0>(x, x)"),
    "gather": ("bfloat16[100, 64] x, int32[N] i", "y = Gather(x, i)"),
    "rows within a warp": ("float16[N, 64] x", "y = Softmax(x)"),
    "rows across warps": ("bfloat16[N, 4096] x", "y = LayerNormalization(x, x)"),
    "rows in a loop": ("double[N, 20000] x", "y = Softmax(x)"),
    "rows in two stages": ("float[1, 100001] x", "y = ArgMax<axis=1>(x)"),
    "rows of booleans": ("bool[N, 1000] x", "y = ReduceMax(x)"),
    "windows": ("float16[N, 8, 32, 32] x", "y = MaxPool<kernel_shape=[3, 3], pads=[1, 1, 1, 1]>(x)"),
    "short columns": ("int64[100, N] x", "y = ArgMin(x)"),
    "tiny types": ("double[N, 8] x", "a = Cast<to=17>(x) b = Cast<to=20, saturate=0>(a) c = Cast<to=24>(b)"
                   " d = Cast<to=22>(c) e = Cast<to=23>(d) f = Cast<to=10>(e) y = BitCast<to=4>(f)"),
    "scans": ("bfloat16[N, 4000] x", "a = Constant<value_int=0>() s = LogCumSumExp<axis=1>(x) y = CumSum(s, a)"),
    "selection": ("double[N, 70000] x", "k = Constant<value_ints=[5]>() v, y = TopK(x, k)"),
    "scatters": ("float16[9, 8] x, int64[5000, 1] i, float16[5000, 8] u",
                 's = ScatterND(x, i, u) y = ScatterND<reduction="mean">(s, i, u)'),
    "scatters in one kernel": ("float16[9, 8] x, int64[N, 1] i, float16[N, 8] u",
                               's = ScatterND(x, i, u) y = ScatterND<reduction="add">(s, i, u)'),
    "experts": ("float16[N, 32] x, float16[N, 4] r, uint8[4, 32, 16] w, float16[4, 32] s",
                'y = com.microsoft.QMoE<weights_prepacked=0>(x, r, w, s, "", w, s)'),
    "linear attention": ("float16[1, N, 64] x, float16[1, N, 2] g",
                         'y, s = com.microsoft.LinearAttention<q_num_heads=2, kv_num_heads=2>(x, x, x, "", g, g)'),
    "resizing": ("float[N, 3, 19, 22] x", 's = Constant<value_floats=[1.0, 1.0, 2.0, 2.0]>()'
                 ' y = Resize<mode="linear">(x, "", s)'),
    "determinants": ("float[N, 20, 20] x", "y = Det(x)"),
    "long columns": ("float[1000, 64] x", "y = Softmax<axis=0>(x)"),
}  # fmt: skip


def generated(inputs, body, arch, shared_kib=64):
    with closing(open_model(model(f"({inputs}) => (y) {{ {body} }}", NEWEST_OPSET), None)) as source:
        planner = Planner(source.model, Traits(arch, multiprocessors=64, shared_bytes=shared_kib << 10), tf32=False)
        return planner.plan(planner.nominal()).steps


@pytest.mark.parametrize("arch", [75, 80, 89, 90, 120])
def test_every_family_compiles(arch):
    launches = [launch for inputs, body in FAMILIES.values() for launch in generated(inputs, body, arch)]
    launches += [transfer(Given("blocks"), [], ""), *(make(size) for make in (restride, scatter) for size in (1, 8))]
    cubins, _ = compile_kernels([launch.kernel for launch in launches], arch)
    assert len(cubins) > len(FAMILIES) and all(cubin.startswith(b"\x7fELF") for cubin in cubins)
