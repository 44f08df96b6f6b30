"""Work that the generator cannot express, such as sorting, and that brings its own kernels."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from cudaep.dtypes import BOOL, DType
from cudaep.ir.values import Value
from cudaep.plan.faults import Faults
from cudaep.plan.sizes import Shape
from cudaep.plan.steps import Address, Step
from cudaep.plan.traits import Traits


@dataclass(frozen=True)
class Site:
    """Where a routine runs. Every tensor is dense, row-major and aligned to 16 bytes."""

    call: "Call"
    inputs: tuple[Address, ...]
    results: tuple[Address, ...]
    traits: Traits
    faults: Faults
    tf32: bool  # whether products may round float32 to it


Routine: TypeAlias = Callable[..., Sequence[Step]]


@dataclass(eq=False, repr=False)
class Call(Value):
    """The steps `routine(site, *settings)`. It is no tensor itself: each `Result` of it is.

    Calls with equal inputs and settings run once. The first `seeded` results start as copies of the first inputs.
    """

    routine: Routine
    settings: tuple[object, ...]
    results: tuple[tuple[DType, Shape], ...]
    seeded: int


@dataclass(eq=False, repr=False)
class Result(Value):
    index: int


def call(
    routine: Routine,
    inputs: Sequence[Value],
    results: Sequence[tuple[DType, Shape]],
    *settings: object,
    seeded: int = 0,
) -> list[Value]:
    """Settings are sizes, anything hashable, or tuples of those."""
    whole = Call(BOOL, (), tuple(inputs), routine, settings, tuple(results), seeded)
    return [Result(dtype, shape, (whole,), index) for index, (dtype, shape) in enumerate(results)]
