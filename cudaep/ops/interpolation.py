"""Reading a tensor between its elements, through lists of taps."""

import functools
import itertools
import operator
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.ir import views
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.plan.sizes import Dim


@dataclass(frozen=True)
class Tap:
    """One neighbour along one axis."""

    index: Formula  # always in range
    weight: Formula | None = None
    present: Formula | None = None  # where this is false, the neighbour is 0, whatever stands at `index`


def working_type(dtype: DType) -> DType:
    """The narrowest of float32 and float64 that holds every value."""
    return dtypes.FLOAT32 if dtype == dtypes.FLOAT32 or dtype.itemsize < 4 else dtypes.FLOAT64


def as_index(place: Formula, size: Dim) -> Formula:
    return place.to(dtypes.INT32 if size < 2**31 else dtypes.INT64)


def linear(distance: Formula) -> Formula:
    return (1 - abs(distance)).clip(0, 1)


def cubic(distance: Formula, a: float = -0.75) -> Formula:
    """Keys' kernel."""
    d = abs(distance)
    near, far = (d * (a + 2) - (a + 3)) * d * d + 1, (((d - 5) * d + 8) * d - 4) * a
    return near.where(d <= 1, far.where(d < 2, 0))


def interpolate(x: Value, fixed: Mapping[int, Formula], taps: Mapping[int, Sequence[Tap]], dtype: DType) -> Formula:
    """The weighted sum over every choice of one tap for each axis in `taps`. `fixed` has the other axes' indices."""
    terms = []
    for choice in itertools.product(*taps.values()):
        indices = {**fixed, **{axis: tap.index for axis, tap in zip(taps, choice, strict=True)}}
        term = Formula(views.take(x, [indices[axis].value for axis in range(x.rank)])).to(dtype)
        if conditions := [tap.present for tap in choice if tap.present]:
            term = term.where(functools.reduce(operator.and_, conditions), 0)
        terms.append(functools.reduce(operator.mul, [tap.weight for tap in choice if tap.weight], term))
    return functools.reduce(operator.add, terms)
