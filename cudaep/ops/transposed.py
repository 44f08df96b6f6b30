"""Transposed convolution, and Col2Im, which sums overlapping windows back into an image."""

from collections.abc import Sequence
from typing import Any

from cudaep import dtypes
from cudaep.errors import InputError, ModelError
from cudaep.ir import views
from cudaep.ir.fold import dims
from cudaep.ir.formula import Formula
from cudaep.ir.values import Value
from cudaep.ops.attributes import Pads, Positive, Steps, attributes_of
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.convolution import check_filters, conv, with_bias
from cudaep.ops.interpolation import Tap, interpolate
from cudaep.ops.registry import operator
from cudaep.ops.windows import AutoPad, Windows, checked_steps, windows
from cudaep.plan.sizes import Dim, ceil_div, concrete, hints, maximum, product


def _overlap_add(
    columns: Value, geometry: Windows, image: Sequence[Dim], bias: Value | None = None, last: bool = False
) -> Value:
    """From [batch, channels, *kernel, *counts]. Each point gathers from the windows that cover it.

    With `last`, the result lies with its channels last.
    """
    spatial, first = len(image), 1 if last else 2
    rank, reduced = 2 + 2 * spatial, range(first + spatial, first + 2 * spatial)
    fixed = {
        0: Formula.count(columns.shape[0], 0, rank),
        1: Formula.count(columns.shape[1], rank - 1 if last else 1, rank),
    }
    taps = {}
    for i, (size, stride, gap) in enumerate(zip(geometry.kernel, geometry.strides, geometry.dilations, strict=True)):
        at = Formula.count(image[i], first + i, rank) + geometry.before[i]
        if gap == 1:  # only every stride-th tap can land here
            tap = at % stride + Formula.count(ceil_div(size, stride), reduced[i], rank) * stride
            lands = tap < size
        else:
            tap = Formula.count(size, reduced[i], rank)
            lands = ((at - tap * gap) % stride).equals(0)
        window, count = (at - tap * gap) // stride, geometry.counts[i]
        fixed[2 + i] = tap.clip(0, size - 1)
        taps[2 + spatial + i] = [Tap(window.clip(0, count - 1), None, lands & window.within(count))]
    wide = dtypes.INT32 if columns.dtype == dtypes.BOOL else dtypes.widened(columns.dtype)
    total = interpolate(columns, fixed, taps, wide).sum(reduced)
    result = views.squeeze((total + Formula.wide(bias) if bias else total).to(columns.dtype).value, reduced)
    return from_channels_last(result) if last else result


@operator("Col2Im")
@attributes_of(windows, "auto_pad", "ceil_mode")
def col2im(x: Value, image_shape: Value, block_shape: Value, **window: Any) -> Value:
    image, block = dims(image_shape, "image shape"), dims(block_shape, "block shape")
    geometry = windows(views.full((1, 1, *image), 0, x.dtype), block, **window)
    if x.rank != 3 or x.shape[1] % product(block) != 0 or x.shape[2] != product(geometry.counts):
        raise InputError(f"the shape {hints(x.shape)} holds no {hints(geometry.counts)} blocks of {hints(block)}")
    columns = views.reshape(x, (x.shape[0], x.shape[1] // product(block), *block, *geometry.counts))
    return _overlap_add(columns, geometry, image)


def _by_phases(x: Value, w: Value, bias: Value | None, geometry: Windows, image: Sequence[Dim], group: int) -> Value:
    """An ordinary convolution, with a filter for each place within a stride, whose results then interleave."""
    spatial, strides = len(image), geometry.strides
    channels, filters = w.shape[0] // group, w.shape[1]
    window = [concrete(size) // stride for size, stride in zip(geometry.kernel, strides, strict=True)]
    w = views.reshape(w, (group, channels, filters, *(n for pair in zip(window, strides, strict=True) for n in pair)))
    for axis in range(3, w.rank, 2):
        w = views.flip(w, axis)
    w = views.permute(w, [0, *range(4, w.rank, 2), 2, *range(3, w.rank, 2), 1])
    w = from_channels_last(views.laid_out(views.reshape(w, (group * product(strides) * filters, *window, channels))))
    if bias is not None:
        repeated = views.broadcast(views.reshape(bias, (group, 1, filters)), (group, product(strides), filters))
        bias = views.reshape(repeated, w.shape[:1])
    pads = [(size - 1) * gap for size, gap in zip(window, geometry.dilations, strict=True)]
    starts = list(geometry.before)
    if all(isinstance(start, int) for start in starts):  # what would be cut off is not computed
        spared = [min(concrete(start) // stride, pad) for start, stride, pad in zip(starts, strides, pads, strict=True)]
        starts = [start - count * stride for start, count, stride in zip(starts, spared, strides, strict=True)]
        pads = [pad - count for pad, count in zip(pads, spared, strict=True)] + pads
    else:
        pads += pads
    phases = conv(x, w, bias, dilations=geometry.dilations, pads=pads, group=group)
    counts = phases.shape[2:]
    split = views.reshape(to_channels_last(phases), (x.shape[0], *counts, group, *strides, filters))
    if spatial == group == 1:  # the phases lie in their order already
        woven = views.reshape(split, (x.shape[0], counts[0] * strides[0], filters))
        return from_channels_last(views.narrow(woven, 1, starts[0], image[0]))
    images, *places, groups, own = (
        Formula.count(size, axis, spatial + 3) for axis, size in enumerate((x.shape[0], *image, group, filters))
    )
    shifted = [(place + start, stride) for place, start, stride in zip(places, starts, strides, strict=True)]
    indices = images, *(at // stride for at, stride in shifted), groups, *(at % stride for at, stride in shifted), own
    woven = views.take(split, [index.value for index in indices])
    return from_channels_last(views.reshape(woven, (x.shape[0], *image, group * filters)))


def _by_columns(x: Value, w: Value, bias: Value | None, geometry: Windows, image: Sequence[Dim], group: int) -> Value:
    """Each position's products with every tap, which are then summed where they land."""
    spatial, channels, filters = len(image), w.shape[0] // group, w.shape[1]
    w = views.permute(views.reshape(w, (group, channels, *w.shape[1:])), [0, *range(3, 3 + spatial), 2, 1])
    w = views.reshape(views.laid_out(w), (group * product(geometry.kernel) * filters, channels, *[1] * spatial))
    split = views.reshape(conv(x, w, group=group), (x.shape[0], group, *geometry.kernel, filters, *x.shape[2:]))
    split = views.permute(split, [0, 1, 2 + spatial, *range(2, 2 + spatial), *range(3 + spatial, split.rank)])
    columns = views.reshape(split, (x.shape[0], group * filters, *split.shape[3:]))
    return _overlap_add(columns, geometry, image, bias, last=True)


@operator("ConvTranspose")
def conv_transpose(
    x: Value,
    w: Value,
    bias: Value | None = None,
    *,
    kernel_shape: Steps = None,
    strides: Steps = None,
    dilations: Steps = None,
    pads: Pads = None,
    auto_pad: AutoPad = "NOTSET",
    group: Positive = 1,
    output_padding: Pads = None,
    output_shape: Sequence[int] | None = None,
) -> Value:
    check_filters(x, w, bias, kernel_shape, group, transposed=True)
    kernel, spatial = w.shape[2:], w.rank - 2
    strides, dilations, pads = checked_steps(x, kernel, strides, dilations, pads, auto_pad)
    extras = output_padding or [0] * spatial
    if len(extras) != spatial or len(output_shape or extras) not in (spatial, spatial + 2):
        raise ModelError(f"its output_padding or output_shape does not fit {spatial} spatial axes")
    image, befores, afters = [], [], []
    for i, size in enumerate(x.shape[2:]):
        reach = (size - 1) * strides[i] + (kernel[i] - 1) * dilations[i] + 1
        before: Dim = pads[i]
        length = reach + extras[i] - before - pads[spatial + i]
        if output_shape or auto_pad.startswith("SAME"):
            length = output_shape[i - spatial] if output_shape else size * strides[i]
            total = maximum(reach + extras[i] - length, 0)
            before = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
        if length < 1:
            raise InputError(f"its padding leaves nothing of the shape {hints(x.shape)}")
        image.append(length)
        befores.append(before)
        afters.append(reach - before - length)
    geometry = Windows(kernel, strides, dilations, tuple(befores), tuple(afters), x.shape[2:])
    if x.empty or w.empty:
        return with_bias(views.full((x.shape[0], w.shape[1] * group, *image), 0, x.dtype), bias)
    # Otherwise phases would need taps of weight 0, which spread a NaN to where it does not belong.
    axes = zip(kernel, strides, dilations, afters, strict=True)
    if all(size % stride == 0 and 1 in (stride, gap) and after >= 0 for size, stride, gap, after in axes):
        return _by_phases(x, w, bias, geometry, image, group)
    return _by_columns(x, w, bias, geometry, image, group)
