"""Operators that work on each element alone."""

import functools
import math
from collections.abc import Callable
from typing import Any, Literal, TypeAlias

import numpy as np
from onnx.helper import tensor_dtype_to_np_dtype

from cudaep import dtypes
from cudaep.dtypes import BOOL, NUMBERS, SIGNED, DType
from cudaep.errors import ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, bit_cast, cast, require, retype, widen
from cudaep.ir.fold import uniform
from cudaep.ir.functions import Function
from cudaep.ir.values import Value
from cudaep.ops.attributes import TypeCode
from cudaep.ops.registry import operator

RoundMode: TypeAlias = Literal["up", "down", "nearest"]

_LOGICAL = frozenset({BOOL})

ABS = Function("abs", "magnitude({0})", np.abs, NUMBERS, sized=lambda x: x if x >= 0 else -x)
COPY_SIGN = Function("copy_sign", "copysign({0}, {1})", np.copysign)
EXPM1 = Function("expm1", "expm1({0})", np.expm1)
OR = Function("or", "{0} || {1}", np.logical_or, _LOGICAL)
POWER = Function(
    "power", "power({0}, {1})", lambda x, y: np.where(y < 0, x ** (y % 2) * (abs(x) == 1), x ** y.clip(0)), SIGNED
)
SIGMOID = Function("sigmoid", "logistic({0})", lambda x: 1 / (1 + np.exp(-x)))
FLOAT_POWER = Function("power", "pow({0}, {1})", np.power)
REMAINDER = Function("remainder", "truncated_remainder({0}, {1})", np.fmod, NUMBERS, jumps=True)
MODULO = Function("modulo", "floored_remainder({0}, {1})", np.mod, NUMBERS, jumps=True, sized=lambda a, b: b and a % b)

UNARY = {
    "Abs": ABS,
    "Acos": Function("acos", "acos({0})", np.arccos),
    "Acosh": Function("acosh", "acosh({0})", np.arccosh),
    "Asin": Function("asin", "asin({0})", np.arcsin),
    "Asinh": Function("asinh", "asinh({0})", np.arcsinh),
    "Atan": Function("atan", "atan({0})", np.arctan),
    "Atanh": Function("atanh", "atanh({0})", np.arctanh),
    "BitwiseNot": Function("bit_not", "~{0}", np.invert, dtypes.INTEGERS),
    "Ceil": Function("ceil", "ceil({0})", np.ceil, jumps=True),
    "Cos": Function("cos", "cos({0})", np.cos),
    "Cosh": Function("cosh", "cosh({0})", np.cosh),
    "Erf": fn.ERF,
    "Exp": fn.EXP,
    "Expm1": EXPM1,
    "Floor": fn.FLOOR,
    "Log": fn.LOG,
    "Log1p": fn.LOG1P,
    "Neg": Function("negate", "-{0}", np.negative, dtypes.FLOATS | SIGNED, sized=lambda x: -x, wraps=True),
    "Not": Function("not", "!{0}", np.logical_not, _LOGICAL),
    "Reciprocal": fn.RECIPROCAL,
    "Relu": fn.RELU,
    "Round": Function("round", "rint({0})", np.rint, jumps=True),
    "Sigmoid": SIGMOID,
    "Sign": Function("sign", "{0} > 0 ? {T}(1) : {0} == 0 || {0} != {0} ? {0} : {T}(-1)", np.sign, NUMBERS, jumps=True),
    "Sin": Function("sin", "sin({0})", np.sin),
    "Sinh": Function("sinh", "sinh({0})", np.sinh),
    "Softplus": Function("softplus", "larger({0}, {T}(0)) + log1p(exp(-fabs({0})))", lambda x: np.logaddexp(x, 0)),
    "Softsign": Function("softsign", "{0} / (1 + fabs({0}))", lambda x: x / (1 + abs(x))),
    "Sqrt": fn.SQRT,
    "Tan": Function("tan", "tan({0})", np.tan),
    "Tanh": fn.TANH,
}
BINARY = {
    "Add": fn.ADD,
    "And": fn.AND,
    "BitwiseAnd": fn.BIT_AND,
    "BitwiseOr": fn.BIT_OR,
    "BitwiseXor": fn.BIT_XOR,
    "Div": fn.DIVIDE,
    "Equal": fn.EQUAL,
    "Less": fn.LESS,
    "LessOrEqual": fn.LESS_EQUAL,
    "Mul": fn.MULTIPLY,
    "Or": OR,
    "Sub": fn.SUBTRACT,
    "Xor": Function("xor", "{0} != {1}", np.logical_xor, _LOGICAL),
}
SWAPPED = {"Greater": fn.LESS, "GreaterOrEqual": fn.LESS_EQUAL}
VARIADIC = {"Max": fn.MAXIMUM, "Min": fn.MINIMUM, "Sum": fn.ADD}


def _register(table: dict[str, Function], form: Callable[..., Value]) -> None:
    for name, function in table.items():
        operator(name)(functools.partial(form, function))


_register(UNARY, lambda function, x: apply(function, x))
_register(BINARY, lambda function, a, b: apply(function, a, b))
_register(SWAPPED, lambda function, a, b: apply(function, b, a))
_register(VARIADIC, lambda function, x, *rest: functools.reduce(functools.partial(apply, function), rest, x))


@operator("Identity")
def identity(x: Value) -> Value:
    return x


@operator("Where")
def where(condition: Value, a: Value, b: Value) -> Value:
    require(condition, _LOGICAL)
    return apply(fn.WHERE, condition, a, b)


def named_type(code: int) -> DType:
    try:
        return tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise ModelError(f"{code} is no ONNX type") from None


@operator("Cast")
def cast_to(x: Value, *, to: TypeCode, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return cast(x, named_type(to), bool(saturate), round_mode)


@operator("CastLike")
def cast_like(x: Value, like: Value, *, saturate: int = 1, round_mode: RoundMode = "up") -> Value:
    return cast(x, like.dtype, bool(saturate), round_mode)


@operator("BitCast")
def reinterpret(x: Value, *, to: TypeCode) -> Value:
    if dtypes.bits(dtype := named_type(to)) != dtypes.bits(x.dtype):
        raise ModelError(f"{x.dtype} and {dtype} differ in width")
    return bit_cast(x, dtype)


@operator("BitShift")
def bit_shift(x: Value, amount: Value, *, direction: Literal["LEFT", "RIGHT"]) -> Value:
    return apply(fn.SHIFT_LEFT if direction == "LEFT" else fn.SHIFT_RIGHT, x, amount)


@operator("Pow")
def power(x: Value, exponent: Value) -> Value:
    if (number := uniform(exponent)) is not None and number in (2, 3):
        base = views.broadcast(widen(x), views.broadcast_shapes(x.shape, exponent.shape))
        square = apply(fn.MULTIPLY, base, base)
        return retype(square if number == 2 else apply(fn.MULTIPLY, square, base), x.dtype)
    if x.dtype in dtypes.INTEGERS and exponent.dtype in dtypes.INTEGERS:
        return cast(apply(POWER, cast(x, dtypes.INT64), cast(exponent, dtypes.INT64)), x.dtype)
    common = dtypes.widened(x.dtype) if x.dtype in dtypes.FLOATS else dtypes.FLOAT64
    base = retype(x, common)
    if exponent.dtype in dtypes.INTEGERS:  # as a float, a large odd exponent would be even
        odd = cast(apply(fn.BIT_AND, exponent, 1), BOOL)
        size = apply(FLOAT_POWER, apply(ABS, base), retype(exponent, common))
        return retype(apply(COPY_SIGN, size, apply(fn.WHERE, odd, base, 1)), x.dtype)
    return retype(apply(FLOAT_POWER, base, retype(exponent, common)), x.dtype)


@operator("Mod")
def mod(a: Value, b: Value, *, fmod: int = 0) -> Value:
    return apply(REMAINDER if fmod else MODULO, a, b)


@operator("Mean")
def mean(x: Value, *rest: Value) -> Value:
    total = functools.reduce(functools.partial(apply, fn.ADD), map(widen, rest), widen(x))
    return retype(apply(fn.DIVIDE, total, 1 + len(rest)), x.dtype)


@operator("Clip")
def clip(x: Value, low: Value | None = None, high: Value | None = None) -> Value:
    x = x if low is None else apply(fn.MAXIMUM, x, low)
    return x if high is None else apply(fn.MINIMUM, x, high)


@operator("IsNaN")
def is_nan(x: Value) -> Value:
    return apply(fn.IS_NAN, cast(x, dtypes.decoded(x.dtype)))


@operator("IsInf")
def is_inf(x: Value, *, detect_negative: int = 1, detect_positive: int = 1) -> Value:
    x = cast(x, dtypes.decoded(x.dtype))
    require(x, dtypes.FLOATS)
    above = apply(fn.EQUAL, x, math.inf if detect_positive else math.nan)
    return apply(OR, above, apply(fn.EQUAL, x, -math.inf if detect_negative else math.nan))


@operator("PRelu")
def parametric_relu(x: Value, slope: Value) -> Value:
    return apply(fn.WHERE, apply(fn.LESS, x, 0), apply(fn.MULTIPLY, x, slope), x)


def _activation(name: str, domain: str = "") -> Callable[[Callable[..., Value]], Callable[..., Value]]:
    """Registers an operator that works on its widened input."""

    def register(lower: Callable[..., Value]) -> Callable[..., Value]:
        @operator(name, domain)
        @functools.wraps(lower)
        def widened(x: Value, **attributes: Any) -> Value:
            require(x, dtypes.FLOATS)
            return retype(lower(widen(x), **attributes), x.dtype)

        return widened

    return register


@_activation("LeakyRelu")
def leaky_relu(x: Value, *, alpha: float = 0.01) -> Value:
    return apply(fn.WHERE, apply(fn.LESS, x, 0), apply(fn.MULTIPLY, x, alpha), x)


@_activation("Elu")
def exponential_linear(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(fn.WHERE, apply(fn.LESS, x, 0), apply(fn.MULTIPLY, apply(EXPM1, x), alpha), x)


@_activation("Selu")
def scaled_exponential_linear(
    x: Value, *, alpha: float = 1.67326319217681885, gamma: float = 1.05070102214813232
) -> Value:
    return apply(fn.MULTIPLY, exponential_linear(x, alpha=alpha), gamma)


@_activation("Celu")
def continuous_exponential_linear(x: Value, *, alpha: float = 1.0) -> Value:
    below = apply(fn.MULTIPLY, apply(EXPM1, apply(fn.DIVIDE, x, alpha)), alpha)
    return apply(fn.WHERE, apply(fn.LESS, x, 0), below, x)


@_activation("Mish")
def mish(x: Value) -> Value:
    return apply(fn.MULTIPLY, x, apply(fn.TANH, apply(UNARY["Softplus"], x)))


@_activation("Swish")
def swish(x: Value, *, alpha: float = 1.0) -> Value:
    return apply(fn.MULTIPLY, x, apply(SIGMOID, apply(fn.MULTIPLY, x, alpha)))


@operator("ThresholdedRelu")
def thresholded_relu(x: Value, *, alpha: float = 1.0) -> Value:
    require(x, dtypes.FLOATS)
    return apply(fn.WHERE, apply(fn.LESS, alpha, x), x, 0)


@operator("Shrink")
def shrink(x: Value, *, bias: float = 0.0, lambd: float = 0.5) -> Value:
    real = x if x.dtype in dtypes.FLOATS else cast(x, dtypes.FLOAT64)
    above = apply(fn.WHERE, apply(fn.LESS, lambd, real), apply(fn.SUBTRACT, real, bias), 0)
    return cast(apply(fn.WHERE, apply(fn.LESS, real, -lambd), apply(fn.ADD, real, bias), above), x.dtype)


def _ramp(x: Value, slope: float, offset: float) -> Value:
    return apply(fn.MINIMUM, apply(fn.RELU, apply(fn.ADD, apply(fn.MULTIPLY, x, slope), offset)), 1)


@_activation("HardSigmoid")
def hard_sigmoid(x: Value, *, alpha: float = 0.2, beta: float = 0.5) -> Value:
    return _ramp(x, alpha, beta)


@_activation("HardSwish")
def hard_swish(x: Value) -> Value:
    return apply(fn.MULTIPLY, x, _ramp(x, 1 / 6, 0.5))


@_activation("Gelu")
def gelu(x: Value, *, approximate: Literal["none", "tanh"] = "none") -> Value:
    if approximate == "none":
        return apply(fn.MULTIPLY, x, apply(fn.NORMAL, x))
    # (1 + tanh(u)) / 2 is sigmoid(2u), which does not cancel for negative u.
    scale = 2 * math.sqrt(2 / math.pi)
    factor = apply(fn.ADD, apply(fn.MULTIPLY, apply(fn.MULTIPLY, x, x), 0.044715 * scale), scale)
    return apply(fn.MULTIPLY, x, apply(SIGMOID, apply(fn.MULTIPLY, x, factor)))


def _biased_gelu(approximate: Literal["none", "tanh"], x: Value, bias: Value | None = None) -> Value:
    return gelu(x if bias is None else apply(fn.ADD, x, bias), approximate=approximate)


operator("Gelu", "com.microsoft")(functools.partial(_biased_gelu, "none"))
operator("BiasGelu", "com.microsoft")(functools.partial(_biased_gelu, "none"))
operator("FastGelu", "com.microsoft")(functools.partial(_biased_gelu, "tanh"))


@_activation("QuickGelu", "com.microsoft")
def quick_gelu(x: Value, *, alpha: float = 1.702) -> Value:
    return swish(x, alpha=alpha)
