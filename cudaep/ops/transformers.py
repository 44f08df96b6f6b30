"""What ONNX Runtime's transformer optimizer makes of embeddings, position biases and gated activations."""

import math
from typing import Literal

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import FLOAT32, INT32, Array
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.attention import split_heads
from cudaep.ir.compute import apply, cast, matmul, plus, reduce, require, retype, widen
from cudaep.ir.fold import dims, known
from cudaep.ir.values import Value
from cudaep.ops.elementwise import ABS, SIGMOID, UNARY, gelu, swish
from cudaep.ops.indexing import gather
from cudaep.ops.normalization import layer_norm, simplified_layer_norm, softmax
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, concrete, hint, hints, product

MOST_DISTANCE = 1 << 20  # a table has a bucket for each distance up to `max_distance`


def _mask_lengths(mask: Value | None, ids: Value) -> Value:
    """Where each row has its first 0."""
    if mask is None:
        return views.full(ids.shape[:1], 0, INT32)
    if mask.shape != ids.shape:
        raise InputError(f"a mask of shape {hints(mask.shape)} does not fit the tokens {hints(ids.shape)}")
    length = known(ids.shape[1], INT32)
    ends = apply(fn.WHERE, apply(fn.EQUAL, mask, 0), cast(views.positions(ids.shape, 1), INT32), length)
    return views.squeeze(apply(fn.MINIMUM, reduce(fn.MINIMUM, ends, [1]), length), [1])


@operator("EmbedLayerNormalization", "com.microsoft")
def embed_layer_norm(
    ids: Value,
    segment_ids: Value | None,
    words: Value,
    positions: Value,
    segments: Value | None,
    scale: Value,
    shift: Value,
    mask: Value | None = None,
    position_ids: Value | None = None,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> list[Value]:
    if (segment_ids is None) != (segments is None):
        raise ModelError("it needs both segment_ids and segment_embedding, or neither")
    if ids.rank != 2 or words.rank != 2 or positions.rank != 2:
        raise InputError(f"tokens of shape {hints(ids.shape)} and both tables must be matrices")
    if position_ids is None and ids.shape[1] > positions.shape[0]:
        raise InputError(f"{hint(ids.shape[1])} tokens are more than its {hint(positions.shape[0])} positions")
    placed = gather(positions, position_ids or views.iota(ids.shape[1]))
    total = plus(gather(words, ids), placed, segments and segment_ids and gather(segments, segment_ids))
    return [layer_norm(total, scale, shift, epsilon=epsilon)[0], _mask_lengths(mask, ids), total]


@operator("BiasAdd", "com.microsoft")
def bias_add(x: Value, bias: Value, skip: Value) -> Value:
    return plus(x, bias, skip)


@operator("BiasDropout", "com.microsoft")
def bias_dropout(
    x: Value,
    bias: Value,
    residual: Value | None = None,
    ratio: Value | None = None,
    training: Value | None = None,
    *,
    seed: int = 0,
) -> list[Value]:
    if training is not None and dims(cast(training, INT32), "training_mode") != [0]:
        raise UnsupportedError("training mode is not supported. Export the model for inference")
    return [plus(x, bias, residual), views.full(x.shape, True, dtypes.BOOL)]


def _halves(x: Value) -> list[Value]:
    if x.rank == 0 or x.shape[-1] % 2 != 0:
        raise InputError(f"the shape {hints(x.shape)} does not end in two halves")
    return [views.narrow(x, x.rank - 1, start, x.shape[-1] // 2) for start in (0, x.shape[-1] // 2)]


@operator("BiasSplitGelu", "com.microsoft")
def bias_split_gelu(x: Value, bias: Value) -> Value:
    left, right = map(plus, _halves(x), _halves(bias))
    return apply(fn.MULTIPLY, left, gelu(right))


@operator("SwiGLU", "com.microsoft")
def clamped_swiglu(
    gate: Value,
    up: Value | None = None,
    *,
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    limit: float = 0.0,
    round_activation: int = 0,
) -> Value:
    dtype = gate.dtype
    gate, up = map(widen, _halves(gate) if up is None else (gate, views.broadcast(up, gate.shape)))
    if limit > 0:
        gate, up = apply(fn.MINIMUM, gate, limit), apply(fn.MAXIMUM, apply(fn.MINIMUM, up, limit), -limit)
    gate = swish(gate, alpha=activation_alpha)
    gate = widen(cast(gate, dtype)) if round_activation else gate
    return retype(apply(fn.MULTIPLY, gate, apply(fn.ADD, up, activation_beta)), dtype)


@operator("GatedRMSNorm", "com.microsoft")
def gated_rms_norm(
    x: Value,
    scale: Value,
    gate: Value,
    *,
    activation: Literal["silu", "swish", "sigmoid"] = "silu",
    epsilon: float = 1e-5,
) -> Value:
    if x.rank == 0 or scale.rank != 1 or scale.empty or x.shape[-1] % scale.size != 0 or gate.shape != x.shape:
        raise InputError(f"its scale {hints(scale.shape)} or gate {hints(gate.shape)} does not fit {hints(x.shape)}")
    rows, gate = (
        widen(views.reshape(each, (*x.shape[:-1], x.shape[-1] // scale.size, scale.size))) for each in (x, gate)
    )
    factor = apply(SIGMOID, gate) if activation == "sigmoid" else swish(gate)
    normalized = simplified_layer_norm(rows, widen(scale), epsilon=epsilon)[0]
    return views.reshape(retype(apply(fn.MULTIPLY, normalized, factor), x.dtype), x.shape)


@operator("BiasSoftmax", "com.microsoft")
def bias_softmax(x: Value, bias: Value, *, is_inner_broadcast: int, axis: int = 1) -> Value:
    """The bias is a list of rows, which either repeats as a whole or repeats each row, whatever its shape says."""
    axis = views.normalize_axis(axis, x.rank)
    if x.empty:
        return x
    if bias.empty or x.size % bias.size != 0 or bias.size % product(x.shape[axis:]) != 0:
        raise InputError(f"a bias of shape {hints(bias.shape)} does not fit {hints(x.shape)} from axis {axis} on")
    count: Dim = bias.size // product(x.shape[axis:])
    for edge in range(axis + 1):
        kept = range(edge) if is_inner_broadcast else range(axis - edge, axis)
        if product(x.shape[i] for i in kept) == count:
            shape = [size if i in kept or i >= axis else 1 for i, size in enumerate(x.shape)]
            return softmax(plus(x, views.reshape(bias, shape)), opset=11, axis=axis)
    raise InputError(f"the rows of a bias of shape {hints(bias.shape)} do not line up with {hints(x.shape)}")


def _buckets(count: int, max_distance: int) -> Array:
    """For each distance up to the largest that counts: exact for near ones, and then by their logarithm, as in T5."""
    exact = count // 2
    if exact < 1 or not exact < max_distance <= MOST_DISTANCE:
        raise ModelError(f"max_distance={max_distance} does not fit {count} buckets, or is over {MOST_DISTANCE}")
    distances = np.arange(max_distance + 1)
    growth = np.log(np.maximum(distances, exact).astype(FLOAT32) / exact) / FLOAT32.type(math.log(max_distance / exact))
    return np.asarray(np.minimum(distances, exact) + (growth * (count - exact)).astype(int)).clip(max=count - 1)


@operator("RelativePositionBias", "com.microsoft")
def relative_position_bias(
    table: Value, queries: Value, keys: Value, *, max_distance: int, is_bidirectional: int = 0
) -> Value:
    """The table is declared [buckets, heads], but its elements lie as [heads, buckets]."""
    lengths = [*dims(queries, "query_length"), *dims(keys, "key_length")]
    if table.rank != 2 or len(lengths) != 2 or min(lengths) < 0:
        raise InputError(f"it needs a matrix and two lengths, and has {hints(table.shape)} and {hints(lengths)}")
    count, heads = map(concrete, table.shape)
    shape, half = (1, heads, *lengths), count // 2 if is_bidirectional else count
    ahead = apply(fn.SUBTRACT, views.positions(shape, 3), views.positions(shape, 2))
    distance = apply(ABS, ahead if is_bidirectional else apply(fn.MINIMUM, ahead, 0))
    bucket = views.take(known(_buckets(half, max_distance)), [apply(fn.MINIMUM, distance, max_distance)])
    if is_bidirectional:
        bucket = apply(fn.ADD, bucket, apply(fn.WHERE, apply(fn.LESS, 0, ahead), known(half), 0))
    return views.take(views.reshape(table, (heads, count)), [views.positions(shape, 1), bucket])


@operator("GatedRelativePositionBias", "com.microsoft")
def gated_relative_position_bias(
    query: Value,
    query_bias: Value,
    position_bias: Value,
    weight: Value,
    bias: Value,
    gain: Value,
    token_offset: None = None,
    *,
    num_heads: int,
) -> Value:
    require(query, dtypes.FLOATS)
    projected = widen(plus(matmul(split_heads(plus(query, query_bias), num_heads), weight), bias))
    update, reset = (apply(SIGMOID, reduce(fn.ADD, half, [3])) for half in _halves(projected))
    gate = apply(fn.MULTIPLY, update, apply(fn.SUBTRACT, apply(fn.MULTIPLY, reset, widen(gain)), 1))
    return retype(apply(fn.MULTIPLY, apply(fn.ADD, gate, 2), widen(position_bias)), query.dtype)


@operator("GemmaRotaryEmbedding", "com.microsoft")
def gemma_rotary_embedding(angles: Value, q: Value, q_turned: Value, k: Value, k_turned: Value) -> list[Value]:
    if angles.rank != 3:
        raise InputError(f"its angles have the shape {hints(angles.shape)}, and not [batch, positions, features]")
    cos, sin = (cast(apply(UNARY[name], views.unsqueeze(angles, [1])), q.dtype) for name in ("Cos", "Sin"))
    pairs = (q, q_turned), (k, k_turned)
    return [plus(apply(fn.MULTIPLY, x, cos), apply(fn.MULTIPLY, turned, sin)) for x, turned in pairs]
