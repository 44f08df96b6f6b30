"""Computes equal values once, such as a mask that an exporter builds again in each layer."""

from collections.abc import Hashable

import numpy as np

from cudaep.fusion.rewrite import rewrite
from cudaep.ir.values import Value
from cudaep.plan.sizes import Size

_NESTED = tuple, Size, np.ndarray


def _key(part: object) -> Hashable:
    if isinstance(part, tuple):
        return tuple([_key(each) if isinstance(each, _NESTED) else each for each in part])
    if isinstance(part, np.ndarray):
        return _key(tuple(part.flat)) if part.dtype == object else part.tobytes()
    return part.terms if isinstance(part, Size) else part


def description(value: Value, *without: str) -> Hashable:
    """Equal for values that are computed alike."""
    fields = [getattr(value, name) for name in value.__dataclass_fields__ if name != "origins" and name not in without]
    return _key((type(value), *fields))


def share_repeats(outputs: list[Value]) -> list[Value]:
    first: dict[Hashable, Value] = {}
    return rewrite(outputs, lambda value, _: first.setdefault(description(value), value))
