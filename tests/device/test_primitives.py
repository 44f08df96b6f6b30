"""kernels/primitives.cuh and its host twins give the same answers."""

import math
from fractions import Fraction

import ml_dtypes
import numpy as np
import pytest

from cudaep.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, FLOATS, INTEGERS, SUPPORTED, c_name
from cudaep.kernels.nvrtc import compile_kernels
from cudaep.plan.steps import Launch

DTYPES = sorted(SUPPORTED, key=str)
pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")


def apply(bench, x, *columns):
    """Each (dtype, expression) of every element `x`. The source must compile for the oldest GPU too."""
    outs = [bench.allocate(len(x) * dtype.itemsize) for dtype, _ in columns]
    parameters = "".join(f", {c_name(dtype)}* out{j}" for j, (dtype, _) in enumerate(columns))
    body = "".join(f"out{j}[i] = {expression};" for j, (_, expression) in enumerate(columns))
    kernel = bench.kernel(f"const {c_name(x.dtype)}* in{parameters}", f"const auto x = in[i]; {body}")
    compile_kernels([kernel], 75)
    threads = math.gcd(len(x), 64)
    bench.run(Launch(kernel, len(x) // threads, threads, (bench.put(x), *outs)))
    return [bench.get(out, len(x), dtype) for out, (dtype, _) in zip(outs, columns, strict=True)]


def awkward_values(dtype):
    if dtype == BOOL:
        return np.array([False, True])
    ties = [2**top + 2 ** (top - bits) * odd for top in (14, 30, 62) for bits in (8, 11) for odd in (1, 3)]
    edges = [0, 3, 300, 65504, 65520, *ties, *(2**bits for bits in (7, 8, 15, 16, 31, 32, 63, 64))]
    integers = [sign * edge + nudge for edge in edges for sign in (1, -1) for nudge in (-1, 0, 1)]
    if dtype in INTEGERS:
        return np.array([n for n in integers if np.iinfo(dtype).min <= n <= np.iinfo(dtype).max], dtype)
    floats = [0.0, 0.5, 1.9, 2**-24, 2**-25, 3 * 2**-25, 2**-134, 1e-300, 1 + 2**-8, 1 + 2**-11, 65520, 1e300, np.inf]
    floats = [sign * x * nudge for x in floats for sign in (1, -1) for nudge in (1 - 2**-40, 1, 1 + 2**-40)]
    return np.array([*map(float, integers), *floats, np.nan]).astype(dtype)


def cast(x, dtype):
    """In exact arithmetic."""
    if dtype == BOOL:
        return x != 0
    if dtype in FLOATS:
        if x == 0 or not math.isfinite(x):
            return float(x)
        info = ml_dtypes.finfo(dtype)
        unit = Fraction(2) ** (max(math.frexp(x)[1] - 1, info.minexp) - info.nmant)
        rounded = float(round(Fraction(x) / unit) * unit)
        return math.copysign(math.inf if abs(rounded) > float(info.max) else rounded, x)
    if isinstance(x, float):
        limits = np.iinfo(dtype if dtype.itemsize >= 4 else np.int32)
        x = 0 if math.isnan(x) else int(min(max(x, limits.min), limits.max))
    return (x - np.iinfo(dtype).min) % 2 ** (8 * dtype.itemsize) + np.iinfo(dtype).min


def plain(array):
    return (array.astype(float) if array.dtype in FLOATS else array).tolist()


@pytest.mark.parametrize("source", DTYPES, ids=str)
def test_convert_rounds_once_saturates_and_wraps(bench, source):
    x = awkward_values(source)
    results = apply(bench, x, *((dtype, f"convert<{c_name(dtype)}>(x)") for dtype in DTYPES))
    for dtype, result in zip(DTYPES, results, strict=True):
        assert list(map(repr, plain(result))) == [repr(cast(value, dtype)) for value in plain(x)], dtype


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_every_narrow_float_widens_and_every_tie_narrows(bench, dtype):
    every = np.arange(2**16, dtype=np.uint16).view(dtype)
    (wide,) = apply(bench, every, (FLOAT32, "convert<f32>(x)"))
    np.testing.assert_array_equal(wide, every.astype(FLOAT32))
    ties = wide / 2 + np.roll(wide, 1) / 2
    x = np.concatenate([wide, ties, np.nextafter(ties, np.inf), np.nextafter(ties, -np.inf)])
    name = c_name(dtype)
    narrowed = f"convert<{name}>(x)", f"narrow<{name}>({{x, 1.f}}).v[0]", f"narrow<{name}>({{1.f, 2.f, 3.f, x}}).v[3]"
    for result in apply(bench, x, *((dtype, expression) for expression in narrowed)):
        np.testing.assert_array_equal(result.astype(FLOAT32), x.astype(dtype).astype(FLOAT32))


@pytest.mark.parametrize(("name", "count"), [("bool", 1), ("u8", 2), ("f16", 3), ("f16", 4), ("bf16", 8), ("f64", 4)])
def test_packs_keep_the_order_of_their_elements(bench, name, count):
    width = {"bool": 1, "u8": 1, "f64": 8}.get(name, 2)
    x = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, (32, count, width), np.uint8)
    body = f"""auto pack = load<{count}>(in + i * {count}), reversed = pack;
               for (int j = 0; j < {count}; ++j) reversed.v[j] = pack.v[{count} - 1 - j];
               store<{count}>(out + i * {count}, reversed);"""
    out = bench.allocate(x.nbytes)
    bench.run(Launch(bench.kernel(f"const {name}* in, {name}* out", body), 1, 32, (bench.put(x), out)))
    np.testing.assert_array_equal(bench.get(out, x.shape, np.uint8), x[:, ::-1])


@pytest.mark.parametrize("dtype", [np.uint8, np.float16, np.float32, np.float64])
def test_shuffles_stay_within_their_warp(bench, dtype):
    x = (np.arange(128) * 1.1).astype(dtype)
    near, far = apply(bench, x, (x.dtype, "shuffle_xor(x, 1)"), (x.dtype, "shuffle_xor(shuffle_xor(x, 16), 4)"))
    np.testing.assert_array_equal([near, far], [x[np.arange(128) ^ 1], x[np.arange(128) ^ 20]])


def test_integer_intrinsics(bench):
    x = np.uint32([0x83828180])
    results = apply(bench, x, (x.dtype, "__byte_perm(x, 0x07060504, 0x0637)"), (x.dtype, "__umulhi(x, 0x10000)"))
    assert np.ravel(results).tolist() == [0x80068307, 0x8382]


@pytest.mark.parametrize("dtype", [FLOAT32, FLOAT64], ids=str)
def test_math_keeps_the_width_of_its_argument(bench, dtype):
    names = "exp expm1 log log1p sqrt erf erfc tanh sin cos tan asin acos atan sinh cosh asinh atanh floor ceil fabs"
    cases = {f"{name}(x)": getattr(math, name)(0.75) for name in [*names.split(), "trunc"]}
    cases |= {"acosh(x + x)": math.acosh(1.5), "rsqrt(x)": 0.75**-0.5, "rint(x * 6)": 4, "pow(x, x)": 0.75**0.75}
    cases |= {"fmod(-x, x * x)": -0.1875, "fma(x, x, x)": 1.3125, "copysign(x, -x)": -0.75}
    cases |= {f"{name}(log(-x), x)": 0.75 for name in ("fmax", "fmin", "max", "min")}
    columns = [(dtype, f"sizeof({case}) == sizeof(x) ? {case} : 99") for case in cases]
    results = apply(bench, np.array([0.75], dtype), *columns)
    np.testing.assert_allclose(np.ravel(results), list(cases.values()), rtol=8 * np.finfo(dtype).eps)


def test_fast_math_flushes_subnormals(bench):
    x = np.float32([-np.inf, -130, 0.5, 2**127, 1e-40, np.nan])
    powers, reciprocals = apply(bench, x, (FLOAT32, "fast_exp2(x)"), (FLOAT32, "fast_reciprocal(x)"))
    np.testing.assert_allclose(powers, [0, 0, 2**0.5, np.inf, 1, np.nan], rtol=1e-6)
    np.testing.assert_allclose(reciprocals, [0, -1 / 130, 2, 0, np.inf, np.nan], rtol=1e-6)
