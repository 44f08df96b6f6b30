"""Steps bound to registers, and their recordings."""

import ctypes
import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cudaep.device import interface
from cudaep.device.emulator import libraries
from cudaep.device.emulator.calls import Calls, Handle
from cudaep.device.emulator.compiler import HostKernel
from cudaep.device.emulator.memory import Memory
from cudaep.device.emulator.streams import Fence, Queue, Scheduler, Stream, Work
from cudaep.device.interface import Registers
from cudaep.errors import CaptureError, DeviceError
from cudaep.plan.steps import Command, Convolution, Gemm, Kernel, Launch, Operand, Record, Track, Upload, Wait
from cudaep.plan.traits import Traits

_MAX_BLOCKS = 2**31 - 1
_MAX_THREADS = 1024


@dataclass(frozen=True)
class OnCopyTrack:
    work: Work


Bound: TypeAlias = Work | OnCopyTrack | Upload | Record | Wait


@dataclass(frozen=True)
class Machine:
    """What steps run on."""

    traits: Traits
    memory: Memory
    kernels: Mapping[Kernel, HostKernel]
    generator: random.Random
    scheduler: Scheduler

    def submit(self, stream: interface.Stream, work: Sequence[Bound]) -> None:
        """Each launch has a copy track of its own, so that only fences order it."""
        if not isinstance(stream, Stream):
            raise DeviceError("the stream belongs to another device than the emulator.")
        stream.require_open()
        tracks = {Track.COMPUTE: stream.queue, Track.COPY: Queue()}
        fences: dict[int, Fence] = {}
        for item in work:
            if isinstance(item, Record):
                fences[item.fence] = tracks[item.track].fence()
            elif isinstance(item, Wait):
                self.scheduler.submit(tracks[item.track], fences[item.fence])
            elif isinstance(item, Upload):
                self.scheduler.submit(tracks[Track.COPY], functools.partial(self._upload, item))
            elif isinstance(item, OnCopyTrack):
                self.scheduler.submit(tracks[Track.COPY], item.work)
            else:
                self.scheduler.submit(stream.queue, item)

    def _upload(self, step: Upload) -> None:
        for address in step.target, step.source:
            self.memory.require(address, step.nbytes, "upload")
        ctypes.memmove(step.target, step.source, step.nbytes)


def _operands(step: Command) -> Iterator[Operand | None]:
    if isinstance(step, Upload | Record | Wait):
        return
    if isinstance(step, Launch):
        yield from (step.blocks, *step.arguments, *(operand for each in step.maps for operand in each.operands))
        return
    yield from (step.workspace, step.workspace_bytes, step.bias)
    if isinstance(step, Gemm):
        yield from (step.batch, step.m, step.n, step.k)
        for matrix in filter(None, (step.a, step.b, step.out, step.residual)):
            yield from (matrix.address, matrix.leading, matrix.batch_stride)
    else:
        yield from (step.x, step.w, step.out, step.residual)
        yield from (*step.x_shape, *step.w_shape, *step.out_shape, *step.pads_before, *step.pads_after)


def _map_words(values: list[int]) -> list[int]:
    """As copy_engine.cuh reads them, and within the driver's limits."""
    (address, itemsize, tf32, rank), shape, box, strides = values[:4], values[4:9], values[9:14], values[14:]
    sound = all(0 < size <= 2**32 for size in shape) and max(box) <= 256 and box[0] * itemsize in (16, 32, 64, 128)
    if not sound or any(each % 16 or each < 0 for each in (address, *strides)):
        raise DeviceError(f"the copy engine cannot read a tensor that is described by {values}.")
    return [address, itemsize | tf32 << 16 | rank << 32, *values[4:]]


class Program(Handle):
    def __init__(
        self, calls: Calls, machine: Machine, steps: Sequence[Command], register: Callable[[Operand], int]
    ) -> None:
        super().__init__(calls, "program")
        self._machine = machine
        self._steps = tuple(steps)
        # Sizes cannot be hashed, and the steps keep their operands alive.
        self._slots = {id(each): register(each) for step in steps for each in _operands(step) if each is not None}

    def launch(self, stream: interface.Stream, registers: Registers) -> None:
        with self._call("program_launch"):
            values = self._snapshot(registers)
            self._machine.submit(stream, self._bind(values, values))

    def capture(self, registers: Registers) -> "Graph":
        with self._call("capture"):
            captured = self._snapshot(registers)
            try:
                self._bind(captured, captured)
            except DeviceError as error:
                raise CaptureError(f"the steps could not be captured: {error}") from error
            return Graph(self._calls, self._machine, lambda current: self._bind(captured, self._snapshot(current)))

    def _snapshot(self, registers: Registers) -> libraries.Values:
        values: list[int] = registers.tolist()
        return lambda operand: values[self._slots[id(operand)]]

    def _bind(self, fixed: libraries.Values, moved: libraries.Values) -> list[Bound]:
        work: list[Bound] = []
        for step in self._steps:
            if isinstance(step, Upload | Record | Wait):
                work.append(step)
            elif isinstance(step, Gemm):
                work.append(functools.partial(libraries.gemm, step, fixed, self._machine.memory))
            elif isinstance(step, Convolution):
                work.append(functools.partial(libraries.convolution, step, fixed, self._machine.memory))
            elif fixed(step.blocks):
                value = moved if step.movable else fixed
                maps = [word for each in step.maps for word in _map_words(list(map(value, each.operands)))]
                launch = self._bind_launch(step, value(step.blocks), [*maps, *map(value, step.arguments)])
                work.append(launch if step.track is Track.COMPUTE else OnCopyTrack(launch))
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
        blocks = 1 if step.cooperative else blocks
        return functools.partial(kernel.run, arguments, blocks, step.threads, step.shared_bytes, step.overlaps, seed)


class Graph(Handle):
    def __init__(self, calls: Calls, machine: Machine, bind: Callable[[Registers], list[Bound]]) -> None:
        super().__init__(calls, "graph")
        self._machine, self._bind = machine, bind

    def launch(self, stream: interface.Stream, registers: Registers) -> None:
        with self._call("graph_launch"):
            self._machine.submit(stream, self._bind(registers))
