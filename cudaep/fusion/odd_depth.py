"""Pads with zeros the depth of a product whose rows are no multiple of 16 bytes, since tensor cores are fed by those.

Leaves alone a small weight, and one that something else reads too, which would then be held twice.
"""

import dataclasses
from collections import Counter

from cudaep.fusion.merge import own_weight
from cudaep.fusion.rewrite import rewrite
from cudaep.ir import views
from cudaep.ir.fold import known
from cudaep.ir.values import MatMul, Quantized, Value
from cudaep.kernels.dense_tiles import LEAST_WEIGHT
from cudaep.plan.sizes import hint


def _padded(value: Value, uses: Counter[Value]) -> Value | None:
    if not isinstance(value, MatMul) or value.dtype.itemsize > 4:
        return None
    x, w, *addends = value.inputs
    missing = -hint(w.shape[0]) % (16 // w.dtype.itemsize)
    if not missing or w.rank != 2 or isinstance(w, Quantized) or not own_weight(w, uses) or w.size < LEAST_WEIGHT:
        return None
    x, w = (views.pad(each, axis, 0, missing, known(0, w.dtype)) for each, axis in ((x, x.rank - 1), (w, 0)))
    return dataclasses.replace(value, inputs=(x, w, *addends))


def pad_odd_depths(outputs: list[Value]) -> list[Value]:
    return rewrite(outputs, _padded)
