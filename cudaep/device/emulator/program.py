"""Steps bound to registers, and their recordings."""

import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from cudaep.device import interface
from cudaep.device.emulator import libraries
from cudaep.device.emulator.calls import Calls, Handle
from cudaep.device.emulator.compiler import HostKernel
from cudaep.device.emulator.memory import Memory
from cudaep.device.emulator.streams import Stream, Work
from cudaep.device.interface import Registers
from cudaep.errors import CaptureError, DeviceError
from cudaep.plan.steps import Convolution, Gemm, Kernel, Launch, Operand, Step
from cudaep.plan.traits import Traits

_MAX_BLOCKS = 2**31 - 1
_MAX_THREADS = 1024


@dataclass(frozen=True)
class Machine:
    """What steps run on."""

    traits: Traits
    memory: Memory
    kernels: Mapping[Kernel, HostKernel]
    generator: random.Random


def _operands(step: Step) -> Iterator[Operand | None]:
    if isinstance(step, Launch):
        yield from (step.blocks, *step.arguments)
        return
    yield from (step.workspace, step.workspace_bytes, step.bias)
    if isinstance(step, Gemm):
        yield from (step.batch, step.m, step.n, step.k)
        for matrix in filter(None, (step.a, step.b, step.out, step.residual)):
            yield from (matrix.address, matrix.leading, matrix.batch_stride)
    else:
        yield from (step.x, step.w, step.out, step.residual)
        yield from (*step.x_shape, *step.w_shape, *step.out_shape, *step.pads_before, *step.pads_after)


class Program(Handle):
    def __init__(
        self, calls: Calls, machine: Machine, steps: Sequence[Step], register: Callable[[Operand], int]
    ) -> None:
        super().__init__(calls, "program")
        self._machine = machine
        self._steps = tuple(steps)
        # Sizes cannot be hashed, and the steps keep their operands alive.
        self._slots = {id(each): register(each) for step in steps for each in _operands(step) if each is not None}

    def launch(self, stream: interface.Stream, registers: Registers) -> None:
        with self._call("program_launch"):
            values = self._snapshot(registers)
            _submit(stream, self._bind(values, values))

    def capture(self, registers: Registers) -> "Graph":
        with self._call("capture"):
            captured = self._snapshot(registers)
            try:
                self._bind(captured, captured)
            except DeviceError as error:
                raise CaptureError(f"the steps could not be captured: {error}") from error
            return Graph(self._calls, lambda current: self._bind(captured, self._snapshot(current)))

    def _snapshot(self, registers: Registers) -> libraries.Values:
        values: list[int] = registers.tolist()
        return lambda operand: values[self._slots[id(operand)]]

    def _bind(self, fixed: libraries.Values, moved: libraries.Values) -> list[Work]:
        work: list[Work] = []
        for step in self._steps:
            if isinstance(step, Gemm):
                work.append(functools.partial(libraries.gemm, step, fixed, self._machine.memory))
            elif isinstance(step, Convolution):
                work.append(functools.partial(libraries.convolution, step, fixed, self._machine.memory))
            elif fixed(step.blocks):
                value = moved if step.movable else fixed
                work.append(self._bind_launch(step, value(step.blocks), list(map(value, step.arguments))))
        return work

    def _bind_launch(self, step: Launch, blocks: int, arguments: list[int]) -> Work:
        for what, asked, least, most in (
            ("blocks", blocks, 1, _MAX_BLOCKS),
            ("threads", step.threads, 1, _MAX_THREADS),
            ("bytes of shared memory", step.shared_bytes, 0, self._machine.traits.shared_bytes),
        ):
            if not least <= asked <= most:
                raise DeviceError(f"kernel '{step.kernel.name}' asks for {asked} {what}, where {least} to {most} fit.")
        kernel, seed = self._machine.kernels[step.kernel], self._machine.generator.getrandbits(64)
        return functools.partial(kernel.run, arguments, blocks, step.threads, step.shared_bytes, step.overlaps, seed)


class Graph(Handle):
    def __init__(self, calls: Calls, bind: Callable[[Registers], list[Work]]) -> None:
        super().__init__(calls, "graph")
        self._bind = bind

    def launch(self, stream: interface.Stream, registers: Registers) -> None:
        with self._call("graph_launch"):
            _submit(stream, self._bind(registers))


def _submit(stream: interface.Stream, work: Sequence[Work]) -> None:
    if not isinstance(stream, Stream):
        raise DeviceError("the stream belongs to another device than the emulator.")
    for item in work:
        stream.submit(item)
