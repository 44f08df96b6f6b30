"""Packing while loading: rectangles of a matrix are laid out dense in a staging area, and packed from there.

One stream does both, in order, so the area can be filled again at once.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field, replace

import numpy as np

from cudaep.device.interface import Device
from cudaep.errors import OutOfMemoryError, UnsupportedError
from cudaep.kernels.packing import MOST_ESCAPES, TILE_COLUMNS, TILE_ROWS, Packed, pack, pack_values
from cudaep.memory.arena import open_fixed_arena
from cudaep.memory.governor import Account, Role
from cudaep.memory.pinned import pinned_pool
from cudaep.plan.weights import Weight, clip, reach
from cudaep.residency.boxes import Box, boxes_of
from cudaep.residency.transfer import Call
from cudaep.residency.uses import aligned, usable

MOST_BYTES = 256 << 20  # holds any one weight
_COUNTER = np.dtype(np.uint32)


def _overflowed(weights: Iterable[Weight]) -> str:
    names = ", ".join(weight.name for weight in weights)
    return f"{names} did not fit the room for its packed form. Pass weight_compression='off'."


class PoolOverflow(UnsupportedError):
    """Some weights have more escapes than their samples promised. Nothing that was loaded may be used."""

    def __init__(self, larger: Mapping[Weight, Weight]) -> None:
        super().__init__(_overflowed(larger))
        self.larger = larger  # for each, the same with just the room that it needs


@dataclass(eq=False)
class Batch:
    """The boxes fill `nbytes` at `address`. Then the `packs` run."""

    address: int
    nbytes: int = 0
    boxes: list[Box] = field(default_factory=list)
    packs: list[Call] = field(default_factory=list)


def _in_columns(box: Box, row_bytes: int, columns: range) -> list[Box] | None:
    """Of a box whose target counts from a matrix's corner: what lies in those bytes of each row, with rows as short.

    None unless each of its axes goes along either the rows or the columns.
    """
    length, size = row_bytes // box.itemsize, box.itemsize
    row, column = divmod(box.target // size, length)
    if box.dense and not column and not box.shape[0] % length:
        box = box._replace(shape=(box.shape[0] // length, length), source_strides=(length, 1), strides=(length, 1))
    across = tuple(stride % length for stride in box.strides)
    if column + reach(box.shape, across) >= length:
        return None
    strides = tuple(stride // length * (len(columns) // size) + stride % length for stride in box.strides)
    box = box._replace(target=row * len(columns) + column * size - columns.start, strides=strides)
    found = clip(box.shape, across, columns.start // size - column, columns.stop // size - column)
    return [box.part(*each) for each in found]


def _rectangles(weight: Packed, most_bytes: int) -> Iterator[tuple[range, range, list[Box]]]:
    """Rows, columns, and the boxes that fill them dense from address 0. Cuts keep the source's runs long."""
    rows, columns, size = weight.planes.rows, weight.planes.columns, weight.dtype.itemsize
    dense, row_bytes = weight.dense, columns * size
    boxes = boxes_of(dense, 0)
    height, width = rows, columns
    if dense.nbytes > most_bytes:
        transposed = any(box.strides[-1] > 1 for box in boxes)
        cuttable = all(_in_columns(box, row_bytes, range(row_bytes)) is not None for box in boxes)
        fitting = most_bytes // size // (rows if transposed else TILE_ROWS)
        width = min(columns, max(fitting - fitting % TILE_COLUMNS, TILE_COLUMNS)) if cuttable else columns
        height = rows if rows * width * size <= most_bytes else most_bytes // (width * size * TILE_ROWS) * TILE_ROWS
    for top in range(0, rows, height):
        band = range(top, min(top + height, rows))
        own = boxes if height == rows else boxes_of(dense.part(top * row_bytes, band.stop * row_bytes), 0)
        for left in range(0, columns, width):
            strip = range(left, min(left + width, columns))
            taken = range(left * size, strip.stop * size)
            yield (
                band,
                strip,
                own if width == columns else [p for b in own for p in _in_columns(b, row_bytes, taken) or ()],
            )


class Staging:
    """For one load of `targets`, where an address of 0 only counts a weight's escapes.

    Each of `areas` streams gets an area: of device memory if `room` bytes allow that, and else of pinned memory,
    which no limit counts and which costs two more trips over the link.
    """

    def __init__(
        self, device: Device, account: Account, targets: Mapping[Packed, int], areas: int, room: int, least_bytes: int
    ) -> None:
        self.targets = targets
        self._numbers = {weight: number for number, weight in enumerate(targets)}
        counter_bytes = aligned(len(targets) * _COUNTER.itemsize)
        band = max(TILE_ROWS * weight.planes.columns * weight.dtype.itemsize for weight in targets)
        wanted = max(min(sum(aligned(weight.dense_bytes) for weight in targets), MOST_BYTES), band)
        least = aligned(max(min(wanted, least_bytes), band))
        self._area_bytes = min(wanted, usable((room - counter_bytes) // areas))
        self._counters = 0
        with ExitStack() as undo:
            self._stream = undo.enter_context(closing(device.stream()))
            with suppress(OutOfMemoryError):
                if self._area_bytes >= least:
                    nbytes = counter_bytes + areas * self._area_bytes
                    arena = open_fixed_arena(device, account, Role.TRANSFERS, "plain", nbytes)
                    undo.callback(arena.close, self._stream)
                    self._counters = arena.address
            self._pinned = not self._counters
            if self._pinned:
                self._area_bytes = least
                block = pinned_pool(device).take(counter_bytes + areas * least)
                undo.callback(block.release)
                self._counters = block.device_address
            self._first_area = self._counters + counter_bytes
            undo.callback(self._stream.wait)
            self._stream.zero(self._counters, counter_bytes)
            self._stream.wait()
            self.close = undo.pop_all().close  # only once all streams have finished with it

    def batches(self, weights: Iterable[Packed], area: int = 0) -> Iterator[Batch]:
        batch = Batch(self._first_area + area * self._area_bytes)
        for weight in weights:
            counter = self._counters + self._numbers[weight] * _COUNTER.itemsize
            for rows, columns, boxes in _rectangles(weight, self._area_bytes):
                nbytes = aligned(len(rows) * len(columns) * weight.dtype.itemsize)
                if batch.nbytes + nbytes > self._area_bytes:
                    yield batch
                    batch = Batch(batch.address)
                at = batch.address + batch.nbytes
                batch.boxes += [box._replace(target=at + box.target, pinned=self._pinned) for box in boxes]
                values = pack_values(weight.planes, self.targets[weight], rows, columns, at, counter)
                batch.packs.append((pack(weight.dtype), values))
                batch.nbytes += nbytes
        if batch.packs:
            yield batch

    def check(self) -> None:
        """Once all batches have run."""
        counts = np.zeros(len(self.targets), _COUNTER)
        self._stream.download(counts.ctypes.data, self._counters, counts.nbytes)
        self._stream.wait()
        larger: dict[Weight, Weight] = {}
        for weight, count in zip(self.targets, counts.tolist(), strict=True):
            if count > MOST_ESCAPES:
                raise UnsupportedError(_overflowed([weight]))
            if count > weight.planes.escapes:
                larger[weight] = Packed.of(weight, weight.dtype, replace(weight.planes, escapes=count))
        if larger:
            raise PoolOverflow(larger)
