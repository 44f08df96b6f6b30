"""The device memory of a session's kept weights and ring. Sessions of one file hold heaps in common."""

import itertools
from collections.abc import Callable, Collection, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias

from cudaep.cancellation import checkpoint
from cudaep.device.interface import Device, Stream
from cudaep.memory.arena import Allocator, Arena, open_arena, unit_of
from cudaep.memory.governor import Account, Role
from cudaep.memory.tenant import Tenant
from cudaep.plan.sizes import round_up
from cudaep.plan.weights import Weight
from cudaep.residency.uses import aligned

HEAP_BYTES = 512 << 20  # a larger block has a heap of its own
USEFUL_SHARE = 0.75  # of a heap that also has other sessions' weights


@dataclass(frozen=True)
class Ring:
    nbytes: int


Block: TypeAlias = Weight | Ring


@dataclass(eq=False)
class Heap:
    """Its blocks lie end to end. It changes only at its end, so no block ever slides, and only under a sole owner."""

    account: Account
    arena: Arena
    owners: set[Tenant] = field(default_factory=set)
    offsets: dict[Block, int] = field(default_factory=dict)
    nbytes: int = 0
    filled: set[Block] = field(default_factory=set)  # those whose contents are right, or are on their way

    @property
    def lacking(self) -> int:
        return self.arena.rounded(self.nbytes) - self.arena.nbytes

    def past(self, end: int) -> list[Weight]:
        """The weights that have bytes there."""
        return [block for block, at in self.offsets.items() if at + block.nbytes > end and isinstance(block, Weight)]

    def shrink_for(self, nbytes: int, stream: Stream) -> None:
        try:
            self.arena.shrink_for(nbytes, stream)
        finally:
            self.filled.difference_update(self.past(self.arena.nbytes))

    def lay(self, blocks: Sequence[Block]) -> None:
        *starts, self.nbytes = itertools.accumulate((aligned(block.nbytes) for block in blocks), initial=0)
        before, self.offsets = self.offsets, dict(zip(blocks, starts, strict=True))
        self.filled = {block for block in self.filled if self.offsets.get(block) == before[block]}


@dataclass
class _Planned:
    heap: Heap | None
    blocks: list[Block]
    nbytes: int


class Wanted(NamedTuple):
    blocks: Sequence[Block]
    unwanted: Collection[Block] = ()  # weights that were given up, as against those of other sessions
    offered: Sequence[Heap] | None = ()  # other sessions' heaps. None shares nothing


class Heaps:
    """Its owner waits for readers before a change, and makes changes only as the head of the landlord's queue."""

    def __init__(self, device: Device, tenant: Tenant, allocator: Allocator, stream: Stream) -> None:
        self._device, self._tenant, self._allocator, self._stream = device, tenant, allocator, stream
        self.unit = unit_of(device, allocator)
        self.heaps: list[Heap] = []
        self.homes: dict[Block, Heap] = {}

    def address(self, block: Block) -> int:
        heap = self.homes[block]
        return heap.arena.address + heap.offsets[block]

    def holds(self, block: Block) -> bool:
        return block in self.homes and block in self.homes[block].filled

    @property
    def lacking(self) -> int:
        """What has been evicted."""
        return sum(heap.lacking for heap in self.heaps)

    @property
    def shared_bytes(self) -> int:
        return sum(heap.arena.nbytes for heap in self.heaps if len(heap.owners) > 1)

    def footprint(self, wanted: Wanted) -> int:
        """What `arrange` would hold."""
        return sum(round_up(planned.nbytes, self.unit) for planned in self._packed(wanted))

    def growth(self, wanted: Wanted) -> int:
        """What `arrange` would add to the device's memory."""
        plan = self._packed(wanted)
        reused = {planned.heap for planned in plan if planned.heap} | set(filter(self._is_own, self.heaps))
        return sum(round_up(planned.nbytes, self.unit) for planned in plan) - sum(heap.arena.nbytes for heap in reused)

    def arrange(self, wanted: Wanted) -> None:
        """Hold just these, once `restore` has followed. It only gives back, so the two never hold more than needed."""
        plan, self.homes = self._packed(wanted), {}
        staying = {planned.heap for planned in plan}
        for heap in [heap for heap in self.heaps if heap not in staying]:
            self._leave(heap)
        for planned in plan:
            if planned.heap and self._is_own(planned.heap):
                planned.heap.lay(planned.blocks)
                planned.heap.shrink_for(planned.nbytes, self._stream)
        for planned in plan:
            heap = planned.heap or self._new(planned)
            if heap not in self.heaps:
                heap.owners.add(self._tenant)
                self._tenant.account.join(heap.account)
                self.heaps.append(heap)
            for block in heap.offsets:
                self.homes.setdefault(block, heap)

    def restore(self) -> None:
        """Backs every heap with memory."""
        for heap in self.heaps:
            checkpoint()
            self.back(heap)

    def back(self, heap: Heap) -> None:
        if heap.lacking:
            self._tenant.account.require_room(Role.WEIGHTS, heap.lacking)
            heap.arena.grow(heap.nbytes, self._stream, slack=False)

    def evict(self, nbytes: int, willing: Set[Tenant], save: Callable[[Heap, int], None]) -> None:
        """The last heaps first. `save` is told how many bytes of one are about to be left."""
        for heap in reversed(self.heaps):
            if nbytes > 0 and heap.arena.nbytes and heap.owners <= willing:
                left = heap.arena.left_by(max(heap.arena.nbytes - heap.arena.rounded(nbytes), 0))
                nbytes -= heap.arena.nbytes - left
                save(heap, left)
                heap.shrink_for(left, self._stream)

    def retreat(self) -> None:
        """After a failure: gives back what was not filled."""
        for heap in list(filter(self._is_own, self.heaps)):
            heap.lay(list(itertools.takewhile(heap.filled.__contains__, heap.offsets)))
            if not heap.offsets:
                self._leave(heap)
            elif heap.lacking < 0:
                heap.shrink_for(heap.nbytes, self._stream)
        self.homes = {block: heap for heap in reversed(self.heaps) for block in heap.offsets}

    def close(self) -> None:
        self.homes = {}
        while self.heaps:
            self._leave(self.heaps[-1])

    def _is_own(self, heap: Heap) -> bool:
        return heap.owners == {self._tenant}

    def _new(self, planned: _Planned) -> Heap:
        account = self._tenant.account.governor.account(None)
        most = max(planned.nbytes, HEAP_BYTES)
        heap = Heap(account, open_arena(self._device, account, Role.WEIGHTS, self._allocator, most))
        heap.lay(planned.blocks)
        return heap

    def _leave(self, heap: Heap) -> None:
        if self._is_own(heap):
            heap.arena.close(self._stream)
        heap.owners.remove(self._tenant)
        self._tenant.account.leave(heap.account)
        self.heaps.remove(heap)

    def _staying(self, wanted: Wanted, homeless: dict[Block, None]) -> Iterator[tuple[Heap, list[Block]]]:
        """A heap that is mostly useful stays whole. Else a sole owner keeps its blocks up to the first that leaves."""
        for heap in dict.fromkeys((*self.heaps, *(wanted.offered or ()))):
            own, blocks = self._is_own(heap), list(heap.offsets)
            useful = sum(aligned(block.nbytes) for block in blocks if block in homeless)
            barred = any(
                block in wanted.unwanted or (isinstance(block, Ring) and not (own and block in homeless))
                for block in blocks
            )
            if wanted.offered is None or barred or useful < USEFUL_SHARE * heap.nbytes:
                blocks = list(itertools.takewhile(homeless.__contains__, blocks)) if own else []
            if blocks:
                yield heap, blocks

    def _packed(self, wanted: Wanted) -> list[_Planned]:
        """What has no place in the heaps that stay goes behind the last."""
        homeless = dict.fromkeys(wanted.blocks)
        plan: list[_Planned] = []
        last = None
        for heap, blocks in self._staying(wanted, homeless):
            for block in blocks:
                homeless.pop(block, None)
            plan.append(_Planned(heap, blocks, sum(aligned(block.nbytes) for block in blocks)))
            if self._is_own(heap):
                # Plain memory loses its contents by growing, so a heap that could stay as it is does.
                last = plan[-1] if heap.arena.grows_in_place or plan[-1].nbytes != heap.nbytes else None
        for block in homeless:
            if last is None or last.nbytes + aligned(block.nbytes) > HEAP_BYTES:
                plan.append(last := _Planned(None, [], 0))
            last.blocks.append(block)
            last.nbytes += aligned(block.nbytes)
        return plan
