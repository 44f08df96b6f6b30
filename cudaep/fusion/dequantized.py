"""Works on the codes, where a graph dequantizes them first.

A product of two dequantized 8-bit operands becomes an integer product that is scaled afterwards, and a lookup in a
dequantized table reads the table's codes. Leaves alone scales and zero points that change along the depth, and
sums that could pass int32.
"""

import dataclasses
from collections import defaultdict

from cudaep.dtypes import FLOAT32
from cudaep.fusion.rewrite import is_map, rewrite
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.affine import DEQUANTIZE, QUANTIZE, affine_matmul, as_affine, as_bytes, dequantize, sums_fit
from cudaep.ir.compute import apply, retype
from cudaep.ir.fold import known
from cudaep.ir.integer import IntegerProduct, Kept, is_scalar
from cudaep.ir.values import Concat, Map, MatMul, Reduce, Take, Value, View, in_order


def _on_codes(value: Value, _: object) -> Value | None:
    if isinstance(value, MatMul) and (a := as_bytes(value.inputs[0], -1)) and (b := as_bytes(value.inputs[1], -2)):
        if not sums_fit(a, b, a.codes.shape[-1]):
            return None
        result = apply(fn.MULTIPLY, affine_matmul(a, b), known(value.alpha, FLOAT32))
        return retype(result, value.dtype)
    if isinstance(value, Take) and (table := as_affine(value.inputs[0])):
        zero, scale = (
            views.reshape(views.compact(part), ()) if is_scalar(part) else views.take(part, value.inputs[1:])
            for part in table[1:]
        )
        return dequantize(views.take(table.codes, value.inputs[1:]), zero, scale, value.dtype)
    return None


def work_on_codes(outputs: list[Value]) -> list[Value]:
    return rewrite(outputs, _on_codes)


def _quantizes(value: Value) -> bool:
    return isinstance(value, Map) and value.function.name == QUANTIZE


def _last_codes(values: list[Value]) -> set[Value]:
    """The codes at which each integer product's own kernel should stop."""
    source: dict[Value, int] = {}  # the latest product whose sums a value maps element by element
    readers: dict[Value, list[Value]] = defaultdict(list)
    for index, value in enumerate(values):
        earlier = [source[operand] for operand in value.inputs if operand in source]
        for operand in value.inputs:
            readers[operand].append(value)
        if isinstance(value, IntegerProduct):
            source[value] = index
        elif earlier and (isinstance(value, Map) or (isinstance(value, View) and value.permutes)):
            source[value] = max(earlier)
    leads_to_codes: set[Value] = set()
    for value in reversed(source):
        onward = (source.get(r) == source[value] and (_quantizes(r) or r in leads_to_codes) for r in readers[value])
        if readers[value] and all(onward):
            leads_to_codes.add(value)
    return {value for value in source if _quantizes(value) and value not in leads_to_codes}


def keep_codes(outputs: list[Value]) -> list[Value]:
    """Makes codes what goes to memory, and neither the sums before them nor the real numbers after them."""
    values = in_order(outputs)
    if not any(is_map(value, DEQUANTIZE) or _quantizes(value) for value in values):
        return outputs
    last = _last_codes(values)

    def rule(value: Value, _: object) -> Value | None:
        if isinstance(value, Map | Reduce | Concat):
            own = {operand: dataclasses.replace(operand) for operand in value.inputs if is_map(operand, DEQUANTIZE)}
            value.inputs = tuple(own.get(operand, operand) for operand in value.inputs)
        if isinstance(value, Map) and value in last:
            return Kept(value.dtype, value.shape, value.inputs, value.function)
        return None

    return rewrite(outputs, rule)
