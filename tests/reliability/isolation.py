"""Runs each step on copies of its buffers that are allocations of their own, so that an overrun has nowhere to land.

A session packs its scratch into one arena and its weights into a few heaps, where a kernel that passes the end of one
tensor meets the next, and neither compute-sanitizer nor the emulator's guard pages can tell.
"""

import operator
import re
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from unittest import mock

import numpy as np

from cudaep import watch
from cudaep.device import open_device
from cudaep.errors import CaptureError
from cudaep.options import Options
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.plan import input_buffer, output_buffer
from cudaep.plan.steps import Address, Given, Launch, Step, Track
from cudaep.plan.tape import Tape
from cudaep.runtime.linked import Linked

_WIDEST_ACCESS = 16
_SAMPLED_BLOCKS = 4
_WHOLE = "recur", "attention_decode"  # whose blocks wait for each other, or leave their work to the last


def _extent(buffer):
    """Of a given address it is known only for inputs and outputs. The others stay where they are."""
    return Given(f"extent of {buffer.name}") if isinstance(buffer, Given) else buffer.nbytes


def _merged(ranges):
    merged = []
    for start, stop in sorted(each for each in ranges if each[0] < each[1]):
        if merged and start < merged[-1][1]:
            merged[-1][1] = max(merged[-1][1], stop)
        else:
            merged.append([start, stop])
    return merged


def _lead(device, start, nbytes):
    """The emulator guards only the page after an allocation, so there a copy goes as late in its own as it can."""
    if device.name != "emulator":
        return start % ALIGNMENT
    return (-nbytes - start % _WIDEST_ACCESS) % ALIGNMENT // _WIDEST_ACCESS * _WIDEST_ACCESS + start % _WIDEST_ACCESS


class _Alone:
    """One step, with registers of its own."""

    def __init__(self, device, step, register):
        self.step, self._device, self._operands = step, device, []
        self.program = device.program([step], self._own_register)
        self._sources = [register(operand) for operand in self._operands]
        self._addresses = [
            (index, register(operand.offset), register(_extent(operand.buffer)), operand.span)
            for index, operand in enumerate(self._operands)
            if isinstance(operand, Address)
        ]
        self.grid = register(step.blocks if isinstance(step, Launch) else getattr(step, "batch", 1))

    def _own_register(self, operand):
        self._operands.append(operand)
        return len(self._operands) - 1

    def run(self, stream, registers):
        values, ranges = registers[self._sources], {}
        for index, offset, extent, span in self._addresses:
            base, span = int(values[index] - registers[offset]), span or range(int(registers[extent]))
            ranges[index] = base + span.start, base + span.stop
        with ExitStack() as stack:
            copies = []
            for start, stop in _merged(ranges.values()):
                lead = _lead(self._device, start, stop - start)
                allocation = self._device.allocate(lead + stop - start)
                stack.callback(self._device.free, allocation)
                stream.copy(allocation + lead, start, stop - start)
                copies.append((start, allocation + lead, stop - start))
                for index, (first, last) in ranges.items():
                    if start <= first < last <= stop:
                        values[index] += allocation + lead - start
            self.program.launch(stream, values)
            for home, copy, nbytes in copies:
                stream.copy(home, copy, nbytes)
            stream.wait()


class _StepByStep:
    def __init__(self, steps, watcher):
        self._steps, self._watcher = steps, watcher

    def launch(self, stream, registers):
        for each in self._steps:
            if registers[each.grid]:
                name = each.step.kernel.name if isinstance(each.step, Launch) else type(each.step).__name__
                self._watcher.begun.append(name)
                each.run(stream, registers)
                self._watcher.ended += 1

    def capture(self, registers):
        raise CaptureError("the steps run one by one.")

    def close(self):
        for each in self._steps:
            each.program.close()


def _sampled(step):
    """In the heavy kernels, only the first blocks work. The grid stays, and with it each one's share."""
    if step.kernel.name in _WHOLE or not re.search(
        r"mma.cuh|packed.cuh|weights.cuh|attention.cuh|integer.cuh", step.kernel.source
    ):
        return step
    source = re.sub(r"__global__[^{]*\{", rf"\g<0> if (blockIdx.x >= {_SAMPLED_BLOCKS}) return;", step.kernel.source)
    return replace(step, kernel=replace(step.kernel, source=source))


class _Watcher:
    def __init__(self, sampled):
        self.begun, self.ended, self._sampled = [], 0, sampled

    def span(self, *_):
        return nullcontext()

    def program(self, device, commands, register):
        if not all(
            isinstance(each, Step) and getattr(each, "track", Track.COMPUTE) is Track.COMPUTE for each in commands
        ):
            return device.program(commands, register)  # a paged run, whose copies and fences are what is checked
        steps = [_sampled(step) for step in commands if isinstance(step, Launch)] if self._sampled else commands
        return _StepByStep([_Alone(device, step, register) for step in steps], self)


def launch_alone(arrays, call):
    """For a kernel that is no step of a plan. `call` turns the addresses of `arrays` into a step and its values."""
    device, addresses = open_device(Options().device), []
    with ExitStack() as stack:
        stream = stack.enter_context(closing(device.stream()))
        for array in arrays:
            lead = _lead(device, 0, array.nbytes)
            stack.callback(device.free, allocation := device.allocate(lead + array.nbytes))
            addresses.append(allocation + lead)
            stream.upload(addresses[-1], array.ctypes.data, array.nbytes)
        step, values = call(*addresses)
        step = replace(step, blocks=0, arguments=tuple(range(1, len(values))))
        watch.watcher.begun.append(step.kernel.name)
        stack.enter_context(closing(device.program([step], operator.index))).launch(stream, np.array(values, np.int64))
        for array, address in zip(arrays, addresses, strict=True):
            stream.download(array.ctypes.data, address, array.nbytes)
        stream.wait()
        watch.watcher.ended += 1


@contextmanager
def isolated(sampled=False):
    """For the sessions that are opened within. It gives the names of the steps `begun`, and how many `ended`.

    If `sampled`, the answers are wrong: cuBLASLt and cuDNN are left out, and most blocks of the largest kernels. That
    serves racecheck, which looks within blocks, is slow, and crashes in cuBLASLt.
    """
    register, shaped = Tape.register, Linked.shaped

    def register_with_extent(tape, operand):
        if isinstance(operand, Address):
            register(tape, operand.offset)
            register(tape, _extent(operand.buffer))
        return register(tape, operand)

    def shaped_with_extents(linked, symbols, inputs):
        found = shaped(linked, symbols, inputs)
        buffers = [*map(input_buffer, range(len(inputs))), *map(output_buffer, range(len(linked.plan.outputs)))]
        for buffer, (_, _, nbytes) in zip(buffers, found.arrays, strict=True) if found and inputs else ():
            if (at := linked._tape.find(_extent(buffer))) is not None:
                found.registers[at] = nbytes
        return found

    with (
        mock.patch.object(Tape, "register", register_with_extent),
        mock.patch.object(Linked, "shaped", shaped_with_extents),
        mock.patch.object(Linked, "_loosen", lambda *_: None),
        mock.patch.object(watch, "watcher", _Watcher(sampled)) as watcher,
    ):
        yield watcher
