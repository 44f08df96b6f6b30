"""com.microsoft's operators on codes. Each dequantizes, computes as ONNX's operator does, and quantizes again."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

from cudaep import dtypes
from cudaep.dtypes import FLOAT32, DType
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.affine import dequantize, quantize
from cudaep.ir.compute import apply, cast, mean, reduce, require, retype
from cudaep.ir.integer import BYTES, centred
from cudaep.ir.values import Value
from cudaep.ops.attention import projected_attention
from cudaep.ops.attributes import attributes_of
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.elementwise import SIGMOID, leaky_relu, where
from cudaep.ops.normalization import softmax
from cudaep.ops.pooling import average_pool, global_average_pool
from cudaep.ops.quantization import along, scalar, zero_point
from cudaep.ops.recurrent import lstm
from cudaep.ops.registry import operator
from cudaep.ops.shape import concat
from cudaep.ops.transformers import embed_layer_norm
from cudaep.plan.sizes import hints


def _parameters(scale: Value, zero: Value | None, dtype: DType) -> tuple[Value, Value]:
    require(scale, dtypes.FLOATS)
    return scalar(zero_point(zero, dtype), "zero point"), retype(scalar(scale, "scale"), FLOAT32)


def _real(codes: Value, scale: Value, zero: Value | None) -> Value:
    require(codes, BYTES)
    return dequantize(codes, *_parameters(scale, zero, codes.dtype))


def _unary(name: str, lower: Callable[..., Value]) -> None:
    @operator(f"QLinear{name}", "com.microsoft")
    @attributes_of(lower)
    def on_codes(
        x: Value, x_scale: Value, x_zero: Value | None, scale: Value, zero: Value | None = None, **attributes: Any
    ) -> Value:
        return quantize(lower(_real(x, x_scale, x_zero), **attributes), *_parameters(scale, zero, x.dtype))


def _either_layout(pool: Callable[..., Value]) -> Callable[..., Value]:
    @attributes_of(pool)
    def pooled(x: Value, *, channels_last: int = 0, **window: Any) -> Value:
        return to_channels_last(pool(from_channels_last(x, channels_last), **window), channels_last)

    return pooled


def _reduced(function: Callable[[Value, list[int]], Value], x: Value, *, axes: Sequence[int], keepdims: int) -> Value:
    chosen = views.normalize_axes(axes or range(x.rank), x.rank)
    return function(x, chosen) if keepdims else views.squeeze(function(x, chosen), chosen)


_unary("Sigmoid", lambda x: apply(SIGMOID, x))
_unary("LeakyRelu", leaky_relu)
_unary("Softmax", functools.partial(softmax, axis=-1))
_unary("AveragePool", _either_layout(average_pool))
_unary("GlobalAveragePool", _either_layout(global_average_pool))
_unary("ReduceMean", functools.partial(_reduced, mean))


def _binary(
    function: fn.Function,
    a: Value,
    a_scale: Value,
    a_zero: Value | None,
    b: Value,
    b_scale: Value,
    b_zero: Value | None,
    scale: Value,
    zero: Value | None = None,
) -> Value:
    result = apply(function, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return quantize(result, *_parameters(scale, zero, a.dtype))


operator("QLinearAdd", "com.microsoft")(functools.partial(_binary, fn.ADD))
operator("QLinearMul", "com.microsoft")(functools.partial(_binary, fn.MULTIPLY))


@operator("QLinearWhere", "com.microsoft")
def quantized_where(
    condition: Value,
    a: Value,
    a_scale: Value,
    a_zero: Value,
    b: Value,
    b_scale: Value,
    b_zero: Value,
    scale: Value,
    zero: Value,
) -> Value:
    result = where(condition, _real(a, a_scale, a_zero), _real(b, b_scale, b_zero))
    return quantize(result, *_parameters(scale, zero, a.dtype))


@operator("QLinearConcat", "com.microsoft")
def quantized_concat(scale: Value, zero: Value, *triples: Value, axis: int) -> Value:
    if not triples or len(triples) % 3:
        raise ModelError("each of its parts needs codes, a scale and a zero point")
    require(zero, BYTES)
    parameters = _parameters(scale, zero, zero.dtype)
    return concat(*(quantize(_real(*triples[i : i + 3]), *parameters) for i in range(0, len(triples), 3)), axis=axis)


@operator("MulInteger", "com.microsoft")
def multiply_integers(a: Value, a_zero: Value | None, b: Value, b_zero: Value | None = None) -> Value:
    for each in a, b:
        require(each, BYTES)
    return apply(fn.MULTIPLY, centred(a, zero_point(a_zero, a.dtype)), centred(b, zero_point(b_zero, b.dtype)))


@operator("ReduceSumInteger", "com.microsoft")
def sum_integers(x: Value, *, axes: Sequence[int], keepdims: int) -> Value:
    require(x, BYTES)
    wide = cast(x, dtypes.INT32 if x.dtype in dtypes.SIGNED else dtypes.unsigned(dtypes.INT32))
    return _reduced(functools.partial(reduce, fn.ADD), wide, axes=axes, keepdims=keepdims)


@operator("QAttention", "com.microsoft")
@attributes_of(projected_attention, "qkv_hidden_sizes", "rotary_embedding_dim")
def quantized_attention(
    x: Value,
    weights: Value,
    bias: Value,
    x_scale: Value,
    scale: Value,
    padding: Value | None = None,
    x_zero: Value | None = None,
    zero: Value | None = None,
    past: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    """The projection is a product of two dequantized operands, and so runs on their codes."""
    require(x, BYTES)
    require(weights, BYTES)
    require(bias, dtypes.FLOATS)
    x = dequantize(x, *_parameters(x_scale, x_zero, x.dtype), bias.dtype)
    zero, scale = along(zero_point(zero, weights.dtype), weights, -1, "zero point"), along(scale, weights, -1, "scale")
    return projected_attention(x, dequantize(weights, zero, scale, bias.dtype), bias, padding, past, **attributes)


def _gate_weights(codes: Value, scale: Value, zero: Value) -> Value:
    require(codes, BYTES)
    require(scale, dtypes.FLOATS)
    if codes.rank != 3 or any(each.shape not in (codes.shape[:1], codes.shape[::2]) for each in (scale, zero)):
        raise InputError(f"a scale {hints(scale.shape)} or zero point does not fit the weights {hints(codes.shape)}")
    zero, scale = (views.unsqueeze(each, range(each.rank, 3)) for each in (zero_point(zero, codes.dtype), scale))
    return dequantize(views.swap_last(codes), zero, scale)


@operator("DynamicQuantizeLSTM", "com.microsoft")
@attributes_of(lstm, "layout")
def quantized_lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None,
    lengths: Value | None,
    first_h: Value | None,
    first_c: Value | None,
    peepholes: Value | None,
    w_scale: Value,
    w_zero: Value,
    r_scale: Value,
    r_zero: Value,
    **attributes: Any,
) -> list[Value]:
    """Only the weights are quantized. The specification leaves open how the input and the state would be."""
    w, r = _gate_weights(w, w_scale, w_zero), _gate_weights(r, r_scale, r_zero)
    return lstm(x, w, r, bias, lengths, first_h, first_c, peepholes, **attributes)


@operator("QEmbedLayerNormalization", "com.microsoft")
def quantized_embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    gain: Value,
    shift: Value,
    mask: Value | None,
    words_scale: Value,
    positions_scale: Value,
    segments_scale: Value | None,
    gain_scale: Value,
    shift_scale: Value,
    words_zero: Value,
    positions_zero: Value,
    segments_zero: Value | None,
    gain_zero: Value,
    shift_zero: Value,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    tables = _real(words, words_scale, words_zero), _real(positions, positions_scale, positions_zero)
    segments = segments and segments_scale and _real(segments, segments_scale, segments_zero)
    affine = _real(gain, gain_scale, gain_zero), _real(shift, shift_scale, shift_zero)
    return embed_layer_norm(ids, segment_ids, *tables, segments, *affine, mask, epsilon=epsilon)[:2]
