"""Python's operators on values, for operators that are mostly arithmetic on coordinates."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, cast, reduce, retype, widen
from cudaep.ir.fold import known
from cudaep.ir.functions import Function
from cudaep.ir.values import Value, View
from cudaep.plan.sizes import Dim, Size, same

Operand: TypeAlias = "Formula | Value | float | Size"

_QUOTIENT = Function("quotient", "{0} / {1} - ({0} % {1} < 0)", np.floor_divide, dtypes.SIGNED)


@dataclass(frozen=True, eq=False)
class Formula:
    """Operands broadcast. A number or a size takes the type of the tensor beside it."""

    value: Value

    @staticmethod
    def wide(value: Value) -> "Formula":
        return Formula(widen(value))

    @staticmethod
    def count(length: Dim, axis: int, rank: int) -> "Formula":
        """0, 1, ... along one axis of `rank`. It is not folded, so that as an index it is a stride and no lookup."""
        shape = tuple(length if i == axis else 1 for i in range(rank))
        if same(length, 0) or same(length, 1):
            return Formula(views.full(shape, 0, dtypes.INT64))
        sources = tuple((0, 1) if i == axis else None for i in range(rank))
        return Formula(View(dtypes.INT64, shape, (views.iota(length),), sources, (0,)))

    def _alike(self, other: Operand) -> Value:
        if isinstance(other, Size):
            return cast(known(other), self.value.dtype)
        if isinstance(other, Formula):
            return other.value
        return other if isinstance(other, Value) else known(other, self.value.dtype)

    def apply(self, function: Function, *others: Operand) -> "Formula":
        return Formula(apply(function, self.value, *map(self._alike, others)))

    def _unless(self, neutral: int, function: Function, other: Operand) -> "Formula":
        return self if isinstance(other, int | Size) and same(other, neutral) else self.apply(function, other)

    def __add__(self, other: Operand) -> "Formula":
        return self._unless(0, fn.ADD, other)

    def __sub__(self, other: Operand) -> "Formula":
        return self._unless(0, fn.SUBTRACT, other)

    def __rsub__(self, other: float) -> "Formula":
        return Formula(self._alike(other)) - self

    def __mul__(self, other: Operand) -> "Formula":
        return self._unless(1, fn.MULTIPLY, other)

    def __truediv__(self, other: Operand) -> "Formula":
        return self._unless(1, fn.DIVIDE, other)

    def __floordiv__(self, positive: Dim) -> "Formula":
        return self._unless(1, _QUOTIENT, positive)

    def __mod__(self, positive: Dim) -> "Formula":
        return self - self // positive * positive

    def __lt__(self, other: Operand) -> "Formula":
        return self.apply(fn.LESS, other)

    def __le__(self, other: Operand) -> "Formula":
        return self.apply(fn.LESS_EQUAL, other)

    def __gt__(self, other: Operand) -> "Formula":
        return Formula(self._alike(other)) < self

    def __ge__(self, other: Operand) -> "Formula":
        return Formula(self._alike(other)) <= self

    def __and__(self, other: Operand) -> "Formula":
        return self.apply(fn.AND, other)

    def __abs__(self) -> "Formula":
        return self.apply(fn.MAXIMUM, 0 - self)

    def equals(self, other: Operand) -> "Formula":
        return self.apply(fn.EQUAL, other)

    def within(self, length: Dim) -> "Formula":
        return (self >= 0) & (self < length)

    def where(self, condition: "Formula", otherwise: Operand) -> "Formula":
        return Formula(apply(fn.WHERE, condition.value, self.value, self._alike(otherwise)))

    def clip(self, low: Operand, high: Operand) -> "Formula":
        return self.apply(fn.MAXIMUM, low).apply(fn.MINIMUM, high)

    def floor(self) -> "Formula":
        return self.apply(fn.FLOOR)

    def to(self, dtype: DType) -> "Formula":
        """Narrow floats are rounded only when they are stored."""
        return Formula(retype(self.value, dtype))

    def sum(self, axes: Sequence[int]) -> "Formula":
        """The axes stay, with size 1."""
        return Formula(reduce(fn.ADD, self.value, axes))
