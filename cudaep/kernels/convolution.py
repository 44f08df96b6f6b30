"""What our own convolution kernels share: their geometry, the head of their source, and adding partial sums."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from cudaep import dtypes
from cudaep.dtypes import DType, c_name
from cudaep.kernels import sources
from cudaep.kernels.convolution_epilogue import Ending
from cudaep.kernels.spelling import Parameters
from cudaep.plan.sizes import Dim, at_least, ceil_div, product, same
from cudaep.plan.steps import Address, Kernel, Launch, Operand, Scratch
from cudaep.plan.weights import Weight

ADDING_THREADS = 128
NARROW_COUNTS = 1 << 30


@dataclass(frozen=True, eq=False)
class Axis:
    """As in convolution_axes.cu."""

    size: Dim
    count: Dim
    taps: int
    stride: int
    dilation: int
    before: Dim


@dataclass(frozen=True, eq=False)
class OwnConvolution:
    """`channels` and `filters` are those of one group."""

    dtype: DType
    x: Address
    w: Address
    images: Dim
    axes: tuple[Axis, ...]
    groups: int
    channels: int
    filters: int
    pixel: int  # the elements from one position of x to the next: more than its channels if it is a slice
    split: bool  # each float32 is taken as the sum of two TF32s

    @functools.cached_property
    def tokens(self) -> Dim:
        return self.images * product(axis.count for axis in self.axes)

    @property
    def depth(self) -> int:
        return self.channels * math.prod(axis.taps for axis in self.axes)

    @property
    def features(self) -> int:
        return self.groups * self.filters

    @property
    def w_is_resident(self) -> int:
        """Whether kernels may read it before their wait."""
        return int(isinstance(self.w.buffer, Weight))

    @property
    def flops(self) -> tuple[Dim, ...]:
        return 2, self.tokens, self.features, self.depth

    def count(self, rows: int, columns: int) -> Dim:
        """How many such tiles cover the result."""
        return ceil_div(self.tokens, rows) * (ceil_div(self.filters, columns) * self.groups)

    def kernel(
        self, name: str, file: str, constants: Mapping[str, int], ending: Ending, operands: Sequence[Operand]
    ) -> tuple[Kernel, tuple[Operand, ...]]:
        """With all its arguments."""
        parameters, axes = Parameters("e"), self.axes if "SPATIAL" in constants else ()
        epilogue = ending.source(constants["VECTOR"], parameters)
        names = [[f"{field}{index}" for field in vars(axis)] for index, axis in enumerate(axes)]
        listed = ", ".join(f"{{{', '.join(f'int({name})' for name in row)}}}" for row in names)
        most = self.images * product(axis.size for axis in self.axes) * self.pixel
        most += self.tokens * self.features
        source = "\n".join([
            sources.read("convolution_axes.cu"),
            f"using T = {c_name(self.dtype)}; using Sum = {c_name(dtypes.widened(self.dtype))};",
            f"using Count = {'u32' if most < NARROW_COUNTS else 'u64'};",
            *(f"constexpr int {name} = {value:d};" for name, value in constants.items()),
            epilogue,
            f"#define AXES_PARAMETERS {''.join(f', i64 {name}' for row in names for name in row)}",
            f"#define AXES {{{listed}}}",
            f"#define PARAMETERS , {', '.join(parameters.declarations)}",
            f"#define EPILOGUE {{{', '.join(parameters.names)}}}",
            sources.read(file),
        ])  # fmt: skip
        geometry = (size for axis in axes for size in vars(axis).values())
        return Kernel(name, source), (*operands, *geometry, *parameters.operands)

    def shared_depth(self, splits: Dim, ending: Ending, label: str) -> tuple[tuple[Operand, ...], list[Launch]]:
        """For a kernel in which `splits` blocks share a tile: its first operands, and what must follow it."""
        shared = at_least(splits, 2)
        partials = 0 if same(shared, 0) else Address(Scratch(shared * splits * self.tokens * self.features * 4))
        operands = (
            *(self.x, self.w, partials, splits, self.w_is_resident),
            *(self.tokens, self.groups, self.channels, self.pixel, self.filters, self.depth),
        )
        if same(shared, 0):
            return operands, []
        vector = math.gcd(self.filters, 4)
        constants, sums = {"THREADS": ADDING_THREADS, "VECTOR": vector}, (partials, splits, self.tokens, self.features)
        kernel, arguments = self.kernel("add_partials", "convolution_partials.cu", constants, ending, sums)
        blocks = shared * ceil_div(self.tokens * (self.features // vector), ADDING_THREADS)
        return operands, [Launch(kernel, blocks, ADDING_THREADS, arguments, label=f"adding partial sums: {label}")]
