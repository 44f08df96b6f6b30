"""The `Device` interface on an NVIDIA GPU."""

import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from cudaep.device import interface
from cudaep.device.cuda.context import Context
from cudaep.device.cuda.gemm import Multiplier
from cudaep.device.cuda.lane import Lane
from cudaep.device.cuda.loader import Loader
from cudaep.device.cuda.memory import Memory
from cudaep.device.cuda.preload import preload
from cudaep.device.cuda.program import Program
from cudaep.device.cuda.recorder import Recorder
from cudaep.device.cuda.stream import Event, Stream
from cudaep.plan.steps import Command, Convolution, Kernel, Launch, Operand

if TYPE_CHECKING:
    from cudaep.device.cuda.convolution import Convolutions

DLPACK_CUDA = 2


class CudaDevice(Memory):
    def __init__(self, context: Context) -> None:
        self._context, ordinal = context, context.ordinal
        super().__init__(self._context)
        self.name = f"cuda:{ordinal}"
        self.description = self._context.description
        self.traits = self._context.traits
        self.dlpack_device = (DLPACK_CUDA, ordinal)
        self._loader = Loader(self._context)
        self._recorder = Recorder(self._context)
        self._multipliers: list[Multiplier] = []
        self._convolutions: Convolutions | None = None
        self._convolutions_lock = threading.Lock()
        threading.Thread(target=preload, name="cudaep-preload").start()

    def used_bytes(self) -> int:
        from cudaep.device.cuda import nvml

        return nvml.used_bytes(self._context.uuid)

    def status(self) -> dict[str, float]:
        from cudaep.device.cuda import nvml

        return nvml.status(self._context.uuid)

    def event(self) -> Event:
        return Event(self._context)

    def stream(self) -> Stream:
        return Stream(self._context)

    def lane(self, stream: interface.Stream, events: list[interface.Event]) -> Lane:
        return Lane(self._context, self._loader, stream, events)

    def borrow_stream(self, handle: int) -> Stream:
        return Stream(self._context, handle)

    def wait(self) -> None:
        self._context.wait()

    def load(self, kernels: Sequence[Kernel]) -> int:
        _, compiled = self._loader.load(kernels)
        return compiled

    def uncompiled(self, kernels: Sequence[Kernel]) -> set[Kernel]:
        return self._loader.uncompiled(kernels)

    def compile_behind(self, kernels: Sequence[Kernel]) -> int:
        return self._loader.compile_behind(kernels)

    def program(self, steps: Sequence[Command], register: Callable[[Operand], int]) -> Program:
        functions, _ = self._loader.load(step.kernel for step in steps if isinstance(step, Launch))
        return Program(
            self._context, steps, register, functions, self._multipliers, self._prepare_convolution, self._recorder
        )

    def _prepare_convolution(self, step: Convolution, register: Callable[[Operand], int]) -> object:
        # Importing cuDNN takes long, and many models have no convolution.
        from cudaep.device.cuda.convolution import Convolutions

        with self._convolutions_lock:
            if self._convolutions is None:
                self._convolutions = self._context.call(Convolutions)
            convolutions = self._convolutions
        return self._context.call(lambda: convolutions.prepare(step, register))
