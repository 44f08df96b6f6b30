from collections.abc import Callable, Sequence

from cudaep.device import interface
from cudaep.device.cuda.context import Context
from cudaep.device.cuda.function import Function
from cudaep.device.cuda.gemm import Multiplier
from cudaep.device.cuda.graph import Graph
from cudaep.device.cuda.recorder import Recorder
from cudaep.plan.steps import Command, Convolution, Kernel, Operand

class Program:
    def __init__(
        self,
        context: Context,
        steps: Sequence[Command],
        register: Callable[[Operand], int],
        functions: dict[Kernel, Function],
        multipliers: list[Multiplier],
        prepare_convolution: Callable[[Convolution, Callable[[Operand], int]], object],
        recorder: Recorder,
    ) -> None: ...
    def launch(self, stream: interface.Stream, registers: interface.Registers) -> None: ...
    def capture(self, registers: interface.Registers) -> Graph: ...
    def close(self) -> None: ...
