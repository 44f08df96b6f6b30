"""Values that are no tensors of numbers. Their dtype is `object`, and only operators that ask for them get them."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from cudaep.dtypes import DType
from cudaep.ir.values import Value

OBJECT: DType = np.dtype(object)


@dataclass(eq=False, repr=False)
class Items(Value):
    """A sequence whose length is known: its inputs."""


@dataclass(eq=False, repr=False)
class Absent(Value):
    """An optional that holds nothing. One that holds something is just that."""


@dataclass(eq=False, repr=False)
class Opaque(Value):
    """What only the host has, and only while it runs, such as a sequence that a loop has built."""

    slot: str


def items(values: Iterable[Value]) -> Items:
    return Items(OBJECT, (), tuple(values))


def absent() -> Absent:
    return Absent(OBJECT, (), ())


def kind_of(value: Value) -> str:
    if isinstance(value, Absent):
        return "an optional that holds nothing"
    return "a sequence" if isinstance(value, Items | Opaque) else f"a constant of type {value.dtype}"
