"""Spells each softmax that attention did not take as reductions, for the generator."""

from cudaep.fusion.logarithms import keep_small_terms
from cudaep.fusion.rewrite import rewrite
from cudaep.ir import functions as fn
from cudaep.ir.compute import apply, below_maximum, reduce, retype
from cudaep.ir.values import Softmax, Value


def _expand(value: Value, _: object) -> Value | None:
    if not isinstance(value, Softmax):
        return keep_small_terms(value)
    powers = apply(fn.EXP, below_maximum(value.inputs[0], value.axis))
    share = apply(fn.RECIPROCAL, reduce(fn.ADD, powers, [value.axis]))
    return retype(apply(fn.MULTIPLY, powers, share), value.dtype)


def expand_softmax(outputs: list[Value]) -> list[Value]:
    return rewrite(outputs, _expand)
