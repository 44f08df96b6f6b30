"""The com.microsoft operators of decoders whose layers keep a state of fixed size, such as gated delta networks."""

from typing import Annotated, Literal

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import apply, require, require_alike
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.spelling import float_bits
from cudaep.ops.attributes import Positive, one_of
from cudaep.ops.elementwise import SIGMOID, UNARY, swish
from cudaep.ops.registry import operator
from cudaep.plan.sizes import ceil_div, concrete, hints
from cudaep.plan.steps import Kernel, Launch

THREADS, SHARE, LONGEST_KEY = 128, 16, 512
_RULES = {"linear": (False, False), "gated": (True, False), "delta": (False, True), "gated_delta": (True, True)}


def _steps(site: Site, scale: float, decays: int, rates: int) -> list[Launch]:
    query, key, _, past = site.call.inputs[:4]
    heads, key_size, value_size = map(concrete, past.shape[1:])
    team = 1 << ((key_size - 1) // SHARE).bit_length()
    source = sources.configured(
        "linear_attention.cu",
        THREADS=THREADS,
        ELEMENT=c_name(query.dtype),
        STATE=c_name(past.dtype),
        QUERY_HEADS=concrete(query.shape[2]) // key_size,
        KEY_HEADS=concrete(key.shape[2]) // key_size,
        STATE_HEADS=heads,
        KEY=key_size,
        VALUE=value_size,
        TEAM=team,
        SHARE=ceil_div(key_size, team),
        DECAYS=decays,
        RATES=rates,
    )
    batch, length, features = site.call.results[0][1]
    operands = *site.results, *site.inputs, batch * features, length, float_bits(scale)
    blocks = ceil_div(batch * features * team, THREADS)
    return [Launch(Kernel("linear_attention", source), blocks, THREADS, operands, label="linear attention")]


@operator("LinearAttention", "com.microsoft")
def linear_attention(
    query: Value,
    key: Value,
    value: Value,
    past: Value | None = None,
    decay: Value | None = None,
    rate: Value | None = None,
    *,
    q_num_heads: Positive,
    kv_num_heads: Positive,
    update_rule: Annotated[str, one_of(_RULES)] = "gated_delta",
    scale: float = 0.0,
    chunk_size: int = 64,
    state_window: Literal[0] = 0,
) -> list[Value]:
    gated, delta = _RULES[update_rule]
    if (gated and decay is None) or (delta and rate is None):
        raise ModelError(f"update_rule={update_rule!r} lacks its decay or its beta")
    given = [query, key, value, decay if decay and gated else query, rate if rate and delta else query]
    require(query, dtypes.UP_TO_FLOAT32)
    require_alike(*given)
    misfit = InputError(f"the shapes {[hints(x.shape) for x in given]} do not fit each other, or its heads")
    if any(x.rank != 3 or x.shape[:2] != query.shape[:2] for x in given):
        raise misfit
    queries, keys, values, decays, rates = (concrete(x.shape[2]) for x in given)
    key_size, value_size, heads = queries // q_num_heads, values // kv_num_heads, max(q_num_heads, kv_num_heads)
    if (
        0 in (key_size, value_size, keys)
        or any((queries % q_num_heads, values % kv_num_heads, heads % q_num_heads, heads % kv_num_heads))
        or keys % key_size
        or kv_num_heads % (keys // key_size)
        or (gated and decays not in (kv_num_heads, kv_num_heads * key_size))
        or (delta and rates not in (kv_num_heads, 1))
    ):
        raise misfit
    if key_size > LONGEST_KEY:
        raise UnsupportedError(f"keys of {key_size} features, where {LONGEST_KEY} are the most")
    shape, state = (*query.shape[:2], heads * value_size), (query.shape[0], kv_num_heads, key_size, value_size)
    past = past or views.full(state, 0, query.dtype)
    require(past, dtypes.UP_TO_FLOAT32)
    if past.shape != state:
        raise InputError(f"its past state has the shape {hints(past.shape)}, where {hints(state)} is needed")
    if query.empty:
        return [views.full(shape, 0, query.dtype), past]
    settings = scale or key_size**-0.5, decays * gated, rates * delta
    return call(_steps, [*given[:3], past, *given[3:]], [(query.dtype, shape), (past.dtype, state)], *settings)


@operator("LinearAttentionGate", "com.microsoft")
def linear_attention_gate(a: Value, bias: Value, scale: Value, b: Value | None = None) -> list[Value]:
    wide = Formula.wide(a)
    decay = (wide + Formula(bias).to(wide.value.dtype)).apply(UNARY["Softplus"]) * Formula(scale).to(wide.value.dtype)
    return [decay.to(a.dtype).value, *([apply(SIGMOID, b)] if b else [])]


@operator("GatedAdd", "com.microsoft")
def gated_add(x: Value, y: Value, gate: Value) -> Value:
    return (Formula(y) * gate + x).value


@operator("CausalConvWithState", "com.microsoft")
def causal_convolution(
    x: Value,
    weight: Value,
    bias: Value | None = None,
    past: Value | None = None,
    *,
    activation: Literal["none", "silu", "swish"] = "none",
    dilation: Positive = 1,
    ndim: Literal[1] = 1,
    state_window: Literal[0] = 0,
) -> list[Value]:
    require(x, dtypes.FLOATS)
    if x.rank != 3 or weight.rank != 3 or weight.shape[:2] != (x.shape[1], 1) or weight.empty:
        raise InputError(f"a weight of shape {hints(weight.shape)} does not fit the shape {hints(x.shape)}")
    taps, length = weight.shape[2], x.shape[2]
    state = (*x.shape[:2], (taps - 1) * dilation)
    if (past and past.shape != state) or (bias and bias.shape != x.shape[1:2]):
        raise InputError(f"its past state must have the shape {hints(state)}, and its bias a number for each channel")
    history = views.concat([past or views.full(state, 0, x.dtype), x], 2)
    windows = views.view(history, (*x.shape, taps), [(0, 1), (1, 1), (2, 1), (2, dilation)])
    sums = (Formula.wide(windows) * Formula.wide(weight)).sum([3])
    if bias:
        sums += Formula.wide(views.unsqueeze(bias, [1, 2]))
    result = Formula(sums.value if activation == "none" else swish(sums.value)).to(x.dtype)
    return [views.squeeze(result.value, [3]), views.narrow(history, 2, length, state[2])]
