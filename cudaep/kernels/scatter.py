"""The kernel that lays a weight out while it loads. One compile serves every layout of an element size."""

from cudaep.kernels import sources
from cudaep.plan.steps import Given, Kernel, Launch

RANK = 6
READ_BYTES = 16  # the source is aligned to this, and readable up to the next multiple
_THREADS = 256

# What the launch is given, in the order in which `operand_values` answers.
OPERANDS = tuple(
    Given(name)
    for name in (
        *("blocks", "target", "source", "first", "count"),
        *(f"{kind}{axis}" for kind in ("size", "stride") for axis in range(RANK)),
    )
)


def scatter(itemsize: int) -> Launch:
    kernel = Kernel("scatter", f"#define ELEMENT u{8 * itemsize}\n{sources.read('scatter.cu')}")
    return Launch(kernel, OPERANDS[0], _THREADS, OPERANDS[1:], overlaps=False, label="lay out a weight")


def operand_values(
    itemsize: int, target: int, source: int, first: int, count: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> tuple[int, ...]:
    """Element `first` of `shape` lies at `source`, and element 0 would land at `target`."""
    unused = RANK - len(shape)
    blocks = -(-count * itemsize // (READ_BYTES * _THREADS))
    return (blocks, target, source, first, count, *(1,) * unused, *shape, *(0,) * unused, *strides)
