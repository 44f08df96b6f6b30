"""What a generated kernel computes at each point of its shape. Views have dissolved into the strides."""

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from cudaep.dtypes import Array, DType
from cudaep.ir.functions import Function
from cudaep.plan.layout import reshape_groups, reshaped_strides
from cudaep.plan.sizes import Dim, Shape
from cudaep.plan.steps import Address, Buffer
from cudaep.plan.weights import Weight


@dataclass(frozen=True, eq=False)
class Affine:
    """offset + i * strides[0] + j * strides[1] ..., at the point (i, j, ...)."""

    offset: Dim
    strides: Shape


@dataclass(frozen=True, eq=False, repr=False)
class Expression:
    dtype: DType
    operands: tuple["Expression", ...]


@dataclass(frozen=True, eq=False, repr=False)
class Number(Expression):
    value: Array


@dataclass(frozen=True, eq=False, repr=False)
class Placed(Expression):
    """Depends on the point by itself, and not only through its operands."""

    at: Affine


@dataclass(frozen=True, eq=False, repr=False)
class Position(Placed):
    """The affine function's own value."""


@dataclass(frozen=True, eq=False, repr=False)
class Inside(Placed):
    """Whether the affine function, which stays within `extent` of 0, is not negative."""

    extent: Dim


@dataclass(frozen=True, eq=False)
class Lookup:
    """An axis whose index is data. An index outside `size` is clamped, and reported under the code `fault`.

    With the code 0, the indices are known to lie from 0 to `size`.
    """

    stride: Dim
    size: Dim
    fault: int


@dataclass(frozen=True, eq=False, repr=False)
class Load(Placed):
    """The operands are an index for each lookup, then conditions. Where one fails, nothing is read."""

    buffer: Buffer
    extent: Dim  # the elements in the buffer
    lookups: tuple[Lookup, ...] = ()

    @property
    def address(self) -> Address:
        # An index that follows from constants alone, like a quantized block's number, visits every row many times.
        sources = (part for index in self.operands[: len(self.lookups)] for part in parts(index))
        looked_up = any(isinstance(part, Load) and not isinstance(part.buffer, Weight) for part in sources)
        return Address(self.buffer, self.at.offset * self.dtype.itemsize, looked_up)


@dataclass(frozen=True, eq=False, repr=False)
class Apply(Expression):
    function: Function


@dataclass(frozen=True, eq=False, repr=False)
class Total(Expression):
    """Its operand, over `shape`, reduced along `axes`. All totals of one kernel agree in those two."""

    function: Function
    shape: Shape
    axes: tuple[int, ...]


def _gather(part: Expression, found: dict[Expression, None]) -> dict[Expression, None]:
    for operand in part.operands:
        if operand not in found:
            _gather(operand, found)
    found[part] = None
    return found


def parts(root: Expression) -> list[Expression]:
    """Each part once, after its operands."""
    return list(_gather(root, {}))


def passes(found: Sequence[Expression]) -> list[list[Total]]:
    """The totals among all parts of an expression, in groups that each need only the groups before."""
    depths: dict[Expression, int] = {}
    groups: dict[int, list[Total]] = {}
    for part in found:
        depths[part] = max((depths[operand] for operand in part.operands), default=0) + isinstance(part, Total)
        if isinstance(part, Total):
            groups.setdefault(depths[part], []).append(part)
    return [groups[depth] for depth in sorted(groups)]


def substituted(root: Expression, replacements: dict[Expression, Expression]) -> Expression:
    """`replacements` gains an entry for every other part."""
    for part in parts(root):
        if part not in replacements:
            replacements[part] = dataclasses.replace(part, operands=tuple(replacements[p] for p in part.operands))
    return replacements[root]


def moved(
    root: Expression,
    move: Callable[[Affine], Affine],
    conditions: tuple[Expression, ...] = (),
    done: dict[Expression, Expression] | None = None,
) -> Expression:
    """`root` over other points, with loads made only under `conditions`. A total may only be repeated, so it stays."""
    if isinstance(root, Number | Total):
        return root
    done = {} if done is None else done
    if root not in done:
        operands = tuple([moved(operand, move, conditions, done) for operand in root.operands])
        operands += conditions if isinstance(root, Load) else ()
        if isinstance(root, Placed):
            done[root] = dataclasses.replace(root, operands=operands, at=move(root.at))
        else:
            done[root] = dataclasses.replace(root, operands=operands)
    return done[root]


def reshaped(expression: Expression, old: Shape, new: Shape) -> Expression | None:
    """None where that needs a copy."""
    groups = reshape_groups(old, new)
    found = {
        part.at: reshaped_strides(old, part.at.strides, new, groups)
        for part in parts(expression)
        if isinstance(part, Placed)
    }
    if any(strides is None for strides in found.values()):
        return None
    return moved(expression, lambda at: Affine(at.offset, found[at] or ()))
