"""LSTM, GRU and RNN: one product for all inputs, then one kernel for all time steps, however many they are."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import apply, cast, matmul, require, require_alike, widen
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.spelling import literal
from cudaep.ops.attributes import Limit, attributes_of
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, at_least, ceil_div, concrete, hints, minimum, same
from cudaep.plan.steps import FAULT, Address, Kernel, Launch, Scratch

WARPS = 8
# The sequences that a block multiplies at once, by the least batch that takes them. The last needs TF32 tensor cores.
BATCHES = {1: 1, 3: 8, 9: 32}
COUNTER_WORDS = 16

# C++ in terms of x, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "relu": ("larger(x, Sum(0))", ()),
    "tanh": ("tanh(x)", ()),
    "sigmoid": ("1 / (1 + exp(-x))", ()),
    "affine": ("{0} * x + {1}", (1.0, 0.0)),
    "leakyrelu": ("x < 0 ? {0} * x : x", (0.01,)),
    "thresholdedrelu": ("x <= {0} ? Sum(0) : x", (1.0,)),
    "scaledtanh": ("{0} * tanh({1} * x)", (1.0, 1.0)),
    "hardsigmoid": ("smaller(larger({0} * x + {1}, Sum(0)), Sum(1))", (0.2, 0.5)),
    "elu": ("x < 0 ? {0} * expm1(x) : x", (1.0,)),
    "softsign": ("x / (1 + fabs(x))", ()),
    "softplus": ("larger(x, Sum(0)) + log1p(exp(-fabs(x)))", ()),
}
_NAMED = Limit(lambda name: name.lower() in _ACTIVATIONS, f"{', '.join(_ACTIVATIONS)} are accepted")
_CELLS = {  # as recurrent.cu names them, with their gates and their usual activations
    "RNN": (1, ("Tanh",)),
    "LSTM": (4, ("Sigmoid", "Tanh", "Tanh")),
    "GRU": (3, ("Sigmoid", "Tanh")),
    "GRU_RESET_FIRST": (3, ("Sigmoid", "Tanh")),
}


@dataclass(frozen=True)
class _Rules:
    """Its keywords are the operators' attributes."""

    cell: str
    _: KW_ONLY
    direction: Literal["forward", "reverse", "bidirectional"] = "forward"
    layout: Literal[0, 1] = 0
    hidden_size: int | None = None
    activations: Annotated[Sequence[str] | None, _NAMED] = None
    activation_alpha: Sequence[float] = ()
    activation_beta: Sequence[float] = ()
    clip: float = math.inf
    input_forget: int = 0

    @property
    def directions(self) -> int:
        return 2 if self.direction == "bidirectional" else 1

    def cases(self) -> str:
        """Each activation that takes an alpha or a beta takes the next one."""
        usual = _CELLS[self.cell][1]
        names, count = self.activations or usual * self.directions, len(usual) * self.directions
        if len(names) < count:
            raise ModelError(f"its activations are {list(names)}, where {count} are needed")
        given, lines = (iter(self.activation_alpha), iter(self.activation_beta)), []
        for index, name in enumerate(names[:count]):
            code, defaults = _ACTIVATIONS[name.lower()]
            numbers = [_number(next(source, default)) for source, default in zip(given, defaults, strict=False)]
            lines.append(f"case {index // len(usual) * 3 + index % len(usual)}: return {code.format(*numbers)};")
        return " ".join(lines)


def _number(value: float) -> str:
    return f"Sum({literal(np.array(value, np.float32))})"


def _launch(site: Site, rules: _Rules, present: tuple[bool, ...]) -> list[Launch]:
    dtype, (steps, _, batch, units) = site.call.results[1]
    wide, hidden, given = dtypes.widened(dtype), concrete(units), iter(site.inputs)
    states = Address(Scratch(4 * rules.directions * batch * hidden * wide.itemsize))
    operands = *(next(given) if there else 0 for there in present), *site.results[1:], states, steps, batch
    arguments = *operands, FAULT, site.faults.code(site.call.origins, steps + 1)
    launches, multiprocessors = [], site.traits.multiprocessors
    forms = list(BATCHES.items())[: 3 if site.traits.arch >= 80 and wide == dtypes.FLOAT32 else 2]
    reached = [*(at_least(batch, least) for least, _ in forms), 0]
    for index, (_, each) in enumerate(forms):
        chosen = reached[index] - reached[index + 1]
        source = sources.configured(
            "recurrent.cu", T=c_name(dtype), Sum=c_name(wide), CELL=rules.cell, HIDDEN=hidden, WARPS=WARPS, BATCH=each,
            DIRECTIONS=rules.directions, REVERSE=int(rules.direction == "reverse"), ACTIVATIONS=rules.cases(),
            CLIP=_number(rules.clip), COUPLED=int(bool(rules.input_forget)),
        )  # fmt: skip
        # Each task fetches its weights anew, so there are no more of them than fill the device.
        slices = rules.directions * -(-hidden // WARPS)
        span = each * ceil_div(batch, each * max(multiprocessors // slices, 1)) if each > 1 else 1
        # With blocks for three phases, two lots have their weights ready while one works.
        blocks = chosen * minimum(slices * ceil_div(batch, span) * minimum(steps, 3), 4 * multiprocessors)
        if not same(chosen, 0):
            launches.append(
                Launch(Kernel("recur", source), blocks, 32 * WARPS, (*arguments, span), label="all time steps")
            )
    return launches


def _run(
    rules: _Rules, x: Value, w: Value, r: Value, bias: Value | None, lengths: Value | None, *rest: Value | None
) -> list[Value]:
    """`rest` is the first h, the first c and the peepholes."""
    require(x, dtypes.FLOATS)
    require_alike(x, w, r, *(value for value in (bias, *rest) if value))
    if x.rank != 3 or r.rank != 3 or r.empty:
        raise InputError(f"the shapes {hints(x.shape)} and {hints(r.shape)} are no sequences and no weights")
    rules.cases()

    def by_time(value: Value) -> Value:
        return views.permute(value, [1, 0, 2]) if rules.layout and value.rank == 3 else value

    x, (first_h, first_c), peepholes = by_time(x), (state and by_time(state) for state in rest[:2]), rest[2]
    (steps, batch, width), directions = x.shape, rules.directions
    hidden = concrete(r.shape[2]) if rules.hidden_size is None else rules.hidden_size
    gates, state = _CELLS[rules.cell][0] * hidden, (directions, batch, hidden)
    expected: dict[str, tuple[Value | None, tuple[Dim, ...]]] = {
        "W": (w, (directions, gates, width)),
        "R": (r, (directions, gates, hidden)),
        "B": (bias, (directions, 2 * gates)),
        "sequence_lens": (lengths, (batch,)),
        "initial_h": (first_h, state),
        "initial_c": (first_c, state),
        "P": (peepholes, (directions, 3 * hidden)),
    }
    for name, (value, shape) in expected.items():
        if value and value.shape != shape:
            raise InputError(f"its input {name} has the shape {hints(value.shape)}, where {hints(shape)} would fit")
    results = [(x.dtype, shape) for shape in ((steps, *state), state, state)]
    if steps == 0 or batch == 0:
        starts = None, first_h, first_c
        y, *last = (start or views.full(shape, 0, x.dtype) for start, (_, shape) in zip(starts, results, strict=True))
    else:
        xs = matmul(x, views.swap_last(views.reshape(w, (directions * gates, width))))
        r_bias = None
        if bias:
            w_bias, r_bias = (views.narrow(bias, 1, start, gates) for start in (0, gates))
            xs = apply(fn.ADD, xs, views.reshape(w_bias, (directions * gates,)))
        counters = views.full((COUNTER_WORDS * (1 + directions * batch),), 0, dtypes.INT64)
        optional = lengths and cast(lengths, dtypes.INT32), first_h and widen(first_h), first_c and widen(first_c)
        operands = counters, xs, r, r_bias, *optional, peepholes
        present, given = tuple(value is not None for value in operands), [value for value in operands if value]
        _, y, *last = call(_launch, given, [(counters.dtype, counters.shape), *results], rules, present, seeded=1)
    return [views.permute(y, [2, 0, 1, 3]) if rules.layout else y, *map(by_time, last)]


@operator("LSTM")
@attributes_of(_Rules)
def lstm(
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_h: Value | None = None,
    first_c: Value | None = None,
    peepholes: Value | None = None,
    **attributes: Any,
) -> list[Value]:
    return _run(_Rules("LSTM", **attributes), x, w, r, bias, lengths, first_h, first_c, peepholes)


@attributes_of(_Rules, "input_forget")
def _without_cell_state(
    cell: str,
    x: Value,
    w: Value,
    r: Value,
    bias: Value | None = None,
    lengths: Value | None = None,
    first_h: Value | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Value]:
    cell = "GRU_RESET_FIRST" if cell == "GRU" and not linear_before_reset else cell
    return _run(_Rules(cell, **attributes), x, w, r, bias, lengths, first_h, None, None)[:2]


for _name in "GRU", "RNN":
    operator(_name)(functools.partial(_without_cell_state, _name))
