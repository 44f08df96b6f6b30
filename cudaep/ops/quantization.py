"""Operators between real numbers and their codes."""

import functools
from collections.abc import Callable

from cudaep import dtypes
from cudaep.dtypes import FLOAT32, UINT8, DType
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.affine import CODES, Affine, dequantize, quantize
from cudaep.ir.calls import call
from cudaep.ir.compute import apply, cast, require
from cudaep.ir.fold import known
from cudaep.ir.values import Value
from cudaep.kernels.dynamic_quantize import dynamic_quantize
from cudaep.ops.attributes import Count, TypeCode
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.elementwise import named_type
from cudaep.ops.registry import operator
from cudaep.plan.sizes import ceil_div, hints, multiple_of

_SCALES = dtypes.UP_TO_FLOAT32 | {dtypes.EXPONENT}


def zero_point(zero: Value | None, dtype: DType) -> Value:
    if zero is not None and zero.dtype != dtype:
        raise ModelError(f"its codes are {dtype}, but their zero point is {zero.dtype}")
    return known(0, dtype) if zero is None else zero


def along(parameter: Value, x: Value, axis: int, role: str) -> Value:
    """One number for all of `x`, or one for each index along `axis`, so that it broadcasts."""
    if parameter.rank == 0 or parameter.size == 1:
        return views.reshape(parameter, ())
    axis = views.normalize_axis(axis, x.rank)
    if parameter.shape != x.shape[axis : axis + 1]:
        raise InputError(f"its {role} of shape {hints(parameter.shape)} does not fit axis {axis} of {hints(x.shape)}")
    return views.unsqueeze(parameter, range(1, x.rank - axis))


def scalar(parameter: Value, role: str) -> Value:
    if parameter.size != 1:
        raise InputError(f"its {role} has the shape {hints(parameter.shape)}, where one number is needed")
    return views.reshape(parameter, ())


def _converted(convert: Callable[..., Value], x: Value, zero: Value, scale: Value, axis: int, block: int) -> Value:
    """`convert(x, zero, scale)`, at any granularity."""
    if block == 0 or scale.size == 1:
        return convert(x, along(zero, x, axis, "zero point"), along(scale, x, axis, "scale"))
    axis = views.normalize_axis(axis, x.rank)
    blocks = (*x.shape[:axis], ceil_div(x.shape[axis], block), *x.shape[axis + 1 :])
    if scale.shape != blocks or (zero.rank and zero.shape != blocks):
        raise InputError(f"its scale or zero point does not fit {hints(x.shape)} in blocks of {block} on axis {axis}")
    parameters = (views.broadcast(parameter, blocks) for parameter in (zero, scale))
    if multiple_of(x.shape[axis], block):
        cut = views.reshape(x, (*blocks[: axis + 1], block, *blocks[axis + 1 :]))
        return views.reshape(convert(cut, *(views.unsqueeze(each, [axis + 1]) for each in parameters)), x.shape)
    at = [views.positions(x.shape, i) for i in range(x.rank)]
    at[axis] = apply(fn.DIVIDE, at[axis], block)
    return convert(x, *(views.take(each, at) for each in parameters))


@operator("QuantizeLinear")
@operator("QuantizeLinear", "com.microsoft")
def quantize_linear(
    x: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: Count = 0,
    output_dtype: TypeCode = 0,
    precision: TypeCode = 0,
    saturate: int = 1,
) -> Value:
    require(x, dtypes.UP_TO_FLOAT32 | {dtypes.INT32})
    require(scale, _SCALES | {dtypes.INT32})
    zero = zero_point(zero, named_type(output_dtype) if output_dtype else UINT8 if zero is None else zero.dtype)
    require(zero, CODES - {dtypes.EXPONENT})
    scale = cast(
        scale, named_type(precision) if precision else scale.dtype if scale.dtype in dtypes.UP_TO_FLOAT32 else FLOAT32
    )
    require(scale, dtypes.UP_TO_FLOAT32)
    return _converted(functools.partial(quantize, saturate=bool(saturate)), x, zero, scale, axis, block_size)


@operator("DequantizeLinear")
@operator("DequantizeLinear", "com.microsoft")
def dequantize_linear(
    codes: Value,
    scale: Value,
    zero: Value | None = None,
    *,
    axis: int = 1,
    block_size: Count = 0,
    output_dtype: TypeCode = 0,
) -> Value:
    require(codes, CODES - {dtypes.EXPONENT} | {dtypes.INT32})
    require(scale, _SCALES)
    dtype = named_type(output_dtype) if output_dtype else dtypes.decoded(scale.dtype)
    if dtype not in dtypes.UP_TO_FLOAT32:
        raise ModelError(f"its output_dtype is {dtype}, where float32, float16 and bfloat16 are accepted")

    def convert(codes: Value, zero: Value, scale: Value) -> Value:
        return dequantize(codes, zero, scale, dtype)

    return _converted(convert, codes, zero_point(zero, codes.dtype), scale, axis, block_size)


def quantized_to_range(x: Value) -> Affine:
    require(x, frozenset({FLOAT32}))
    if x.empty:
        return Affine(views.full(x.shape, 0, UINT8), known(0, UINT8), known(1, FLOAT32))
    laid = to_channels_last(x, x.rank > 3)  # as a convolution has it, and wants it
    codes, scale, zero = call(dynamic_quantize, [laid], [(UINT8, laid.shape), (FLOAT32, ()), (UINT8, ())])
    return Affine(from_channels_last(codes, x.rank > 3), zero, scale)


@operator("DynamicQuantizeLinear")
def dynamic_quantize_linear(x: Value) -> list[Value]:
    codes, zero, scale = quantized_to_range(x)
    return [codes, scale, zero]
