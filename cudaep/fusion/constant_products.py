"""Computes on the host a product that follows from weights alone, such as DeBERTa's of its relative positions.

Its weights are then free to merge with those that read the same tokens. Leaves alone what is large, or would grow.
"""

import functools
from collections.abc import Hashable

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array
from cudaep.fusion.repeats import description
from cudaep.fusion.rewrite import rewrite
from cudaep.graph.model import Stored
from cudaep.ir import views
from cudaep.ir.fold import evaluated, known
from cudaep.ir.values import Concat, Constant, Known, Map, MatMul, Reduce, Reshape, Value, View, in_order
from cudaep.plan.sizes import hint

MOST_ELEMENTS = 1 << 20  # of any one tensor on the way
MOST_PARTS = 64  # behind one product, counting a shared one each time
MOST_BYTES = 32 << 20  # of a plan's results, which stay in host memory
MOST_WORK = 1 << 34  # a plan's multiplications, among which an element of any other tensor counts as `ELEMENT_WORK`
ELEMENT_WORK = 64

Computed = dict[Hashable, Stored]  # what a model's earlier plans have found


def _parts(value: Value, behind: dict[Value, int]) -> int | None:
    """How many make it, if the host can compute it."""
    if isinstance(value, Known) and value.array.dtype == object:
        return None
    if not isinstance(value, Constant | Known | Map | Reduce | View | Reshape | Concat | MatMul):
        return None
    if not all(operand in behind for operand in value.inputs) or value.dtype not in dtypes.SUPPORTED:
        return None
    sizes = (*value.shape, *value.starts) if isinstance(value, View) else value.shape
    if not all(isinstance(size, int) for size in sizes) or hint(value.size) > MOST_ELEMENTS:
        return None
    count = 1 + sum(behind[operand] for operand in value.inputs)
    return count if count <= MOST_PARTS else None


def _key(value: Value) -> Hashable:
    return description(value, "inputs"), *map(_key, value.inputs)


@np.errstate(all="ignore")
def _product(value: MatMul, arrays: list[Array]) -> Array:
    """In float64, so that the order of the host's sums does not show."""
    result: Array = arrays[0].astype(np.float64) @ arrays[1].astype(np.float64)
    result *= value.alpha
    for addend in arrays[2:]:
        result += addend
    return result


def compute_constant_products(outputs: list[Value], computed: Computed) -> list[Value]:
    behind: dict[Value, int] = {}
    nbytes = work = 0

    @functools.lru_cache(MOST_PARTS)  # layers share what they multiply
    def contents(value: Value) -> Array:
        arrays = list(map(contents, value.inputs))
        array = _product(value, arrays) if isinstance(value, MatMul) else evaluated(value, arrays)
        return known(array, value.dtype).array

    def compute(value: Value, _: object) -> Value | None:
        nonlocal nbytes, work
        if (count := _parts(value, behind)) is None:
            return None
        if not isinstance(value, MatMul):
            behind[value] = count
            return None
        parts = in_order([value])
        if value.size > sum(part.size for part in parts if not part.inputs):
            return None
        nbytes += hint(value.size) * value.dtype.itemsize
        work += hint(value.size * value.inputs[0].shape[-1] + ELEMENT_WORK * sum(part.size for part in parts))
        if nbytes > MOST_BYTES or work > MOST_WORK:
            return None
        if (key := _key(value)) not in computed:
            computed[key] = Stored.of(contents(value))
        result = views.constant(computed[key])
        behind[result] = 1
        return result

    outputs = rewrite(outputs, compute)
    contents.cache_clear()  # it refers to itself, so it would wait for the collector
    return outputs
