"""Pooling over regions of interest. Their sizes are data, and so is the length of each thread's loop."""

from typing import Annotated, Literal, NamedTuple

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.errors import InputError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import cast, require, require_alike
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.kernels.spelling import float_bits
from cudaep.ops.attributes import Extents, Positive, between
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.registry import operator
from cudaep.plan.sizes import ceil_div, hints, multiple_of, product
from cudaep.plan.steps import FAULT, Kernel, Launch

THREADS = 128
MOST_RATIO = 1024


class _Rules(NamedTuple):
    """The constants of regions.cu."""

    rows: int
    columns: int
    aligned: bool = False
    greatest: bool = True
    half_pixel: bool = False
    ratio: int = 0


def _launch(site: Site, rules: _Rules, scale: float) -> list[Launch]:
    x = site.call.inputs[0]
    vector = next(n for n in (8, 4, 2, 1) if n * x.dtype.itemsize <= 16 and multiple_of(x.shape[3], n))
    constants = {name.upper(): int(value) for name, value in rules._asdict().items()}
    types = {"T": c_name(x.dtype), "Sum": c_name(dtypes.widened(x.dtype))}
    source = sources.configured("regions.cu", **types, **constants, THREADS=THREADS, VECTOR=vector)
    threads, code = product(site.call.results[0][1]) // vector, site.faults.code(site.call.origins, x.shape[0])
    arguments = *site.inputs, *site.results, threads, *x.shape, float_bits(scale), FAULT, code
    blocks = ceil_div(threads, THREADS)
    return [Launch(Kernel("pool_regions", source), blocks, THREADS, arguments, label="pool regions")]


def _pool(x: Value, boxes: Value, images: Value, rules: _Rules, scale: float) -> Value:
    require(x, dtypes.FLOATS)
    require_alike(x, boxes)
    if x.rank != 4 or images.rank != 1 or boxes.shape != (images.shape[0], 4):
        raise InputError(f"regions of shape {hints(boxes.shape)} do not fit images of shape {hints(x.shape)}")
    shape = boxes.shape[0], rules.rows, rules.columns, x.shape[1]
    if x.empty or boxes.empty:
        return from_channels_last(views.full(shape, 0, x.dtype))
    inputs = to_channels_last(x), boxes, cast(images, dtypes.INT64)
    return from_channels_last(call(_launch, inputs, [(x.dtype, shape)], rules, scale)[0])


@operator("RoiAlign")
def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    opset: int,
    coordinate_transformation_mode: Literal["half_pixel", "output_half_pixel"] = "half_pixel",
    mode: Literal["avg", "max"] = "avg",
    output_height: Positive = 1,
    output_width: Positive = 1,
    sampling_ratio: Annotated[int, between(0, MOST_RATIO)] = 0,
    spatial_scale: float = 1.0,
) -> Value:
    half_pixel = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    rules = _Rules(output_height, output_width, True, mode == "max", half_pixel, sampling_ratio)
    return _pool(x, boxes, images, rules, spatial_scale)


@operator("MaxRoiPool")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Extents, spatial_scale: float = 1.0) -> Value:
    if len(pooled_shape) != 2 or regions.rank != 2 or regions.shape[1] != 5:
        raise InputError(f"regions of shape {hints(regions.shape)} cannot be pooled to {list(pooled_shape)}")
    images = views.pick(regions, 1, 0)
    return _pool(x, views.narrow(regions, 1, 1, 4), images, _Rules(pooled_shape[0], pooled_shape[1]), spatial_scale)
