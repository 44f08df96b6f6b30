"""Pooling over regions of interest. Their sizes are data, and so is the length of each thread's loop."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from cudaep import dtypes
from cudaep.dtypes import c_name
from cudaep.errors import InputError, ModelError
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.compute import cast, require, require_alike
from cudaep.ir.values import Value
from cudaep.kernels import sources
from cudaep.ops.convolution import channels_first
from cudaep.ops.registry import operator
from cudaep.plan.layout import channels_last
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
    arguments = *site.inputs, *site.results, threads, *x.shape, int(np.float32(scale).view("i4")), FAULT, code
    return [
        Launch(Kernel("pool_regions", source), ceil_div(threads, THREADS), THREADS, arguments, label="pool regions")
    ]


def _pool(x: Value, boxes: Value, images: Value, rules: _Rules, scale: float) -> Value:
    require(x, dtypes.FLOATS)
    require_alike(x, boxes)
    if min(rules.rows, rules.columns) < 1 or rules.ratio > MOST_RATIO:
        raise ModelError(f"its output's sizes must be positive, and its sampling_ratio at most {MOST_RATIO}")
    if x.rank != 4 or images.rank != 1 or boxes.shape != (images.shape[0], 4):
        raise InputError(f"regions of shape {hints(boxes.shape)} do not fit images of shape {hints(x.shape)}")
    shape = boxes.shape[0], rules.rows, rules.columns, x.shape[1]
    if x.empty or boxes.empty:
        return channels_first(views.full(shape, 0, x.dtype))
    inputs = views.permute(x, channels_last(4)), boxes, cast(images, dtypes.INT64)
    return channels_first(call(_launch, inputs, [(x.dtype, shape)], rules, scale)[0])


@operator("RoiAlign")
def roi_align(
    x: Value,
    boxes: Value,
    images: Value,
    *,
    opset: int,
    coordinate_transformation_mode: str = "half_pixel",
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
) -> Value:
    if mode not in ("avg", "max") or coordinate_transformation_mode not in ("half_pixel", "output_half_pixel"):
        raise ModelError(f"mode={mode!r} with {coordinate_transformation_mode!r} coordinates is not accepted")
    half_pixel = opset >= 16 and coordinate_transformation_mode == "half_pixel"
    rules = _Rules(output_height, output_width, True, mode == "max", half_pixel, sampling_ratio)
    return _pool(x, boxes, images, rules, spatial_scale)


@operator("MaxRoiPool")
def max_roi_pool(x: Value, regions: Value, *, pooled_shape: Sequence[int], spatial_scale: float = 1.0) -> Value:
    if len(pooled_shape) != 2 or regions.rank != 2 or regions.shape[1] != 5:
        raise InputError(f"regions of shape {hints(regions.shape)} cannot be pooled to {list(pooled_shape)}")
    images = views.squeeze(views.narrow(regions, 1, 0, 1), [1])
    return _pool(x, views.narrow(regions, 1, 1, 4), images, _Rules(pooled_shape[0], pooled_shape[1]), spatial_scale)
