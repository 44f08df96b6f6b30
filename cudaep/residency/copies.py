"""The pinned copies of a session's weights."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple

from cudaep.device.interface import Device
from cudaep.memory.governor import Role
from cudaep.memory.pinned import PinnedBlock, pinned_pool
from cudaep.plan.weights import Weight
from cudaep.residency.uses import aligned


class Copy(NamedTuple):
    address: int
    device_address: int


@dataclass(eq=False)
class _Batch:
    block: PinnedBlock
    of: dict[Weight, Copy]
    users: int = 0  # guarded by the landlord's lock, once another session can see it


class Copies:
    """A copy stays when its weight returns to the device, so that giving that up again costs nothing."""

    def __init__(self, device: Device) -> None:
        self.of: dict[Weight, Copy] = {}
        self._pool = pinned_pool(device)
        self._batches: list[_Batch] = []

    @property
    def nbytes(self) -> int:
        return sum(batch.block.nbytes for batch in self._batches)

    def missing(self, weights: Sequence[Weight]) -> list[Weight]:
        return [weight for weight in weights if weight not in self.of]

    def nbytes_with(self, weights: Sequence[Weight]) -> int:
        return self.nbytes + sum(aligned(weight.nbytes) for weight in self.missing(weights))

    def borrow(self, weights: Sequence[Weight], others: Iterable["Copies"], limit: int) -> None:
        """Shares what other sessions have of these, where that leaves room for the rest."""
        for batch in [batch for other in others for batch in other._batches.copy()]:
            missing = self.missing(weights)
            rest = [weight for weight in missing if weight not in batch.of]
            if len(rest) < len(missing) and self.nbytes_with(rest) + batch.block.nbytes <= limit:
                self._add(batch)

    @contextmanager
    def adding(self, weights: Sequence[Weight]) -> Iterator[dict[Weight, Copy]]:
        """Room for the caller to fill. The copies count only if it succeeds."""
        if not weights:
            yield {}
            return
        block = self._pool.dedicate(sum(aligned(weight.nbytes) for weight in weights), Role.WEIGHTS)
        try:
            offset, copies = 0, {}
            for weight in weights:
                copies[weight] = Copy(block.address + offset, block.device_address + offset)
                offset += aligned(weight.nbytes)
            yield copies
        except BaseException:
            self._pool.discard(block)
            raise
        self._add(_Batch(block, copies))

    def close(self) -> None:
        """Nothing may be reading them."""
        self.of = {}
        while self._batches:
            batch = self._batches.pop()
            batch.users -= 1
            if not batch.users:
                self._pool.discard(batch.block)

    def _add(self, batch: _Batch) -> None:
        batch.users += 1
        self._batches.append(batch)
        self.of = batch.of | self.of
