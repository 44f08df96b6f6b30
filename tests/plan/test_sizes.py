"""Symbolic sizes and their tape, against plain integers."""

import operator

import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from cudaep.plan import sizes
from cudaep.plan.sizes import Trace, bounds, ceil_div, concrete, hint, same
from cudaep.plan.tape import Tape

OPERATIONS = [
    *(operator.add, operator.sub, operator.mul, operator.floordiv, operator.mod, sizes.minimum, sizes.maximum),
    *(operator.lt, operator.le, operator.eq, operator.ne, operator.ge, operator.gt),
]
formulas = st.recursive(
    st.sampled_from("abab") | st.integers(-9, 9),
    lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner),
    max_leaves=8,
)
points = st.tuples(st.integers(1, 20), st.integers(1, 20))


def value(formula, a, b):
    if not isinstance(formula, tuple):
        return {"a": a, "b": b}.get(formula, formula)
    operation, left, right = formula
    return operation(value(left, a, b), value(right, a, b)) + 0


def plain(formula, point):
    try:
        return value(formula, *point)
    except ZeroDivisionError:
        return None


@settings(max_examples=500, derandomize=True, deadline=None, database=None)
@given(formulas, points, st.lists(points, min_size=4, max_size=4))
def test_a_size_is_right_wherever_its_guards_hold(formula, first, others):
    assume(plain(formula, first) is not None)
    trace = Trace()
    symbols = [trace.symbol(name, size) for name, size in zip("ab", first, strict=True)]
    size = value(formula, *symbols)
    assert hint(size) == plain(formula, first)
    tape = Tape(locate=None)
    given, result = [tape.register(symbol) for symbol in symbols], tape.register(size)
    guards = [(guard, tape.register(guard.size)) for guard in trace.guards.values()]
    arithmetic = tape.finish()
    for point in first, *others:
        registers = arithmetic.registers()
        registers[given] = point
        arithmetic.run(registers)
        if all((registers[i] >= 0 if g.test == ">=" else registers[i] == 0) == g.holds for g, i in guards):
            assert bounds(size)[0] <= int(registers[result]) == plain(formula, point) <= bounds(size)[1]
        else:
            assert point != first


def test_what_always_holds_costs_no_guard():
    trace = Trace()
    a, b = trace.symbol("a", 3), trace.symbol("b", 5)
    assert same(a * b * 12 // (4 * b), 3 * a) and same(ceil_div(8 * a, 8), a) and same((a + b) - a - b, 0)
    assert a > 0 and a < 2**63 - 1 and a * b != 0 and (4 * a + 2) % 2 == 0
    assert not trace.guards
    assert concrete(a) == 3 and b <= 8
    assert [str(guard) for guard in trace.guards.values()] == ["a == 3", "b < 9"]


@pytest.mark.parametrize("leak", [range, hash, str, "{}".format, int])
def test_a_size_cannot_leak_its_value(leak):
    with pytest.raises(TypeError, match="varies with the input shapes"):
        leak(Trace().symbol("a", 3))
