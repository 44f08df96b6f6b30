"""Resizing, sampling, pooling and norms of images, beyond ONNX's own cases."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import cudaep
from tests.models import compute, draw, explained
from tests.ops.peer import agree

IMAGES = [{"x": draw(*shape)} for shape in [(2, 3, 10, 20), (1, 3, 7, 13), (1, 3, 30, 11)]]
VARYING = {"x": ["N", 3, "H", "W"]}


@pytest.mark.parametrize(
    ("attributes", "scales"),
    [
        ('mode="nearest", nearest_mode="floor", coordinate_transformation_mode="asymmetric"', [2, 3]),
        ('mode="linear", coordinate_transformation_mode="align_corners"', [2, 1.5]),
        ('mode="cubic"', [0.5, 2]),
        ('mode="linear", antialias=1, exclude_outside=1', [0.25, 0.5]),
    ],
)
def test_one_plan_resizes_images_of_any_size(attributes, scales):
    metrics = agree(f"y = Resize<{attributes}>(x, , s)", *IMAGES, shapes=VARYING, s=np.float32([1, 1, *scales]))
    assert metrics["plans"] <= 2  # the first is for large images, whose rows it reads in vectors


@pytest.mark.parametrize("mode", ["nearest", "cubic"])
def test_resizing_with_channels_last(mode):
    body = f'c = Conv<group=3>(x, w) y = Resize<mode="{mode}">(c, , , n)'
    agree(body, IMAGES[1], w=np.ones((3, 1, 1, 1), "f"), n=[1, 3, 4, 32])


def test_a_scale_means_the_number_that_was_typed():
    """In float32, 0.7 is a little less and 0.6 a little more."""
    body = 'y = Resize<nearest_mode="floor", coordinate_transformation_mode="asymmetric">(x, , s)'
    y = compute(body, {"x": np.arange(200, dtype="f").reshape(10, 20)}, s=np.float32([0.7, 0.6]))
    assert_array_equal(y, np.add.outer(np.arange(7) * 10 // 7 * 20, np.arange(12) * 10 // 6))


@pytest.mark.parametrize(
    ("body", "opset", "scales"),
    [
        ("y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)", 7, None),
        ('y = Upsample<mode="linear">(x, s)', 9, [2, 3]),
        ("y = Resize(x, s)", 10, [0.75, 2.5]),
    ],
)
def test_resizing_in_old_opsets(body, opset, scales):
    agree(body, IMAGES[0], opset=opset, **({"s": np.float32([1, 1, *scales])} if scales else {}))


def test_resized_integers_round_and_saturate():
    y = compute('y = Resize<mode="cubic">(x, , , n)', {"x": np.uint8([0, 0, 255, 255])}, n=[8])
    assert y.tolist() == [0, 0, 0, 58, 197, 255, 255, 255]


@pytest.mark.parametrize(
    ("mode", "padding", "corners"), [("nearest", "zeros", 0), ("linear", "reflection", 1), ("cubic", "reflection", 0)]
)
def test_sampling_far_outside_an_image(mode, padding, corners):
    body = f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={corners}>(x, g)'
    agree(body, {"x": draw(2, 3, 5, 6), "g": 2 * draw(2, 9, 7, 2)}, tolerance=1e-4)


def test_what_lies_outside_an_image_is_zero_even_beside_a_nan():
    grid = np.float32([[[[3, 0], [np.inf, 0], [-1e30, 0], [0, 0]]]])
    y = compute("y = GridSample(x, g)", {"x": np.full((1, 1, 4, 4), np.nan, "f"), "g": grid})
    assert_array_equal(y.ravel(), [0, 0, 0, np.nan])


BOXES = np.float32([[1, 2, 17, 9], [-9, -4, 8, 30], [5, 5, 5.5, 6], [-300, -200, 500, 400]])


@pytest.mark.parametrize(("attributes", "opset"), [("sampling_ratio=0", 16), ('sampling_ratio=2, mode="max"', 10)])
def test_aligned_regions(attributes, opset):
    body = f"y = RoiAlign<output_height=3, output_width=2, spatial_scale=0.5, {attributes}>(x, r, i)"
    agree(body, {"x": draw(2, 8, 6, 10), "r": BOXES, "i": np.int64([1, 0, 1, 0])}, opset=opset)


def test_a_vast_region_takes_no_longer_and_a_bad_image_is_an_error():
    feeds = {"x": draw(1, 8, 6, 10), "r": np.float32([[-1e12, -1e12, 1e12, 1e12], [0, 0, np.inf, np.nan]])}
    assert_allclose(compute("y = RoiAlign(x, r, i)", feeds, i=[0, 0]), 0, atol=1e-9)
    with pytest.raises(cudaep.InputError, match=r"RoiAlign.*index 1"):
        compute("y = RoiAlign(x, r, i)", feeds, i=[0, 1])


def test_the_greatest_of_regions():
    regions = np.hstack([np.float32([[1], [0], [1], [0]]), BOXES])
    agree("y = MaxRoiPool<pooled_shape=[3, 2], spatial_scale=0.5>(x, r)", {"x": draw(2, 3, 6, 10), "r": regions})


@pytest.mark.parametrize("order", [0, 1])
def test_pooled_indices_name_the_first_of_equals_and_unpool(order):
    feeds = [{"x": np.round(feed["x"])} for feed in IMAGES]
    body = f"p, i = MaxPool<kernel_shape=[3, 2], strides=[2, 2], pads=[1, 0, 1, 1], storage_order={order}>(x)"
    agree(body + " s = Shape(x) y = MaxUnpool<kernel_shape=[2, 2]>(p, i, s)", *feeds, outputs="i, y", shapes=VARYING)


@pytest.mark.parametrize(
    "attributes",
    [
        "kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]",
        "kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1",
        "kernel_shape=[2, 5], pads=[1, 3, 1, 1]",
    ],
)
def test_the_greatest_of_windows_over_planes(attributes):
    feeds = [{"x": -abs(draw(*shape))} for shape in [(2, 3, 22, 16), (1, 3, 5, 4), (1, 3, 6, 7)]]
    agree(f"y = MaxPool<{attributes}>(x)", *feeds, shapes={"x": ["N", 3, "H", "W"]})


def test_a_nan_is_the_greatest_of_its_windows():
    x = draw(1, 2, 4, 16, dtype=np.float16)
    x[0, 1, 1, 7] = np.nan
    y = compute("y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)", {"x": x})
    assert np.argwhere(np.isnan(y)).tolist() == [[0, 1, 0, 3], [0, 1, 0, 4], [0, 1, 1, 3], [0, 1, 1, 4]]


def test_pooled_indices_find_a_nan_and_never_the_padding():
    x = np.float32([[[-np.inf, -np.inf, 5, np.nan]]])
    y = compute("p, y = MaxPool<kernel_shape=[3], pads=[1, 1]>(x)", {"x": x})
    assert y.ravel().tolist() == [0, 2, 3, 3]


@pytest.mark.parametrize(
    ("body", "opset"),
    [("y = GlobalLpPool<p=3>(x)", 21), ("y = LRN<size=3, alpha=0.5>(x)", 7), ("y = LpNormalization<axis=1>(x)", 7)],
)
def test_other_norms(body, opset):
    agree(body, *IMAGES, opset=opset, shapes=VARYING)


def test_batch_norm_with_statistics_for_each_position():
    given = {name: abs(draw(3, 10, 20, seed=seed)) for seed, name in enumerate("sbmv")}
    agree("y = BatchNormalization<spatial=0>(x, s, b, m, v)", IMAGES[0], opset=7, tolerance=1e-4, **given)


@pytest.mark.parametrize(
    ("shape", "groups", "dtype"), [((2, 40, 5, 7), 4, "f2"), ((1, 6, 5000), 6, "f4"), ((1, 64, 1, 1), 2, "f4")]
)
def test_a_group_norm_between_convolutions_keeps_their_layout_and_does_not_cancel(shape, groups, dtype):
    offset, ones = 1000 if dtype == "f4" else 3, [1] * (len(shape) - 2)
    x, channels = (draw(*shape) + offset).astype(dtype), shape[1]
    body = f"""c = Conv<group={channels}>(x, w) r = Reshape(c, grouped) n = InstanceNormalization(r, s, b)
        u = Reshape(n, whole) y = Conv<group={channels}>(u, w)"""
    s, b, w = draw(groups, dtype=dtype), draw(groups, dtype=dtype, seed=1), np.ones((channels, 1, *ones), dtype)
    y, steps = explained(body, {"x": x}, w=w, s=s, b=b, grouped=[0, groups, -1], whole=shape)
    assert any("moments" in step for step in steps) and sum("copy" in step for step in steps) <= 2
    rows = x.astype(float).reshape(shape[0], groups, -1)
    want = (rows - rows.mean(2, keepdims=True)) / np.sqrt(rows.var(2, keepdims=True) + 1e-5) * s[:, None] + b[:, None]
    assert_allclose(y, want.reshape(shape), 0, 3e-4 if dtype == "f4" else 1e-2)
