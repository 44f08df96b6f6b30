"""Mixtures of experts: routing and activations in core values, around products that read only the chosen experts."""

import functools
import math
from collections.abc import Callable
from typing import Annotated, Any, Literal

from cudaep import dtypes
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, require, require_alike
from cudaep.ir.formula import Formula
from cudaep.ir.values import Softmax, Value
from cudaep.ops.attributes import Positive, attributes_of, one_of
from cudaep.ops.elementwise import gelu, swish
from cudaep.ops.expert_products import Matrices, expert_products
from cudaep.ops.registry import operator
from cudaep.ops.sorting import sort
from cudaep.plan.sizes import ceil_div, concrete, hints, product

_JITTER = 0.01  # the sparse mixer's
_ACTIVATIONS: dict[str, Callable[[Value], Value]] = {
    "relu": functools.partial(apply, fn.RELU),
    "relu2": lambda x: apply(fn.MULTIPLY, apply(fn.RELU, x), apply(fn.RELU, x)),
    "gelu": functools.partial(gelu, approximate="tanh"),
    "geglu": functools.partial(gelu, approximate="tanh"),
    "silu": swish,
    "identity": lambda x: x,
}
Layer = tuple[Matrices, Value | None]  # with its biases


def _sparse_mixer(scores: Formula, top: Formula, choices: Value) -> Formula:
    """Each choice's softmax among the experts that come close to it, and that were not chosen before."""
    scores, top = Formula(views.unsqueeze(scores.value, [1])), Formula(views.unsqueeze(top.value, [2]))
    first = Formula(views.unsqueeze(views.narrow(choices, 1, 0, 1), [2]))
    again = Formula.count(scores.value.shape[2], 2, 3).equals(first) & (Formula.count(2, 1, 3) > 0)
    far = (top - scores) / abs(scores).apply(fn.MAXIMUM, top) > 2 * _JITTER
    terms = apply(fn.WHERE, far.value, 0, apply(fn.WHERE, again.value, 0, (scores - top).apply(fn.EXP).value))
    return Formula(views.squeeze(Formula(terms).sum([2]).apply(fn.RECIPROCAL).value, [2]))


def _route(logits: Value, given: Value | None, k: int, normalize: int, sparse: int) -> tuple[Value, Formula]:
    """Each token's `k` experts, and their shares."""
    if k > logits.shape[1] or (sparse and (k != 2 or given is not None)):
        raise ModelError(f"k={k}, where 1 to the number of experts is accepted, and 2 for the sparse mixer")
    top, choices = sort(logits, 1, descending=True, k=k)
    scores = Formula.wide(logits)
    if sparse:
        return choices, _sparse_mixer(scores, Formula.wide(top), choices)
    if given is None and normalize:
        return choices, Formula(Softmax(scores.value.dtype, top.shape, (Formula.wide(top).value,), 1))
    table = Softmax(scores.value.dtype, logits.shape, (scores.value,), 1) if given is None else given
    shares = Formula.wide(views.take(table, [views.positions(choices.shape, 0), choices]))
    return choices, shares / shares.sum([1]) if normalize else shares


def _layer(x: Value, choices: Value, layer: Layer) -> Formula:
    """[tokens, k, features], widened."""
    matrices, biases = layer
    shape = (*choices.shape, matrices.weights.shape[1])
    sums = Formula.wide(views.reshape(expert_products(x, choices, matrices), shape))
    if biases is None:
        return sums
    return sums + Formula.wide(views.take(biases, [views.unsqueeze(choices, [2]), views.positions(shape, 2)]))


def _check(x: Value, logits: Value, first: Layer, second: Layer, third: Layer | None, fused: bool) -> None:
    require(x, dtypes.UP_TO_FLOAT32)
    layers = [layer for layer in (first, second, third) if layer]
    if x.rank not in (2, 3) or logits.rank != 2 or logits.shape[0] != product(x.shape[:-1]):
        raise InputError(f"router_probs of shape {hints(logits.shape)} do not fit tokens of shape {hints(x.shape)}")
    if any(matrices.weights.rank != 3 for matrices, _ in layers):
        raise ModelError("the experts' weights must have 3 axes")
    hidden, inner = x.shape[-1], second[0].depth
    sizes = (inner * (1 + fused), hidden), (hidden, inner), (inner, hidden)
    for number, ((matrices, biases), (features, depth)) in enumerate(zip(layers, sizes, strict=False), 1):
        lines = (logits.shape[1], features)
        if (*matrices.weights.shape[:2], matrices.depth) != (*lines, depth) or (biases and biases.shape != lines):
            raise InputError(f"fc{number} must have {hints((*lines, depth))} weights, and {hints(lines)} biases if any")
        require_alike(x, *([] if matrices.bits else [matrices.weights]), *([biases] if biases else []))


def _mixture(
    x: Value,
    logits: Value,
    shares: Value | None,
    first: Layer,
    second: Layer,
    third: Layer | None,
    *,
    k: Positive = 1,
    activation_type: Annotated[str, one_of(["swiglu", *_ACTIVATIONS])] = "relu",
    activation_alpha: float = 1.0,
    activation_beta: float = 0.0,
    normalize_routing_weights: int = 0,
    use_sparse_mixer: int = 0,
    swiglu_fusion: int = 0,
    swiglu_limit: float = math.inf,
    swiglu_limit_after_activation: int = 0,
) -> Value:
    gated = activation_type in ("swiglu", "geglu")
    fused = gated and third is None
    if gated and swiglu_fusion not in ((1, 2) if fused else (0,)):
        raise ModelError(f"swiglu_fusion={swiglu_fusion}, where 0 is accepted with fc3, and 1 or 2 without")
    _check(x, logits, first, second, third, fused)
    if shares is not None and shares.shape != logits.shape:
        raise InputError(f"router_weights must have the shape {hints(logits.shape)}")
    if x.empty:
        return x
    choices, weights = _route(logits, shares, k, normalize_routing_weights, use_sparse_mixer)
    tokens, inner = views.reshape(x, (logits.shape[0], x.shape[-1])), second[0].depth
    gate, up = _layer(tokens, choices, first), third and _layer(tokens, choices, third)
    if fused:
        start, step = (1, 2) if swiglu_fusion == 1 else (inner, 1)
        gate, up = (Formula(views.narrow(gate.value, 2, at, inner, step)) for at in (0, start))
    if activation_type == "swiglu" and up:
        before, after = (math.inf, swiglu_limit) if swiglu_limit_after_activation else (swiglu_limit, math.inf)
        gate = Formula(swish(gate.apply(fn.MINIMUM, before).value, alpha=activation_alpha))
        gate, up = gate.apply(fn.MINIMUM, after), up.clip(-swiglu_limit, swiglu_limit) + activation_beta
    else:
        gate = Formula(_ACTIVATIONS[activation_type](gate.value))
    rows = views.reshape((gate * up if up else gate).to(x.dtype).value, (choices.size, inner))
    mixed = (_layer(rows, choices, second) * views.unsqueeze(weights.value, [2])).sum([1])
    return views.reshape(mixed.to(x.dtype).value, x.shape)


@operator("MoE", "com.microsoft")
@attributes_of(_mixture)
def mixture_of_experts(
    x: Value,
    logits: Value,
    weights1: Value,
    biases1: Value | None,
    weights2: Value,
    biases2: Value | None = None,
    weights3: Value | None = None,
    biases3: Value | None = None,
    **attributes: Any,
) -> Value:
    first, second = (Matrices(weights1), biases1), (Matrices(weights2), biases2)
    return _mixture(x, logits, None, first, second, (Matrices(weights3), biases3) if weights3 else None, **attributes)


def _quantized(codes: Value, scales: Value | None, zeros: Value | None, bits: int, block: int) -> Matrices:
    if scales is None or codes.rank != 3 or any(x and x.dtype != dtypes.UINT8 for x in (codes, zeros)):
        raise ModelError("the experts' weights must be bytes with 3 axes and have scales, and zero points be bytes")
    require(scales, dtypes.UP_TO_FLOAT32)
    matrices = Matrices(codes, scales, zeros, bits)
    shape = codes.shape[:2]
    if block or scales.rank == 3:
        block = block or matrices.depth // max(concrete(scales.shape[2]), 1)
        if block < 16 or block % 16 or matrices.depth % block:
            raise ModelError(f"block_size={block}, where a multiple of 16 that divides {matrices.depth} is accepted")
        shape = (*shape, matrices.depth // block)
    packed = (*shape[:-1], ceil_div(shape[-1] * bits, 8))
    if scales.shape != shape or (zeros and zeros.shape != packed):
        raise InputError(f"the scales must have the shape {hints(shape)}, and zero points {hints(packed)}")
    return matrices


@operator("QMoE", "com.microsoft")
@attributes_of(_mixture)
def mixture_of_quantized_experts(
    x: Value,
    logits: Value,
    codes1: Value,
    scales1: Value | None,
    biases1: Value | None,
    codes2: Value,
    scales2: Value | None = None,
    biases2: Value | None = None,
    codes3: Value | None = None,
    scales3: Value | None = None,
    biases3: Value | None = None,
    zeros1: Value | None = None,
    zeros2: Value | None = None,
    zeros3: Value | None = None,
    shares: Value | None = None,
    *,
    expert_weight_bits: Literal[2, 4, 8] = 4,
    fc1_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    fc2_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    fc3_expert_weight_bits: Literal[0, 2, 4, 8] = 0,
    block_size: int = 0,
    quant_type: Literal["int"] = "int",
    weights_prepacked: int = -1,
    accuracy_level: int = 0,
    **attributes: Any,
) -> Value:
    if weights_prepacked:
        raise UnsupportedError(
            f"weights_prepacked={weights_prepacked} leaves the order of the codes to the provider for which the model "
            "was made, and the file does not name it. If they are in plain order, as for the CPU, set it to 0"
        )

    def layer(codes: Value, scales: Value | None, zeros: Value | None, bits: int, biases: Value | None) -> Layer:
        return _quantized(codes, scales, zeros, bits or expert_weight_bits, max(block_size, 0)), biases

    first = layer(codes1, scales1, zeros1, fc1_expert_weight_bits, biases1)
    second = layer(codes2, scales2, zeros2, fc2_expert_weight_bits, biases2)
    third = layer(codes3, scales3, zeros3, fc3_expert_weight_bits, biases3) if codes3 else None
    return _mixture(x, logits, shares, first, second, third, **attributes)
