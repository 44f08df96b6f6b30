"""Norms and softmax, as the reductions that they are made of. The generator fuses each into one kernel."""

from collections.abc import Callable, Sequence

from cudaep import dtypes
from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, below_maximum, mean, reduce, require, retype, widen
from cudaep.ir.values import Softmax, Value
from cudaep.ops.elementwise import named_type
from cudaep.ops.registry import operator
from cudaep.ops.shape import flatten
from cudaep.plan.sizes import hints


def _inverse_root(variance: Value, epsilon: float) -> Value:
    return apply(fn.RECIPROCAL, apply(fn.SQRT, apply(fn.ADD, variance, epsilon)))


def _inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return _inverse_root(mean(apply(fn.MULTIPLY, x, x), axes), epsilon)


def _affine(x: Value, factor: Value, scale: Value, bias: Value | None) -> Value:
    """x * factor * scale + bias, in the shape of x."""
    result = apply(fn.MULTIPLY, apply(fn.MULTIPLY, x, factor), views.broadcast(retype(scale, x.dtype), x.shape))
    return result if bias is None else apply(fn.ADD, result, views.broadcast(retype(bias, x.dtype), x.shape))


def _trailing(x: Value, axis: int) -> range:
    require(x, dtypes.FLOATS)
    return range(views.normalize_axis(axis, x.rank), x.rank)


def _per_channel(x: Value, *vectors: Value) -> list[Value]:
    require(x, dtypes.FLOATS)
    if x.rank < 2 or any(vector.shape != x.shape[1:2] for vector in vectors):
        raise InputError(f"its parameters need one number per channel of the shape {hints(x.shape)}")
    return [retype(views.unsqueeze(v, range(1, x.rank - 1)), dtypes.widened(x.dtype)) for v in vectors]


@operator("LayerNormalization")
def layer_norm(
    x: Value, scale: Value, bias: Value | None = None, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    axes, wide = _trailing(x, axis), widen(x)
    average = mean(wide, axes)
    centred = apply(fn.SUBTRACT, wide, average)
    factor = _inverse_rms(centred, axes, epsilon)
    stash = named_type(stash_type)
    if stash not in dtypes.FLOATS:
        raise UnsupportedError(f"its stash_type is {stash}, where floats of 16 bits or more are accepted")
    return [retype(_affine(centred, factor, scale, bias), x.dtype), retype(average, stash), retype(factor, stash)]


@operator("SimplifiedLayerNormalization")
def simplified_layer_norm(
    x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1
) -> list[Value]:
    wide = widen(x)
    factor = _inverse_rms(wide, _trailing(x, axis), epsilon)
    return [retype(_affine(wide, factor, scale, None), scale.dtype), factor]


@operator("RMSNormalization")
def rms_norm(x: Value, scale: Value, *, axis: int = -1, epsilon: float = 1e-5, stash_type: int = 1) -> Value:
    return simplified_layer_norm(x, scale, axis=axis, epsilon=epsilon)[0]


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    scale, bias = _per_channel(x, scale, bias)
    axes, wide = range(2, x.rank), widen(x)
    centred = apply(fn.SUBTRACT, wide, mean(wide, axes))
    return retype(_affine(centred, _inverse_rms(centred, axes, epsilon), scale, bias), x.dtype)


@operator("BatchNormalization")
def batch_norm(
    x: Value,
    scale: Value,
    bias: Value,
    average: Value,
    variance: Value,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
) -> Value:
    if training_mode:
        raise UnsupportedError("training mode is not supported. Export the model for inference")
    scale, bias, average, variance = _per_channel(x, scale, bias, average, variance)
    centred = apply(fn.SUBTRACT, widen(x), average)
    return retype(_affine(centred, _inverse_root(variance, epsilon), scale, bias), x.dtype)


def _softmax_axis(x: Value, axis: int | None, opset: int) -> tuple[Value, int]:
    """Before opset 13, all axes from `axis` on count as one."""
    axis = _trailing(x, (-1 if opset >= 13 else 1) if axis is None else axis).start
    return (x, axis) if opset >= 13 or axis == x.rank - 1 else (flatten(x, axis=axis), 1)


@operator("Softmax")
def softmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    rows, along = _softmax_axis(x, axis, opset)
    return x if x.empty else views.reshape(Softmax(x.dtype, rows.shape, (rows,), along), x.shape)


@operator("LogSoftmax")
def log_softmax(x: Value, *, opset: int, axis: int | None = None) -> Value:
    rows, along = _softmax_axis(x, axis, opset)
    shifted = below_maximum(rows, along)
    total = apply(fn.LOG, reduce(fn.ADD, apply(fn.EXP, shifted), [along]))
    return views.reshape(retype(apply(fn.SUBTRACT, shifted, total), x.dtype), x.shape)


def _skip_norm(normalize: Callable[[Value], list[Value]], x: Value, skip: Value, bias: Value | None) -> list[Value]:
    """`normalize` gives the result, the mean and the inverse deviation. The sum is the fourth output."""
    x = x if bias is None else apply(fn.ADD, x, views.broadcast(bias, x.shape))
    total = apply(fn.ADD, x, views.broadcast(skip, x.shape))
    return [*normalize(total), total]


@operator("SkipLayerNormalization", "com.microsoft")
def skip_layer_norm(
    x: Value,
    skip: Value,
    scale: Value,
    shift: Value | None = None,
    bias: Value | None = None,
    *,
    epsilon: float = 1e-12,
) -> list[Value]:
    return _skip_norm(lambda total: layer_norm(total, scale, shift, epsilon=epsilon), x, skip, bias)


@operator("SkipSimplifiedLayerNormalization", "com.microsoft")
def skip_rms_norm(
    x: Value, skip: Value, scale: Value, bias: Value | None = None, *, epsilon: float = 1e-12
) -> list[Value]:
    def normalize(total: Value) -> list[Value]:
        result, factor = simplified_layer_norm(total, scale, epsilon=epsilon)
        return [result, views.full(factor.shape, 0, factor.dtype), factor]

    return _skip_norm(normalize, x, skip, bias)
