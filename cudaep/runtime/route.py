"""How each array of a call reaches the plan, and the graph that replays that."""

from enum import IntEnum

import numpy as np

from cudaep.device.dlpack import Borrowed
from cudaep.device.interface import Graph
from cudaep.dtypes import Array, DType
from cudaep.kernels.transfer import blocks_for
from cudaep.memory.arena import ALIGNMENT, round_up
from cudaep.memory.pinned import PinnedBlock
from cudaep.runtime.linked import Shaped

MAILBOX_BYTES = 1 << 20  # a session's fixed pinned memory: the fault word, then small host arrays
SMALL_OUTPUT_BYTES = 32 << 10  # above this, lending pinned memory beats copying out of the mailbox
IN_PLACE_BYTES = 4 << 20  # below this a copy takes a few microseconds, and frees the graph from the address


class Way(IntEnum):
    """A positive number in the place of one of these is the address of an array that the plan uses in place."""

    STAGED = 0  # a dense device array, moved by the graph
    HOST = -1
    STRIDED = -2  # moved outside the graph
    UNWANTED = -3


def way_of(address: int, nbytes: int) -> int:
    """For a dense device array."""
    return address if nbytes >= IN_PLACE_BYTES and address % 16 == 0 else Way.STAGED


def span(array: Borrowed) -> range:
    """The addresses from its first byte to its last."""
    if array.strides is None or not array.nbytes:
        return range(array.address, array.address + array.nbytes)
    reach = [
        (size - 1) * stride * array.dtype.itemsize for size, stride in zip(array.shape, array.strides, strict=True)
    ]
    low, high = sum(min(part, 0) for part in reach), sum(max(part, 0) for part in reach)
    return range(array.address + low, array.address + high + array.dtype.itemsize)


def overlap(a: Borrowed, b: Borrowed) -> bool:
    first, second = span(a), span(b)
    return max(first.start, second.start) < min(first.stop, second.stop)


def arena_offsets(shaped: Shaped, ways: tuple[int, ...]) -> list[int]:
    """Where each array that is not used in place lies, behind the scratch; then the end of the last."""
    offsets = [shaped.scratch_bytes]
    for way, (_, _, nbytes) in zip(ways, shaped.arrays, strict=True):
        offsets.append(offsets[-1] + (0 if way > 0 else round_up(nbytes, ALIGNMENT)))
    return offsets


class Route:
    """Arrays are numbered as in `Shaped.arrays`."""

    def __init__(self, shaped: Shaped, ways: tuple[int, ...], arena: int, mailbox: PinnedBlock) -> None:
        self.linked = linked = shaped.linked
        self.registers = registers = shaped.registers.copy()
        self.graph: Graph | None = None
        self.launched = False
        self.uncapturable = False
        self.htod_bytes = 0
        self.near: list[int] = []
        self.mail_in: list[tuple[int, Array]] = []
        self.mail_out: list[tuple[int, Array]] = []
        self.uploads: list[tuple[int, DType]] = []
        self.loans: list[int] = []
        self.staged: list[tuple[int, int]] = []  # with the register for its address
        self.strided_in: list[int] = []
        self.strided_out: list[int] = []

        used, memory = ALIGNMENT, mailbox.array
        arrays = zip(ways, shaped.arrays, linked.ports, arena_offsets(shaped, ways), strict=False)
        for index, (way, (shape, dtype, nbytes), port, offset) in enumerate(arrays):
            inward, moved = index < linked.inputs, False
            self.near.append(way if way > 0 else arena + offset)
            registers[port.near] = self.near[-1]
            if way == Way.HOST:
                self.htod_bytes += nbytes * inward
                moved = used + nbytes <= MAILBOX_BYTES and (inward or nbytes <= SMALL_OUTPUT_BYTES)
                if moved:
                    (self.mail_in if inward else self.mail_out).append((index, np.ndarray(shape, dtype, memory, used)))
                    registers[port.far] = mailbox.device_address + used
                    used += round_up(nbytes, ALIGNMENT)
                elif inward:
                    self.uploads.append((index, dtype))
                else:
                    self.loans.append(index)
                    moved = True
            elif way == Way.STAGED:
                self.staged.append((index, port.far))
                moved = True
            elif way == Way.STRIDED and nbytes:
                (self.strided_in if inward else self.strided_out).append(index)
            if moved:
                registers[port.nbytes] = nbytes
                registers[port.blocks] += blocks_for(nbytes)
        registers[linked.scratch], registers[linked.fault] = arena, mailbox.device_address
        linked.arithmetic.run(registers)
