"""Depthwise convolution of a model's input as it lies, which spares moving its channels last and perhaps back."""

from cudaep import dtypes
from cudaep.ir.calls import Site, call
from cudaep.ir.values import Input, Value
from cudaep.kernels import sources
from cudaep.ops.windows import Windows
from cudaep.plan.sizes import ceil_div, concrete, same_shape
from cudaep.plan.steps import Kernel, Launch

THREADS = 128
ROWS = 4
MOST_TAPS = 7  # along one axis
MOST_WIDTH = 1 << 24
MOST_ELEMENTS = 1 << 32


def suits_planes(x: Value, w: Value, geometry: Windows, group: int) -> bool:
    if not isinstance(x, Input) or x.rank != 4 or x.dtype == dtypes.FLOAT64 or not x.shape[1] == w.shape[0] == group:
        return False
    if set(geometry.strides + geometry.dilations) != {1} or not same_shape(geometry.counts, x.shape[2:]):
        return False
    width = x.shape[3]
    fits = all(taps <= MOST_TAPS for taps in geometry.kernel) and width < MOST_WIDTH and x.size < MOST_ELEMENTS
    return fits and width * x.dtype.itemsize % 16 == 0


def _launch(site: Site, above: int, before: int) -> list[Launch]:
    x, w, *bias = site.call.inputs
    (images, channels, height, width), (down, along) = x.shape, map(concrete, w.shape[2:])
    vector = 16 // x.dtype.itemsize
    source = sources.configured(
        "convolution_planar.cu", T=dtypes.c_name(x.dtype), THREADS=THREADS, ROWS=ROWS, VECTOR=vector,
        DOWN=down, ALONG=along, ABOVE=above, BEFORE=before,
    )  # fmt: skip
    blocks = ceil_div(images * channels * ceil_div(height, ROWS) * (width // vector), THREADS)
    arguments = *site.inputs, *[0] * (not bias), *site.results, images * channels, channels, height, width
    return [Launch(Kernel("convolve_planes", source), blocks, THREADS, arguments, label="own convolution of planes")]


def convolve_planes(x: Value, w: Value, bias: Value | None, geometry: Windows) -> Value:
    return call(_launch, [x, w, *([bias] if bias else [])], [(x.dtype, x.shape)], *map(concrete, geometry.before))[0]
