"""Rewrites softmax(q @ k + mask) @ v as `Attention`.

Takes constant scales on q, k or the scores, a cap by `Tanh`, several terms that are added to the scores, one
`Where` among those that replaces scores by a constant, casts to float32 and back, a `Where(IsNaN(p), 0, p)` after it,
and heads of k and v that are repeated for groups of queries. The scores may be reshaped on the way.
Where only one of the two products is in float32, both become narrow.
Leaves alone sizes that the kernels lack.
"""

import dataclasses
import functools
import math

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.fusion.repeats import share_repeats
from cudaep.fusion.rewrite import either_way, is_map, rewrite
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, retype, widen
from cudaep.ir.fold import uniform
from cudaep.ir.values import Attention, AttentionRules, MatMul, Reshape, Softmax, Value, View, credit
from cudaep.kernels.attention import supports
from cudaep.plan.layout import reshape_groups
from cudaep.plan.sizes import Shape, product, same, same_shape
from cudaep.plan.traits import Traits

MOST_TERMS = 4  # added to the scores


class _Match:
    """Peels one candidate from its last product back to q and k."""

    def __init__(self) -> None:
        self.scale, self.softcap = 1.0, 0.0
        self.taken: list[Value] = []
        self.terms: list[Value] = []
        self.types: set[DType] = set()  # on both sides of the casts
        self.choices: Value | None = None
        self.filler, self.fills_if = 0.0, False

    def enter(self, value: Value, operand: Value) -> Value:
        self.taken.append(value)
        return operand

    def uncast(self, value: Value) -> Value:
        while is_map(value, fn.CAST):
            self.types |= {value.dtype, value.inputs[0].dtype}
            value = self.enter(value, value.inputs[0])
        return value

    def unwiden(self, value: Value) -> Value:
        """Ahead of the softmax no narrowing is taken, since it may make infinite what the kernel would not."""
        if isinstance(value, View) and (inner := self.unwiden(value.inputs[0])) is not value.inputs[0]:
            return dataclasses.replace(value, dtype=inner.dtype, inputs=(inner,))
        if is_map(value, fn.CAST) and value.dtype == dtypes.FLOAT32 and value.inputs[0].dtype in dtypes.NARROW_FLOATS:
            self.types.add(value.inputs[0].dtype)
            return self.enter(value, value.inputs[0])
        return value

    def unfold(self, value: Value) -> Value:
        while isinstance(value, Reshape) or _renames(value):
            value = self.enter(value, value.inputs[0])
        return value

    def unfill(self, value: Value) -> Value:
        if is_map(value, fn.WHERE) and self.choices is None and self.scale == 1:
            for fills_if, (filler, scores) in zip((True, False), (value.inputs[1:], value.inputs[:0:-1]), strict=True):
                if (number := uniform(filler)) is not None:
                    self.choices, self.filler, self.fills_if = value.inputs[0], float(number), fills_if
                    return self.enter(value, scores)
        return value

    def unadd(self, value: Value) -> Value:
        """The kernel adds the terms last, so each takes on the scale and the choice that follow it."""
        if not _sums(value) or len(self.terms) == MOST_TERMS:
            return value
        scores, term = min(_sums(value), key=lambda pair: _distance(pair[0], MOST_TERMS))
        if uniform(term) != 0:
            if (factor := self.scale if is_map(value, fn.ADD) else -self.scale) != 1:
                # The graph may have scaled it in float32, where it does not overflow.
                term = retype(apply(fn.MULTIPLY, widen(term), factor), dtypes.FLOAT32 if self.types else term.dtype)
            if self.choices is not None:
                cases = (0, term) if self.fills_if else (term, 0)
                term = apply(fn.WHERE, _shaped(self.choices, term.shape), *cases)
            credit(term, value.origins)
            self.terms.append(term)
        return self.enter(value, scores)

    def product(self, scores: Value) -> Value:
        while (inner := self.unadd(self.unscale(self.unfill(self.unfold(self.unwiden(scores)))))) is not scores:
            scores = inner
        if is_map(scores, fn.TANH) and self.scale > 0:
            self.softcap = self.scale  # and the kernel divides by it, so the scale keeps it
            scores = self.unscale(self.unfold(self.unscale(self.enter(scores, scores.inputs[0]))))
        return scores

    def mask(self) -> Value | None:
        """The sum of the terms, in the shape of the one with most axes, to which the others' strides can be split."""
        if not self.terms:
            return None
        shape = max((term.shape for term in self.terms), key=len)
        widest = max((term.dtype for term in self.terms), key=lambda dtype: dtype.itemsize)
        terms = (_shaped(retype(term, widest), shape) for term in self.terms)
        total = functools.reduce(functools.partial(apply, fn.ADD), terms)
        credit(total, tuple(node for part in reversed(self.taken) if _sums(part) for node in part.origins))
        return total

    def unscale(self, value: Value) -> Value:
        if isinstance(value, View):
            inner = self.unscale(value.inputs[0])
            return value if inner is value.inputs[0] else dataclasses.replace(value, inputs=(inner,))
        while (scaled := _constant_factor(value)) is not None:
            self.scale *= scaled[1]
            value = self.enter(value, scaled[0])
        return value


def _equal(a: Shape, b: Shape) -> bool:
    """Also by a guard, since a mask's length is often another symbol than the keys'."""
    return len(a) == len(b) and a == b


def _renames(value: Value) -> bool:
    """Whether it is its input, with sizes that are spelled otherwise, or with other axes of size 1."""
    if not isinstance(value, View):
        return False
    axes = [source[0] for source in value.sources if source]
    if value.permutes and axes == sorted(axes):
        return True
    in_place = all(source == (i, 1) or same(value.shape[i], 1) for i, source in enumerate(value.sources))
    return in_place and _equal(value.shape, value.inputs[0].shape)


def _shaped(x: Value, shape: Shape) -> Value:
    return views.broadcast(x, shape) if _equal(x.shape, shape) else views.reshape(x, shape)


def _regroups(value: Reshape) -> bool:
    return value.rank > 2 and same_shape(value.shape[-2:], value.inputs[0].shape[-2:])


def _sums(value: Value) -> list[tuple[Value, Value]]:
    """The ways to read it as scores with a term added or taken off."""
    return either_way(value)[: 2 if is_map(value, fn.ADD) else 1] if is_map(value, fn.ADD, fn.SUBTRACT) else []


def _distance(scores: Value, most: int) -> float:
    """How many additions lie between them and a product."""
    match = _Match()
    scores = match.unscale(match.unfold(match.unwiden(match.unscale(match.unfill(match.unfold(scores))))))
    if isinstance(scores, MatMul) or is_map(scores, fn.TANH):
        return 0 if isinstance(scores, MatMul) else 0.5
    return 1 + min((_distance(part, most - 1) for part, _ in _sums(scores) if most), default=math.inf)


def _batch_and_heads(value: Value, *operands: Value | None) -> Shape:
    """The leading axes of an operand that has or had both, or else the result's."""
    for operand in filter(None, operands if value.rank == 3 else ()):
        unfolded = (
            operand.inputs[0] if operand.rank == 3 and isinstance(operand, Reshape) and _regroups(operand) else operand
        )
        if unfolded.rank == 4 and same(product(unfolded.shape[:2]), value.shape[0]):
            return unfolded.shape[:2]
    return (*[1] * (4 - value.rank), *value.shape[:-2])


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


def _key_heads(x: Value) -> Value:
    """`x`, with one head of each run that only repeats it."""
    if isinstance(x, Reshape) and isinstance(repeated := x.inputs[0], View):
        for old, new in reshape_groups(repeated.shape, x.shape):
            if new == [1] and len(old) == 2 and repeated.sources[old[1]] is None:
                return views.reshape(
                    views.narrow(repeated, old[1], 0, 1), (x.shape[0], repeated.shape[old[0]], *x.shape[2:])
                )
    return x


def _fuse(value: Value, traits: Traits) -> Value | None:
    if isinstance(value, Reshape) and isinstance(value.inputs[0], Reshape):  # a fused result is unfolded again
        return views.reshape(value.inputs[0], value.shape)
    if not isinstance(value, MatMul) or value.rank > 4 or value.alpha != 1:
        return None
    match = _Match()
    weights = match.uncast(match.unfold(match.enter(value, value.inputs[0])))
    zero_nan_rows = _zeroes_nan(weights)
    if zero_nan_rows:
        weights = match.uncast(match.enter(weights, weights.inputs[2]))
    if not isinstance(weights, Softmax) or weights.axis != weights.rank - 1:
        return None
    scores = match.product(match.enter(weights, weights.inputs[0]))
    if not isinstance(scores, MatMul):
        return None
    if not _equal(scores.shape, value.inputs[0].shape) or weights.shape[-1] != scores.shape[-1]:
        return None
    match.taken.append(scores)
    q, k, v = *map(match.unscale, scores.inputs), value.inputs[1]
    if v.dtype != q.dtype:  # one product is narrow, so the graph asks for no more than the narrow kernel gives
        q, k, v = map(match.unwiden, (q, k, v))
    # The kernel's softmax is in float32, so it can stand in for casts to that and back, but for no narrower ones.
    dtype = q.dtype
    if not dtype == k.dtype == v.dtype or not match.types <= {dtype, dtypes.FLOAT32}:
        return None
    scale = match.scale * scores.alpha
    head_size, value_size = q.shape[-1], v.shape[-1]
    if not (isinstance(head_size, int) and isinstance(value_size, int) and math.isfinite(scale)):
        return None
    if not supports(dtype, head_size, value_size, traits):
        return None
    mask = match.mask()
    leading = _batch_and_heads(value, mask, match.choices, v)

    def by_heads(x: Value) -> Value:
        return views.reshape(x, (*leading, *x.shape[-2:]))

    q, k, v = (by_heads(views.broadcast(x, (*value.shape[:-2], *x.shape[-2:]))) for x in (q, views.swap_last(k), v))
    if same_shape(_key_heads(k).shape[:2], _key_heads(v).shape[:2]):
        k, v = _key_heads(k), _key_heads(v)
    more = {"mask": mask, "choices": match.choices}
    given = {role: _shaped(operand, (*leading, *scores.shape[-2:])) for role, operand in more.items() if operand}
    rules = AttentionRules(
        scale, match.softcap, filler=match.filler, fills_if=match.fills_if, zero_nan_rows=zero_nan_rows
    )
    origins = tuple(node for part in reversed(match.taken) for node in part.origins)
    fused = Attention(
        dtype, (*q.shape[:3], value_size), (q, k, v, *given.values()), rules, tuple(given), origins=origins
    )
    return views.reshape(retype(fused, value.dtype), value.shape)


def fuse_attention(outputs: list[Value], traits: Traits) -> list[Value]:
    """Layers often add the same terms, whose sum is then made once."""
    return share_repeats(rewrite(outputs, lambda value, _: _fuse(value, traits)))
