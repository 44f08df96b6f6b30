"""How each array of a call reaches the plan, and the graph that replays that."""

import math
from enum import IntEnum
from typing import Any

import numpy as np

from cudaep.device.interface import Graph
from cudaep.dtypes import Array, DType
from cudaep.kernels.transfer import blocks_for
from cudaep.memory.pinned import PinnedBlock
from cudaep.observe.metrics import Metrics
from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.sizes import round_up
from cudaep.runtime.linked import Shaped
from cudaep.runtime.recent import Recent

MAILBOX_BYTES = 1 << 20  # a session's fixed pinned memory: the fault word, then small host arrays
SMALL_OUTPUT_BYTES = 32 << 10  # above this, lending pinned memory beats copying out of the mailbox
IN_PLACE_BYTES = 4 << 20  # below this a copy takes a few microseconds, and frees the graph from the address
SIGNAL_OFFSET = 128  # in the mailbox
CACHED_ROUTES = 128
LEAST_ROOM = 256 << 10  # holds a mask of 32,768 tokens


class Way(IntEnum):
    """A positive number in the place of one of these is the address of an array that the plan uses in place."""

    STAGED = 0  # a dense device array, moved by the graph
    HOST = -1
    STRIDED = -2  # moved outside the graph
    UNWANTED = -3


def room(nbytes: int) -> int:
    """What is set aside for an array with a loose axis, so that it can grow and move no other."""
    return max(1 << (nbytes - 1).bit_length(), LEAST_ROOM) if nbytes < IN_PLACE_BYTES else nbytes


def _room_of(shaped: Shaped, index: int) -> int:
    nbytes = shaped.arrays[index][2]
    return round_up(room(nbytes) if index in shaped.linked.loose else nbytes, ALIGNMENT)


def arena_offsets(shaped: Shaped, ways: tuple[int, ...]) -> list[int]:
    """Where each array that is not used in place lies, behind the scratch; then the end of the last."""
    offsets = [shaped.scratch_bytes]
    for index, way in enumerate(ways):
        offsets.append(offsets[-1] + (0 if way > 0 else _room_of(shaped, index)))
    return offsets


def least_arena_bytes(shaped: Shaped) -> int:
    """With every large array used in place."""
    return arena_offsets(shaped, tuple(int(nbytes >= IN_PLACE_BYTES) for _, _, nbytes in shaped.arrays))[-1]


class Route:
    """Arrays are numbered as in `Shaped.arrays`."""

    def __init__(
        self, shaped: Shaped, ways: tuple[int, ...], signals: bool, offsets: list[int], arena: int, mailbox: PinnedBlock
    ) -> None:
        self._shaped, self._ways, self._mailbox = shaped, ways, mailbox
        self.linked = linked = shaped.linked
        self.registers = registers = shaped.registers.copy()
        self.cells = registers.data  # the same memory, several times quicker to write a number to
        self.graph: Graph | None = None
        self.launched = False
        self.uncapturable = False
        self.htod_bytes = 0
        self.near: list[int] = []
        self.mail_in: dict[int, Array] = {}
        self.mail_out: dict[int, Array] = {}
        self.uploads: list[tuple[int, DType]] = []
        self.loans: list[int] = []
        self.staged: list[tuple[int, int]] = []  # with the register for its address
        self.strided_in: list[int] = []
        self.strided_out: list[int] = []
        self._loose_shapes = {index: shaped.arrays[index][0] for index in linked.loose}
        self._fits = True

        used, memory = ALIGNMENT, mailbox.array
        arrays = zip(ways, shaped.arrays, linked.ports, offsets, strict=False)
        for index, (way, (shape, dtype, nbytes), port, offset) in enumerate(arrays):
            inward, moved = index < linked.inputs, False
            self.near.append(way if way > 0 else arena + offset)
            registers[port.near] = self.near[-1]
            if way == Way.HOST:
                self.htod_bytes += nbytes * inward
                end = used + offsets[index + 1] - offset
                moved = end <= MAILBOX_BYTES and (inward or nbytes <= SMALL_OUTPUT_BYTES)
                if moved:
                    (self.mail_in if inward else self.mail_out)[index] = np.ndarray(shape, dtype, memory, used)
                    registers[port.far] = mailbox.device_address + used
                    used = end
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
        self.signal = 0  # the address of a word that the graph sets last, which the host sees sooner than its end
        if signals and linked.is_short and all(way > 0 or way == Way.UNWANTED for way in ways):
            self.signal = mailbox.address + SIGNAL_OFFSET
            registers[linked.signal], registers[linked.ports[-1].blocks] = mailbox.device_address + SIGNAL_OFFSET, 1
        self.arena_bytes = offsets[-1]
        self.epoch = linked.bind(registers)

    def stretch(self, arrays: list[Any]) -> bool:
        """Follows the loose axes of arrays that fit their room. False if its graph cannot serve them."""
        shapes = {index: arrays[index].shape for index in self._loose_shapes}
        if shapes == self._loose_shapes:
            return self._fits
        registers = self.registers
        for index, shape in shapes.items():
            port, dtype = self.linked.ports[index], self._shaped.arrays[index][1]
            before, nbytes = math.prod(self._loose_shapes[index]) * dtype.itemsize, math.prod(shape) * dtype.itemsize
            if self._ways[index] == Way.HOST:
                self.htod_bytes += nbytes - before
            if index in self.mail_in:
                start = registers.item(port.far) - self._mailbox.device_address
                self.mail_in[index] = np.ndarray(shape, dtype, self._mailbox.array, start)
            if registers.item(port.nbytes):
                registers[port.nbytes] = nbytes
                registers[port.blocks] = registers.item(port.blocks) + blocks_for(nbytes) - blocks_for(before)
        self._loose_shapes = shapes
        self._fits = self.linked.stretch(self._shaped, registers, shapes)
        return self._fits


class Routes(Recent[tuple[Shaped, tuple[int, ...], bool], Route]):
    """By shapes, ways and `signals`. While `version` stands still, the latest route is as its call left it."""

    def __init__(self, metrics: Metrics) -> None:
        super().__init__(CACHED_ROUTES)
        self._metrics, self.version = metrics, 0

    def forget(self) -> None:
        """The memory whose addresses they hold has moved."""
        self._metrics.invalidations += sum(route.graph is not None for route in self.entries.values())
        self.entries.clear()
        self.version += 1
