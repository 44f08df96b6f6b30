"""Resizing images that lie with their rows last, where the generator would gather element by element."""

from cudaep import dtypes
from cudaep.ir import views
from cudaep.ir.calls import Site, call
from cudaep.ir.layouts import follows_convolution
from cudaep.ir.values import Value, View
from cudaep.kernels import sources
from cudaep.plan.sizes import Dim, ceil_div, concrete, multiple_of, product
from cudaep.plan.steps import Kernel, Launch

THREADS = 128
ROWS = 16
LEAST_WIDTH = 16
MOST_SIDE = 1 << 15
MOST_THREADS = 1 << 31


def suits_planes(x: Value, height: Dim, width: Dim) -> bool:
    """A view's layout is not known, and a convolution's has channels last: the generator follows either.

    But it has no vectors for odd channels, such as a map of classes, which is better moved before it grows.
    """
    if x.dtype not in dtypes.UP_TO_FLOAT32 or isinstance(x, View):
        return False
    if follows_convolution(x) and multiple_of(x.shape[1], 4):
        return False
    sides = *x.shape[-2:], height, width
    small = isinstance(width, int) and width < LEAST_WIDTH
    return not small and all(n <= MOST_SIDE for n in sides) and product(x.shape[:-2]) * height * width < MOST_THREADS


def _launch(site: Site) -> list[Launch]:
    x, rows, columns = site.call.inputs
    planes, (height, down, _), (width, along, _) = product(x.shape[:-2]), rows.shape, columns.shape
    vector = 16 // x.dtype.itemsize if along == 1 else 4
    source = sources.configured(
        "resize.cu", T=dtypes.c_name(x.dtype), THREADS=THREADS, ROWS=ROWS, VECTOR=vector,
        DOWN=concrete(down), ALONG=concrete(along),
    )  # fmt: skip
    blocks = ceil_div(planes * ceil_div(height, ROWS) * ceil_div(width, vector), THREADS)
    arguments = *site.inputs, *site.results, planes, *x.shape[-2:], height, width
    return [Launch(Kernel("resize", source), blocks, THREADS, arguments, label="resize planes")]


def resize_planes(x: Value, rows: Value, columns: Value) -> Value:
    """Each table has an index and a weight, in float32, for each tap of each result along its axis."""
    tables = [views.reshape(table, (product(table.shape[:-2]), *table.shape[-2:])) for table in (rows, columns)]
    shape = (*x.shape[:-2], tables[0].shape[0], tables[1].shape[0])
    return call(_launch, [x, *tables], [(x.dtype, shape)])[0]
