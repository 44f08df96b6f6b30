"""What one segment hands to the next, described apart from any trace, so that it can key a cache.

Sizes keep their expressions across a seam, in the names of their symbols.
"""

import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import Array, DType
from cudaep.ir import views
from cudaep.ir.compute import cast
from cudaep.ir.fold import SYMBOLIC_ELEMENTS, known
from cudaep.ir.structures import OBJECT, Opaque, absent, items
from cudaep.ir.values import Input, Known, Value
from cudaep.plan.sizes import LARGEST, Dim, Size, maximum, minimum

# A number, a symbol's name, or an operation or recipe with its operands.
Form: TypeAlias = "int | str | tuple[Any, ...]"
Sizes: TypeAlias = dict[str, int]  # the symbols' values in this call

_OPERATIONS: dict[str, Any] = {
    "sum": lambda *terms: sum(terms),
    "product": lambda *factors: math.prod(factors),
    "div": lambda a, b: a // b,
    "min": minimum,
    "max": maximum,
}


class OnDevice(NamedTuple):
    """A tensor that the call keeps in `slot`. An empty one needs none."""

    dtype: DType
    shape: tuple[Form, ...]
    slot: str


class Cells(NamedTuple):
    """A tensor that the host knows: as bytes, or as sizes."""

    dtype: DType
    shape: tuple[int, ...]
    cells: bytes | tuple[Form, ...]


class Listed(NamedTuple):
    items: tuple[Any, ...]  # entries


class OnHost(NamedTuple):
    """Whatever else the call keeps in `slot`."""

    slot: str


Entry: TypeAlias = OnDevice | Cells | Listed | OnHost | None  # None is an optional that holds nothing


def form_of(size: Dim, symbols: Mapping[int, str]) -> Form:
    """`symbols` has the names of the trace's first atoms."""
    if not isinstance(size, Size):
        return int(size)

    def atom(index: int) -> Form:
        found = size.trace.atoms[index]
        if not found.operands:
            return symbols[index]
        return found.recipe or found.kind, *(form_of(operand, symbols) for operand in found.operands)

    terms = [atom(m[0]) if c == len(m) == 1 else ("product", c, *map(atom, m)) for m, c in size.terms]
    return terms[0] if len(terms) == 1 else ("sum", *terms)


def evaluate(form: Form, sizes: Mapping[str, Any]) -> Any:
    """On numbers, or on the symbols of a new trace."""
    if isinstance(form, tuple):
        operation, operands = form[0], tuple([evaluate(operand, sizes) for operand in form[1:]])
        if isinstance(operation, str):
            return _OPERATIONS[operation](*operands)
        traces = [operand.trace for operand in operands if isinstance(operand, Size)]
        return traces[0].follow(operation, operands) if traces else operation(*operands)
    return sizes[form] if isinstance(form, str) else form


def _names(form: Form) -> Iterator[str]:
    if isinstance(form, str):
        yield form
    elif isinstance(form, tuple):
        for operand in form[1:]:
            yield from _names(operand)


def symbols_of(entry: Entry) -> Iterator[str]:
    if isinstance(entry, Listed):
        for item in entry.items:
            yield from symbols_of(item)
    elif isinstance(entry, OnDevice):
        yield from _names(("", *entry.shape))
    elif isinstance(entry, Cells) and isinstance(entry.cells, tuple):
        yield from _names(("", *entry.cells))


def slots_of(entry: Entry) -> Iterator[str]:
    if isinstance(entry, Listed):
        for item in entry.items:
            yield from slots_of(item)
    elif isinstance(entry, OnDevice | OnHost) and entry.slot:
        yield entry.slot


def cells_of(value: Known, symbols: Mapping[int, str]) -> Cells:
    array = value.array
    cells = tuple(form_of(cell, symbols) for cell in array.flat) if array.dtype == object else array.tobytes()
    return Cells(value.dtype, array.shape, cells)


def array_of(entry: Cells, sizes: Sizes) -> Array:
    if isinstance(entry.cells, bytes):
        return np.frombuffer(entry.cells, entry.dtype).reshape(entry.shape)
    return np.array([evaluate(cell, sizes) for cell in entry.cells]).astype(entry.dtype).reshape(entry.shape)


def value_of(entry: Entry, symbols: Mapping[str, Size], inputs: dict[str, Value]) -> Value:
    """`inputs` collects one value for each slot."""
    match entry:
        case OnDevice(dtype, forms, slot):
            shape = tuple(evaluate(form, symbols) for form in forms)
            return inputs.setdefault(slot, Input(dtype, shape, (), slot)) if slot else views.full(shape, 0, dtype)
        case Cells(dtype, shape, tuple(cells)):
            sizes = np.array([evaluate(cell, symbols) for cell in cells], object).reshape(shape)
            return cast(known(sizes), dtype) if dtype in dtypes.FLOATS else known(sizes, dtype)
        case Cells():
            return known(array_of(entry, {}), entry.dtype)
        case Listed():
            return items(value_of(item, symbols, inputs) for item in entry.items)
        case OnHost():
            return Opaque(OBJECT, (), (), entry.slot)
    return absent()


def read_entry(slot: str, array: Array, sizes: Sizes) -> Cells:
    """Whole numbers become symbols, which `sizes` learns. Those that mean something else in a shape stay."""
    dtype, numbers = array.dtype, array.reshape(-1).tolist()
    if dtype == dtypes.INT64 or dtype == dtypes.INT32:
        whole = 0 < len(numbers) <= SYMBOLIC_ELEMENTS
    else:
        whole = dtype in dtypes.FLOATS and len(numbers) == 1 and 0 < numbers[0] < LARGEST and numbers[0] % 1 == 0
    if not whole:
        return Cells(dtype, array.shape, array.tobytes())
    cells: list[Form] = []
    for index, number in enumerate(numbers):
        if number == 0 or number == -1 or not -LARGEST < number < LARGEST:
            cells.append(number)
        else:
            name = f"cell\0{slot}[{index}]"
            sizes[name] = abs(int(number))
            cells.append(name if number > 0 else ("product", -1, name))
    return Cells(dtype, array.shape, tuple(cells))
