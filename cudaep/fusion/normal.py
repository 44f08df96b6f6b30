"""1 + erf(u), which is how exporters spell a GELU, costs half as much in one piece and does not cancel."""

import math

from cudaep.fusion.rewrite import either_way, is_map
from cudaep.ir import functions as fn
from cudaep.ir.compute import apply, retype, widen
from cudaep.ir.fold import uniform
from cudaep.ir.values import Value


def as_normal_distribution(value: Value) -> Value | None:
    for term, other in either_way(value) if is_map(value, fn.ADD) else ():
        if is_map(term, fn.ERF) and uniform(other) == 1:
            x, factor = term.inputs[0], math.sqrt(2)
            if is_map(x, fn.DIVIDE) and (divisor := uniform(x.inputs[1])) is not None and 0.5 < divisor < 2:
                x, factor = x.inputs[0], factor / float(divisor)
            share = apply(fn.NORMAL, apply(fn.MULTIPLY, widen(x), factor))
            return retype(apply(fn.ADD, share, share), value.dtype)
    return None
