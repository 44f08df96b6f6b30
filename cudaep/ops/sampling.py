"""Operators that read an image at coordinates which are data."""

from collections.abc import Sequence

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import require, require_alike
from cudaep.ir.fold import dims
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.ops.convolution import check_filters, conv
from cudaep.ops.elementwise import UNARY
from cudaep.ops.interpolation import Tap, as_index, cubic, interpolate, linear, working_type
from cudaep.ops.registry import operator
from cudaep.ops.windows import windows
from cudaep.plan.sizes import Dim, hints, maximum, product

_MODES = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}  # each one's radius


def _reflected(at: Formula, size: Dim, align_corners: bool) -> Formula:
    period = maximum(2 * (size - 1), 1) if align_corners else 2 * size
    edge = 0 if align_corners else 0.5
    turned = abs(at + edge)
    turned -= (turned / period).floor() * period
    return turned.apply(fn.MINIMUM, (0 - turned) + period) - edge


def _taps(at: Formula, size: Dim, radius: int, padding: str = "zeros", align_corners: bool = False) -> list[Tap]:
    """As PyTorch does, a cubic filter brings each of its taps back within the image, and the others their centre."""

    def brought_back(place: Formula) -> Formula:
        if padding == "zeros":
            return place
        return (_reflected(place, size, align_corners) if padding == "reflection" else place).clip(0, size - 1)

    def tap(place: Formula, weight: Formula | None) -> Tap:
        index = as_index(place, size).clip(0, size - 1)
        return Tap(index, weight, place.within(size) if padding == "zeros" else None)

    at = at.clip(-4, size + 4) if padding == "zeros" else at if radius == 2 else brought_back(at)
    if radius == 0:
        return [tap(at.apply(UNARY["Round"]), None)]
    whole = at.floor()
    fraction = at - whole
    if radius == 1:
        return [tap(whole + step, linear(fraction - step)) for step in range(2)]
    return [tap(brought_back(whole + step), cubic(fraction - step)) for step in range(-1, 3)]


@operator("GridSample")
def grid_sample(
    x: Value, grid: Value, *, mode: str = "linear", padding_mode: str = "zeros", align_corners: int = 0
) -> Value:
    require(grid, dtypes.FLOATS)
    if mode not in _MODES or padding_mode not in ("zeros", "border", "reflection"):
        raise ModelError(f"mode={mode!r} with padding_mode={padding_mode!r} is not accepted")
    if x.rank < 3 or grid.rank != x.rank or grid.shape[-1] != x.rank - 2 or grid.shape[0] != x.shape[0]:
        raise InputError(f"a grid of shape {hints(grid.shape)} does not fit the shape {hints(x.shape)}")
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if x.empty or grid.empty:
        return views.full(shape, 0, x.dtype)
    dtype = x.dtype if mode == "nearest" else working_type(x.dtype)
    exact = dtypes.FLOAT64 if dtypes.FLOAT64 in (dtype, grid.dtype) else dtypes.FLOAT32
    planes = views.permute(grid, [0, x.rank - 1, *range(1, x.rank - 1)])
    taps = {}
    for axis, size in enumerate(x.shape[2:], 2):
        at = Formula(views.narrow(planes, 1, x.rank - 1 - axis, 1)).to(exact) + 1
        at = at / 2 * (size - 1) if align_corners else (at * size - 1) / 2
        found = _taps(at, size, _MODES[mode], padding_mode, bool(align_corners))
        taps[axis] = [Tap(tap.index, tap.weight and tap.weight.to(dtype), tap.present) for tap in found]
    fixed = {axis: Formula.count(shape[axis], axis, x.rank) for axis in (0, 1)}
    return interpolate(x, fixed, taps, dtype).to(x.dtype).value


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    require(theta, dtypes.FLOATS)
    sizes = dims(size, "size")
    spatial = len(sizes) - 2
    if spatial not in (2, 3) or theta.shape != (sizes[0], spatial, spatial + 1) or any(n < 0 for n in sizes):
        raise InputError(f"transforms of shape {hints(theta.shape)} do not fit the size {hints(sizes)}")

    def column(index: int) -> Formula:
        return Formula.wide(
            views.unsqueeze(views.squeeze(views.narrow(theta, 2, index, 1), [2]), range(1, 1 + spatial))
        )

    total = column(spatial)
    for axis, length in enumerate(sizes[2:], 1):
        at = Formula.count(length, axis, spatial + 2).to(total.value.dtype) * 2
        total += column(spatial - axis) * ((at / maximum(length - 1, 1) if align_corners else (at + 1) / length) - 1)
    return total.to(theta.dtype).value


@operator("DeformConv")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    kernel_shape: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
    dilations: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    group: int = 1,
    offset_group: int = 1,
) -> Value:
    """The windows are sampled as [batch, offset groups, their channels, *kernel, *counts], then multiplied."""
    check_filters(x, w, bias, kernel_shape, group)
    require_alike(x, offset, mask or x)
    geometry, spatial = windows(x, w.shape[2:], strides, dilations, pads, "NOTSET"), x.rank - 2
    batch, points = x.shape[0], product(geometry.kernel)
    if (
        offset_group < 1
        or x.shape[1] % offset_group != 0
        or offset.shape != (batch, offset_group * points * spatial, *geometry.counts)
        or (mask and mask.shape != (batch, offset_group * points, *geometry.counts))
    ):
        raise InputError(f"its offsets or mask do not fit {hints(geometry.counts)} windows in {offset_group} groups")
    rank, channels = 3 + 2 * spatial, x.shape[1] // offset_group
    offsets = views.reshape(offset, (batch, offset_group, 1, *geometry.kernel, spatial, *geometry.counts))
    taps = {}
    for i, size in enumerate(x.shape[2:]):
        moved = Formula.wide(views.squeeze(views.narrow(offsets, 3 + spatial, i, 1), [3 + spatial]))
        corner = Formula.count(geometry.counts[i], 3 + spatial + i, rank) * geometry.strides[i] - geometry.before[i]
        regular = corner + Formula.count(geometry.kernel[i], 3 + i, rank) * geometry.dilations[i]
        taps[2 + i] = _taps(moved + regular.to(moved.value.dtype), size, 1)
    channel = Formula.count(offset_group, 1, rank) * channels + Formula.count(channels, 2, rank)
    sampled = interpolate(x, {0: Formula.count(batch, 0, rank), 1: channel}, taps, dtypes.widened(x.dtype))
    if mask:
        sampled *= Formula.wide(views.reshape(mask, (batch, offset_group, 1, *geometry.kernel, *geometry.counts)))
    columns = views.reshape(sampled.to(x.dtype).value, (batch, x.shape[1] * points, *geometry.counts))
    return conv(columns, views.reshape(w, (w.shape[0], w.shape[1] * points, *[1] * spatial)), bias, group=group)
