"""Operators that com.microsoft had before ONNX did, and that older exports still use."""

from cudaep.ir import views
from cudaep.ir.fold import ints, known
from cudaep.ir.values import Value
from cudaep.ops.indexing import gather_nd, triangle
from cudaep.ops.registry import operator
from cudaep.ops.sampling import grid_sample
from cudaep.ops.shape import range_

for _name, _lower in ("GatherND", gather_nd), ("GridSample", grid_sample), ("Trilu", triangle):
    operator(_name, "com.microsoft")(_lower)


@operator("Range", "com.microsoft")
def range_by_ones(start: Value, limit: Value, delta: Value | None = None) -> Value:
    return range_(start, limit, delta or known(1, start.dtype))


@operator("ExpandDims", "com.microsoft")
def expand_dims(x: Value, axis: Value) -> Value:
    return views.unsqueeze(x, views.normalize_axes(ints(axis, "axis"), x.rank + 1))
