"""Running totals."""

import functools

import numpy as np

from cudaep import dtypes
from cudaep.errors import InputError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import require
from cudaep.ir.fold import ints, known, peek
from cudaep.ir.functions import Function
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.spelling import literal
from cudaep.ops.registry import operator
from cudaep.plan.sizes import at_least, ceil_div, maximum, minimum, product, round_up, same
from cudaep.plan.steps import Address, Kernel, Launch, Scratch

THREADS = 256
BUSY_THREADS = 1 << 17  # lines are cut into pieces until about this many threads have work
LEAST_STEPS = 4  # in a piece: fewer take less time than the launch that cutting adds

LOG_ADD_EXP = Function("log_add_exp", "log_add_exp({0}, {1})", np.logaddexp)


def _steps(site: Site, function: Function, axis: int, exclusive: bool) -> list[Launch]:
    (x,) = site.call.inputs
    outer, length, inner = product(x.shape[:axis]), x.shape[axis], product(x.shape[axis + 1 :])
    wide, items = dtypes.widened(x.dtype), min(8, 32 // x.dtype.itemsize)
    if not same(inner, 1):
        team = 1
    elif isinstance(length, int) and length <= 64 * items:
        team = min(32, 1 << ((length - 1) // items).bit_length())
    else:
        team = 32 if length <= 1024 else THREADS
    step = team * items
    wanted = minimum(ceil_div(BUSY_THREADS // team, outer * inner), max(256, 4 * team))
    piece = maximum(round_up(ceil_div(length, wanted), step), max(LEAST_STEPS * step, 128))
    pieces = ceil_div(length, piece)
    teams = outer * pieces * inner
    source = sources.configured(
        "scan.cu",
        ELEMENT=dtypes.c_name(x.dtype),
        WIDE=dtypes.c_name(wide),
        COMBINE=function.code.format("a", "b"),
        NEUTRAL=literal(_neutral(function, wide)),
        EXCLUSIVE=exclusive,
        TEAM=team,
        THREADS=THREADS,
        ITEMS=items,
    )
    cut, blocks = at_least(pieces, 2), ceil_div(teams * team, THREADS)
    totals = Address(Scratch(teams * wide.itemsize * cut))
    operands = *site.inputs, *site.results, totals, teams, length, inner, piece, pieces
    kernel = Kernel("scan", source)
    first = Launch(kernel, blocks * cut, THREADS, (*operands, 0), label="totals of a scan's pieces")
    return [*([] if same(cut, 0) else [first]), Launch(kernel, blocks, THREADS, (*operands, 1), label="scan")]


def _neutral(function: Function, dtype: dtypes.DType) -> dtypes.Array:
    return fn.identity_of(fn.MAXIMUM if function is LOG_ADD_EXP else function, dtype)


def scan(function: Function, x: Value, axis: int, exclusive: bool = False) -> Value:
    """Each element combined with all before it on `axis`; or, if `exclusive`, those alone."""
    require(x, function.accepts)
    if x.empty:
        return x
    if (array := peek(x)) is not None and array.dtype != object and isinstance(function.numpy, np.ufunc):
        wide = dtypes.widened(x.dtype)
        padded = np.insert(array.astype(wide), 0, _neutral(function, wide), axis)
        with np.errstate(all="ignore"):
            totals = known(function.numpy.accumulate(padded, axis, wide), x.dtype)
        return views.narrow(totals, axis, 0 if exclusive else 1, x.shape[axis])
    return call(_steps, [x], [(x.dtype, x.shape)], function, axis, exclusive)[0]


def _cumulative(function: Function, x: Value, along: Value, *, exclusive: int = 0, reverse: int = 0) -> Value:
    axes = ints(along, "axis")
    if len(axes) != 1:
        raise InputError(f"it gets {len(axes)} axes, where it takes one")
    axis = views.normalize_axis(axes[0], x.rank)
    totals = scan(function, views.flip(x, axis) if reverse else x, axis, bool(exclusive))
    return views.flip(totals, axis) if reverse else totals


operator("CumSum")(functools.partial(_cumulative, fn.ADD))
operator("CumProd")(functools.partial(_cumulative, fn.MULTIPLY))


@operator("LogCumSumExp")
def log_cumulative_sum(x: Value, *, axis: int = 0) -> Value:
    return scan(LOG_ADD_EXP, x, views.normalize_axis(axis, x.rank))
