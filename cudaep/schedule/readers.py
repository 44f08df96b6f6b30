"""The generated kernel that alone reads a product's or a convolution's result, as their epilogue would run it."""

from collections import defaultdict
from collections.abc import Container, Iterable

from cudaep.dtypes import DType
from cudaep.kernels.epilogue import fits_epilogue
from cudaep.kernels.expression import Affine, Expression, Load, moved, parts, reshaped, substituted
from cudaep.kernels.generator import Generated
from cudaep.kernels.tiling import memory_order
from cudaep.plan.layout import Order
from cudaep.plan.sizes import Shape, product, same, same_shape
from cudaep.plan.steps import Buffer, Launch, Step, buffers_of


class Users:
    """The steps that touch each buffer. `outputs` are read after all steps."""

    def __init__(self, steps: Iterable[Step], outputs: Container[Buffer]) -> None:
        self._outputs = outputs
        self._steps: dict[Buffer, dict[Step, None]] = defaultdict(dict)
        for step in steps:
            for buffer in buffers_of(step):
                self._steps[buffer][step] = None

    def only_other(self, buffer: Buffer, dtype: DType, own: Container[Step]) -> Step | None:
        """The generated kernel that alone shares the buffer with the steps `own`, unless a bit cast lies between."""
        others = [step for step in self._steps[buffer] if step not in own]
        if len(others) != 1 or buffer in self._outputs or not isinstance(other := others[0], Launch):
            return None
        if not isinstance(job := other.job, Generated):
            return None
        accesses = _loads(job.root, buffer) + _loads(job.out, buffer)
        return other if all(access.dtype == dtype for access in accesses) else None


def reordered(expression: Expression, old: Shape, order: Order, new: Shape) -> Expression | None:
    """Over `new`, which is `old` taken in that order."""
    ordered = moved(expression, lambda at: Affine(at.offset, tuple(at.strides[axis] for axis in order)))
    return reshaped(ordered, tuple(old[axis] for axis in order), new)


def _loads(root: Expression, buffer: Buffer) -> list[Load]:
    return [part for part in parts(root) if isinstance(part, Load) and part.buffer is buffer]


def as_epilogue(reader: Generated, result: Load, shape: Shape, *values: Expression) -> tuple[Expression, Load] | None:
    """Its root, with `values` in place of `result`, and its output. None unless it maps those element by element.

    Each value has the `shape`, and they lie side by side along the result's last axis.
    """
    if not same(product(reader.shape), product(shape)) or not fits_epilogue(reader.root):
        return None
    if not (loads := _loads(reader.root, result.buffer)):
        return None
    order = tuple(memory_order(loads[0].at.strides, range(len(reader.shape))))
    root, out = (reordered(part, reader.shape, order, shape) for part in (reader.root, reader.out))
    if root is None or not isinstance(out, Load):
        return None
    replacements: dict[Expression, Expression] = {}
    for load in _loads(root, result.buffer):
        found = [value for index, value in enumerate(values) if same(load.at.offset, index * shape[-1])]
        if not found or not same_shape(load.at.strides, result.at.strides):
            return None
        replacements[load] = found[0]
    return substituted(root, replacements), out
