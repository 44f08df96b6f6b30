"""Turns a plan's expressions into straight-line code over 64-bit registers, which steps read their operands from."""

import functools
from collections.abc import Callable, Hashable

import numpy as np
from numpy.typing import NDArray

from cudaep.plan.evaluate import OPERATIONS, evaluate
from cudaep.plan.sizes import Size, Trace, same
from cudaep.plan.steps import Address, Given, Operand


class Tape:
    """`locate` gives the start of an address's scratch buffer or weight."""

    def __init__(self, locate: Callable[[Address], Operand]) -> None:
        self._locate = locate
        self._registers: dict[Hashable, int] = {}
        self._initial: list[int] = []
        self._code: list[tuple[int, int, int, int]] = []
        # The symbols that follow from others, each after those that it needs: target, recipe and operands.
        self.recipes: list[tuple[int, Callable[..., int], list[int]]] = []

    def register(self, operand: Operand) -> int:
        """Which register will hold `operand`. The caller fills those of symbols and of givens."""
        if (known := self._registers.get(operand.terms if isinstance(operand, Size) else operand)) is not None:
            return known
        if isinstance(operand, Address):
            base = operand.buffer if isinstance(operand.buffer, Given) else self._locate(operand)
            self._registers[operand] = self.register(base)
            if not same(operand.offset, 0):
                self._registers[operand] = self._combine("add", self._registers[operand], self.register(operand.offset))
            return self._registers[operand]
        if not isinstance(operand, Size):
            return self._cell(operand, 0 if isinstance(operand, Given) else operand)
        if operand.terms not in self._registers:
            terms = (self._term(operand.trace, monomial, factor) for monomial, factor in operand.terms)
            self._registers[operand.terms] = functools.reduce(functools.partial(self._combine, "add"), terms)
        return self._registers[operand.terms]

    def find(self, given: Given) -> int | None:
        """Its register, if anything reads it."""
        return self._registers.get(given)

    def following(self, source: int) -> set[int]:
        """The registers whose values depend on that one's."""
        found = {source}
        for _, target, a, b in self._code:
            if a in found or b in found:
                found.add(target)
        return found

    def finish(self) -> "Arithmetic":
        return Arithmetic(np.array(self._initial, np.int64), np.array(self._code, np.int32).reshape(-1, 4))

    def _term(self, trace: Trace, monomial: tuple[int, ...], factor: int) -> int:
        factors = [self._atom(trace, index) for index in monomial]
        factors += [self.register(factor)] if factor != 1 or not monomial else []
        return functools.reduce(functools.partial(self._combine, "multiply"), factors)

    def _atom(self, trace: Trace, index: int) -> int:
        atom = trace.atoms[index]
        if atom.recipe and atom not in self._registers:
            operands = list(map(self.register, atom.operands))
            self.recipes.append((self._cell(atom, 0), atom.recipe, operands))
        return (
            self._cell(atom, 0)
            if atom.kind == "symbol"
            else self._combine(atom.kind, *map(self.register, atom.operands))
        )

    def _cell(self, name: Hashable, value: int) -> int:
        if name not in self._registers:
            self._registers[name] = len(self._initial)
            self._initial.append(max(-(2**63), min(value, 2**63 - 1)))
        return self._registers[name]

    def _combine(self, operation: str, a: int, b: int) -> int:
        if operation == "add" and b == self.register(0):
            return a
        name = operation, a, b
        if name not in self._registers:
            self._code.append((OPERATIONS.index(operation), self._cell(name, 0), a, b))
        return self._registers[name]


class Arithmetic:
    def __init__(self, initial: NDArray[np.int64], code: NDArray[np.int32]) -> None:
        self._initial = initial
        self._code = code

    def registers(self) -> NDArray[np.int64]:
        return self._initial.copy()

    def run(self, registers: NDArray[np.int64]) -> None:
        evaluate(self._code, registers)
