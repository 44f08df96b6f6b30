"""The host computes what a kernel would, so that an answer does not depend on which inputs are constants."""

import numpy as np
import pytest
from numpy import inf, nan

import cudaep
from cudaep import dtypes
from cudaep.ops.elementwise import BINARY, UNARY, VARIADIC
from tests.models import compute, model

TOLERANCE = {dtypes.FLOAT16: 2e-3, dtypes.BFLOAT16: 2e-2}


def awkward(dtype):
    if dtype in dtypes.FLOATS:
        return np.array([nan, -inf, -100, -2.5, -1, -0.0, 0, 0.3, 1, 3, 60000, inf], dtype)
    if dtype == dtypes.BOOL:
        return np.array([False, True])
    limits = np.iinfo(dtype)
    return np.array([limits.min, limits.max, 0, 1, 2, 7, *[-1, -7] * (limits.min < 0)], dtype)


@pytest.mark.parametrize("dtype", list(map(np.dtype, ["f4", "f2", dtypes.BFLOAT16, "i1", "u2", "i8", "?"])), ids=str)
def test_every_function_folds_as_it_runs(dtype):
    x = awkward(dtype)
    operands = {"a": x.repeat(len(x)), "b": np.tile(x, len(x))}
    calls = [f"{name}(a)" for name, function in UNARY.items() if dtype in function.accepts]
    calls += [f"{name}(a, b)" for name, function in (BINARY | VARIADIC).items() if dtype in function.accepts]
    calls += ["Mod(a, b)", "Mod<fmod=1>(a, b)", "Pow(a, b)"] * (dtype in dtypes.NUMBERS)
    calls += [f"Cast<to={code}>(a)" for code in (1, 2, 3, 6, 7, 9, 10, 12, 13, 16)]
    body = " ".join(f"r{i} = {call} w{i} = Cast<to=11>(r{i})" for i, call in enumerate(calls))
    body += f" y = Concat<axis=0>({', '.join(f'w{i}' for i in range(len(calls)))})"
    runs, folds = (y.reshape(len(calls), -1) for y in (compute(body, operands), compute(body, {}, **operands)))
    for call, ran, folded in zip(calls, runs, folds, strict=True):
        np.testing.assert_allclose(ran, folded, TOLERANCE.get(dtype, 1e-6), 1e-30, err_msg=call)


@pytest.mark.parametrize(
    ("body", "reference"),
    [
        ("d = Sub(n, seven) y = Div(d, two)", lambda n: int((n - 7) / 2)),
        ("d = Sub(n, seven) y = Div(seven, d)", lambda n: n != 7 and int(7 / (n - 7))),
        ("d = Sub(n, seven) y = Mod(seven, d)", lambda n: n != 7 and 7 % (n - 7)),
        ("d = Sub(n, seven) y = Mod<fmod=1>(d, two)", lambda n: np.fmod(n - 7, 2)),
        ("d = Sub(n, seven) a = Abs(d) y = Min(a, two)", lambda n: min(abs(n - 7), 2)),
        ("c = Less(n, seven) y = Where(c, two, n)", lambda n: 2 if n < 7 else n),
        ("f = Cast<to=1>(n) r = Sqrt(f) y = Cast<to=7>(r)", lambda n: int(n**0.5)),
        ("m = Mul(n, large) c = Cast<to=6>(m) y = Cast<to=7>(c)", lambda n: np.int64(n << 29).astype(np.int32)),
    ],
)
def test_arithmetic_on_a_size_follows_the_input(body, reference):
    text = f"(float[N] x) => (y) {{ n = Size(x) {body} }}"
    with cudaep.Session(model(text, two=2, seven=7, large=1 << 29)) as session:
        for n in 2, 9, 0, 1, 4, 6, 7, 8, 10, 25:
            assert session.run({"x": np.zeros(n, np.float32)})["y"] == reference(n)
