"""NumPy in the place of cuBLASLt and cuDNN. It refuses what they would refuse."""

import ctypes
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np

from cudaep.device.emulator.memory import ALIGNMENT, POISON, Memory
from cudaep.dtypes import FLOATS, Array, DType, widened
from cudaep.errors import DeviceError
from cudaep.plan.steps import Address, Convolution, Gemm, Matrix, Operand

Values: TypeAlias = Callable[[Operand], int]

_CUDNN_ALIGNMENT = 16
_SCRIBBLED_BYTES = 1 << 20


class _Call:
    """One step's view of memory."""

    def __init__(self, step: Gemm | Convolution, value: Values, memory: Memory) -> None:
        self._step = step
        self._value = value
        self._memory = memory
        self._name = f"{type(step).__name__} '{step.label}'"
        self.require(step.dtype in FLOATS, f"{step.dtype} is not a float type")

    def require(self, holds: bool, problem: str) -> None:
        if not holds:
            raise DeviceError(f"{self._name}: {problem}.")

    def view(self, at: Address, shape: Sequence[int], strides: Sequence[int], alignment: int) -> Array:
        dtype: DType = self._step.dtype
        self.require(min(shape) > 0 and min(strides) >= 0, f"a tensor has shape {shape} and strides {strides}")
        nbytes = dtype.itemsize * (1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)))
        buffer = (ctypes.c_char * nbytes).from_address(self._reach(at, nbytes, alignment))
        return np.ndarray(shape, dtype, memoryview(buffer), strides=[stride * dtype.itemsize for stride in strides])

    def scribble_on_workspace(self) -> None:
        """Ruins whatever else was placed there. The start of a large one is enough."""
        if nbytes := self._value(self._step.workspace_bytes):
            ctypes.memset(self._reach(self._step.workspace, nbytes, ALIGNMENT), POISON, min(nbytes, _SCRIBBLED_BYTES))

    def _reach(self, at: Address, nbytes: int, alignment: int) -> int:
        address = self._value(at)
        self.require(address % alignment == 0, f"{address:#x} is not aligned to {alignment} bytes")
        self._memory.require(address, nbytes, self._name)
        return address


@np.errstate(all="ignore")
def gemm(step: Gemm, value: Values, memory: Memory) -> None:
    call = _Call(step, value, memory)
    batch, m, n, k = map(value, (step.batch, step.m, step.n, step.k))
    if batch == 0:
        return
    wide = widened(step.dtype)

    def view(matrix: Matrix, rows: int, columns: int) -> Array:
        leading, least = value(matrix.leading), rows if matrix.transposed else columns
        call.require(leading >= least, f"a leading dimension is {leading}, where at least {least} is needed")
        strides = (1, leading) if matrix.transposed else (leading, 1)
        batch_stride = value(matrix.batch_stride) if batch > 1 else 0
        return call.view(matrix.address, (batch, rows, columns), (batch_stride, *strides), step.dtype.itemsize)

    a, b, out = view(step.a, m, k), view(step.b, k, n), view(step.out, m, n)
    call.require(not any(c and c.transposed for c in (step.out, step.residual)), "the output or residual is transposed")
    call.require(batch == 1 or out.strides[0] > 0, "the batch shares one output")
    call.require(not np.shares_memory(out, a) and not np.shares_memory(out, b), "the output overlaps a factor")
    call.scribble_on_workspace()
    result = a.astype(wide) @ b.astype(wide) * wide.type(step.alpha)
    if step.residual:
        result += view(step.residual, m, n).astype(wide)
    if step.bias:
        result += call.view(step.bias, (n,), (1,), step.dtype.itemsize).astype(wide)
    out[...] = result
    call.scribble_on_workspace()


@np.errstate(all="ignore")
def convolution(step: Convolution, value: Values, memory: Memory) -> None:
    if value(step.x_shape[0]) == 0:
        return
    call = _Call(step, value, memory)
    x_shape, w_shape, out_shape, before, after = (
        [value(size) for size in sizes]
        for sizes in (step.x_shape, step.w_shape, step.out_shape, step.pads_before, step.pads_after)
    )
    (batch, channels, *extents), (filters, group_channels, *window) = x_shape, w_shape
    wide = widened(step.dtype)

    def view(at: Address, shape: Sequence[int]) -> Array:
        dense = [shape[0], *shape[2:], shape[1]]
        return call.view(at, dense, [math.prod(dense[axis + 1 :]) for axis in range(len(dense))], _CUDNN_ALIGNMENT)

    x, w, out = view(step.x, x_shape), view(step.w, w_shape), view(step.out, out_shape)
    groups = channels // group_channels
    call.require(len(extents) in (2, 3), f"{len(extents)} spatial axes, where 2 or 3 are supported")
    call.require(channels % group_channels == 0 and filters % groups == 0, "the channels do not divide into groups")
    call.require(min(before + after) >= 0, "a pad is negative")
    axes = zip(extents, before, after, window, step.strides, step.dilations, strict=True)
    counts = [(size + low + high - (taps - 1) * gap - 1) // stride + 1 for size, low, high, taps, stride, gap in axes]
    call.require(out_shape == [batch, filters, *counts], f"the output is {out_shape}, not {[batch, filters, *counts]}")
    call.require(not np.shares_memory(out, x) and not np.shares_memory(out, w), "the output overlaps an input")
    call.scribble_on_workspace()

    padded = np.pad(x.astype(wide), [(0, 0), *zip(before, after, strict=True), (0, 0)])
    weights = w.astype(wide).reshape(groups, filters // groups, *window, group_channels)
    sums = np.zeros((groups, batch * math.prod(counts), filters // groups), wide)
    for tap in np.ndindex(*window):
        reach = zip(tap, step.dilations, step.strides, counts, strict=True)
        seen = padded[:, *(slice(i * gap, i * gap + count * stride, stride) for i, gap, stride, count in reach)]
        sums += seen.reshape(-1, groups, group_channels).swapaxes(0, 1) @ weights[:, :, *tap].swapaxes(1, 2)
    result = sums.swapaxes(0, 1).reshape(out.shape)
    if step.bias:
        result += view(step.bias, (1, filters)).astype(wide)
    if step.residual:
        result += view(step.residual, out_shape).astype(wide)
    out[...] = np.maximum(result, 0) if step.relu else result
    call.scribble_on_workspace()
