"""Brings weights from their files to the device, through a small ring of pinned slots.

Threads read into the slots, and the calling thread queues each slot's copies and kernels in order.
"""

import os
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing

import numpy as np

from cudaep.device.interface import Device, Event, Program, Stream
from cudaep.kernels import scatter
from cudaep.memory.arena import round_up
from cudaep.memory.pinned import pinned_pool
from cudaep.plan.weights import Weight
from cudaep.residency.tiles import Run, Tile, pack, runs_of

SLOT_BYTES = 2**20  # larger slots take longer to pin than they save
_MOST_READERS = 8
_SLOTS_PER_READER = 2


def load(device: Device, addresses: Mapping[Weight, int]) -> int:
    """Fill the memory at each weight's address, and return how many bytes crossed the link.

    Whether it returns or raises, the device has finished with that memory.
    """
    with ExitStack() as cleanup:
        stream = cleanup.enter_context(closing(device.stream()))
        cleanup.callback(stream.wait)
        runs: list[Run] = []
        for weight, address in addresses.items():
            own = runs_of(weight, address)
            if sum(run.nbytes for run in own) < weight.nbytes:
                stream.zero(address, weight.nbytes)
            runs += own
        if runs:
            _transfer(device, stream, runs)
    return sum(run.nbytes for run in runs)


def _transfer(device: Device, stream: Stream, runs: list[Run]) -> None:
    slot_bytes = min(SLOT_BYTES, sum(round_up(run.nbytes, scatter.READ_BYTES) for run in runs))
    fillings = pack(runs, slot_bytes)
    reader_count = min(_MOST_READERS, len(os.sched_getaffinity(0)))
    slots = min(len(fillings), reader_count * _SLOTS_PER_READER)
    with ExitStack() as cleanup:
        programs = {
            itemsize: cleanup.enter_context(
                closing(device.program([scatter.scatter(itemsize)], scatter.OPERANDS.index))
            )
            for itemsize in {run.itemsize for run in runs if not run.dense}
        }
        emptied = [cleanup.enter_context(closing(device.event())) for _ in range(slots)]
        ring = pinned_pool(device).take(slots * slot_bytes)
        cleanup.callback(ring.release)
        cleanup.callback(stream.wait)
        readers = ThreadPoolExecutor(reader_count, "cudaep-reader")
        cleanup.callback(readers.shutdown, cancel_futures=True)

        def start_reading(number: int) -> Future[None]:
            slot = ring.array.data[number % slots * slot_bytes :]
            return readers.submit(_read, fillings[number], slot, emptied[number % slots] if number >= slots else None)

        reads = deque(start_reading(number) for number in range(slots))
        for number, tiles in enumerate(fillings):
            reads.popleft().result()
            for tile in tiles:
                place = number % slots * slot_bytes + tile.place
                if tile.run.dense:
                    stream.upload(tile.run.target + tile.start, ring.address + place, tile.nbytes)
                else:
                    _scatter(programs[tile.run.itemsize], stream, tile, ring.device_address + place)
            if number + slots < len(fillings):
                stream.record(emptied[number % slots])
                reads.append(start_reading(number + slots))


def _read(tiles: list[Tile], slot: memoryview, emptied: Event | None) -> None:
    if emptied is not None:
        emptied.wait()
    for tile in tiles:
        tile.run.source.read_into(slot[tile.place : tile.place + tile.nbytes], tile.run.position + tile.start)


def _scatter(program: Program, stream: Stream, tile: Tile, staged: int) -> None:
    run = tile.run
    first, count = tile.start // run.itemsize, tile.nbytes // run.itemsize
    values = scatter.operand_values(run.itemsize, run.target, staged, first, count, run.shape, run.strides)
    program.launch(stream, np.array(values, np.int64))
