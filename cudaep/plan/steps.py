"""What a plan is made of. Whatever changes with the input shapes is an `Operand`."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from enum import Enum
from typing import Any, TypeAlias

from cudaep.dtypes import DType
from cudaep.plan.sizes import Dim
from cudaep.plan.weights import Weight


@dataclass(frozen=True, eq=False)
class Scratch:
    """Device memory that lives from the first step that names it to the last."""

    nbytes: Dim


@dataclass(frozen=True)
class Given:
    """A number or an address that each call supplies, such as where an input lies."""

    name: str
    nbytes: Dim = field(default=0, compare=False)  # of the array at such an address, where a profile should count it


FAULT = Given("fault")  # a word in host memory where kernels report a bad index

Buffer: TypeAlias = Scratch | Weight | Given


@dataclass(frozen=True, eq=False)
class Address:
    """Its last two fields declare how a step reads a weight. Without them, all of it must be in device memory."""

    buffer: Buffer
    offset: Dim = 0  # in bytes
    looked_up: bool = False  # only rows that data picks are read, so the weight can stay in host memory
    span: range | None = None  # only these bytes of the buffer are read


Operand: TypeAlias = Dim | Address | Given


class Track(Enum):
    """A program's steps run on the caller's stream, and its uploads on a stream of its own."""

    COMPUTE = 0
    COPY = 1


@dataclass(frozen=True)
class Kernel:
    """CUDA C++ whose entry is `extern "C" __global__ void <name>(...)`. Every argument has 64 bits."""

    name: str
    source: str = field(repr=False)


@dataclass(frozen=True, eq=False)
class PackedTwin:
    """How a launch would read its weight, a dense matrix, if that were packed. It would give the same bits.

    Without `launch`, it cannot decode, and needs the matrix expanded.
    """

    weight: Address
    dtype: DType
    rows: int
    columns: int
    launch: Callable[[Address, Address, Address], "Launch"] | None

    def of(self, step: "Launch", tiles: Address, headers: Address, pool: Address) -> "Launch":
        assert self.launch is not None
        return replace(self.launch(tiles, headers, pool), blocks=step.blocks, label=step.label)


@dataclass(frozen=True, eq=False)
class TensorMap:
    """Up to five axes, from which sm_90's copy engine reads boxes. What a box has outside `shape` is zeros.

    The address and the strides are multiples of 16 bytes. A box's rows have 16, 32, 64 or 128 bytes, and within each
    their chunks of 16 change places, so that eight rows' same chunk is in different banks.
    """

    address: Address
    itemsize: int  # 1, 2 or 4
    shape: tuple[Dim, ...]
    strides: tuple[Dim, ...]  # in bytes, of all axes but the last
    box: tuple[Dim, ...]  # each at most 256
    tf32: bool = False  # float32 is rounded on the way

    @property
    def operands(self) -> tuple[Operand, ...]:
        """Always 18, with the innermost axis first."""
        spare = 5 - len(self.shape)
        shape, box = ((*sizes[::-1], *[1] * spare) for sizes in (self.shape, self.box))
        return self.address, self.itemsize, int(self.tf32), 5 - spare, *shape, *box, *self.strides[::-1], *[0] * spare


@dataclass(frozen=True, eq=False)
class Launch:
    """One of our own kernels, with a one-dimensional grid. It is skipped when `blocks` is 0."""

    kernel: Kernel
    blocks: Operand
    threads: int
    arguments: tuple[Operand, ...]
    shared_bytes: int = 0
    overlaps: bool = True  # may start before the previous step ends: it calls wait_for_inputs()
    movable: bool = False  # its arguments and grid may differ from one replay of a graph to the next
    label: str = ""
    packed: PackedTwin | None = None
    job: object = None  # the `Generated` that the kernel was written from, if it was
    flops: tuple[Dim, ...] = ()  # for a profile: the factors of how many operations its matrix products take
    track: Track = Track.COMPUTE
    maps: tuple[TensorMap, ...] = ()  # the kernel's first parameters. A movable launch has none
    cluster: Dim = 1  # of so many blocks, where the kernel does not fix that. The emulator takes no notice
    cooperative: bool = False  # all blocks run at once, and may wait for each other. The emulator launches only one


@dataclass(frozen=True, eq=False)
class Matrix:
    """Row-major with `leading` elements between rows, or, if `transposed`, between columns."""

    address: Address
    leading: Dim
    batch_stride: Dim = 0  # in elements; 0 shares one matrix among the batch
    transposed: bool = False


@dataclass(frozen=True, eq=False)
class Gemm:
    """out[m, n] = alpha * a[m, k] @ b[k, n] + bias[n] + residual[m, n], for each of `batch`.

    It is skipped when `batch` is 0. No other size is.
    """

    dtype: DType
    batch: Dim
    m: Dim
    n: Dim
    k: Dim
    a: Matrix
    b: Matrix
    out: Matrix  # never transposed
    workspace: Address
    workspace_bytes: Dim
    alpha: float = 1.0
    bias: Address | None = None
    residual: Matrix | None = None  # never transposed
    tf32: bool = False
    label: str = ""


@dataclass(frozen=True, eq=False)
class Convolution:
    """out = relu(conv(x, w) + bias + residual), over two or three spatial axes.

    Shapes are in ONNX's order, channels second. In memory each tensor is dense with channels last.
    It is skipped when `x_shape` has no images.
    """

    dtype: DType
    x: Address
    x_shape: tuple[Dim, ...]
    w: Address
    w_shape: tuple[Dim, ...]  # the number of groups is x_shape[1] // w_shape[1]
    out: Address
    out_shape: tuple[Dim, ...]
    pads_before: tuple[Dim, ...]
    pads_after: tuple[Dim, ...]
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    workspace: Address
    workspace_bytes: Dim
    bias: Address | None = None
    residual: Address | None = None
    relu: bool = False
    tf32: bool = False
    label: str = ""


Step: TypeAlias = Launch | Gemm | Convolution


def switch_of(step: Step) -> Operand:
    """What is 0 when the step is skipped."""
    return step.blocks if isinstance(step, Launch) else step.batch if isinstance(step, Gemm) else step.x_shape[0]


@dataclass(frozen=True)
class Upload:
    """From pinned memory, on the copy track."""

    target: int
    source: int
    nbytes: int


@dataclass(frozen=True)
class Record:
    """The numbered fence passes when the track has finished what stands before."""

    track: Track
    fence: int


@dataclass(frozen=True)
class Wait:
    """The track goes on once the fence's latest `Record` has passed."""

    track: Track
    fence: int


Command: TypeAlias = Step | Upload | Record | Wait


@functools.cache
def _is_operand(kind: type) -> bool | None:
    """None for what holds operands. Asking a table takes a third of the time of asking the classes."""
    return None if issubclass(kind, tuple | Matrix) else issubclass(kind, Operand)


def operands_of(part: Step | Matrix | tuple[Any, ...]) -> list[Operand]:
    """Those of a step, perhaps with its other integers among them."""
    if type(part) is Launch:
        return [
            part.blocks,
            part.cluster,
            *part.arguments,
            *part.flops,
            *(each for map in part.maps for each in map.operands),
        ]
    found: list[Operand] = []
    for each in part if isinstance(part, tuple) else vars(part).values():
        kind: type = type(each)
        if answer := _is_operand(kind):
            found.append(each)
        elif answer is None:
            found += operands_of(each)
    return found


def addresses_of(step: Step) -> list[Address]:
    operands = (*step.arguments, *[map.address for map in step.maps]) if type(step) is Launch else operands_of(step)
    return [operand for operand in operands if type(operand) is Address]


def buffers_of(step: Step) -> list[Buffer]:
    return [address.buffer for address in addresses_of(step)]
