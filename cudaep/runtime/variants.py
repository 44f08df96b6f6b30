"""A plan holds the kernels for all sizes, and a call waits only for those that its own sizes need."""

from collections.abc import Callable, Sequence

import numpy as np

from cudaep import watch
from cudaep.device.interface import Device, Graph, Program, Registers, Stream
from cudaep.observe.metrics import Metrics
from cudaep.plan.sizes import Dim, hint
from cudaep.plan.steps import Command, Kernel, Launch, Operand, Step


def _kernels_of(commands: Sequence[Command]) -> list[Kernel]:
    return [command.kernel for command in commands if isinstance(command, Launch)]


def _without(commands: Sequence[Command], absent: set[Kernel]) -> list[Command]:
    return [each for each in commands if not (isinstance(each, Launch) and each.kernel in absent)]


class Variants:
    """The kernels of a plan's steps. Those of the sizes that it was made for begin to compile at once."""

    def __init__(self, device: Device, steps: Sequence[Step], metrics: Metrics) -> None:
        self._device, self._steps, self._metrics = device, steps, metrics
        if absent := device.uncompiled(_kernels_of(steps)):
            launches = (step for step in steps if isinstance(step, Launch) and step.kernel in absent)
            likely = [step.kernel for step in launches if not isinstance(step.blocks, Dim) or hint(step.blocks)]
            metrics.kernels_compiled += device.compile_behind(likely)

    def prepare(self) -> None:
        """For time to spare: loads what is compiled, has the rest compiled, and starts the libraries."""
        kernels = _kernels_of(self._steps)
        self._metrics.kernels_compiled += self._device.compile_behind(kernels)
        self._device.program(_without(self._steps, self._device.uncompiled(kernels)), lambda _: 0).close()

    def complete(self) -> None:
        """Afterwards no size waits for a compile."""
        self._metrics.kernels_compiled += self._device.load(_kernels_of(self._steps))

    def program(self, register: Callable[[Operand], int], commands: Sequence[Command]) -> Program:
        if self._device.uncompiled(_kernels_of(commands)):
            return _Incomplete(self._device, commands, register, self._metrics)
        return watch.program(self._device, commands, register)


class _Incomplete:
    """It leaves out the launches whose kernels are still to be compiled, for as long as their grids are empty."""

    def __init__(
        self, device: Device, commands: Sequence[Command], register: Callable[[Operand], int], metrics: Metrics
    ) -> None:
        self._device, self._commands, self._register, self._metrics = device, commands, register, metrics
        self._program: Program | None = None
        self._grids = np.empty(0, np.intp)  # the registers of what is left out

    def _serving(self, registers: Registers) -> Program:
        if self._program is None or registers[self._grids].any():
            device, commands = self._device, self._commands
            grids = [(each.kernel, self._register(each.blocks)) for each in commands if isinstance(each, Launch)]
            needed = [kernel for kernel, grid in grids if registers[grid]]
            self._metrics.kernels_compiled += device.load(needed)
            absent = device.uncompiled([kernel for kernel, _ in grids]).difference(needed)
            self._metrics.kernels_compiled += device.compile_behind([kernel for kernel, _ in grids])
            self._program = watch.program(device, _without(commands, absent), self._register)
            self._grids = np.array(list({grid for kernel, grid in grids if kernel in absent}), np.intp)
        return self._program

    def launch(self, stream: Stream, registers: Registers) -> None:
        self._serving(registers).launch(stream, registers)

    def capture(self, registers: Registers) -> Graph:
        return self._serving(registers).capture(registers)

    def close(self) -> None:
        if self._program is not None:
            self._program.close()
