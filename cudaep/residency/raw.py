"""One weight as it lies in its files, for those who read it again on every run."""

from dataclasses import dataclass

from cudaep.kernels import scatter
from cudaep.plan.steps import Address, Launch
from cudaep.plan.weights import Weight
from cudaep.residency.boxes import Box, boxes_of, is_padded
from cudaep.residency.reads import read_into
from cudaep.residency.slots import Filling, Read


@dataclass(frozen=True)
class RawForm:
    """Its `nbytes` need a place that is aligned to `scatter.READ_BYTES`, on the device or in pinned memory."""

    nbytes: int
    reads: tuple[Read, ...]
    boxes: tuple[tuple[int, Box], ...]
    zeroed_bytes: int  # all of a weight that has padding

    def read_into(self, slot: memoryview) -> None:
        """Raises `ModelError` if a file cannot be read, or has changed."""
        if self.zeroed_bytes:
            slot[self.nbytes - scatter.READ_BYTES : self.nbytes] = bytes(scatter.READ_BYTES)
        read_into(self.reads, slot[: self.nbytes])

    def steps(self, raw: Address, target: Address) -> list[Launch]:
        """They turn what `read_into` left at `raw` into the weight."""
        moves = [
            (box.target, place, scatter.geometry(box.itemsize, box.shape, box.source_strides, box.strides))
            for place, box in self.boxes
        ]
        if self.zeroed_bytes:  # one zero, read again for every byte
            moves.insert(0, (0, self.nbytes - 1, scatter.geometry(1, (self.zeroed_bytes, 1), (0, 1), (1, 1))))
        return [
            scatter.scatter(
                blocks, Address(target.buffer, target.offset + to), Address(raw.buffer, raw.offset + place), *rest
            )
            for to, place, (blocks, rest) in moves
        ]


def raw_form(weight: Weight) -> RawForm:
    filling = Filling()
    for box in boxes_of(weight, 0):
        filling.add_runs(box)
    padded = is_padded(weight)
    nbytes = filling.nbytes + padded * scatter.READ_BYTES
    return RawForm(nbytes, tuple(filling.reads), tuple(filling.boxes), padded * weight.nbytes)
