"""Depthwise convolution and max pooling of a model's input as it lies, in whole vectors of its rows."""

from cudaep import dtypes
from cudaep.ir.calls import Site, call
from cudaep.ir.values import Input, Value
from cudaep.kernels import sources
from cudaep.ops.windows import Windows
from cudaep.plan.sizes import ceil_div, concrete
from cudaep.plan.steps import Kernel, Launch

THREADS = 128
ROWS = 4
MOST_TAPS = 7  # along one axis
MOST_WIDTH = 1 << 24
MOST_ELEMENTS = 1 << 31


def suits_planes(x: Value, geometry: Windows) -> bool:
    if not isinstance(x, Input) or x.rank != 4 or x.dtype not in dtypes.UP_TO_FLOAT32 or x.empty:
        return False
    if geometry.strides not in ((1, 1), (2, 2)) or geometry.dilations != (1, 1):
        return False
    if not all(isinstance(size, int) and size <= MOST_TAPS for size in (*geometry.kernel, *geometry.before)):
        return False
    width, fits = x.shape[3], x.size < MOST_ELEMENTS and geometry.after[0] <= MOST_TAPS
    whole = width * x.dtype.itemsize % 16 == 0 and geometry.counts[1] * geometry.strides[1] == width
    return fits and whole and width < MOST_WIDTH


def _launch(site: Site, down: int, along: int, above: int, before: int, stride: int) -> list[Launch]:
    x, *filters = site.call.inputs
    (images, channels, height, width), new_height = x.shape, site.call.results[0][1][2]
    own = 16 // x.dtype.itemsize
    source = sources.configured(
        "window_planes.cu", T=dtypes.c_name(x.dtype), THREADS=THREADS, ROWS=ROWS, VECTOR=own // stride,
        GREATEST=not filters, DOWN=down, ALONG=along, ABOVE=above, BEFORE=before, STRIDE=stride,
    )  # fmt: skip
    blocks = ceil_div(images * channels * ceil_div(new_height, ROWS) * (width // own), THREADS)
    sizes = images * channels, channels, height, width, new_height
    arguments = *site.inputs, *[0] * (2 - len(filters)), *site.results, *sizes
    label = f"own {'convolution' if filters else 'max pool'} of planes"
    return [Launch(Kernel("window_planes", source), blocks, THREADS, arguments, label=label)]


def window_planes(x: Value, geometry: Windows, w: Value | None = None, bias: Value | None = None) -> Value:
    """Without filters, the greatest of each window."""
    inputs = [each for each in (x, w, bias) if each is not None]
    settings = *map(concrete, (*geometry.kernel, *geometry.before)), geometry.strides[0]
    return call(_launch, inputs, [(x.dtype, (*x.shape[:2], *geometry.counts))], *settings)[0]
