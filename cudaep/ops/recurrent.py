"""LSTM, GRU and RNN: one product for all inputs, then one kernel for all time steps, however many they are."""

import functools
import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Annotated, Any, Literal

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import DType, c_name
from cudaep.errors import InputError, ModelError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import cast, matmul, require, require_alike
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.spelling import literal
from cudaep.ops.attributes import Limit, attributes_of
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, at_least, ceil_div, concrete, hints, minimum
from cudaep.plan.steps import FAULT, Address, Kernel, Launch, Scratch
from cudaep.plan.traits import Traits

THREADS = 256
UNITS = 16, 8  # that a block may have. It takes the first whose weights fit its registers
HELD_BYTES = 512  # of weights in a thread, and a quarter of that for one row
SUMS_BYTES = 40 << 10  # the kernel's static shared memory, at most
AHEAD_BYTES = 128  # of states that a thread asks for before it needs them. Those that it scales count twice

# C++ in terms of x, and the defaults of the parameters that it takes.
_ACTIVATIONS: dict[str, tuple[str, tuple[float, ...]]] = {
    "relu": ("larger(x, Sum(0))", ()),
    "tanh": ("tanh(x)", ()),
    "sigmoid": ("logistic(x)", ()),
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

    def cases(self) -> list[str]:
        """The activations, with the second direction's only if they differ. Alphas and betas are taken in turn."""
        usual = _CELLS[self.cell][1]
        names, count = self.activations or usual * self.directions, len(usual) * self.directions
        if len(names) < count:
            raise ModelError(f"its activations are {list(names)}, where {count} are needed")
        given, lines = (iter(self.activation_alpha), iter(self.activation_beta)), []
        for name in names[:count]:
            code, defaults = _ACTIVATIONS[name.lower()]
            numbers = [_number(next(source, default)) for source, default in zip(given, defaults, strict=False)]
            lines.append(code.format(*numbers))
        return lines[: len(usual)] if lines[: len(usual)] == lines[len(usual) :] else lines


def _number(value: float) -> str:
    return f"Sum({literal(np.array(value, np.float32))})"


def _scaled_parts(dtype: DType, site: Site) -> int:
    """How many scaled float16s stand for one factor. 0 if factors are multiplied as they are."""
    if dtype == dtypes.FLOAT32:
        return 1 if site.tf32 else 2
    return int(dtype == dtypes.BFLOAT16 and site.traits.arch < 80)


@dataclass(frozen=True)
class _Division:
    """The constants by which recurrent.cu divides its work."""

    units: int
    passes: int
    share: int
    resident: int  # blocks on a multiprocessor
    all_ahead: bool


def _division(gates: int, hidden: int, itemsize: int, parts: int, traits: Traits) -> _Division:
    def within(units: int, resident: int) -> _Division:
        held_bytes = HELD_BYTES // resident
        most = min(held_bytes // (gates * units // 8 * (2 * parts or itemsize)), held_bytes // 4 // itemsize) // 4 * 4
        passes = -(-hidden // (32 * most))
        share = -(-hidden // (128 * passes)) * 4
        ahead = 32 // units * share * itemsize * (2 if parts else 1) <= AHEAD_BYTES
        return _Division(units, passes, share, resident, passes == 1 and ahead)

    for units in UNITS if itemsize < 8 else (8,):
        held = within(units, 1)
        if held.passes == 1 and hidden <= max(units * traits.multiprocessors, 1024):
            return held
    # Weights are read at every step, so one block multiplies while another waits for them.
    return within(8, 2 if traits.share_of_shared(2) >= SUMS_BYTES else 1)


def _launch(site: Site, rules: _Rules, present: tuple[bool, ...]) -> list[Launch]:
    dtype, shape = site.call.results[0]
    (steps, directions, batch, _), hidden = shape, concrete(shape[3])
    wide, parts, given = dtypes.widened(dtype), _scaled_parts(dtype, site), iter(site.inputs)
    division = _division(_CELLS[rules.cell][0], hidden, dtype.itemsize, parts, site.traits)
    cases = rules.cases()
    source = sources.configured(
        "recurrent.cu", T=c_name(dtype), Sum=c_name(wide), Bits=f"u{8 * dtype.itemsize}", SCALED_PARTS=parts,
        CELL=rules.cell, HIDDEN=hidden, DIRECTIONS=rules.directions,
        REVERSE=rules.direction == "reverse", CLIPS=rules.clip != math.inf, CLIP=_number(rules.clip),
        LENGTHS=present[3], PEEPHOLES=present[6], COUPLED=bool(rules.input_forget),
        ACTIVATIONS=" ".join(f"case {index}: return {code};" for index, code in enumerate(cases)),
        SECOND_ACTIVATIONS=len(cases) - len(_CELLS[rules.cell][1]),
        **{name.upper(): number for name, number in vars(division).items()},
    )  # fmt: skip
    # The batch is cut into as many spans as fill the device with tasks.
    tasks, places = rules.directions * -(-hidden // division.units), division.resident * site.traits.multiprocessors
    span = 8 * ceil_div(batch, 8 * max(places // tasks, 1))
    blocks = minimum(tasks * ceil_div(batch, span), places)

    plane = directions * batch * hidden
    nbytes, states = steps * plane * dtype.itemsize, Address(Scratch(2 * plane * wide.itemsize))
    resets = Address(Scratch(nbytes)) if rules.cell == "GRU_RESET_FIRST" else None
    operands = *(next(given) if there else 0 for there in present), *site.results, resets or 0, states
    arguments = *operands, steps, batch, span, FAULT, site.faults.code(site.call.origins, steps + 1)
    setter = Kernel("set_bits", sources.configured("set_bits.cu"))
    marks = [
        Launch(setter, read * ceil_div(nbytes, 16 * THREADS), THREADS, (target, nbytes), label="marking steps pending")
        for target, read in ((site.results[0], at_least(steps, 2)), (resets, 1))
        if target
    ]
    kernel = Kernel("recur", source)
    whole = Launch(kernel, blocks, THREADS, arguments, overlaps=False, cooperative=True, label="all time steps")
    return [*marks, whole]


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
        operands = xs, r, bias, lengths and cast(lengths, dtypes.INT32), first_h, first_c, peepholes
        present, given = tuple(value is not None for value in operands), [value for value in operands if value]
        y, *last = call(_launch, given, results, rules, present)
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
