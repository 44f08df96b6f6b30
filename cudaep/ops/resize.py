"""Resize and Upsample. Coordinates are ratios of integers, so that no rounding picks the wrong neighbour."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Annotated, Literal, TypeAlias

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import DType
from cudaep.errors import InputError
from cudaep.ir import views
from cudaep.ir.compute import require
from cudaep.ir.fold import contents, dims, known
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.ops.attributes import one_of
from cudaep.ops.elementwise import UNARY
from cudaep.ops.interpolation import Tap, as_index, cubic, interpolate, linear, working_type
from cudaep.ops.registry import operator
from cudaep.ops.resize_planes import resize_planes, suits_planes
from cudaep.plan.sizes import Dim, ceil_div, hint, hints, maximum, same

MOST_POINTS = 8  # that one kernel reads for a result; beyond, axes are resized one after the other
_TRANSFORMS = (
    *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric"),
    *("tf_half_pixel_for_nn", "tf_crop_and_resize"),
)
_ROUNDS_UP: dict[str, Callable[[Formula], Formula]] = {
    "round_prefer_floor": lambda fraction: fraction > 0.5,
    "round_prefer_ceil": lambda fraction: fraction >= 0.5,
    "floor": lambda fraction: fraction > 1,
    "ceil": lambda fraction: fraction > 0,
}
_Sources: TypeAlias = dict[int, tuple[Formula, Formula]]  # by axis, as `_source` gives them


@dataclass(frozen=True, eq=False)
class _Axis:
    """Its scale is `up / down`."""

    old: Dim
    new: Dim
    up: Dim
    down: Dim


def _scaled(old: Dim, scale: float) -> _Axis:
    """The length is the floor of a product in float32, as ONNX Runtime has it: 10 at 0.7 gives 7."""
    if not 2**-24 <= scale <= 2**24:
        raise InputError(f"a scale is {scale}, where 2**-24 to 2**24 are accepted")
    exact = Fraction(scale)
    candidates = (exact.limit_denominator(1 << bits) for bits in range(0, 50, 2))
    meant = next(ratio for ratio in candidates if np.float32(float(ratio)) == scale)
    up, down = exact.as_integer_ratio()
    slack = 0
    if down > 256:  # half a unit in the product's last place
        bits = (hint(old) * up).bit_length()
        if bits > 24 and 1 << (bits - 1) <= old * up < 1 << bits:
            slack = 1 << (bits - 25)
        elif not old * up < 1 << 24:
            raise InputError(f"a scale of {scale} does not fit a length of {hint(old)}")
    return _Axis(old, (old * up + slack) // down, *meant.as_integer_ratio())


def _sized(olds: Sequence[Dim], news: Sequence[Dim], policy: str) -> list[_Axis]:
    if any(new < 0 for new in news):
        raise InputError(f"the sizes {hints(news)} are negative")
    axes = [_Axis(old, new, new, old) for old, new in zip(olds, news, strict=True)]
    if policy == "stretch" or any(same(old, 0) for old in olds):
        return axes
    best = axes[0]
    for axis in axes[1:]:
        if (axis.up * best.down < best.up * axis.down) == (policy == "not_larger"):
            best = axis
    return [_Axis(old, (2 * old * best.up + best.down) // (2 * best.down), best.up, best.down) for old in olds]


def _source(axis: _Axis, transform: str, at: Formula, dtype: DType) -> tuple[Formula, Formula]:
    """The whole and the fractional part of the input's coordinate for the output's `at`."""
    old, new, up, down = axis.old, axis.new, axis.up, axis.down
    slope, offset, unit = 2 * down, down - up, 2 * up
    if transform == "asymmetric":
        slope, offset, unit = down, 0, up
    elif transform == "align_corners":
        slope, offset, unit = old - 1, 0, maximum(new - 1, 1)
    elif transform == "half_pixel_symmetric":
        offset += old * up - new * down
    elif transform == "tf_half_pixel_for_nn":
        offset = down
    elif transform == "pytorch_half_pixel" and new == 1:
        offset = 0
    scaled = at * slope + offset
    whole = scaled // unit
    return whole, (scaled - whole * unit).to(dtype) / unit


def _cropped(axis: _Axis, start: Formula, end: Formula, at: Formula) -> Formula:
    along = at.to(start.value.dtype) * (end - start) * (axis.old - 1)
    return (along / (axis.new - 1) if axis.new > 1 else (end - start) * (axis.old - 1) / 2) + start * (axis.old - 1)


def _paired(index: Formula, weight: Formula | float) -> Value:
    rank = index.value.rank
    return index.where(Formula.count(2, rank - 1, rank) < 1, weight).value


def _apart(x: Value, count: int) -> list[Formula]:
    """Along the last axis."""
    return [Formula(views.pick(x, x.rank - 1, i)) for i in range(count)]


@dataclass(frozen=True)
class _Filter:
    weight: Callable[[Formula], Formula]
    radius: int
    antialias: bool
    exclude_outside: bool

    def widens(self, axis: _Axis) -> bool:
        return self.antialias and axis.up < axis.down

    def table(self, axis: _Axis, whole: Formula, fraction: Formula, reach: Dim) -> Value:
        """[..., taps, (index, weight)]. As one tensor, it takes one kernel."""
        last, exact = whole.value.rank - 2, fraction.value.dtype if axis.old <= 2**24 else dtypes.FLOAT64
        step = Formula.count(2 * reach, last, last + 2) + (1 - reach)
        distance, index = step.to(fraction.value.dtype) - fraction, whole + step
        weight = self.weight(distance * axis.up / axis.down if self.widens(axis) else distance)
        weight = weight.where(index.within(axis.old), 0) if self.exclude_outside else weight
        return _paired(index.clip(0, axis.old - 1).to(exact), weight.to(exact))

    def taps(self, axis: _Axis, whole: Formula, fraction: Formula) -> list[Tap]:
        table = self.table(axis, whole, fraction, self.radius)
        indices, weights = (_apart(part.value, 2 * self.radius) for part in _apart(table, 2))
        if self.exclude_outside:
            total = sum(weights[1:], weights[0])
            weights = [weight / total for weight in weights]
        pairs = zip(indices, weights, strict=True)
        return [Tap(as_index(index, axis.old), weight.to(fraction.value.dtype)) for index, weight in pairs]

    def shrink(self, x: Value, index: int, axis: _Axis, whole: Formula, fraction: Formula) -> Value:
        """One axis, as a reduction over a last axis of taps, since their number follows the scale."""
        dtype, last = fraction.value.dtype, x.rank
        at, weight = _apart(self.table(axis, whole, fraction, ceil_div(self.radius * axis.down, axis.up)), 2)
        fixed = {i: Formula.count(size, i, last + 1) for i, size in enumerate(x.shape)}
        total = interpolate(x, fixed, {index: [Tap(as_index(at, axis.old), weight.to(dtype))]}, dtype)
        return views.squeeze((total.sum([last]) / weight.to(dtype).sum([last])).value, [last])


def _gather(x: Value, taps: dict[int, list[Tap]], dtype: DType) -> Value:
    fixed = {axis: Formula.count(size, axis, x.rank) for axis, size in enumerate(x.shape)}
    return interpolate(x, fixed, taps, dtype).value if taps else x


def _filtered(x: Value, axes: dict[int, _Axis], sources: _Sources, how: _Filter) -> Value:
    require(x, dtypes.NUMBERS)
    dtype, result = working_type(x.dtype), x
    taps: dict[int, list[Tap]] = {}
    for index, axis in axes.items():
        if how.widens(axis):
            result = how.shrink(result, index, axis, *sources[index])
            continue
        if (2 * how.radius) ** (len(taps) + 1) > MOST_POINTS:
            result, taps = _gather(result, taps, dtype), {}
        taps[index] = how.taps(axis, *sources[index])
    total = Formula(_gather(result, taps, dtype))
    if x.dtype in dtypes.INTEGERS:
        total = total.to(dtype).apply(UNARY["Round"]).clip(np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    return total.to(x.dtype).value


def _nearest(x: Value, axes: dict[int, _Axis], sources: _Sources, rule: str | None, planar: bool) -> Value:
    """Without a `rule`, as before opset 11, an axis rounds up if it shrinks and down otherwise."""
    places = {}
    for index, (whole, fraction) in sources.items():
        axis = axes[index]
        rounding = rule or ("ceil" if axis.up < axis.down else "floor")
        nearest = whole if rounding == "floor" else whole + _ROUNDS_UP[rounding](fraction).to(dtypes.INT64)
        places[index] = nearest.clip(0, axis.old - 1)
    if planar:
        return resize_planes(x, *(_paired(places[index].to(working_type(x.dtype)), 1) for index in sorted(places)))
    taps = {index: [Tap(Formula(views.squeeze(at.value, [x.rank, x.rank + 1])))] for index, at in places.items()}
    return _gather(x, taps, x.dtype)


def _coordinates(x: Value, axes: dict[int, _Axis], transform: str, roi: Value | None) -> tuple[_Sources, list[Formula]]:
    """Where the output's points lie along each axis that changes, and whether a `roi` leaves them within the input."""
    dtype = working_type(x.dtype)
    sources: _Sources = {}
    inside = []
    for place, (index, axis) in enumerate(axes.items()):
        at = Formula.count(axis.new, index, x.rank + 2)  # the last two are for a table of taps
        if roi:
            start, end = (Formula(views.narrow(roi, 0, place + i * len(axes), 1)).to(dtype) for i in range(2))
            source = _cropped(axis, start, end, at)
            source = Formula(views.broadcast(source.value, at.value.shape))
            within = (source >= 0) & (source <= axis.old - 1)
            inside.append(Formula(views.squeeze(within.value, range(x.rank, at.value.rank))))
            sources[index] = source.floor().to(dtypes.INT64), source - source.floor()
        elif same(axis.up, axis.down) or (index < 2 < x.rank and axis.up == axis.down):
            continue  # exporters often give the batch as a number, so that is worth a guard
        else:
            sources[index] = _source(axis, "align_corners" if "crop" in transform else transform, at, dtype)
    return sources, inside


def _given(x: Value | None) -> Value | None:
    return None if x is None or x.empty else x


@operator("Resize")
def resize(
    x: Value,
    roi: Value | None = None,
    scales: Value | None = None,
    sizes: Value | None = None,
    *,
    opset: int,
    mode: Literal["nearest", "linear", "cubic"] = "nearest",
    coordinate_transformation_mode: Annotated[str, one_of(_TRANSFORMS)] = "half_pixel",
    nearest_mode: Annotated[str, one_of(_ROUNDS_UP)] = "round_prefer_floor",
    cubic_coeff_a: float = -0.75,
    exclude_outside: int = 0,
    extrapolation_value: float = 0.0,
    antialias: int = 0,
    axes: Sequence[int] | None = None,
    keep_aspect_ratio_policy: Literal["stretch", "not_larger", "not_smaller"] = "stretch",
) -> Value:
    transform = coordinate_transformation_mode
    if opset < 11:
        roi, scales, transform = None, roi, "asymmetric"
    chosen = list(range(x.rank)) if axes is None else views.normalize_axes(axes, x.rank)
    roi, scales, sizes = map(_given, (roi if transform == "tf_crop_and_resize" else None, scales, sizes))
    target = scales or sizes
    if target is None or (scales and sizes):
        # An empty one counts as absent, so other shapes may fit.
        raise InputError("exactly one of its scales and sizes must be given")
    if target.shape != (len(chosen),) or (roi and roi.shape != (2 * len(chosen),)):
        raise InputError(f"its scales, sizes or roi do not fit {len(chosen)} axes of the shape {hints(x.shape)}")
    olds = [x.shape[axis] for axis in chosen]
    if scales:
        found = list(map(_scaled, olds, contents(scales, "scales").astype(np.float32).tolist()))
    else:
        found = _sized(olds, dims(target, "sizes"), keep_aspect_ratio_policy)
    resized = dict(zip(chosen, found, strict=True))
    shape = [resized[axis].new if axis in resized else size for axis, size in enumerate(x.shape)]
    if any(size == 0 for size in shape):
        return views.full(shape, 0, x.dtype)
    if x.empty:
        raise InputError(f"the empty shape {hints(x.shape)} cannot be resized to {hints(shape)}")

    sources, inside = _coordinates(x, resized, transform, roi)
    changed = {index: resized[index] for index in sources}
    planar = sorted(changed) == [x.rank - 2, x.rank - 1] and suits_planes(x, *shape[-2:])
    if mode == "nearest":
        result = _nearest(x, changed, sources, nearest_mode if opset >= 11 else None, planar)
    else:
        weight = linear if mode == "linear" else functools.partial(cubic, a=cubic_coeff_a)
        how = _Filter(weight, 1 if mode == "linear" else 2, bool(antialias), bool(exclude_outside))
        if planar and not (exclude_outside or any(map(how.widens, changed.values()))):
            result = resize_planes(x, *(how.table(changed[i], *sources[i], how.radius) for i in sorted(changed)))
        else:
            result = _filtered(x, changed, sources, how) if changed else x
    for condition in inside:
        result = Formula(result).where(condition, known(np.float64(extrapolation_value), x.dtype)).value
    return result


@operator("Upsample")
def upsample(
    x: Value,
    factors: Value | None = None,
    *,
    mode: Literal["nearest", "linear", "bilinear"] = "nearest",
    scales: Sequence[float] | None = None,
) -> Value:
    """Opset 7 has its scales as an attribute."""
    factors = factors if scales is None else known(np.array(scales), dtypes.FLOAT32)
    return resize(x, factors, opset=10, mode="linear" if mode == "bilinear" else mode)
