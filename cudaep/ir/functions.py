"""Functions of single elements, for kernels and for folding. These are the ones that the core itself uses."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array, DType
from cudaep.plan import sizes
from cudaep.plan.sizes import Dim


@dataclass(frozen=True, eq=False)
class Function:
    name: str
    code: str  # C++, with {0}, {1} ... for operands and {T} for the result's type; see kernels/scalar.cuh
    numpy: Callable[..., Any]
    accepts: frozenset[DType] = dtypes.FLOATS
    result: DType | None = None  # None is the type of the last operand
    # Fused narrow floats stay in float32 between nodes. A function with jumps must see them as stored.
    jumps: bool = False
    sized: Callable[..., Any] | None = None  # the same on symbolic sizes, for shape arithmetic
    wraps: bool = False  # its code may overflow a signed integer, which C++ leaves undefined


def _divide(a: Array, b: Array) -> Any:
    return a / b if a.dtype.kind == "f" else np.where(b == 0, 0, (a - np.fmod(a, b)) // b)


def _divide_sizes(a: Dim, b: Dim) -> Dim:
    if b == 0:
        return 0
    return a // b if (a >= 0) == (b > 0) or a % b == 0 else a // b + 1


def _arithmetic(name: str, code: str, numpy: np.ufunc) -> Function:
    return Function(name, code, numpy, dtypes.NUMBERS, sized=_on_objects(numpy), wraps=True)


def _comparison(name: str, symbol: str, numpy: np.ufunc) -> Function:
    return Function(name, f"{{0}} {symbol} {{1}}", numpy, dtypes.SUPPORTED, dtypes.BOOL, True, _on_objects(numpy))


def _on_objects(numpy: np.ufunc) -> Callable[..., Any]:
    return lambda *operands: numpy(*(np.array([operand], object) for operand in operands))[0]


ADD = _arithmetic("add", "{0} + {1}", np.add)
# Equal products must give exactly 0, or a root of their difference is NaN, and a row less its maximum overflows.
SUBTRACT = _arithmetic("subtract", "unfused_difference({0}, {1})", np.subtract)
MULTIPLY = _arithmetic("multiply", "{0} * {1}", np.multiply)
DIVIDE = Function("divide", "divide({0}, {1})", _divide, dtypes.NUMBERS, sized=_divide_sizes)
MAXIMUM = Function("maximum", "larger({0}, {1})", np.maximum, dtypes.SUPPORTED, sized=sizes.maximum)
MINIMUM = Function("minimum", "smaller({0}, {1})", np.minimum, dtypes.SUPPORTED, sized=sizes.minimum)
EQUAL = _comparison("equal", "==", np.equal)
LESS = _comparison("less", "<", np.less)
LESS_EQUAL = _comparison("less_equal", "<=", np.less_equal)
AND = Function("and", "{0} && {1}", np.logical_and, frozenset({dtypes.BOOL}))
WHERE = Function("where", "{0} ? {1} : {2}", np.where, dtypes.STORED, sized=lambda c, a, b: a if c else b)
BIT_AND = Function("bit_and", "{0} & {1}", np.bitwise_and, dtypes.INTEGERS)
BIT_OR = Function("bit_or", "{0} | {1}", np.bitwise_or, dtypes.INTEGERS)
BIT_XOR = Function("bit_xor", "{0} ^ {1}", np.bitwise_xor, dtypes.INTEGERS)
SHIFT_LEFT = Function("shift_left", "shifted_left({0}, {1})", np.left_shift, dtypes.INTEGERS)
SHIFT_RIGHT = Function("shift_right", "shifted_right({0}, {1})", np.right_shift, dtypes.INTEGERS)
IS_NAN = Function("is_nan", "{0} != {0}", np.isnan, result=dtypes.BOOL)
RELU = Function("relu", "larger({0}, {T}(0))", lambda x: np.maximum(x, 0), dtypes.NUMBERS)
FLOOR = Function("floor", "floor({0})", np.floor, jumps=True)
EXP = Function("exp", "exp({0})", np.exp)
# For a row less its maximum, which is already rounded.
QUICK_EXP = Function("quick_exp", "quick_exp({0})", np.exp)
ERF = Function("erf", "erf({0})", np.vectorize(math.erf, otypes=[np.float64]))
NORMAL = Function("normal", "normal_share({0})", np.vectorize(lambda x: math.erfc(-x / 2**0.5) / 2, [np.float64]))
LOG = Function("log", "log({0})", np.log)
LOG1P = Function("log1p", "log1p({0})", np.log1p)
TANH = Function("tanh", "tanh({0})", np.tanh)
SQRT = Function("sqrt", "sqrt({0})", np.sqrt)
RECIPROCAL = Function("reciprocal", "1 / {0}", np.reciprocal)

# CAST rounds to its result's type, as the ONNX operator does. RETYPE leaves that to the store, so that an
# operator can work in float32 and hand its result on unrounded.
CAST = Function("cast", "convert<{T}>({0})", lambda x: x, dtypes.SUPPORTED, jumps=True)
RETYPE = Function("retype", "convert<{T}>({0})", lambda x: x, dtypes.SUPPORTED)

BIT_CAST = "bit_cast"  # the name of each function that `reinterpreting` gives


@functools.cache
def reinterpreting(old: DType, new: DType) -> Function:
    code = f"convert<{{T}}>(bit_cast<{dtypes.c_name(new)}>(convert<{dtypes.c_name(old)}>({{0}})))"
    return Function(BIT_CAST, code, lambda x: x.astype(old).view(new), frozenset({old}), new)


def identity_of(function: Function, dtype: DType) -> Array:
    """What a reduction by `function` gives for no elements."""
    if function in (ADD, MULTIPLY):
        return np.array(function is MULTIPLY).astype(dtype)
    if dtype in dtypes.INTEGERS:
        return np.array(np.iinfo(dtype).min if function is MAXIMUM else np.iinfo(dtype).max, dtype)
    if dtype == dtypes.BOOL:
        return np.array(function is MINIMUM)
    return np.array(-np.inf if function is MAXIMUM else np.inf).astype(dtype)
