"""Moves the scaling and rounding of a reduction's result ahead of the views between them, so that they share a kernel.

That is what follows a depthwise integer convolution, or a pool in a quantized model.
"""

from collections import Counter

from cudaep import dtypes
from cudaep.fusion.rewrite import rewrite
from cudaep.ir import views
from cudaep.ir.affine import DEQUANTIZE, QUANTIZE, mapped
from cudaep.ir.values import Map, Reduce, Reshape, Source, Value, View


def _undone(step: View | Reshape, other: Value) -> Value:
    """`other` has the shape of `step`, and gets that of its input."""
    below = step.inputs[0]
    if isinstance(step, Reshape):
        return views.reshape(other, below.shape)
    back: dict[int, Source] = {source[0]: (axis, 1) for axis, source in enumerate(step.sources) if source}
    return views.view(other, below.shape, [back.get(axis) for axis in range(below.rank)])


def _redone(step: View | Reshape, x: Value) -> Value:
    return views.reshape(x, step.shape) if isinstance(step, Reshape) else views.view(x, step.shape, step.sources)


def requantize_in_reductions(outputs: list[Value]) -> list[Value]:
    reduced: dict[Value, bool] = {}  # what a reduction's kernel can compute, and whether it began as integer sums

    def rule(value: Value, uses: Counter[Value]) -> Value | None:
        if isinstance(value, Reduce):
            reduced[value] = value.dtype == dtypes.INT32
        if not isinstance(value, Map) or value.function is DEQUANTIZE:
            return None
        for index, operand in enumerate(value.inputs):
            steps: list[View | Reshape] = []
            while uses[operand] <= 1 and (
                isinstance(operand, Reshape) or (isinstance(operand, View) and operand.permutes)
            ):
                steps.append(operand)
                operand = operand.inputs[0]
            if operand not in reduced:
                continue
            if not steps:
                reduced[value] = reduced[operand]
            elif reduced[operand] or value.function.name == QUANTIZE:
                operands = list(value.inputs)
                for step in steps:
                    operands = [step.inputs[0] if i == index else _undone(step, x) for i, x in enumerate(operands)]
                result = mapped(value.function, value.dtype, *operands)
                reduced[result] = reduced[operand]
                for step in reversed(steps):
                    result = _redone(step, result)
                return result
        return None

    return rewrite(outputs, rule)
