"""Norms and softmax, as the reductions that they are made of. The generator fuses each into one kernel."""

import math
from collections.abc import Callable, Sequence
from typing import Literal

from cudaep import dtypes
from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, below_maximum, mean, plus, reduce, require, retype, widen
from cudaep.ir.fold import known
from cudaep.ir.formula import Formula
from cudaep.ir.values import Reshape, Softmax, Value
from cudaep.ops.attributes import Positive, TypeCode
from cudaep.ops.elementwise import FLOAT_POWER, named_type
from cudaep.ops.moments import moments, suits_moments
from cudaep.ops.registry import operator
from cudaep.ops.shape import flatten
from cudaep.plan.sizes import concrete, hints, multiple_of, product, same


def _inverse_root(variance: Value, epsilon: float) -> Value:
    return apply(fn.RECIPROCAL, apply(fn.SQRT, apply(fn.ADD, variance, epsilon)))


def _inverse_rms(x: Value, axes: Sequence[int], epsilon: float) -> Value:
    return _inverse_root(mean(apply(fn.MULTIPLY, x, x), axes), epsilon)


def _affine(x: Value, factor: Value, scale: Value, bias: Value | None) -> Value:
    """x * factor * scale + bias, in the shape of x."""
    result = apply(fn.MULTIPLY, apply(fn.MULTIPLY, x, factor), views.broadcast(retype(scale, x.dtype), x.shape))
    return plus(result, bias and retype(bias, x.dtype))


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
    x: Value,
    scale: Value,
    bias: Value | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: TypeCode = 1,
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


def _for_channels(vector: Value, x: Value) -> Value:
    """From one number for each group, or for each channel."""
    each = x.shape[1] // vector.shape[0]
    repeated = views.broadcast(views.unsqueeze(vector, [1]), (vector.shape[0], each))
    return _per_channel(x, views.reshape(repeated, x.shape[1:2]))[0]


@operator("GroupNormalization")
def group_norm(
    x: Value, scale: Value, bias: Value, *, num_groups: Positive, epsilon: float = 1e-5, stash_type: int = 1
) -> Value:
    """Before opset 21, its parameters have a number for each group."""
    require(x, dtypes.FLOATS)
    if x.rank < 2 or x.shape[1] % num_groups != 0:
        raise InputError(f"the shape {hints(x.shape)} does not have {num_groups} groups of channels")
    if any(vector.shape not in (x.shape[1:2], (num_groups,)) for vector in (scale, bias)):
        raise InputError(f"its parameters need one number per channel of the shape {hints(x.shape)}")
    if x.empty:
        return x
    scale, bias, group = _for_channels(scale, x), _for_channels(bias, x), x.shape[1] // num_groups
    if isinstance(group, int) and suits_moments(x, group):
        average, factor = moments(x, group, epsilon)
        return retype(_affine(apply(fn.SUBTRACT, widen(x), average), factor, scale, bias), x.dtype)
    split = widen(views.reshape(x, (x.shape[0], num_groups, group, *x.shape[2:])))
    scale, bias = (views.reshape(vector, (num_groups, group, *vector.shape[1:])) for vector in (scale, bias))
    centred = apply(fn.SUBTRACT, split, mean(split, range(2, split.rank)))
    result = _affine(centred, _inverse_rms(centred, range(2, split.rank), epsilon), scale, bias)
    return views.reshape(retype(result, x.dtype), x.shape)


@operator("InstanceNormalization")
def instance_norm(x: Value, scale: Value, bias: Value, *, epsilon: float = 1e-5) -> Value:
    """Exporters spell a group norm as this, between two reshapes. Taken before the first, it needs no other layout."""
    _per_channel(x, scale, bias)
    if x.empty:
        return x
    groups, whole = concrete(x.shape[1]), x.inputs[0] if isinstance(x, Reshape) else x
    if whole.rank < 3 or not same(whole.shape[0], x.shape[0]) or not multiple_of(whole.shape[1], groups):
        whole = x
    return views.reshape(group_norm(whole, scale, bias, num_groups=groups, epsilon=epsilon), x.shape)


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
    spatial: int = 1,
) -> list[Value]:
    """Without `spatial`, which ended with opset 8, every position has statistics of its own."""
    shape, old = x.shape, [average, variance]
    vectors = [scale, bias, average, variance]
    if x.rank == 1 or not spatial:
        x = views.reshape(x, (*shape[:1], product(shape[1:])))
        vectors = [views.reshape(vector, (vector.size,)) for vector in vectors]
    scale, bias, average, variance = _per_channel(x, *vectors)
    running = []
    if training_mode:
        axes, before = [0, *range(2, x.rank)], (average, variance)
        average = mean(widen(x), axes)
        deviation = Formula.wide(x) - average
        variance = mean((deviation * deviation).value, axes)
        for stored, past, now in zip(old, before, (average, variance), strict=True):
            moved = Formula(past) * momentum + Formula(now) * (1 - momentum)
            running.append(views.reshape(moved.to(stored.dtype).value, stored.shape))
    result = _affine(apply(fn.SUBTRACT, widen(x), average), _inverse_root(variance, epsilon), scale, bias)
    return [views.reshape(retype(result, x.dtype), shape), *running]


@operator("MeanVarianceNormalization")
def mean_variance_norm(x: Value, *, axes: Sequence[int] = (0, 2, 3), epsilon: float = 1e-9) -> Value:
    require(x, dtypes.FLOATS)
    axes = views.normalize_axes(axes or range(x.rank), x.rank)
    centred = Formula.wide(x) - mean(widen(x), axes)
    return (centred / (Formula(mean((centred * centred).value, axes)).apply(fn.SQRT) + epsilon)).to(x.dtype).value


@operator("LpNormalization")
def lp_norm(x: Value, *, axis: int = -1, p: Literal[1, 2] = 2) -> Value:
    """A row is first brought to the scale of 1, so that no square overflows or vanishes. Zeros stay zeros."""
    axes = [_trailing(x, axis).start]
    most = Formula(reduce(fn.MAXIMUM, abs(Formula.wide(x)).value, axes))
    scaled = Formula.wide(x) / most.where((most > 0) & (most < math.inf), 1)
    norm = abs(scaled).sum(axes) if p == 1 else (scaled * scaled).sum(axes).apply(fn.SQRT)
    return (scaled / (norm + norm.equals(0).to(norm.value.dtype))).to(x.dtype).value


@operator("LRN")
def local_response_norm(
    x: Value, *, size: Positive, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Value:
    require(x, dtypes.FLOATS)
    if x.rank < 2:
        raise InputError(f"no window of {size} channels fits the shape {hints(x.shape)}")
    padded = views.pad(x, 1, (size - 1) // 2, size // 2, known(0, x.dtype))
    near = Formula.wide(views.view(padded, (*x.shape, size), [*((axis, 1) for axis in range(x.rank)), (1, 1)]))
    factor = ((near * near).sum([x.rank]) * (alpha / size) + bias).apply(FLOAT_POWER, -beta)
    return views.squeeze((Formula.wide(views.unsqueeze(x, [x.rank])) * factor).to(x.dtype).value, [x.rank])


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
    total = apply(fn.LOG, reduce(fn.ADD, apply(fn.QUICK_EXP, shifted), [along]))
    return views.reshape(retype(apply(fn.SUBTRACT, shifted, total), x.dtype), x.shape)


def _skip_norm(normalize: Callable[[Value], list[Value]], x: Value, skip: Value, bias: Value | None) -> list[Value]:
    """`normalize` gives the result, the mean and the inverse deviation. The sum is the fourth output."""
    total = plus(x, bias, skip)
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
