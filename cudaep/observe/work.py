"""How many bytes each step touches, and how many operations its products take."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from cudaep.device.interface import Registers
from cudaep.plan.sizes import Dim, Size, product, same
from cudaep.plan.steps import Address, Command, Convolution, Gemm, Launch, Operand, Upload, operands_of
from cudaep.plan.tape import Tape
from cudaep.plan.weights import Weight


class Work(NamedTuple):
    nbytes: int
    flops: int


def kernel_of(command: Command) -> str:
    if isinstance(command, Launch):
        return command.kernel.name
    return {Gemm: "cuBLASLt", Convolution: "cuDNN", Upload: "copy engine"}.get(type(command), "")


def _touched(step: Launch) -> Dim:
    """Each tensor once, and whole. Which rows of a table are looked up is not known, so tables count for nothing."""
    sizes: dict[object, Dim] = {}
    for address in operands_of(step):
        if isinstance(address, Address) and not address.looked_up:
            part = address.span if isinstance(address.buffer, Weight) else None
            sizes[address.buffer, part] = len(part) if part else address.buffer.nbytes
    return sum(sizes.values())


def _sizes(command: Command) -> tuple[Dim, Dim]:
    match command:
        case Launch():
            return _touched(command), product(command.flops) if command.flops else 0
        case Gemm(batch=batch, m=m, n=n, k=k):
            matrices = (command.a, m * k), (command.b, k * n), (command.out, m * n), (command.residual, m * n)
            elements = sum(size * (1 if same(at.batch_stride, 0) else batch) for at, size in matrices if at)
            return elements * command.dtype.itemsize, 2 * batch * m * n * k
        case Convolution():
            x, w, out = map(product, (command.x_shape, command.w_shape, command.out_shape))
            elements = x + w + out * (2 if command.residual else 1)
            return elements * command.dtype.itemsize, 2 * out * product(command.w_shape[1:])
        case Upload():
            return command.nbytes, 0
    return 0, 0


class Works:
    """The work of some commands, for any call. `register` is that of their plan."""

    def __init__(self, commands: Sequence[Command], register: Callable[[Operand], int]) -> None:
        tape = Tape(lambda _: 0)
        sizes = [_sizes(command) for command in commands]
        self._results = [[tape.register(size) for size in pair] for pair in sizes]
        self._arithmetic = tape.finish()
        self._ours: list[int] = []
        self._theirs: list[int] = []
        for trace in {size.trace for pair in sizes for size in pair if isinstance(size, Size)}:
            for index, atom in enumerate(trace.atoms):
                if atom.kind == "symbol" and (found := tape.find(atom)) is not None:  # type: ignore[arg-type]
                    self._ours.append(found)
                    self._theirs.append(register(Size(trace, (((index,), 1),))))
        self._for_symbols = functools.cache(self._evaluate)

    def of(self, registers: Registers) -> list[Work]:
        """The same list for all calls with the same sizes."""
        return self._for_symbols(tuple(registers[self._theirs].tolist()))

    def _evaluate(self, symbols: tuple[int, ...]) -> list[Work]:
        registers = self._arithmetic.registers()
        registers[self._ours] = symbols
        self._arithmetic.run(registers)
        return [Work(*pair) for pair in registers[self._results].tolist()]
