"""Operators that read an image at coordinates which are data."""

from typing import Annotated, Any, Literal

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.errors import InputError, UnsupportedError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import matmul, require, require_alike
from cudaep.ir.fold import dims
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.tiling import NARROW_INDICES
from cudaep.ops.attributes import Positive, Steps, attributes_of, one_of
from cudaep.ops.convolution import check_filters, with_bias
from cudaep.ops.interpolation import working_type
from cudaep.ops.registry import operator
from cudaep.ops.windows import windows
from cudaep.plan.sizes import bounds, ceil_div, hints, maximum, product
from cudaep.plan.steps import Kernel, Launch

THREADS = 128
CHANNELS_AT_ONCE = 8
MOST_TAPS = 256
_MODES = {"nearest": 0, "linear": 1, "bilinear": 1, "cubic": 2, "bicubic": 2}  # each one's radius


def _launch(site: Site, radius: int, padding: str, units: str) -> list[Launch]:
    x, grid, *factors = site.call.inputs
    images, channels, *sizes = x.shape
    points, at_once = product(grid.shape[1:-1]), min(bounds(channels)[1], CHANNELS_AT_ONCE)
    wide = any(size >= NARROW_INDICES for size in (x.size, grid.size, images * channels * points))
    real = dtypes.FLOAT64 if dtypes.FLOAT64 in (working_type(x.dtype), grid.dtype) else dtypes.FLOAT32
    names = [f"size{axis}" for axis in range(len(sizes))]
    source = sources.configured(
        "interpolate.cu", T=c_name(x.dtype), Coordinate=c_name(grid.dtype), Real=c_name(real),
        Index="u64" if wide else "u32", SPATIAL=len(sizes), RADIUS=radius, PADDING=padding.upper(), UNITS=units,
        THREADS=THREADS, AT_ONCE=at_once, SIZE_PARAMETERS="".join(f", i64 {name}" for name in names),
        SIZES=", ".join(f"Index({name})" for name in names),
    )  # fmt: skip
    threads = images * ceil_div(channels, at_once) * points
    arguments = *site.inputs[:2], site.inputs[2] if factors else 0, *site.results, threads, channels, points, *sizes
    return [Launch(Kernel("interpolate", source), ceil_div(threads, THREADS), THREADS, arguments, label="sample")]


def _sample(x: Value, grid: Value, factors: Value | None, radius: int, padding: str, units: str) -> Value:
    """See interpolate.cu. `factors` has one number for each point."""
    shape = (*x.shape[:2], *grid.shape[1:-1])
    if x.empty or grid.empty:
        return views.full(shape, 0, x.dtype)
    return call(_launch, [x, grid, *([factors] if factors else [])], [(x.dtype, shape)], radius, padding, units)[0]


@operator("GridSample")
def grid_sample(
    x: Value,
    grid: Value,
    *,
    mode: Annotated[str, one_of(_MODES)] = "linear",
    padding_mode: Literal["zeros", "border", "reflection"] = "zeros",
    align_corners: int = 0,
) -> Value:
    require(x, dtypes.SUPPORTED)
    require(grid, dtypes.FLOATS)
    if x.rank < 3 or grid.rank != x.rank or grid.shape[-1] != x.rank - 2 or grid.shape[0] != x.shape[0]:
        raise InputError(f"a grid of shape {hints(grid.shape)} does not fit the shape {hints(x.shape)}")
    if (2 * _MODES[mode]) ** (x.rank - 2) > MOST_TAPS:
        raise UnsupportedError(f"mode={mode!r} over {x.rank - 2} axes reads more than {MOST_TAPS} elements a point")
    return _sample(x, grid, None, _MODES[mode], padding_mode, "CORNERS" if align_corners else "EDGES")


@operator("AffineGrid")
def affine_grid(theta: Value, size: Value, *, align_corners: int = 0) -> Value:
    require(theta, dtypes.FLOATS)
    sizes = dims(size, "size")
    spatial = len(sizes) - 2
    if spatial not in (2, 3) or theta.shape != (sizes[0], spatial, spatial + 1) or any(n < 0 for n in sizes):
        raise InputError(f"transforms of shape {hints(theta.shape)} do not fit the size {hints(sizes)}")

    def column(index: int) -> Formula:
        return Formula.wide(views.unsqueeze(views.pick(theta, 2, index), range(1, 1 + spatial)))

    total = column(spatial)
    for axis, length in enumerate(sizes[2:], 1):
        at = Formula.count(length, axis, spatial + 2).to(total.value.dtype) * 2
        total += column(spatial - axis) * ((at / maximum(length - 1, 1) if align_corners else (at + 1) / length) - 1)
    return total.to(theta.dtype).value


@operator("DeformConv")
@attributes_of(windows, "auto_pad", "ceil_mode")
def deform_conv(
    x: Value,
    w: Value,
    offset: Value,
    bias: Value | None = None,
    mask: Value | None = None,
    *,
    kernel_shape: Steps = None,
    group: Positive = 1,
    offset_group: Positive = 1,
    **window: Any,
) -> Value:
    """The windows are sampled as [batch, offset groups, their channels, *kernel, *counts], then multiplied."""
    check_filters(x, w, bias, kernel_shape, group)
    require_alike(x, offset, mask or x)
    geometry, spatial = windows(x, w.shape[2:], **window), x.rank - 2
    batch, points = x.shape[0], product(geometry.kernel)
    if (
        x.shape[1] % offset_group != 0
        or offset.shape != (batch, offset_group * points * spatial, *geometry.counts)
        or (mask and mask.shape != (batch, offset_group * points, *geometry.counts))
    ):
        raise InputError(f"its offsets or mask do not fit {hints(geometry.counts)} windows in {offset_group} groups")
    rank, images, shape = 2 + 2 * spatial, batch * offset_group, (*geometry.kernel, *geometry.counts)
    offsets = views.reshape(offset, (images, *geometry.kernel, spatial, *geometry.counts))
    grid = Formula.wide(views.permute(offsets, [*range(1 + spatial), *range(2 + spatial, rank), 1 + spatial]))
    for i in range(spatial):
        corner = Formula.count(geometry.counts[i], 1 + spatial + i, rank) * geometry.strides[i] - geometry.before[i]
        regular = corner + Formula.count(geometry.kernel[i], 1 + i, rank) * geometry.dilations[i]
        grid += regular.where(Formula.count(spatial, rank - 1, rank).equals(i), 0).to(grid.value.dtype)
    planes = views.reshape(x, (images, x.shape[1] // offset_group, *x.shape[2:]))
    last_first = views.flip(grid.value, rank - 1)
    columns = _sample(planes, last_first, mask and views.reshape(mask, (images, *shape)), 1, "zeros", "PIXELS")
    depth = w.shape[1] * points
    filters = views.reshape(w, (group, w.shape[0] // group, depth))
    result = matmul(filters, views.reshape(columns, (batch, group, depth, product(geometry.counts))))
    return with_bias(views.reshape(result, (batch, w.shape[0], *geometry.counts)), bias)
