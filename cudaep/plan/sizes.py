"""Integers that remember how they were computed from the input dimensions.

A `Size` is a polynomial over symbols and a few opaque terms (quotients, minima, maxima). Arithmetic
keeps it in a canonical form, and gives a plain `int` whenever the symbols cancel. A comparison that
bounds cannot decide is answered from the sizes at hand, and recorded in the trace as a guard.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, NoReturn, TypeAlias, overload

from cudaep.errors import UnsupportedError

MOST_TERMS, MOST_FACTORS = 4096, 64  # of a product of sizes, which could otherwise double with every node
LARGEST = 2**48  # no dimension reaches this, so that INT64_MAX as a slice's end costs no guard

Monomial: TypeAlias = tuple[int, ...]  # sorted indices into Trace.atoms
Terms: TypeAlias = tuple[tuple[Monomial, int], ...]  # sorted, with no zero coefficient
Kind: TypeAlias = Literal["symbol", "div", "min", "max"]


@dataclass(frozen=True, eq=False)
class Atom:
    kind: Kind
    hint: int
    low: int
    high: int
    name: str = ""
    operands: tuple["Dim", ...] = ()
    recipe: Callable[..., int] | None = None  # of a symbol that the host works out from the operands


@dataclass(frozen=True, eq=False)
class Guard:
    """`size >= 0` or `size == 0` must come out as `holds`."""

    size: "Size"
    test: Literal[">=", "=="]
    holds: bool

    def __str__(self) -> str:
        negated = {">=": "<", "==": "!="}[self.test]
        left = _make(self.size.trace, {m: c for m, c in self.size.terms if c > 0})
        return f"{spell(left)} {self.test if self.holds else negated} {spell(left - self.size)}"


@dataclass(eq=False)
class Trace:
    """The symbols of one lowering, and the guards that it has relied on."""

    atoms: list[Atom] = field(default_factory=list)
    guards: dict[object, Guard] = field(default_factory=dict)
    expected: dict[str, int] = field(default_factory=dict)  # the only value that a symbol may have
    _derived: dict[object, "Size"] = field(default_factory=dict)
    # A model's layers repeat the same arithmetic, so each answer is kept.
    _results: dict[object, "Dim"] = field(default_factory=dict)
    _bounds: dict[Terms, tuple[int, int]] = field(default_factory=dict)

    def symbol(self, name: str, hint: int) -> "Size":
        """A new size, known to be positive, which is `hint` for the inputs at hand."""
        return self._add(Atom("symbol", hint, 1, LARGEST, name))

    def derive(self, kind: Kind, a: "Dim", b: "Dim") -> "Size":
        name = kind, key(a), key(b)
        if name not in self._derived:
            (a_low, a_high), (b_low, b_high) = bounds(a), bounds(b)
            if kind == "div":
                atom = Atom(kind, hint(a) // hint(b), min(a_low, a_low // b_high), max(a_high // b_low, -1), "", (a, b))
            else:
                pick = min if kind == "min" else max
                atom = Atom(kind, pick(hint(a), hint(b)), pick(a_low, b_low), pick(a_high, b_high), "", (a, b))
            self._derived[name] = self._add(atom)
        return self._derived[name]

    def follow(self, recipe: Callable[..., int], operands: tuple["Dim", ...]) -> "Size":
        """`recipe(*operands)`, which may be of either sign."""
        name = recipe, *map(key, operands)
        if name not in self._derived:
            spelled = f"f{len(self.atoms)}({', '.join(map(spell, operands))})"
            atom = Atom("symbol", recipe(*hints(operands)), -LARGEST, LARGEST, spelled, operands, recipe)
            self._derived[name] = self._add(atom)
        return self._derived[name]

    def _add(self, atom: Atom) -> "Size":
        self.atoms.append(atom)
        return Size(self, (((len(self.atoms) - 1,), 1),))


def _remembered(operation: Callable[["Size", "Dim"], "Dim"]) -> Callable[["Size", "Dim"], "Dim"]:
    def remembering(a: "Size", b: "Dim") -> "Dim":
        name = operation, a.terms, b.terms if type(b) is Size else b
        result = a.trace._results.get(name)
        if result is None:
            result = a.trace._results[name] = operation(a, b)
        return result

    return remembering


class Size:
    """Deliberately no `int`: indexing, hashing or formatting one would fix a plan to a single shape."""

    __slots__ = ("terms", "trace")
    __array_priority__ = 1  # NumPy scalars defer to our reflected operators

    def __init__(self, trace: Trace, terms: Terms) -> None:
        self.trace = trace
        self.terms = terms

    @_remembered
    def __add__(self, other: "Dim") -> "Dim":
        if same(other, 0):
            return self
        total = dict(self.terms)
        for monomial, factor in _terms(other):
            total[monomial] = total.get(monomial, 0) + factor
        return _make(self.trace, total)

    @_remembered
    def __mul__(self, other: "Dim") -> "Dim":
        if not isinstance(other, Size):  # which keeps the terms in order
            factor = int(other)
            return Size(self.trace, tuple([(m, c * factor) for m, c in self.terms])) if factor else 0
        factors = sum(max(len(monomial) for monomial, _ in size.terms) for size in (self, other))
        if factors > MOST_FACTORS or len(self.terms) * len(other.terms) > MOST_TERMS:
            raise UnsupportedError(f"a product of sizes has over {MOST_FACTORS} factors or {MOST_TERMS:,} terms")
        total: dict[Monomial, int] = {}
        for left, a in self.terms:
            for right, b in other.terms:
                monomial = tuple(sorted(left + right)) if right else left
                total[monomial] = total.get(monomial, 0) + a * b
        return _make(self.trace, total)

    def __radd__(self, other: int) -> "Dim":
        return self + other

    def __rmul__(self, other: int) -> "Dim":
        return self * other

    def __neg__(self) -> "Dim":
        return self * -1

    @_remembered
    def __sub__(self, other: "Dim") -> "Dim":
        return self + -other

    def __rsub__(self, other: int) -> "Dim":
        return -self + other

    @_remembered
    def __floordiv__(self, other: "Dim") -> "Dim":
        return _divide(self.trace, self, other)

    def __rfloordiv__(self, other: int) -> "Dim":
        return _divide(self.trace, other, self)

    def __mod__(self, other: "Dim") -> "Dim":
        return self - self // other * other

    def __rmod__(self, other: int) -> "Dim":
        return other - other // self * self

    def __ge__(self, other: "Dim") -> bool:
        return _decide(self - other, ">=")

    def __gt__(self, other: "Dim") -> bool:
        return _decide(self - other - 1, ">=")

    def __le__(self, other: "Dim") -> bool:
        return not self > other

    def __lt__(self, other: "Dim") -> bool:
        return not self >= other

    def __eq__(self, other: object) -> bool:
        return isinstance(other, int | Size) and (other is self or _decide(self - other, "=="))

    def __bool__(self) -> bool:
        return self != 0

    def _refuse(self, *_: object) -> NoReturn:
        raise TypeError(f"{self!r} varies with the input shapes: pass it as an operand, or call concrete()")

    __index__ = __hash__ = __format__ = __str__ = _refuse

    def __repr__(self) -> str:
        return f"Size({spell(self)})"


Dim: TypeAlias = int | Size
Shape: TypeAlias = tuple[Dim, ...]


def _terms(size: Dim) -> Terms:
    return size.terms if isinstance(size, Size) else (((), int(size)),)


def _make(trace: Trace, total: dict[Monomial, int]) -> Dim:
    terms = tuple(sorted([term for term in total.items() if term[1]]))
    if not terms:
        return 0
    return Size(trace, terms) if terms[-1][0] else terms[0][1]


def _exact_quotient(trace: Trace, a: Dim, b: Dim) -> Dim | None:
    """Long division of polynomials, or None where it leaves a remainder."""

    def leading(size: Dim) -> tuple[Monomial, int]:
        return max(_terms(size), key=lambda term: (len(term[0]), term[0]))

    divisor, scale = leading(b)
    quotient: Dim = 0
    while not same(a, 0):
        monomial, factor = leading(a)
        rest = list(monomial)
        for atom in divisor:
            if atom not in rest:
                return None
            rest.remove(atom)
        if factor % scale:
            return None
        part = _make(trace, {tuple(rest): factor // scale})
        quotient, a = quotient + part, a - part * b
    return quotient


def _divide(trace: Trace, a: Dim, b: Dim) -> Dim:
    if b == 0:
        raise ZeroDivisionError("a size is divided by zero")
    if (quotient := _exact_quotient(trace, a, b)) is not None:
        return quotient
    if b < 0:
        a, b = -a, -b
    if isinstance(b, Size):
        return trace.derive("div", a, b if bounds(b)[0] > 0 else maximum(b, 1))
    # Whole multiples leave the quotient, so that equal quotients are spelled alike.
    whole = _make(trace, {m: c // b for m, c in _terms(a) if c % b == 0 or not m})
    rest = a - whole * b
    if isinstance(rest, int):
        return whole + rest // b
    common = math.gcd(b, *(c for m, c in rest.terms if m))
    return whole + trace.derive("div", _make(trace, {m: c // common for m, c in rest.terms}), b // common)


def _decide(size: Dim, test: Literal[">=", "=="]) -> bool:
    low, high = bounds(size)
    if high < 0 or low > 0 or isinstance(size, int) or (low == 0 and test == ">="):
        return low >= 0 if test == ">=" else low == high == 0
    holds = hint(size) >= 0 if test == ">=" else hint(size) == 0
    size.trace.guards.setdefault((size.terms, test), Guard(size, test, holds))
    return holds


def hint(size: Dim) -> int:
    """The value for the inputs at hand. It records nothing: use it for messages and for orderings, never answers."""
    if not isinstance(size, Size):
        return size
    total, atoms = 0, size.trace.atoms
    for monomial, factor in size.terms:
        for index in monomial:
            factor *= atoms[index].hint
        total += factor
    return total


def hints(shape: Iterable[Dim]) -> list[int]:
    return [hint(size) for size in shape]


def bounds(size: Dim) -> tuple[int, int]:
    """The least and the most that `size` can be, for any inputs."""
    if not isinstance(size, Size):
        return size, size
    if (found := size.trace._bounds.get(size.terms)) is not None:
        return found
    low = high = 0
    for monomial, factor in size.terms:
        ends = [factor, factor]
        for index in monomial:
            atom = size.trace.atoms[index]
            corners = [end * bound for end in ends for bound in (atom.low, atom.high)]
            ends = [min(corners), max(corners)]
        low, high = low + ends[0], high + ends[1]
    size.trace._bounds[size.terms] = low, high
    return low, high


def concrete(size: Dim) -> int:
    """The plain value, at the price of a plan that serves no other."""
    value = hint(size)
    _decide(size - value, "==")
    return value


def expect(size: Dim, value: Dim) -> bool:
    """`size == value`. Where that asks a number of a symbol, the trace notes it, so that a guess can be mended."""
    if isinstance(size, Size) and isinstance(value, int):
        size.trace.expected[spell(size)] = value
    return size == value


def key(size: Dim) -> int | Terms:
    """A hashable stand-in, equal for sizes of one trace that are the same expression."""
    return size.terms if isinstance(size, Size) else size


def same(a: Dim, b: Dim) -> bool:
    """Equal for all inputs. It records no guard."""
    if type(a) is Size:
        return type(b) is Size and a.terms == b.terms
    return type(b) is not Size and a == b


def same_shape(a: Sequence[Dim], b: Sequence[Dim]) -> bool:
    return a is b or (len(a) == len(b) and all(map(same, a, b)))


def is_empty(shape: Iterable[Dim]) -> bool:
    """For all inputs. It records no guard."""
    return 0 in [size for size in shape if type(size) is not Size]


def multiple_of(size: Dim, factor: int) -> bool:
    """A multiple for all inputs. It records no guard."""
    return all(coefficient % factor == 0 for _, coefficient in _terms(size))


def product(sizes: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for size in sizes:
        total = total * size
    return total


def ceil_div(a: Dim, b: Dim) -> Dim:
    return (a + b - 1) // b


@overload
def round_up(size: int, unit: int) -> int: ...
@overload
def round_up(size: Dim, unit: int) -> Dim: ...
def round_up(size: Dim, unit: int) -> Dim:
    return ceil_div(size, unit) * unit


def _extreme(kind: Literal["min", "max"], a: Dim, b: Dim) -> Dim:
    difference = a - b
    low, high = bounds(difference)
    if low >= 0 or high <= 0:
        return a if (low >= 0) == (kind == "max") else b
    assert isinstance(difference, Size)
    return difference.trace.derive(kind, a, b)


def minimum(a: Dim, b: Dim) -> Dim:
    """Like `min`, with no guard."""
    return _extreme("min", a, b)


def maximum(a: Dim, b: Dim) -> Dim:
    """Like `max`, with no guard."""
    return _extreme("max", a, b)


def at_least(a: Dim, b: Dim) -> Dim:
    """1 where `a >= b` and else 0, with no guard. Multiplied into a grid, it lets one plan hold two variants."""
    return minimum(maximum(a - b + 1, 0), 1)


def spell(size: Dim) -> str:
    """The expression, for people."""
    if not isinstance(size, Size):
        return str(size)

    def atom(index: int) -> str:
        found = size.trace.atoms[index]
        return found.name if found.kind == "symbol" else f"{found.kind}({', '.join(map(spell, found.operands))})"

    terms = ("*".join([str(c)] * (c != 1 or not m) + [atom(i) for i in m]) for m, c in reversed(size.terms))
    return " + ".join(terms).replace("+ -", "- ")


def divides(a: Dim, b: Dim) -> bool:
    """Whether `b` is `a` times a polynomial. It records no guard."""
    if isinstance(a, Size):
        return _exact_quotient(a.trace, b, a) is not None
    return multiple_of(b, a)
