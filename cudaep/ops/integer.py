"""Products of quantized operands, ONNX's and com.microsoft's. The sums are exact, and are scaled afterwards."""

from typing import Any

from cudaep import dtypes
from cudaep.dtypes import FLOAT32, INT32
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.affine import CODES, Affine, dequantize, quantize, rescaled, rounded
from cudaep.ir.compute import apply, cast, matmul, plus, require, retype
from cudaep.ir.fold import known
from cudaep.ir.integer import BYTES, integer_matmul
from cudaep.ir.values import Value
from cudaep.ops.attributes import attributes_of
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.convolution import check_filters, conv, with_bias
from cudaep.ops.integer_windows import convolve_codes, per_feature
from cudaep.ops.quantization import along, quantized_to_range, scalar, zero_point
from cudaep.ops.registry import operator
from cudaep.ops.windows import windows
from cudaep.plan.sizes import hints

_ONE = known(1, FLOAT32)


def _per_line(parameter: Value, matrix: Value, axis: int, role: str) -> Value:
    """One number, or one for each row (axis -2) or column (axis -1), perhaps of each matrix in a batch."""
    if parameter.rank < 2 or parameter.size == 1:
        return along(parameter, matrix, axis, role)
    if parameter.shape[-3 - axis] != 1:
        raise InputError(f"its {role} of shape {hints(parameter.shape)} changes along the axis that is summed")
    return views.compact(views.broadcast(parameter, matrix.shape))


def _operand(codes: Value, scale: Value | None, zero: Value | None, axis: int) -> Affine:
    """The left operand of a product with `axis` -2, and the right one with -1."""
    if codes.rank < 2:  # a vector is one row, or one column
        return Affine(codes, scalar(zero_point(zero, codes.dtype), "zero point"), scalar(scale or _ONE, "scale"))
    zero = _per_line(zero_point(zero, codes.dtype), codes, axis, "zero point")
    return Affine(codes, zero, _per_line(scale or _ONE, codes, axis, "scale"))


def _sums(a: Affine, b: Affine) -> tuple[Value, Value, Value]:
    """With both scales, so that they broadcast to the sums, which lack the axis of an operand that is a vector."""
    scales = [a.scale, b.scale]
    if b.codes.rank == 1 and a.scale.rank:
        scales[0] = views.squeeze(a.scale, [a.scale.rank - 1])
    if a.codes.rank == 1 and b.scale.rank > 1:
        scales[1] = views.squeeze(b.scale, [b.scale.rank - 2])
    return integer_matmul(a.codes, a.zero, b.codes, b.zero), scales[0], scales[1]


def _requantized(sums: Value, a_scale: Value, b_scale: Value, scale: Value, zero: Value) -> Value:
    require(zero, CODES)
    both = apply(fn.MULTIPLY, retype(a_scale, FLOAT32), retype(b_scale, FLOAT32))
    factor = apply(fn.DIVIDE, both, retype(scalar(scale, "output's scale"), FLOAT32))
    return rounded(rescaled(sums, factor), scalar(zero, "output's zero point"))


@operator("MatMulInteger")
def matmul_integer(a: Value, b: Value, a_zero: Value | None = None, b_zero: Value | None = None) -> Value:
    return _sums(_operand(a, None, a_zero, -2), _operand(b, None, b_zero, -1))[0]


@operator("MatMulInteger16", "com.microsoft")
def matmul_integer_16(a: Value, b: Value) -> Value:
    for each in a, b:
        require(each, dtypes.INTEGERS & CODES)
    wide = INT32 if {a.dtype, b.dtype} & dtypes.SIGNED else dtypes.unsigned(INT32)
    return matmul(cast(a, wide), cast(b, wide))


@operator("QLinearMatMul")
def quantized_matmul(
    a: Value, a_scale: Value, a_zero: Value, b: Value, b_scale: Value, b_zero: Value, scale: Value, zero: Value
) -> Value:
    left, right = _operand(a, a_scale, a_zero, -2), _operand(b, b_scale, b_zero, -1)
    if {a.dtype, b.dtype} <= BYTES:
        return _requantized(*_sums(left, right), scale, zero)
    for each in a, b, zero:
        require(each, CODES)
    real = matmul(dequantize(*left), dequantize(*right))
    return quantize(real, scalar(zero, "output's zero point"), retype(scalar(scale, "output's scale"), FLOAT32))


@operator("MatMulIntegerToFloat", "com.microsoft")
def matmul_integer_to_float(
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value | None = None,
    b_zero: Value | None = None,
    bias: Value | None = None,
) -> Value:
    """ONNX Runtime fuses whichever two factors follow the product, so each scale may be any that broadcasts."""
    require(b_scale, dtypes.FLOATS)
    result = rescaled(matmul_integer(a, b, a_zero, b_zero), a_scale, b_scale)
    return retype(result if bias is None else apply(fn.ADD, result, retype(bias, FLOAT32)), b_scale.dtype)


@operator("DynamicQuantizeMatMul", "com.microsoft")
def dynamic_quantize_matmul(
    a: Value, b: Value, b_scale: Value, b_zero: Value | None = None, bias: Value | None = None
) -> Value:
    codes, zero, scale = quantized_to_range(a)
    return matmul_integer_to_float(codes, b, scale, b_scale, zero, b_zero, bias)


@operator("QGemm", "com.microsoft")
def quantized_gemm(
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    c: Value | None = None,
    scale: Value | None = None,
    zero: Value | None = None,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Value:
    if a.rank != 2 or b.rank != 2:
        raise InputError(f"the shapes {hints(a.shape)} and {hints(b.shape)} are not both matrices")
    a, b = views.swap_last(a) if transA else a, views.swap_last(b) if transB else b
    sums, a_scale, b_scale = _sums(_operand(a, a_scale, a_zero, -2), _operand(b, b_scale, b_zero, -1))
    sums = plus(sums, c)
    a_scale = apply(fn.MULTIPLY, a_scale, alpha)
    if scale is None and zero is None:
        return rescaled(sums, a_scale, b_scale)
    if scale is None or zero is None:
        raise ModelError("its output needs both a scale and a zero point, or neither")
    return _requantized(sums, a_scale, b_scale, scale, zero)


@operator("ConvInteger")
@attributes_of(conv)
def conv_integer(x: Value, w: Value, x_zero: Value | None = None, w_zero: Value | None = None, **window: Any) -> Value:
    require(x, BYTES)
    require(w, BYTES)
    group = window.pop("group", 1)
    check_filters(cast(x, FLOAT32), cast(w, FLOAT32), None, window.pop("kernel_shape", None), group)
    geometry = windows(x, w.shape[2:], **window)
    x_zero = scalar(zero_point(x_zero, x.dtype), "zero point")
    w_zero = along(zero_point(w_zero, w.dtype), w, 0, "filters' zero point")
    return convolve_codes(x, x_zero, w, w_zero, geometry, group)


@operator("QLinearConv")
@operator("QLinearConv", "com.microsoft")
@attributes_of(conv_integer)
def quantized_conv(
    x: Value,
    x_scale: Value,
    x_zero: Value,
    w: Value,
    w_scale: Value,
    w_zero: Value,
    scale: Value,
    zero: Value,
    bias: Value | None = None,
    *,
    channels_last: int = 0,
    **window: Any,
) -> Value:
    sums = conv_integer(from_channels_last(x, channels_last), w, x_zero, w_zero, **window)
    if bias is not None and bias.shape != w.shape[:1]:
        raise InputError(f"a bias of shape {hints(bias.shape)} does not fit filters of shape {hints(w.shape)}")
    w_scale = per_feature(along(w_scale, w, 0, "filters' scale"), x.rank)
    codes = _requantized(with_bias(sums, bias), scalar(x_scale, "scale"), w_scale, scale, zero)
    return to_channels_last(codes, channels_last)
