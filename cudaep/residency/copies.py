"""The pinned copies of a session's weights."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from cudaep.device.interface import Device
from cudaep.memory.governor import Role
from cudaep.memory.pinned import PinnedBlock, pinned_pool
from cudaep.plan.weights import Weight
from cudaep.residency.uses import aligned


class Copy(NamedTuple):
    address: int
    device_address: int


class Copies:
    """A copy stays when its weight returns to the device, so that giving that up again costs nothing."""

    def __init__(self, device: Device) -> None:
        self.of: dict[Weight, Copy] = {}
        self._pool = pinned_pool(device)
        self._blocks: list[PinnedBlock] = []

    @property
    def nbytes(self) -> int:
        return sum(block.nbytes for block in self._blocks)

    def missing(self, weights: Sequence[Weight], limit: int) -> list[Weight]:
        """If the rest would not fit beside the old copies, those go. Nothing may be reading them."""
        if self.nbytes + sum(aligned(weight.nbytes) for weight in weights if weight not in self.of) > limit:
            self.close()
        return [weight for weight in weights if weight not in self.of]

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
        self._blocks.append(block)
        self.of |= copies

    def close(self) -> None:
        self.of = {}
        while self._blocks:
            self._pool.discard(self._blocks.pop())
