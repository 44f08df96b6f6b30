"""The device memory of a session's kept weights and ring."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from cudaep.cancellation import checkpoint
from cudaep.device.interface import Device, Stream
from cudaep.memory.arena import Allocator, Arena, open_arena, round_up, unit_of
from cudaep.memory.governor import Account, Role
from cudaep.plan.weights import Weight
from cudaep.residency.uses import aligned

HEAP_BYTES = 512 << 20  # a larger block has a heap of its own


@dataclass(frozen=True)
class Ring:
    nbytes: int


Block: TypeAlias = Weight | Ring


@dataclass
class _Heap:
    """Its blocks lie end to end. It changes only at its end, so no block ever slides."""

    arena: Arena | None = None
    blocks: list[Block] = field(default_factory=list)
    nbytes: int = 0

    def push(self, block: Block) -> None:
        self.blocks.append(block)
        self.nbytes += aligned(block.nbytes)


class Heaps:
    """`filled` are the blocks whose contents are right. Its owner adds to it, and waits for readers before a change."""

    def __init__(self, device: Device, account: Account, allocator: Allocator, stream: Stream) -> None:
        self._device, self._account, self._allocator, self._stream = device, account, allocator, stream
        self.unit = unit_of(device, allocator)
        self.addresses: dict[Block, int] = {}
        self.filled: set[Block] = set()
        self._heaps: list[_Heap] = []

    def footprint(self, blocks: Sequence[Block]) -> int:
        """What `arrange` would hold."""
        return sum(round_up(heap.nbytes, self.unit) for heap in self._packed(blocks))

    def arrange(self, blocks: Sequence[Block]) -> None:
        """Hold just these. It gives back before it takes, so it never holds more than before or after."""
        before, intact = self._heaps, self.filled
        self._heaps, self.addresses, self.filled = self._packed(blocks), {}, set()
        staying = [heap.arena for heap in self._heaps]
        for old in before:
            if old.arena is not None and old.arena not in staying:
                old.arena.close(self._stream)
        old_blocks = {heap.arena: heap.blocks for heap in before}
        for heap in self._heaps:
            if heap.arena is not None:
                heap.arena.shrink_for(heap.nbytes, self._stream)
                end = 0
                for block, old_block in zip(heap.blocks, old_blocks[heap.arena], strict=False):
                    end += aligned(block.nbytes)
                    if block != old_block or end > heap.arena.nbytes:
                        break
                    if block in intact:
                        self.filled.add(block)
        for heap in self._heaps:
            checkpoint()
            if heap.arena is None:
                most = max(heap.nbytes, HEAP_BYTES)
                heap.arena = open_arena(self._device, self._account, Role.WEIGHTS, self._allocator, most)
            heap.arena.grow(heap.nbytes, self._stream, slack=False)
            starts = itertools.accumulate((aligned(block.nbytes) for block in heap.blocks), initial=heap.arena.address)
            self.addresses.update(zip(heap.blocks, starts, strict=False))

    def close(self) -> None:
        self.addresses, self.filled = {}, set()
        while self._heaps:
            if arena := self._heaps[-1].arena:
                arena.close(self._stream)
            self._heaps.pop()

    def _packed(self, blocks: Sequence[Block]) -> list[_Heap]:
        """Each heap keeps its blocks up to the first that leaves. All others go behind the last."""
        homeless = dict.fromkeys(blocks)
        heaps: list[_Heap] = []
        room = 0
        for old in self._heaps:
            heap = _Heap(old.arena)
            for block in itertools.takewhile(homeless.__contains__, old.blocks):
                heap.push(block)
                del homeless[block]
            if heap.blocks:
                heaps.append(heap)
                # Plain memory loses its contents by growing, so a heap that could stay as it is does.
                sealed = old.arena is not None and not old.arena.grows_in_place and heap.nbytes == old.nbytes
                room = 0 if sealed else HEAP_BYTES
        for block in homeless:
            if not heaps or heaps[-1].nbytes + aligned(block.nbytes) > room:
                heaps.append(_Heap())
                room = HEAP_BYTES
            heaps[-1].push(block)
        return heaps
