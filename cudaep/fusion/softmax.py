"""Spells each softmax that attention did not take as reductions. Two small rules share its walk over the values."""

from cudaep.fusion.logarithms import keep_small_terms
from cudaep.fusion.normal import as_normal_distribution
from cudaep.fusion.rewrite import rewrite
from cudaep.ir import functions as fn
from cudaep.ir.compute import apply, below_maximum, reduce, retype
from cudaep.ir.values import Softmax, Value


def _expand(value: Value, _: object) -> Value | None:
    if not isinstance(value, Softmax):
        return keep_small_terms(value) or as_normal_distribution(value)
    powers = apply(fn.QUICK_EXP, below_maximum(value.inputs[0], value.axis))
    share = apply(fn.RECIPROCAL, reduce(fn.ADD, powers, [value.axis]))
    return retype(apply(fn.MULTIPLY, powers, share), value.dtype)


def expand_softmax(outputs: list[Value]) -> list[Value]:
    return rewrite(outputs, _expand)
