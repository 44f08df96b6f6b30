"""ONNX's Attention, and com.microsoft's Attention and MultiHeadAttention."""

import math
from collections.abc import Sequence
from typing import Annotated, Literal

import ml_dtypes

from cudaep import dtypes
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.attention import as_cache, attend, default_scale, join_heads, results, spelled_out, split_heads
from cudaep.ir.compute import apply, cast, matmul, plus, require, retype
from cudaep.ir.fold import known
from cudaep.ir.values import Attention, AttentionRules, Value
from cudaep.ops.attributes import OptionalTypeCode, Positive, between, one_of
from cudaep.ops.elementwise import named_type
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, hint, hints


def _after(past_k: Value | None, past_v: Value | None, k: Value, v: Value) -> tuple[Value, Value, Dim]:
    """All keys and values, and how many are old."""
    if past_k is None and past_v is None:
        return k, v, 0
    if past_k is None or past_v is None:
        raise ModelError("it needs both past keys and past values, or neither")
    past_k, past_v = as_cache(past_k, k), as_cache(past_v, v)
    return views.concat([past_k, k], 2), views.concat([past_v, v], 2), past_k.shape[2]


def _last_of(lengths: Value, batch: Dim) -> Value:
    require(lengths, dtypes.SIGNED)
    return cast(apply(fn.SUBTRACT, views.reshape(lengths, (batch,)), 1), dtypes.INT32)


@operator("Attention")
def attention(
    query: Value,
    key: Value,
    value: Value,
    mask: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    lengths: Value | None = None,
    *,
    opset: int,
    outputs: int,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: OptionalTypeCode = None,
    qk_matmul_output_mode: Literal[0, 1, 2, 3] = 0,
    left_window_size: Annotated[int, between(-1)] = -1,
    right_window_size: Annotated[int, between(-1)] = -1,
) -> list[Value]:
    require(query, dtypes.FLOATS)
    if lengths is not None and past_k is not None:
        raise ModelError("nonpad_kv_seqlen does not go with past keys")
    q, k, v = query, key, value
    if {q.rank, k.rank, v.rank} != {4}:
        q, k, v = split_heads(q, q_num_heads), split_heads(k, kv_num_heads), split_heads(v, kv_num_heads)
    k, v, old = _after(past_k, past_v, k, v)
    # Softmax is never narrower than float32, so only a wish for float64 changes anything.
    precise = softmax_precision is not None and named_type(softmax_precision) == dtypes.FLOAT64
    dtype = dtypes.FLOAT64 if precise or v.dtype == dtypes.FLOAT64 else q.dtype
    if v.dtype != q.dtype and dtype != dtypes.FLOAT64:
        dtype = dtypes.FLOAT32
    if mask is not None:
        hidden = known(-math.inf, dtype)
        mask = apply(fn.WHERE, mask, 0, hidden) if mask.dtype == dtypes.BOOL else cast(mask, dtype)
        if mask.rank and not (opset < 24 and mask.shape[-1] == 1):  # later opsets pad a single column too
            mask = views.pad(mask, mask.rank - 1, 0, k.shape[2] - mask.shape[-1], hidden)
    rules = AttentionRules(
        default_scale(q) if scale is None else scale, max(softcap, 0.0),
        left_window_size, 0 if is_causal else right_window_size, zero_empty_rows=True,
    )  # fmt: skip
    last_keys = lengths and _last_of(lengths, q.shape[0])
    core = attend(cast(q, dtype), cast(k, dtype), cast(v, dtype), rules, old, mask=mask, last_keys=last_keys)
    out = cast(results(core)[0], q.dtype)
    found = [out if query.rank == 4 else join_heads(out), k, v]
    if outputs > 3:
        stages = spelled_out(core)
        found.append(
            retype((stages.scaled, stages.capped, stages.masked, stages.weights)[qk_matmul_output_mode], q.dtype)
        )
    return found


def _kept_keys(mask: Value, batch: Dim, queries: Dim, keys: Dim) -> Value:
    """A padding mask in any of com.microsoft's forms, as booleans that broadcast to the scores."""
    require(mask, dtypes.SIGNED)
    if mask.rank == 1 and mask.shape[0] in (batch, 2 * batch, 3 * batch + 2):
        key = cast(views.iota(keys), mask.dtype)
        kept = apply(fn.LESS, key, views.unsqueeze(views.narrow(mask, 0, 0, batch), (1, 2, 3)))
        if mask.shape[0] != 2 * batch:
            return kept
        return apply(
            fn.AND, kept, apply(fn.LESS_EQUAL, views.unsqueeze(views.narrow(mask, 0, batch, batch), (1, 2, 3)), key)
        )
    if mask.rank in (2, 3):
        return apply(fn.LESS, 0, views.unsqueeze(mask, (1, 2)[: 4 - mask.rank]))
    if mask.rank == 4 and min(mask.shape[2:]) >= keys >= queries:
        return apply(fn.LESS, 0, views.narrow(views.narrow(mask, 2, keys - queries, queries), 3, 0, keys))
    raise InputError(f"a mask of shape {hints(mask.shape)} does not fit {hint(batch)} sequences of {hint(keys)} keys")


def _multi_head(
    new: Sequence[Value],
    past: Sequence[Value | None],
    past_length: Value | None,
    padding: Value | None,
    bias: Value | None,
    causal: int,
    scale: float,
    filter_value: float,
) -> tuple[Attention, list[Value]]:
    """The core, and its result with the present keys and values. With `past_length`, the past has room for them."""
    (q, k, v), (past_k, past_v) = new, past
    rules = AttentionRules(scale or default_scale(q), right=0 if causal else -1)
    old: Dim = 0
    if past_length is None:
        k, v, old = _after(past_k, past_v, k, v)
        if causal and (old := k.shape[2] - q.shape[2]) < 0:  # the queries are the last tokens, with or without a past
            raise InputError(f"it is unidirectional, but has {hint(q.shape[2])} queries for {hint(k.shape[2])} keys")
    if padding is not None:
        keys = k.shape[2] if past_length is None else padding.shape[-1]
        if past_length is not None and padding.rank not in (2, 3):
            raise UnsupportedError("with a shared past buffer, only masks of 2 or 3 axes are implemented")
        lowest = float(ml_dtypes.finfo(q.dtype).min)  # type: ignore[no-untyped-call]
        filler = known(max(filter_value, lowest), q.dtype)
        masked = apply(fn.WHERE, _kept_keys(padding, q.shape[0], q.shape[2], keys), 0, filler)
        bias = masked if bias is None else apply(fn.ADD, bias, masked)
    if past_length is None:
        core = attend(q, k, v, rules, old, mask=bias)
        return core, [join_heads(results(core)[0]), k, v]
    if past_k is None or past_v is None:
        raise ModelError("past_sequence_length needs past keys and values")
    total = apply(fn.ADD, views.reshape(past_length, ()), known(q.shape[2], past_length.dtype))
    last_keys = _last_of(views.broadcast(total, q.shape[:1]), q.shape[0])
    past_k, past_v = as_cache(past_k, k), as_cache(past_v, v)
    core = attend(q, k, v, rules, 0, past_k.shape[2], mask=bias, last_keys=last_keys, past_k=past_k, past_v=past_v)
    out, *present = results(core)
    return core, [join_heads(out), *present]


def _unpacked(packed: Value, count: int) -> list[Value]:
    if packed.shape[3] != count:
        raise InputError(f"the shape {hints(packed.shape)} is not [batch, positions, heads, {count}, features]")
    return [views.permute(views.narrow(packed, 3, i, 1), (0, 2, 1, 4)) for i in range(count)]


@operator("MultiHeadAttention", "com.microsoft")
def multi_head_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    padding: Value | None = None,
    attention_bias: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    past_length: Value | None = None,
    cache_indirection: None = None,
    *,
    outputs: int,
    num_heads: Positive,
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    require(query, dtypes.FLOATS)
    biased = 3
    if key is None and query.rank == 5:
        new = _unpacked(query, 3)
    elif key is not None and key.rank == 5:
        new = [split_heads(query, num_heads), *_unpacked(key, 2)]
    elif key is None or value is None:
        raise ModelError("it needs keys and values, apart or packed")
    elif key.rank == value.rank == 4:  # an earlier run's present, which has its bias in it
        new, biased = [split_heads(query, num_heads), key, value], 1
    else:
        new = [split_heads(x, num_heads) for x in (query, key, value)]
    if bias is not None:
        widths = [x.shape[1] * x.shape[3] for x in new]
        biases = views.split(views.reshape(bias, (1, 1, sum(widths))), 2, widths)
        for i in range(biased):
            new[i] = apply(fn.ADD, new[i], split_heads(biases[i], num_heads))
    core, found = _multi_head(
        new, (past_k, past_v), past_length, padding, attention_bias, unidirectional, scale, mask_filter_value
    )
    if outputs > 3 and past_length is not None:
        raise UnsupportedError("the output qk is not implemented with a shared past buffer")
    return [*found, retype(spelled_out(core).masked, query.dtype)] if outputs > 3 else found


@operator("Attention", "com.microsoft")
def projected_attention(
    x: Value,
    weights: Value,
    bias: Value | None = None,
    padding: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_length: Value | None = None,
    *,
    outputs: int,
    num_heads: Positive,
    qkv_hidden_sizes: Sequence[int] = (),
    unidirectional: int = 0,
    scale: float = 0.0,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    do_rotary: Annotated[int, one_of([0], "Export with RotaryEmbedding or GroupQueryAttention")] = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:
    if past_present_share_buffer and past is not None and past_length is None:
        raise ModelError("past_present_share_buffer needs past_sequence_length")
    require(x, dtypes.FLOATS)
    packed = plus(matmul(x, weights), bias)
    widths: list[Dim] = [*qkv_hidden_sizes] or [packed.shape[-1] // 3] * 3
    if packed.rank != 3 or len(widths) != 3 or sum(widths) != packed.shape[2]:
        raise InputError(f"the projection's shape {hints(packed.shape)} does not divide into queries, keys and values")
    if past is not None and (past.rank != 5 or past.shape[0] != 2):
        raise InputError(f"the past's shape {hints(past.shape)} is not [2, batch, heads, positions, features]")
    new = [split_heads(part, num_heads) for part in views.split(packed, 2, widths)]
    pasts = [past and views.pick(past, 0, i) for i in (0, 1)]
    past_length = past_length if past_present_share_buffer and past else None
    _, (out, *present) = _multi_head(
        new, pasts, past_length, padding, attention_bias, unidirectional, scale, mask_filter_value
    )
    return [out, views.concat([views.unsqueeze(part, [0]) for part in present], 0)] if outputs > 1 else [out]
