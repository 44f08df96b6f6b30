"""Rewrites softmax(q @ k + mask) @ v as `Attention`.

Takes constant scales on q, k or their product, one additive mask, casts around the softmax, and a
`Where(IsNaN(p), 0, p)` after it. Leaves alone masks that replace scores, and sizes that the kernel lacks.
"""

import dataclasses
import math

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.fusion.rewrite import either_way, is_map, rewrite
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.fold import uniform
from cudaep.ir.values import Attention, AttentionRules, MatMul, Softmax, Value, View
from cudaep.kernels.attention import supports
from cudaep.plan.traits import Traits


class _Match:
    """Peels one candidate from its last product back to q and k."""

    def __init__(self) -> None:
        self.scale = 1.0
        self.taken: list[Value] = []

    def enter(self, value: Value, operand: Value) -> Value:
        self.taken.append(value)
        return operand

    def uncast(self, value: Value, dtype: DType) -> Value:
        """The kernel works in float32, so it can stand in for casts to that and back, but for no narrower ones."""
        if is_map(value, fn.CAST) and {value.dtype, value.inputs[0].dtype} == {dtype, dtypes.FLOAT32}:
            return self.enter(value, value.inputs[0])
        return value

    def unscale(self, value: Value) -> Value:
        if isinstance(value, View):
            inner = self.unscale(value.inputs[0])
            return value if inner is value.inputs[0] else dataclasses.replace(value, inputs=(inner,))
        while (scaled := _constant_factor(value)) is not None:
            self.scale *= scaled[1]
            value = self.enter(value, scaled[0])
        return value


def _constant_factor(value: Value) -> tuple[Value, float] | None:
    if is_map(value, fn.MULTIPLY, fn.DIVIDE):
        divides = is_map(value, fn.DIVIDE)
        for x, factor in either_way(value)[: 1 if divides else 2]:
            number = uniform(factor)
            if number is not None and 1e-12 < abs(float(number)) < 1e12:
                return x, 1 / float(number) if divides else float(number)
    return None


def _zeroes_nan(value: Value) -> bool:
    if not is_map(value, fn.WHERE):
        return False
    condition, zero, kept = value.inputs
    return is_map(condition, fn.IS_NAN) and condition.inputs[0] is kept and bool(uniform(zero) == 0)


def _fuse(value: Value, traits: Traits) -> Value | None:
    if not isinstance(value, MatMul) or value.rank > 4 or value.alpha != 1:
        return None
    match = _Match()
    weights = match.uncast(match.enter(value, value.inputs[0]), value.dtype)
    zero_nan_rows = _zeroes_nan(weights)
    if zero_nan_rows:
        weights = match.uncast(match.enter(weights, weights.inputs[2]), value.dtype)
    if not isinstance(weights, Softmax) or weights.axis != weights.rank - 1:
        return None
    scores = match.uncast(match.enter(weights, weights.inputs[0]), value.dtype)
    mask = None
    if is_map(scores, fn.ADD):
        added = scores
        scores, mask = min(either_way(added), key=lambda pair: not isinstance(_Match().unscale(pair[0]), MatMul))
        match.enter(added, scores)
    scores = match.unscale(scores)
    if not isinstance(scores, MatMul) or scores.dtype != value.dtype:
        return None
    match.taken.append(scores)
    q, k = map(match.unscale, scores.inputs)
    v, scale = value.inputs[1], match.scale * scores.alpha
    head_size, value_size = q.shape[-1], v.shape[-1]
    if not (isinstance(head_size, int) and isinstance(value_size, int) and math.isfinite(scale)):
        return None
    if not supports(value.dtype, head_size, value_size, traits):
        return None
    operands = [views.broadcast(x, (*value.shape[:-2], *x.shape[-2:])) for x in (q, views.swap_last(k), v)]
    if mask is not None and uniform(mask) != 0:
        operands.append(mask)
    added_axes = range(4 - value.rank)
    inputs = tuple(views.unsqueeze(x, added_axes) for x in operands)
    origins = tuple(node for part in reversed(match.taken) for node in part.origins)
    rules, roles = AttentionRules(scale, zero_nan_rows=zero_nan_rows), ("mask",)[: len(inputs) - 3]
    fused = Attention(value.dtype, (*inputs[0].shape[:3], value_size), inputs, rules, roles, origins=origins)
    return views.squeeze(fused, added_axes)


def fuse_attention(outputs: list[Value], traits: Traits) -> list[Value]:
    return rewrite(outputs, lambda value, _: _fuse(value, traits))
