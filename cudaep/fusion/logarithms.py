"""Keeps the small probabilities of a log-softmax, which would vanish in a sum beside the largest one's 1."""

from cudaep.fusion.rewrite import is_map
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, reduce, retype, widen
from cudaep.ir.values import Reduce, Value, View
from cudaep.plan.sizes import same_shape


def _under(value: Value) -> Value:
    while is_map(value, fn.RETYPE) or (isinstance(value, View) and value.broadcasts):
        value = value.inputs[0]
    return value


def keep_small_terms(value: Value) -> Value | None:
    """log(sum(exp(x - max(x)))) is log1p of all terms but one of those that are 1."""
    if not is_map(value, fn.LOG) or not isinstance(total := _under(value.inputs[0]), Reduce):
        return None
    powers = _under(total.inputs[0])
    if (
        total.function is not fn.ADD
        or not is_map(powers, fn.EXP, fn.QUICK_EXP)
        or not is_map(powers.inputs[0], fn.SUBTRACT)
    ):
        return None
    x, top = map(_under, powers.inputs[0].inputs)
    if not (isinstance(top, Reduce) and top.function is fn.MAXIMUM and top.axes == total.axes):
        return None
    if _under(top.inputs[0]) is not x or not same_shape(top.inputs[0].shape, total.inputs[0].shape):
        return None
    terms = widen(total.inputs[0])
    whole = apply(fn.EQUAL, powers.inputs[0], 0)
    ones = reduce(fn.ADD, views.broadcast(cast(whole, terms.dtype), terms.shape), total.axes)
    rest = reduce(fn.ADD, apply(fn.WHERE, whole, 0, terms), total.axes)
    result = retype(apply(fn.LOG1P, apply(fn.ADD, rest, apply(fn.SUBTRACT, ones, 1))), value.dtype)
    return views.broadcast(result, value.shape)
