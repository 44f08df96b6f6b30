"""Making `Attention` values, and the same in plain products and softmax for what the kernels cannot take."""

import math
from dataclasses import dataclass, replace

from cudaep import dtypes
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, matmul, mean, reduce, require, require_alike, retype, widen
from cudaep.ir.fold import known
from cudaep.ir.rotary import never_from_the_end, rotate, rows_at
from cudaep.ir.values import Attention, AttentionRules, Input, Present, Value
from cudaep.plan.sizes import Dim, concrete, expect, hints, minimum

_INTEGER_ROLES = ("last_keys", "counts", "positions")


def split_heads(x: Value, heads: int) -> Value:
    """From [batch, positions, heads * features] to [batch, heads, positions, features]."""
    if x.rank != 3 or heads <= 0 or x.shape[2] % heads != 0:
        raise InputError(f"the shape {hints(x.shape)} is not [batch, positions, features] of {heads} heads")
    return views.permute(views.reshape(x, (*x.shape[:2], heads, concrete(x.shape[2] // heads))), (0, 2, 1, 3))


def join_heads(x: Value) -> Value:
    batch, heads, positions, features = x.shape
    return views.reshape(views.permute(x, (0, 2, 1, 3)), (batch, positions, heads * features))


def default_scale(q: Value) -> float:
    return 1 / math.sqrt(concrete(q.shape[3]) or 1)


def as_cache(past: Value, new: Value) -> Value:
    """`past` with the sizes of the new rows, since exporters leave even a cache's head size symbolic."""
    require_alike(past, new)
    if past.rank != 4 or not all(expect(past.shape[axis], new.shape[axis]) for axis in (0, 1, 3)):
        raise InputError(f"a past of shape {hints(past.shape)} does not fit new rows of shape {hints(new.shape)}")
    shape = (*new.shape[:2], past.shape[2], new.shape[3])
    return replace(past, shape=shape) if isinstance(past, Input) else views.broadcast(past, shape)


def attend(
    q: Value,
    k: Value,
    v: Value,
    rules: AttentionRules,
    offset: Dim = 0,
    capacity: Dim | None = None,
    **more: Value | None,
) -> Attention:
    """Checks q, k and v, and broadcasts the mask. The caller has checked the other operands' shapes."""
    present = {role: operand for role, operand in more.items() if operand is not None}
    require(q, dtypes.FLOATS)
    require_alike(q, k, v, *(operand for role, operand in present.items() if role not in _INTEGER_ROLES))
    if (
        {q.rank, k.rank, v.rank} != {4}
        or (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3])
        or k.shape[:3] != v.shape[:3]
        or k.shape[1] == 0
        or q.shape[1] % k.shape[1] != 0
    ):
        raise InputError(
            f"queries {hints(q.shape)}, keys {hints(k.shape)} and values {hints(v.shape)} do not fit together, "
            "as [batch, heads, positions, features]"
        )
    if capacity is not None and (k.shape[2], v.shape[3]) != q.shape[2:]:
        raise InputError(
            f"a cache needs one key and value for each query, of its size: not {hints(v.shape)} for {hints(q.shape)}"
        )
    if mask := present.get("mask"):
        present["mask"] = views.broadcast(mask, (*q.shape[:3], k.shape[2] if capacity is None else mask.shape[-1]))
    shape = (*q.shape[:3], v.shape[3])
    return Attention(q.dtype, shape, (q, k, v, *present.values()), rules, tuple(present), offset, capacity)


def results(value: Attention) -> list[Value]:
    """The value, followed by its cache's keys and values if it has one."""
    if value.empty or value.inputs[1].empty:
        nothing = views.full(value.shape, 0, value.dtype)
        return [nothing] if value.capacity is None else [nothing, old_cache(value, 0), old_cache(value, 1)]
    parts = () if value.capacity is None else (0, 1)
    return [value, *(Present(value.dtype, old_cache(value, part).shape, (value,), part) for part in parts)]


def old_cache(value: Attention, part: int) -> Value:
    """The past keys or values, with zeros up to the capacity."""
    assert value.capacity is not None
    new, past = value.inputs[1 + part], value.past(part)
    past = past or views.full((*new.shape[:2], 0, new.shape[3]), 0, new.dtype)
    return views.pad(past, 2, 0, value.capacity - past.shape[2], known(0, past.dtype))


def usable_keys(value: Attention) -> Dim:
    """The most keys that a sequence may have."""
    if value.capacity is None:
        return value.inputs[1].shape[2]
    mask = value.operand("mask")
    return minimum(value.capacity, mask.shape[3]) if mask else value.capacity


def _extents(value: Attention) -> tuple[Value, Value]:
    """Each sequence's number of keys, and its first query's position: int64, of rank 4."""
    keys, queries, last = usable_keys(value), known(value.shape[2]), value.operand("last_keys")
    if last is None:
        return views.full((1,) * 4, keys, dtypes.INT64), views.full((1,) * 4, value.offset, dtypes.INT64)
    total = apply(fn.ADD, views.unsqueeze(cast(last, dtypes.INT64), (1, 2, 3)), 1)
    if value.capacity is None:
        return total, apply(fn.SUBTRACT, total, queries)
    total = views.take(views.iota(keys + 1), [never_from_the_end(total, keys + 1)])
    count = apply(fn.MINIMUM, total, queries)
    if counts := value.operand("counts"):
        count = apply(fn.MINIMUM, count, apply(fn.MAXIMUM, views.unsqueeze(cast(counts, dtypes.INT64), (1, 2, 3)), 0))
    return total, apply(fn.SUBTRACT, total, count)


def _normalized(x: Value, gains: Value | None, epsilon: float) -> Value:
    if gains is None:
        return x
    wide = widen(x)
    root = apply(fn.SQRT, apply(fn.ADD, mean(apply(fn.MULTIPLY, wide, wide), [3]), epsilon))
    return retype(apply(fn.MULTIPLY, apply(fn.DIVIDE, wide, root), widen(gains)), x.dtype)


def prepared(value: Attention) -> Attention:
    """The same, with the norm and the rotation of q and k in plain values ahead of it."""
    rules, (q, k, v) = value.rules, value.inputs[:3]
    rest = dict(zip(value.roles, value.inputs[3:], strict=True))
    q = _normalized(q, rest.pop("q_gains", None), rules.q_epsilon)
    k = _normalized(k, rest.pop("k_gains", None), rules.k_epsilon)
    if "cos" in rest:
        total, offset = (views.squeeze(x, (2, 3)) for x in _extents(value))
        own = apply(fn.ADD, offset, views.iota(value.shape[2]))
        positions = apply(fn.WHERE, apply(fn.LESS, own, total), rest.pop("positions", own), 0)
        cos, sin = (rows_at(rest.pop(role), positions) for role in ("cos", "sin"))
        q, k = (rotate(x, cos, sin, rules.interleaved) for x in (q, k))
    return replace(value, inputs=(q, k, v, *rest.values()), roles=tuple(rest))


@dataclass(frozen=True)
class Stages:
    """Scores are widened, and have the shape [batch, heads, queries, keys]."""

    scaled: Value
    capped: Value
    masked: Value  # -inf at the keys that a query does not see
    seen: Value  # bool, and only broadcasts to that shape
    weights: Value
    results: list[Value]


def spelled_out(value: Attention) -> Stages:
    value = prepared(value)
    rules, (q, k, v) = value.rules, value.inputs[:3]
    total, offset = _extents(value)
    caches = []
    if value.capacity is not None:
        caches = [_appended(old_cache(value, part), value.inputs[1 + part], total, offset) for part in (0, 1)]
        k, v = (views.narrow(cache, 2, 0, usable_keys(value)) for cache in caches)
    k, v = widen(k), widen(v)
    shape = (*q.shape[:3], k.shape[2])
    key, own = views.iota(shape[3]), apply(fn.ADD, offset, views.positions((shape[2], 1), 0))
    seen: Value = known(True, dtypes.BOOL)
    if value.operand("last_keys"):
        seen = apply(fn.LESS, key, total)
        v = apply(fn.WHERE, views.swap_last(seen), v, 0)  # rows past the end may hold anything
    if rules.left >= 0:
        seen = apply(fn.AND, seen, apply(fn.LESS_EQUAL, apply(fn.SUBTRACT, own, key), rules.left))
    if rules.right >= 0:
        seen = apply(fn.AND, seen, apply(fn.LESS_EQUAL, apply(fn.SUBTRACT, key, own), rules.right))

    def by_key_head(x: Value) -> Value:
        return views.reshape(x, (x.shape[0], k.shape[1], x.shape[1] // k.shape[1] * x.shape[2], x.shape[3]))

    products = views.reshape(matmul(by_key_head(widen(q)), views.swap_last(k)), shape)
    masked = capped = scaled = apply(fn.MULTIPLY, products, rules.scale)
    if rules.softcap:
        masked = capped = apply(fn.MULTIPLY, apply(fn.TANH, apply(fn.DIVIDE, scaled, rules.softcap)), rules.softcap)
    if mask := value.operand("mask"):
        mask = widen(views.narrow(mask, 3, 0, shape[3]))
        masked = apply(fn.ADD, capped, mask)
        if rules.zero_empty_rows:
            masked = apply(fn.WHERE, apply(fn.EQUAL, mask, -math.inf), mask, masked)
    masked = apply(fn.WHERE, seen, masked, -math.inf)
    weights = _softmax(masked, value.operand("sinks"), rules)
    out = retype(views.reshape(matmul(by_key_head(weights), v), value.shape), value.dtype)
    return Stages(scaled, capped, masked, seen, weights, [out, *caches])


def _appended(cache: Value, new: Value, total: Value, offset: Value) -> Value:
    if new.empty:
        return cache
    row = views.positions((cache.shape[2], 1), 0)
    token = apply(fn.MINIMUM, apply(fn.MAXIMUM, apply(fn.SUBTRACT, row, offset), 0), known(new.shape[2] - 1))
    moved = views.take(new, [token if axis == 2 else views.positions(cache.shape, axis) for axis in range(4)])
    return apply(fn.WHERE, apply(fn.AND, apply(fn.LESS_EQUAL, offset, row), apply(fn.LESS, row, total)), moved, cache)


def _softmax(scores: Value, sinks: Value | None, rules: AttentionRules) -> Value:
    sink = sinks and widen(views.unsqueeze(sinks, (1, 2)))
    peak = reduce(fn.MAXIMUM, scores, [3])
    peak = apply(fn.MAXIMUM, peak, sink) if sink else peak
    powers = apply(fn.EXP, apply(fn.SUBTRACT, scores, peak))
    total = reduce(fn.ADD, powers, [3])
    total = apply(fn.ADD, total, apply(fn.EXP, apply(fn.SUBTRACT, sink, peak))) if sink else total
    weights = apply(fn.DIVIDE, powers, total)
    if rules.zero_nan_rows:
        return apply(fn.WHERE, apply(fn.IS_NAN, weights), 0, weights)
    return apply(fn.WHERE, apply(fn.EQUAL, peak, -math.inf), 0, weights) if rules.zero_empty_rows else weights
