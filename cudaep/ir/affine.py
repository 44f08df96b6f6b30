"""Linear quantization: a real number is (code - zero) * scale."""

import functools
from typing import NamedTuple

import ml_dtypes
import numpy as np

from cudaep import dtypes
from cudaep.dtypes import FLOAT32, Array, DType
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, retype
from cudaep.ir.fold import folded, known, peek, uniform
from cudaep.ir.functions import Function
from cudaep.ir.integer import BYTES, integer_matmul, is_scalar
from cudaep.ir.values import Map, Reshape, Value, View
from cudaep.plan.sizes import Dim, is_empty, same

CODES = dtypes.TINY | {dtype for dtype in dtypes.INTEGERS if dtype.itemsize <= 2}
QUANTIZE = "quantize"  # the name of each function that rounds to codes

# Zero points are float32 in both directions, since kernels take floats as parameters and so serve many layers.
DEQUANTIZE = Function(
    "dequantize", "from_code({0}, {1}) * {2}", lambda x, zero, scale: (x.astype(FLOAT32) - zero) * scale
)


class Affine(NamedTuple):
    """`zero` and `scale` broadcast to `codes`."""

    codes: Value
    zero: Value
    scale: Value


def mapped(function: Function, dtype: DType, *operands: Value) -> Value:
    """As `apply`, for operands of different types, and without folding."""
    shape = views.broadcast_shapes(*(operand.shape for operand in operands))
    if is_empty(shape):
        return views.full(shape, 0, dtype)
    return Map(dtype, shape, tuple(views.broadcast(operand, shape) for operand in operands), function)


@functools.cache
def _rounding(dtype: DType, divides: bool) -> Function:
    """Of a number and a zero point, and if it `divides`, of a scale and its reciprocal."""
    limits = ml_dtypes.iinfo(dtype)  # type: ignore[no-untyped-call]
    low, high = int(limits.min), int(limits.max)

    def on_host(x: Array, zero: Array, scale: Array | int = 1, _: object = None) -> Array:
        return np.asarray(np.fmin(np.fmax(np.rint(x / scale) + zero, low), high))

    return Function(QUANTIZE, f"{{T}}(to_code<{low}, {high}>({{0}}, {{1}}{', {2}, {3}' * divides}))", on_host)


def rounded(x: Value, zero: Value, saturate: bool = True, scale: Array | None = None) -> Value:
    """The codes, of the zero point's type, for float32 numbers. NaN gives the least integer."""
    if zero.dtype in dtypes.TINY_FLOATS:
        return cast(apply(fn.ADD, x, retype(zero, FLOAT32)), zero.dtype, saturate)
    divisor = () if scale is None else (known(scale, FLOAT32), known(1 / scale, FLOAT32))
    function = _rounding(zero.dtype, bool(divisor))
    return cast(folded(mapped(function, dtypes.decoded(zero.dtype), x, retype(zero, FLOAT32), *divisor)), zero.dtype)


def _ordinary(scale: Value) -> Array | None:
    """A float32 scale that is one known number, and so far from the limits that nothing overflows or underflows."""
    number = uniform(scale)
    return number if number is not None and scale.dtype == FLOAT32 and 2.0**-60 < number < 2.0**60 else None


def quantize(x: Value, zero: Value, scale: Value, saturate: bool = True) -> Value:
    """The division has the precision of `scale`."""
    number = _ordinary(scale) if zero.dtype not in dtypes.TINY_FLOATS else None
    if number is None:
        quotient = apply(fn.DIVIDE, cast(x, scale.dtype), scale)
        return rounded(cast(quotient, FLOAT32), zero, saturate)
    old = as_affine(x) if x.dtype == FLOAT32 else None  # a narrow float cannot tell all codes apart
    if old and old.codes.dtype == zero.dtype and uniform(old.scale) == number:
        offset = uniform(zero)
        if offset is not None and uniform(old.zero) == offset:
            return old.codes  # quantizers put such a pair around each operator that only moves elements
    return rounded(cast(x, FLOAT32), zero, scale=number)


def dequantize(codes: Value, zero: Value, scale: Value, dtype: DType = FLOAT32) -> Value:
    plain = cast(codes, dtypes.decoded(codes.dtype))
    real = mapped(DEQUANTIZE, dtype, plain, retype(zero, FLOAT32), retype(scale, FLOAT32))
    return real if plain.dtype in BYTES and plain.rank > 1 else folded(real)  # a product may want the codes


def _as_given(widened: Value) -> Value:
    """A zero point, from before it became float32, if that would take a kernel."""
    core = views.compact(widened)
    if isinstance(core, View):
        return views.view(_as_given(core.inputs[0]), core.shape, core.sources, core.starts)
    return core.inputs[0] if isinstance(core, Map) and core.function is fn.RETYPE else core


def as_affine(value: Value) -> Affine | None:
    """What `value` was dequantized from, if it was, with the same rearrangements made. All three have its shape."""
    steps: list[View | Reshape] = []
    while isinstance(value, View | Reshape):
        steps.append(value)
        value = value.inputs[0]
    if not (isinstance(value, Map) and value.function is DEQUANTIZE):
        return None
    codes, zero, scale = value.inputs
    found = Affine(codes, views.broadcast(_as_given(zero), value.shape), scale)
    for step in reversed(steps):
        if isinstance(step, View):
            found = Affine(*(views.view(part, step.shape, step.sources, step.starts) for part in found))
        elif all(map(is_scalar, found[1:])):
            scalars = (views.broadcast(views.reshape(views.compact(part), ()), step.shape) for part in found[1:])
            found = Affine(views.reshape(found.codes, step.shape), *scalars)
        else:
            return None
    return found


def as_bytes(value: Value, *summed: int) -> Affine | None:
    """As `as_affine`, for 8-bit codes whose zero point and scale can be taken out of a sum along those axes."""
    found = as_affine(value)
    if found is None or found.codes.dtype not in BYTES:
        return None
    zero, scale = map(views.compact, found[1:])
    steady = all(same(part.shape[axis], 1) for part in (zero, scale) for axis in summed)
    return Affine(found.codes, zero, scale) if steady else None


def _reach(operand: Affine) -> int:
    """The farthest that a code can lie from its zero point."""
    limits, zero = np.iinfo(operand.codes.dtype), peek(operand.zero)
    if zero is None or zero.dtype == object:
        return limits.max - limits.min
    return max(limits.max - int(zero.min()), int(zero.max()) - limits.min)


def sums_fit(a: Affine, b: Affine, depth: Dim) -> bool:
    """Whether int32 holds every sum. The integer operators may wrap, but a product of real numbers may not."""
    return depth * 255**2 < 2**31 or depth * _reach(a) * _reach(b) < 2**31


def rescaled(sums: Value, *scales: Value) -> Value:
    """Integer sums as float32 numbers."""
    factor = functools.reduce(functools.partial(apply, fn.MULTIPLY), (retype(scale, FLOAT32) for scale in scales))
    return apply(fn.MULTIPLY, cast(sums, FLOAT32), factor)


def affine_matmul(a: Affine, b: Affine) -> Value:
    return rescaled(integer_matmul(a.codes, a.zero, b.codes, b.zero), a.scale, b.scale)
