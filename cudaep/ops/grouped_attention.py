"""com.microsoft's GroupQueryAttention."""

from typing import Annotated, TypeAlias

from cudaep import dtypes
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.attention import as_cache, attend, default_scale, join_heads, results, spelled_out, split_heads
from cudaep.ir.compute import apply, cast, require, retype
from cudaep.ir.fold import dims
from cudaep.ir.values import AttentionRules, Value
from cudaep.ops.attributes import Positive, one_of
from cudaep.ops.registry import operator
from cudaep.ops.windowed_cache import WindowedCache, overflows
from cudaep.plan.sizes import Dim, Shape, hint, hints, product

Unquantized: TypeAlias = Annotated[str, one_of(["NONE", "None", "none"], "A quantized cache is not implemented")]


def _shaped(x: Value | None, role: str, shape: Shape) -> Value | None:
    if x is not None and x.size != product(shape):
        raise InputError(f"its {role} has the shape {hints(x.shape)}, where {hints(shape)} is needed")
    return x and views.reshape(x, shape)


def _integers(x: Value | None, role: str, shape: Shape, dtype: dtypes.DType = dtypes.INT32) -> Value | None:
    if x is not None:
        require(x, dtypes.SIGNED)
    return _shaped(x and cast(x, dtype), role, shape)


def _heads(query: Value, key: Value | None, value: Value | None, heads: int, key_heads: int) -> list[Value]:
    if key is not None and value is not None:
        return [split_heads(query, heads), split_heads(key, key_heads), split_heads(value, key_heads)]
    if key is not None or value is not None:
        raise ModelError("it needs both keys and values, or neither if they are packed with the queries")
    packed = split_heads(query, heads + 2 * key_heads)
    return views.split(packed, 1, (heads, key_heads, key_heads))


def _tables(cos: Value | None, sin: Value | None, head_size: Dim) -> dict[str, Value | None]:
    if cos is None or sin is None:
        raise ModelError("do_rotary needs cos_cache and sin_cache")
    if cos.rank != 2 or cos.empty or cos.shape != sin.shape or 2 * cos.shape[1] > head_size:
        raise InputError(
            f"cos_cache {hints(cos.shape)} and sin_cache {hints(sin.shape)} do not fit heads of size {hint(head_size)}"
        )
    return {"cos": cos, "sin": sin}


def _positions(given: Value, batch: Dim, queries: Dim, first_prompt: bool) -> Value | None:
    if first_prompt and not given.empty:  # only the first element counts
        first = cast(views.narrow(views.reshape(given, (given.size,)), 0, 0, 1), dtypes.INT64)
        given = views.broadcast(apply(fn.ADD, first, views.iota(queries)), (batch, queries))
    return _integers(given, "position_ids", (batch, queries), dtypes.INT64)


@operator("GroupQueryAttention", "com.microsoft")
def group_query_attention(
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    past_k: Value | None = None,
    past_v: Value | None = None,
    seqlens_k: Value | None = None,
    total_length: Value | None = None,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: None = None,
    v_scale: None = None,
    q_gains: Value | None = None,
    k_gains: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    outputs: int,
    num_heads: Positive,
    kv_num_heads: Positive,
    causal: int = 1,
    scale: float = 0.0,
    softcap: float = 0.0,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    sliding_window_cache: int = 0,
    k_quant_type: Unquantized = "NONE",
    v_quant_type: Unquantized = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value]:
    if sliding_window_cache and (bias or outputs > 3):
        raise UnsupportedError("sliding_window_cache is not implemented with attention_bias or an output of scores")
    if sliding_window_cache and (past_k is None or local_window_size < 1):
        raise ModelError("sliding_window_cache needs a past and a local_window_size")
    if seqlens_k is None or total_length is None:
        raise ModelError("it needs seqlens_k and total_sequence_length")
    if (past_k is None) != (past_v is None) or (q_gains is None) != (k_gains is None):
        raise ModelError("past keys and values come as a pair, and so do q_norm_weight and k_norm_weight")
    if local_window_size != -1 and (local_window_size < 1 or not causal):
        raise ModelError("local_window_size must be -1, or positive where causal is 1")
    if outputs > 3 and qk_output not in (1, 2):
        raise ModelError("a fourth output needs a qk_output of 1 or 2")

    q, k, v = _heads(query, key, value, num_heads, kv_num_heads)
    batch, _, queries, head_size = q.shape
    (total,) = dims(views.reshape(total_length, (1,)), "total_sequence_length")
    if total < queries:
        raise InputError(f"total_sequence_length is {hint(total)}, which is less than the {hint(queries)} new tokens")
    past_k, past_v = past_k and as_cache(past_k, k), past_v and as_cache(past_v, v)
    if past_k and past_v and past_k.shape[2] != past_v.shape[2]:
        raise InputError(f"the past keys {hints(past_k.shape)} and values {hints(past_v.shape)} differ in length")
    if bias is not None and (bias.rank != 4 or bias.shape[3] < total):
        raise InputError(f"attention_bias has the shape {hints(bias.shape)}, which does not cover {hint(total)} keys")
    last_keys, counts = _integers(seqlens_k, "seqlens_k", (batch,)), _integers(query_seqlens, "query_seqlens", (batch,))
    rotary = _tables(cos, sin, head_size) if do_rotary else {}
    window = None
    if sliding_window_cache and past_k and last_keys and overflows(past_k.shape[2], local_window_size, total):
        window = WindowedCache(past_k.shape[2], local_window_size, queries, last_keys, counts)
        capacity, last_keys = window.capacity, window.last_keys
        rotary |= {"positions": window.positions} if do_rotary else {}
    else:
        # A guard and no maximum, so that with a shared buffer no step depends on the total.
        capacity = past_k.shape[2] if past_k is not None and past_k.shape[2] >= total else total
    if do_rotary and position_ids is not None:
        rotary["positions"] = _positions(position_ids, batch, queries, query_seqlens is None and queries == total)
    if head_sink is None and smooth_softmax == 1:
        head_sink = views.full((num_heads,), 0, q.dtype)
    rules = AttentionRules(
        scale or default_scale(q), max(softcap, 0.0), max(local_window_size - 1, -1), 0 if causal else -1,
        zero_empty_rows=True, interleaved=bool(rotary_interleaved),
        q_epsilon=q_norm_epsilon or qk_norm_epsilon, k_epsilon=k_norm_epsilon or qk_norm_epsilon,
    )  # fmt: skip
    core = attend(
        q, k, v, rules, 0, capacity, mask=bias, past_k=past_k, past_v=past_v, **rotary,
        last_keys=last_keys, counts=counts,
        sinks=_shaped(head_sink, "head_sink", (num_heads,)),
        q_gains=_shaped(q_gains, "q_norm_weight", (head_size,)),
        k_gains=_shaped(k_gains, "k_norm_weight", (head_size,)),
    )  # fmt: skip
    out, *present = results(core)
    found = [join_heads(out), *(map(window.present, present) if window else present)]
    if outputs > 3:
        stages = spelled_out(core)
        scores = stages.weights if qk_output == 2 else apply(fn.WHERE, stages.seen, stages.masked, 0)
        found.append(retype(views.narrow(scores, 3, 0, total), q.dtype))
    return found
