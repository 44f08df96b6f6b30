"""A plan: steps that serve every shape which passes its guards."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from cudaep.dtypes import DType
from cudaep.plan.sizes import Dim, Guard, Shape, Size
from cudaep.plan.steps import Address, Given, Scratch, Step

SCRATCH = Given("scratch")


def input_buffer(index: int) -> Given:
    return Given(f"input {index}")


def output_buffer(index: int) -> Given:
    return Given(f"output {index}")


@dataclass(frozen=True, eq=False)
class Plan:
    symbols: tuple[Size, ...]
    guards: tuple[Guard, ...]
    steps: tuple[Step, ...]
    outputs: tuple[tuple[DType, Shape], ...]
    homes: Mapping[Scratch, Address]  # in SCRATCH, or in an output
    scratch_bytes: Dim
    updated: frozenset[int] = frozenset()  # the outputs that are written through the input bound to them
    # For each symbol that is the size of one axis of one input and nothing else, by its index: that input and axis.
    lone_axes: Mapping[int, tuple[int, int]] = field(default_factory=dict)
