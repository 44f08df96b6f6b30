"""The pass that has a plan's steps read packed weights. It changes no product's kernel or order of sums.

Our own products decode in registers, and so do lookups. For any other reader, a step before it expands the weight.
"""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from cudaep.dtypes import DType
from cudaep.kernels.packing import TILE_COLUMNS, Packed, looking_up, unpack
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.sizes import Dim, hint, key, maximum, minimum
from cudaep.plan.steps import (
    Address,
    Buffer,
    Convolution,
    Gemm,
    Launch,
    Matrix,
    Scratch,
    Step,
    TensorMap,
    addresses_of,
    switch_of,
)
from cudaep.plan.weights import Weight

Reads: TypeAlias = list[tuple[Weight, Address]]
Forms: TypeAlias = Mapping[Weight, Mapping[range, Packed]]  # each weight's packed parts, by the bytes that they hold


@dataclass
class Candidate:
    """A weight that products or convolutions read. Each of its spans is a matrix with so many `columns`."""

    dtype: DType
    columns: dict[range, int]
    in_registers: bool = False  # whether a kernel of ours would read it without an expansion


def _span(address: Address) -> range:
    assert isinstance(address.buffer, Weight)
    return address.span or range(address.buffer.nbytes)


def _weights_of(step: Step) -> Reads:
    return [(at.buffer, at) for at in addresses_of(step) if isinstance(at.buffer, Weight)]


def _as_matrix(step: Step) -> tuple[Address, DType, Dim] | None:
    """The operand that may be a weight, with its type and the length of its rows."""
    if isinstance(step, Gemm):
        return step.b.address, step.dtype, step.b.leading
    if isinstance(step, Convolution):
        return step.w, step.dtype, TILE_COLUMNS
    return (step.packed.weight, step.packed.dtype, step.packed.columns) if step.packed else None


def candidates(steps: Sequence[Step]) -> dict[Weight, Candidate]:
    found: dict[Weight, Candidate] = {}
    for step in steps:
        if (matrix := _as_matrix(step)) and isinstance(weight := matrix[0].buffer, Weight):
            address, dtype, columns = matrix
            candidate = found.setdefault(weight, Candidate(dtype, {}))
            if isinstance(step, Launch) and step.packed and step.packed.launch:
                candidate.columns[_span(address)], candidate.in_registers = hint(columns), True
            else:  # what is only ever expanded may be cut into rows anywhere
                whole = isinstance(columns, int) and columns % TILE_COLUMNS == 0
                candidate.columns.setdefault(_span(address), hint(columns) if whole else TILE_COLUMNS)
    return {weight: candidate for weight, candidate in found.items() if _is_cut_into_rows(weight, candidate)}


def _is_cut_into_rows(weight: Weight, candidate: Candidate) -> bool:
    end = 0
    for span in sorted(candidate.columns, key=lambda span: span.start):
        if span.start != end or len(span) % (candidate.columns[span] * candidate.dtype.itemsize):
            return False
        end = span.stop
    return end == weight.nbytes


def _replaced(part: Any, move: Callable[[Address], Address]) -> Any:
    if isinstance(part, Address):
        return move(part)
    if isinstance(part, tuple):
        return tuple(_replaced(each, move) for each in part)
    if isinstance(part, Step | Matrix | TensorMap):
        holders = {name: each for name, each in vars(part).items() if isinstance(each, Address | Matrix | tuple)}
        return replace(part, **{name: _replaced(each, move) for name, each in holders.items()})
    return part


def _in_registers(step: Launch, weights: Reads, forms: Forms) -> Launch:
    """The step, with those of its weights packed that it can decode."""
    if (twin := step.packed) and twin.launch and isinstance(twin.weight.buffer, Weight):
        part = forms.get(twin.weight.buffer, {}).get(_span(twin.weight))
        if part and (part.dtype, part.planes.rows, part.planes.columns) == (twin.dtype, twin.rows, twin.columns):
            return twin.of(step, *part.addresses())
    tables = {weight: list(forms[weight].values()) for weight, at in weights if at.looked_up and weight in forms}
    return (tables and looking_up(step, tables)) or step


class _Expansion:
    """Of the parts of these weights that a step reads, end to end. For sizes that skip the step, it takes nothing."""

    def __init__(self, step: Step, weights: Reads, forms: Forms) -> None:
        work = switch_of(step)
        self._step, self._needed = step, minimum(work, 1) if isinstance(work, Dim) else 1
        self._shifts: dict[Buffer, int] = {}
        self._parts: list[tuple[Packed, int]] = []
        end = 0
        for weight in dict(weights):
            spans = [_span(address) for own, address in weights if own == weight]
            start, stop = min(span.start for span in spans), max(span.stop for span in spans)
            read = [span for span in forms[weight] if span.start < stop and start < span.stop]
            shift = self._shifts[weight] = end - read[0].start
            self._parts += [(forms[weight][span], span.start + shift) for span in read]
            end += -(-(read[-1].stop - read[0].start) // ALIGNMENT) * ALIGNMENT
        self.nbytes = self._needed * end

    def steps(self, area: Scratch) -> list[Step]:
        """The last is the reader."""
        shifts = self._shifts
        step = _replaced(
            self._step, lambda at: Address(area, at.offset + shifts[at.buffer]) if at.buffer in shifts else at
        )
        if isinstance(step, Launch):  # it would read its weight ahead of the wait
            step = replace(step, overlaps=False, packed=None, job=None)
        return [*(unpack(part, Address(area, offset), self._needed) for part, offset in self._parts), step]


class Readers:
    """A plan's steps, with the weights that each reads."""

    def __init__(self, steps: Sequence[Step]) -> None:
        self._reads = [(step, _weights_of(step)) for step in steps]
        self.weights = {weight for _, weights in self._reads for weight, _ in weights}

    def unserved_lookups(self, forms: Forms) -> set[Weight]:
        """The weights that would have to be expanded whole, only for a few of their rows to be read."""
        found = set()
        for step, weights in self._reads:
            if isinstance(step, Launch) and any(at.looked_up and weight in forms for weight, at in weights):
                found |= {weight for weight, at in _weights_of(_in_registers(step, weights, forms)) if at.looked_up}
        return found & forms.keys()

    def with_packed(self, forms: Forms) -> list[Step]:
        """All expansions take turns in one area: each with scratch of its own would end up in a slot of its own."""
        found: list[Step | _Expansion] = []
        for step, weights in self._reads:
            weights = [(weight, at) for weight, at in weights if weight in forms]
            if weights and isinstance(step, Launch):
                step = _in_registers(step, weights, forms)
                weights = [(weight, at) for weight, at in _weights_of(step) if weight in forms]
            found.append(_Expansion(step, weights, forms) if weights else step)
        sizes = {key(each.nbytes): each.nbytes for each in found if isinstance(each, _Expansion)}
        area = Scratch(functools.reduce(maximum, sizes.values()) if sizes else 0)
        return [step for each in found for step in (each.steps(area) if isinstance(each, _Expansion) else [each])]
