"""Sizes that a model works out in floats, such as floor(0.8 * height).

No polynomial gives those, so each becomes a symbol with a recipe, which the host follows for every new shape.
"""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array, DType
from cudaep.ir.fold import SYMBOLIC_ELEMENTS, evaluated, known
from cudaep.ir.functions import Function
from cudaep.ir.values import Concat, Known, Map, Reduce, Reshape, Take, Value, View
from cudaep.plan.sizes import LARGEST, Dim, Size, hint, key

LONGEST_RECIPE = 256  # steps, counting a shared one each time


@dataclass(frozen=True)
class _Number:
    dtype: DType
    data: bytes
    steps = 1

    def follow(self, sizes: tuple[int, ...]) -> Array:
        return np.frombuffer(self.data, self.dtype).reshape(())


@dataclass(frozen=True)
class _Ingredient:
    dtype: DType
    index: int
    steps = 1

    def follow(self, sizes: tuple[int, ...]) -> Array:
        return known(sizes[self.index], self.dtype).array


@dataclass(frozen=True)
class _Step:
    dtype: DType
    function: Function
    operands: tuple[Any, ...]
    steps: int

    def follow(self, sizes: tuple[int, ...]) -> Array:
        arrays = [operand.follow(sizes) for operand in self.operands]
        return known(evaluated(Map(self.dtype, (), (), self.function), arrays), self.dtype).array

    def __call__(self, *sizes: int) -> int:
        return int(self.follow(sizes))


def _step(dtype: DType, function: Function, *operands: Any) -> Any:
    step = _Step(dtype, function, operands, 1 + sum(operand.steps for operand in operands))
    return _Number(dtype, step.follow(()).tobytes()) if all(type(x) is _Number for x in operands) else step


def _recipes(part: Value, operands: list[Array], sizes: dict[object, Size]) -> Array | None:
    """One for each element. `sizes` collects their ingredients."""
    if not all(isinstance(size, int) for size in part.shape) or hint(part.size) > SYMBOLIC_ELEMENTS:
        return None
    match part:
        case Map():
            each = np.frompyfunc(functools.partial(_step, part.dtype, part.function), len(operands), 1)
            return np.array(each(*operands), object)
        case Reduce():
            result, each = operands[0], np.frompyfunc(functools.partial(_step, part.dtype, part.function), 2, 1)
            for axis in part.axes:
                result = each.reduce(result, axis, keepdims=True)
            return result
        case Take() if all(type(cell) is _Number for index in operands[1:] for cell in index.flat):
            indices = [np.reshape([cell.follow(()) for cell in index.flat], index.shape) for index in operands[1:]]
            return evaluated(part, [operands[0], *indices])
        case View() | Reshape() | Concat():
            return evaluated(part, operands)
    array = None if part.inputs else evaluated(part, [])
    if array is None:
        return None
    sizes |= {key(cell): cell for cell in array.flat if isinstance(cell, Size)}
    cells = [
        _Ingredient(part.dtype, list(sizes).index(key(cell)))
        if isinstance(cell, Size)
        else _Number(part.dtype, known(cell, part.dtype).array.tobytes())
        for cell in array.flat
    ]
    return np.array(cells, object).reshape(array.shape)


def as_sizes(parts: list[Value]) -> Array | None:
    """The contents of the last part, with no guard on the sizes that it is made from. None if that cannot be."""
    value = parts[-1]
    varies = any(isinstance(part, Known) and part.array.dtype == object for part in parts)
    if not varies or value.dtype not in (dtypes.INT64, dtypes.INT32, dtypes.BOOL):
        return None
    sizes: dict[object, Size] = {}
    found: dict[Value, Array] = {}
    for part in parts:
        recipes = _recipes(part, [found[operand] for operand in part.inputs], sizes)
        if recipes is None or any(recipe.steps > LONGEST_RECIPE for recipe in recipes.flat):
            return None
        found[part] = recipes
    ingredients = tuple(sizes.values())
    cells: list[Dim] = []
    for recipe in found[value].flat:
        number = int(recipe.follow(tuple(map(hint, ingredients))))
        if isinstance(recipe, _Number):
            cells.append(number)
        elif isinstance(recipe, _Ingredient):
            cells.append(ingredients[recipe.index])
        elif abs(number) < LARGEST:
            cells.append(ingredients[0].trace.follow(recipe, ingredients))
        else:
            return None
    cells = [cell != 0 for cell in cells] if value.dtype == dtypes.BOOL else cells
    return known(np.array(cells, object).reshape(found[value].shape), value.dtype).array
