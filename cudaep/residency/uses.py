"""Which bytes of which weight a plan reads, how, and when."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from cudaep.plan.placement import ALIGNMENT
from cudaep.plan.steps import Address, Step, addresses_of
from cudaep.plan.weights import Weight

Reading: TypeAlias = tuple[Weight, range, bool]  # the first three fields of a `Use`


def aligned(nbytes: int) -> int:
    """The room that so many bytes take. Every place aligns a weight alike, so kernels are chosen alike."""
    return -(-max(nbytes, 1) // ALIGNMENT) * ALIGNMENT


def usable(room: int) -> int:
    """The part of so much room that aligned weights can fill."""
    return room - room % ALIGNMENT


class Use(NamedTuple):
    """The bytes in `span` must stay put from the first of `steps` to the last, whichever variants of those run."""

    weight: Weight
    span: range
    looked_up: bool
    steps: tuple[int, ...]

    @property
    def reading(self) -> Reading:
        return self.weight, self.span, self.looked_up

    @property
    def nbytes(self) -> int:
        return aligned(len(self.span))

    @property
    def name(self) -> str:
        return self.weight.name


def reading_of(address: Address) -> Reading:
    assert isinstance(address.buffer, Weight)
    return address.buffer, address.span or range(address.buffer.nbytes), address.looked_up


def uses_of(steps: Sequence[Step]) -> tuple[Use, ...]:
    """In order of their first steps."""
    readers: dict[Reading, dict[int, None]] = {}
    for at, step in enumerate(steps):
        for address in addresses_of(step):
            if isinstance(address.buffer, Weight):
                readers.setdefault(reading_of(address), {})[at] = None
    return tuple(Use(*reading, tuple(found)) for reading, found in readers.items())
