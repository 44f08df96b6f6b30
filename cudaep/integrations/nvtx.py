"""NVTX ranges, for Nsight Systems and Nsight Compute."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager

import nvtx

from cudaep import watch
from cudaep.device.interface import Device, Graph, Program, Registers, Stream
from cudaep.observe.watching import Watching
from cudaep.plan.steps import Command, Operand, Record, Upload, Wait


def _range(name: str) -> AbstractContextManager[object]:
    return nvtx.annotate(name, domain="cudaep")  # type: ignore[no-any-return, unused-ignore]


class _Replays:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    def launch(self, stream: Stream, registers: Registers) -> None:
        with _range("replay"):
            self._graph.launch(stream, registers)

    def close(self) -> None:
        self._graph.close()


class _Steps:
    """Each step is a program of its own, unless fences tie them to copies."""

    def __init__(self, device: Device, commands: Sequence[Command], register: Callable[[Operand], int]) -> None:
        self._whole = device.program(commands, register)
        steps = [command for command in commands if not isinstance(command, Upload | Record | Wait)]
        if len(steps) < len(commands):
            self._parts = [("steps and streamed weights", self._whole)]
        else:
            self._parts = [(step.label, device.program([step], register)) for step in steps]

    def launch(self, stream: Stream, registers: Registers) -> None:
        with _range("launch"):
            for label, part in self._parts:
                with _range(label):
                    part.launch(stream, registers)

    def capture(self, registers: Registers) -> Graph:
        with _range("capture"):
            return _Replays(self._whole.capture(registers))

    def close(self) -> None:
        for program in self._whole, *(part for _, part in self._parts):
            program.close()


class Ranges(Watching):
    """Inside a `with` block, all sessions mark their loads, launches and replays, and each step that is launched."""

    def span(self, lane: watch.HostLane, name: str, nbytes: int) -> AbstractContextManager[object]:
        return _range(name)

    def program(self, device: Device, commands: Sequence[Command], register: Callable[[Operand], int]) -> Program:
        return _Steps(device, commands, register)
