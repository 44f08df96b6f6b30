"""Convolution of 8-bit codes, which the integer operators and a Conv of dequantized operands share."""

from cudaep.dtypes import INT32
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.affine import as_bytes, rescaled, sums_fit
from cudaep.ir.compute import apply, cast, reduce, retype
from cudaep.ir.integer import IntegerProduct, centred, deepened, is_scalar
from cudaep.ir.values import Value
from cudaep.ops.channels import from_channels_last, to_channels_last
from cudaep.ops.windows import Windows
from cudaep.plan.sizes import concrete, multiple_of, product, same

NARROW_GROUP = 8  # with fewer channels a group, a tile of the tensor cores would be nearly all padding


def per_feature(parameter: Value, rank: int) -> Value:
    """A scalar as it is, or a number for each filter so that it broadcasts to a convolution's result."""
    core = views.compact(parameter)
    return views.reshape(core, () if is_scalar(core) else (core.size, *[1] * (rank - 2)))


def convolve_codes(x: Value, x_zero: Value, w: Value, w_zero: Value, geometry: Windows, group: int) -> Value:
    """The int32 sums. `x_zero` is one number, and `w_zero` one, or one for each filter."""
    if x.empty or w.empty:
        return views.full((x.shape[0], w.shape[0], *geometry.counts), 0, INT32)
    x_zero, w_zero = per_feature(x_zero, 2), per_feature(w_zero, 2)
    if group > 1 and (w.shape[1] < NARROW_GROUP or not multiple_of(w.shape[1], 4)):
        sums = _on_windows(x, x_zero, w, w_zero, geometry, group)
    else:
        image, filters = deepened(to_channels_last(x), to_channels_last(w), x_zero, 4)
        sums = IntegerProduct(
            INT32, (x.shape[0], *geometry.counts, w.shape[0]), (image, filters, x_zero, w_zero),
            tuple(map(concrete, geometry.kernel)), geometry.strides, geometry.dilations, geometry.before,
            not all(same(size, 0) for size in geometry.before + geometry.after), group,
        )  # fmt: skip
    return from_channels_last(sums)


def _on_windows(x: Value, x_zero: Value, w: Value, w_zero: Value, geometry: Windows, group: int) -> Value:
    """As a reduction over [batch, *positions; *taps, a group's channels; groups, a group's filters]."""
    filler, channels = cast(x_zero, x.dtype), concrete(w.shape[1])
    slid = geometry.slide(geometry.padded(x, filler), filler)
    kept, features = (x.shape[0], *geometry.counts), (group, w.shape[0] // group)
    summed = (*geometry.kernel, channels)
    sources = [(0, 1), *((axis, 1) for axis in range(2, slid.rank)), (1, 1), (1, channels), None]
    values = centred(views.view(slid, (*kept, *summed, *features), sources), x_zero)
    weights = centred(views.laid_out(views.permute(w, [*range(2, x.rank), 1, 0])), w_zero)
    terms = apply(fn.MULTIPLY, values, views.reshape(weights, (*summed, *features)))
    return views.reshape(reduce(fn.ADD, terms, range(len(kept), terms.rank - 2)), (*kept, w.shape[0]))


def convolve_dequantized(x: Value, w: Value, geometry: Windows, group: int) -> Value | None:
    """If both were 8-bit codes, whose scales can be taken out of the sums, and those fit int32."""
    image, filters = as_bytes(x, *range(x.rank)), as_bytes(w, *range(1, w.rank))
    if image is None or filters is None or not sums_fit(image, filters, product(w.shape[1:])):
        return None
    sums = convolve_codes(image.codes, image.zero, filters.codes, filters.zero, geometry, group)
    return retype(rescaled(sums, per_feature(image.scale, x.rank), per_feature(filters.scale, x.rank)), x.dtype)
