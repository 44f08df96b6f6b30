"""Computing values on the host: constant folding and shape arithmetic."""

import math
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array, DType
from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import functions
from cudaep.ir.needs import NeedsValue
from cudaep.ir.values import (
    Concat,
    Constant,
    Input,
    Iota,
    Known,
    Map,
    Nibbles,
    Reduce,
    Reshape,
    Take,
    Value,
    View,
    in_order,
)
from cudaep.plan.sizes import Dim, Size, concrete, hint, hints

FOLDED_ELEMENTS = 4096  # larger tensors are never computed on the host, so folding cannot blow a model up
HOST_INPUT_ELEMENTS = 64
SYMBOLIC_ELEMENTS = 64  # a kernel that reads symbolic sizes as data has an argument for each


class NeedsHostValues(Exception):
    """Shapes depend on the contents of these inputs: lower again with them as `Known`."""

    def __init__(self, names: frozenset[str]) -> None:
        self.names = names


def known(contents: Any, dtype: DType = dtypes.INT64) -> Known:
    """A tensor of numbers, or of sizes."""
    array = np.asarray(contents) if isinstance(contents, np.ndarray | np.generic) else np.array(contents, object)
    if array.dtype != object or not any(isinstance(element, Size) for element in array.flat):
        array = _converted(array, dtype)
    return Known(dtype, array.shape, (), array)


@np.errstate(all="ignore")
def _converted(array: Array, dtype: DType) -> Array:
    """As `convert` in kernels/primitives.cuh, where NumPy's result would depend on the processor."""
    if dtype in dtypes.TINY and array.dtype == object:
        array = array.astype(np.float64)
    if dtype in dtypes.INTEGERS and array.dtype == object:
        wrapped = [int(number) % 2**64 for number in array.flat]
        return np.array(wrapped, np.uint64).reshape(array.shape).astype(dtype)
    if dtype in dtypes.INTEGERS and array.dtype in dtypes.FLOATS:
        through = dtype if dtype.itemsize >= 4 else dtypes.INT32
        real, limits = np.nan_to_num(array.astype(np.float64)), np.iinfo(through)
        whole = np.maximum(real, limits.min).astype(through)
        return np.where(real >= limits.max, through.type(limits.max), whole).astype(dtype)
    return array.astype(dtype)


def _small(value: Value) -> bool:
    return all(isinstance(size, int) for size in value.shape) and math.prod(hints(value.shape)) <= FOLDED_ELEMENTS


def peek(value: Value) -> Array | None:
    """The contents, where they are at hand."""
    if isinstance(value, Known):
        return value.array
    if _small(value) and not isinstance(value, Input | Map | Reduce | Take):
        arrays = [peek(operand) for operand in value.inputs if isinstance(operand, Known | Constant | Iota)]
        if len(arrays) == len(value.inputs) and all(array is not None for array in arrays):
            return evaluated(value, arrays)
    return None


def folded(value: Value) -> Value:
    """`value`, computed now if that is cheap. Views of weights stay views, so that they remain file ranges."""
    if value.empty and all(isinstance(size, int) for size in value.shape):
        if math.prod(filter(None, hints(value.shape))) >= 2**60:  # NumPy refuses that, empty or not
            raise InputError(f"the sizes of the shape {hints(value.shape)} are too large for any tensor")
        return known(np.empty(hints(value.shape)), value.dtype)
    if not _small(value):
        return value
    if isinstance(value, View | Reshape | Concat) and any(isinstance(operand, Constant) for operand in value.inputs):
        return value
    arrays = []
    for operand in value.inputs:
        if (array := peek(operand)) is None:
            return value
        arrays.append(array)
    if hint(value.size) > SYMBOLIC_ELEMENTS and any(array.dtype == object for array in arrays):
        return value
    array = evaluated(value, arrays)
    return value if array is None else known(array, value.dtype)


def uniform(value: Value) -> Array | None:
    """The one number that fills `value`, as an array of rank 0, if that is known."""
    while isinstance(value, View):  # reshaping a uniform value makes a view
        value = value.inputs[0]
    if not isinstance(value, Known) or value.array.dtype == object or value.empty:
        return None
    first = value.array.reshape(-1)[:1].reshape(())
    return first if value.array.tobytes() == first.tobytes() * value.array.size else None


def contents(value: Value, role: str) -> Array:
    """What `value` holds, which the host must know since it decides a shape."""
    if isinstance(value, Known):
        return value.array
    needed = in_order([value])
    if any(isinstance(part, Input) for part in needed):
        raise NeedsValue(value, role)
    from cudaep.ir.recipes import as_sizes  # which evaluates through this module

    if (sizes := as_sizes(needed)) is not None:
        return sizes
    arrays: dict[Value, Array] = {}
    for part in needed:
        array = None
        if math.prod(hints(part.shape)) <= FOLDED_ELEMENTS:
            array = evaluated(part, [_plain(arrays[operand], operand.dtype) for operand in part.inputs], exact=True)
        if array is None:
            raise NeedsValue(value, role)
        arrays[part] = known(array, part.dtype).array
    return arrays[value]


def dims(value: Value, role: str) -> list[Dim]:
    """The elements of an integer tensor, which may be symbolic."""
    if value.dtype not in dtypes.INTEGERS:
        raise UnsupportedError(f"its {role} is {value.dtype}, where integers are accepted")
    return [element if isinstance(element, Size) else int(element) for element in contents(value, role).flat]


def ints(value: Value, role: str) -> list[int]:
    return [concrete(size) for size in dims(value, role)]


def _plain(array: Array, dtype: DType) -> Array:
    if array.dtype != object:
        return array
    return known([concrete(size) for size in array.flat], dtype).array.reshape(array.shape)


def evaluated(value: Value, arrays: list[Any], exact: bool = False) -> Array | None:
    """None where the host cannot. With `exact`, it may fix symbolic sizes to their present values."""
    shape = [concrete(size) for size in value.shape]
    match value:
        case Known():
            return value.array
        case Constant():
            return value.stored.read()
        case Nibbles():
            return dtypes.unpack(arrays[0], value.dtype, math.prod(shape)).reshape(shape)
        case Iota():
            return known([value.start + value.step * i for i in range(shape[0])]).array
        case Reshape():
            return np.reshape(arrays[0], shape)
        case Concat():
            return np.concatenate(arrays, value.axis)
        case View() if exact or all(isinstance(start, int) for start in value.starts):
            indices = [np.full(shape, concrete(start)) for start in value.starts]
            for source, steps in zip(value.sources, np.indices(shape, sparse=True), strict=True):
                if source is not None:
                    indices[source[0]] += steps * source[1]
            return _index(arrays[0], indices, shape)
        case Take() if all(index.dtype != object for index in arrays[1:]):
            for index, extent in zip(arrays[1:], arrays[0].shape, strict=True):
                if (outside := index[(index < -extent) | (index >= extent)]).size:
                    raise InputError(f"index {outside[0]} is out of range for an axis of size {extent}")
            return _index(arrays[0], arrays[1:], shape)
        case Map() | Reduce() if any(array.dtype == object for array in arrays):
            return _on_sizes(value, arrays)
        case Map():
            wide = [array.astype(dtypes.widened(array.dtype)) for array in arrays]
            with np.errstate(all="ignore"):
                return np.asarray(value.function.numpy(*wide))
        case Reduce():
            reduce = value.function.numpy.reduce  # type: ignore[attr-defined]
            with np.errstate(all="ignore"):
                return np.asarray(reduce(arrays[0], value.axes, keepdims=True))
    return None


def _index(array: Array, indices: list[Array], shape: list[int]) -> Array:
    flat = np.ravel_multi_index(indices, array.shape, "wrap") if indices else np.zeros(shape, np.intp)
    return array.reshape(-1)[np.reshape(flat, -1)].reshape(shape)


def _on_sizes(value: Map | Reduce, arrays: list[Array]) -> Array | None:
    if value.function in (functions.CAST, functions.RETYPE):
        fits = value.dtype == dtypes.INT32 and all(-(2**31) <= size < 2**31 for size in arrays[0].flat)
        return arrays[0] if fits or value.dtype == dtypes.INT64 else None
    if value.function.sized is None:
        return None
    each = np.frompyfunc(value.function.sized, 2 if isinstance(value, Reduce) else len(arrays), 1)
    result = np.empty(hints(value.shape), object)
    if isinstance(value, Map):
        each(*arrays, out=result)
        return result
    result = arrays[0]
    for axis in value.axes:
        result = each.reduce(result, axis, keepdims=True)
    return result
