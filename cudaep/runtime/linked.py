"""A plan joined to a device: its weights placed, its kernels loaded and its operands in registers."""

import functools
import math
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, replace

import numpy as np

from cudaep.cancellation import checkpoint
from cudaep.device.interface import Device, Program, Registers
from cudaep.dtypes import DType
from cudaep.errors import OutOfMemoryError
from cudaep.kernels import clock, transfer
from cudaep.observe.metrics import Metrics
from cudaep.plan.plan import SCRATCH, Plan, input_buffer, output_buffer
from cudaep.plan.sizes import LARGEST, hint, hints
from cudaep.plan.steps import FAULT, Address, Given, Launch, Operand, Scratch, Step, operands_of
from cudaep.plan.tape import Tape
from cudaep.residency.binding import Binding
from cudaep.residency.holder import Holder
from cudaep.residency.landing import LEAST_MODEL_BYTES
from cudaep.residency.uses import Reading, reading_of, uses_of
from cudaep.runtime.meanwhile import meanwhile
from cudaep.runtime.variants import Variants
from cudaep.units import spelled

MOST_MOVED_STEPS = 4  # patching one in a graph costs about as much as launching it
SHORT_STEPS = 16  # up to this many, a microsecond at either end of a call matters
_SIGNAL = Given("signal")
_MOST_BYTES = 1 << 48  # no device addresses more, and sums of such sizes still fit a register


def _require_addressable(nbytes: int) -> None:
    if nbytes > _MOST_BYTES:
        raise OutOfMemoryError(f"no device has room for {spelled(nbytes)}. Check the inputs that give shapes.")


@dataclass(frozen=True)
class Port:
    """The registers of one input or output. Steps use `near`; a transfer moves `nbytes` between there and `far`."""

    near: int
    far: int
    nbytes: int
    blocks: int  # of its transfer, which it shares with other ports


@dataclass(frozen=True, eq=False)
class Shaped:
    """A plan, evaluated for one set of shapes."""

    linked: "Linked"
    registers: Registers
    arrays: list[tuple[tuple[int, ...], DType, int]]  # shape, type and bytes: the inputs, then the outputs
    scratch_bytes: int


class Linked:
    """Weights may move, so their addresses are registers too. Those and `program` hold for one epoch of the holder."""

    def __init__(self, inputs: int, device: Device, holder: Holder, metrics: Metrics, plan: Plan) -> None:
        self.plan, self.inputs = plan, inputs
        self._holder = holder
        _require_addressable(hint(plan.scratch_bytes))
        for dtype, shape in plan.outputs:
            _require_addressable(math.prod(hints(shape)) * dtype.itemsize)
        checkpoint()
        bases: dict[Reading, Given] = {}

        def locate(address: Address) -> Operand:
            if isinstance(address.buffer, Scratch):
                return plan.homes[address.buffer]
            return bases.setdefault(reading_of(address), Given(f"weight {len(bases)}"))

        self._tape = tape = Tape(locate)
        self.ports: list[Port] = []
        self._steps = [
            *self._transfers([input_buffer(i) for i in range(inputs)], inward=True),
            *plan.steps,
            *self._transfers([output_buffer(i) for i in range(len(plan.outputs))], inward=False),
        ]
        self.scratch, self.fault = tape.register(SCRATCH), tape.register(FAULT)
        self._symbols = [tape.register(symbol) for symbol in plan.symbols]
        self._guards = [(tape.register(guard.size), guard.test == "==", guard.holds) for guard in plan.guards]
        self._outputs = [[tape.register(size) for size in shape] for _, shape in plan.outputs]
        self._scratch_bytes = tape.register(plan.scratch_bytes)
        self.loose: dict[int, list[int]] = {}  # by input, the axes that may change between the replays of a graph
        self._loose_registers: list[tuple[int, int, int]] = []  # with the input and the axis
        self._moved_grids: list[int] = []
        self._loosen([set(map(tape.register, operands_of(step))) for step in self._steps])
        self.is_short, self.signal = len(plan.steps) <= SHORT_STEPS, tape.register(_SIGNAL)
        for reading in clock.READINGS.values():
            for operand in operands_of(reading):
                tape.register(operand)
        checkpoint()
        self.arithmetic = tape.finish()
        self.variants = Variants(device, self._steps, metrics)
        self.uses = uses_of(self._steps)
        self._bases = [bases[use.reading] for use in self.uses]
        self._binding: Binding | None = None
        self._program: Program | None = None
        self._placed: tuple[Registers, Registers]  # the registers that follow the placement, and their values
        metrics.plans += 1

    def _loosen(self, read: list[set[int]]) -> None:
        """A decoder's mask grows on every call, and only the step that sums it needs to know."""
        sizes = {self._scratch_bytes, *(size for shape in self._outputs for size in shape)}
        for symbol, (index, axis) in () if self._tape.recipes else self.plan.lone_axes.items():
            following = self._tape.following(self._symbols[symbol])
            readers = {at: step for at, step in enumerate(self._steps) if not following.isdisjoint(read[at])}
            moved = {at: step for at, step in readers.items() if isinstance(step, Launch)}
            few = len(readers) <= min(MOST_MOVED_STEPS, len(self.plan.steps) // 2)
            if few and len(moved) == len(readers) and following.isdisjoint(sizes):
                self.loose.setdefault(index, []).append(axis)
                self._loose_registers.append((self._symbols[symbol], index, axis))
                for at, step in moved.items():
                    self._steps[at] = replace(step, movable=True)
                    self._moved_grids.append(self._tape.register(step.blocks))

    def _transfers(self, buffers: list[Given], inward: bool) -> list[Step]:
        steps: list[Step] = []
        for first in range(0, len(buffers), transfer.PORTS):
            blocks, moves = Given(f"blocks for {buffers[first].name}"), []
            for near in buffers[first : first + transfer.PORTS]:
                far, nbytes = Given(f"far {near.name}"), Given(f"bytes of {near.name}")
                moves.append((near, far, nbytes) if inward else (far, near, nbytes))
                self.ports.append(Port(*map(self._tape.register, (near, far, nbytes, blocks))))
            is_last = not inward and first + transfer.PORTS >= len(buffers)
            steps.append(transfer.transfer(blocks, moves, "inputs" if inward else "outputs", _SIGNAL if is_last else 0))
        return steps

    def admit(self, *reserves: int) -> None:
        """As the holder's, for this plan's weights. While a large model first loads, the steps are made ready too."""
        long = not self._holder.placement.places and sum(use.weight.nbytes for use in self.uses) >= LEAST_MODEL_BYTES
        with meanwhile(self.variants.prepare) if long else nullcontext():
            self.uses = self._holder.loader.settle(self.uses, lambda uses: self._holder.admit(uses, *reserves))

    def _bound(self) -> Binding:
        if self._binding is None or self._binding.epoch != self._holder.epoch:
            self._binding = self._program = None
            self.admit()
            build = functools.partial(self.variants.program, self._tape.register)
            binding = Binding(self._holder, self._steps, self.uses, self._tape.register, build)
            addresses = (binding.addresses[use.reading] for use in self.uses)
            givens = binding.givens | dict(zip(self._bases, addresses, strict=True))
            self._placed = np.array(list(map(self._tape.register, givens))), np.array(list(givens.values()), np.int64)
            self._binding = binding
        return self._binding

    def bind(self, registers: Registers) -> int:
        """Makes the weights ready, completes the registers, and returns the epoch for which they hold."""
        epoch = self._bound().epoch
        registers[self._placed[0]] = self._placed[1]
        self.arithmetic.run(registers)
        return epoch

    @property
    def program(self) -> Program:
        """For the latest `bind`."""
        assert self._binding is not None and self._binding.epoch == self._holder.epoch
        if self._program is None:
            self._program = self._binding.program()
        return self._program

    def supply(self, registers: Registers, givens: Mapping[Given, int]) -> int:
        """`bind`, for a caller that places the plan's arrays by itself, and so has no ports."""
        for given, value in givens.items():
            if (register := self._tape.find(given)) is not None:
                registers[register] = value
        return self.bind(registers)

    def _admits(self, registers: Registers) -> bool:
        value = registers.item
        for register, equality, holds in self._guards:
            if (value(register) == 0 if equality else value(register) >= 0) != holds:
                return False
        return True

    def stretch(self, shaped: Shaped, registers: Registers, shapes: Mapping[int, tuple[int, ...]]) -> bool:
        """Takes the loose axes from `shapes`. False if a guard then fails, or other steps run than for `shaped`."""
        for register, index, axis in self._loose_registers:
            registers[register] = shapes[index][axis]
        self.arithmetic.run(registers)
        for grid in self._moved_grids:
            if (registers.item(grid) == 0) != (shaped.registers.item(grid) == 0):
                return False
        return self._admits(registers)

    def shaped(self, symbols: list[int], inputs: list[tuple[tuple[int, ...], DType]]) -> Shaped | None:
        """None if a guard fails."""
        registers = self.arithmetic.registers()
        registers[self._symbols] = np.array(symbols, np.int64)
        self.arithmetic.run(registers)
        for target, recipe, operands in self._tape.recipes:
            if abs(size := recipe(*registers[operands].tolist())) >= LARGEST:
                return None
            registers[target] = size
            self.arithmetic.run(registers)
        if not self._admits(registers):
            return None
        value = registers.item
        outputs = [
            (tuple(map(value, shape)), dtype)
            for shape, (dtype, _) in zip(self._outputs, self.plan.outputs, strict=True)
        ]
        arrays = [(shape, dtype, math.prod(shape) * dtype.itemsize) for shape, dtype in inputs + outputs]
        for _, _, nbytes in arrays:
            _require_addressable(nbytes)
        return Shaped(self, registers, arrays, value(self._scratch_bytes))
