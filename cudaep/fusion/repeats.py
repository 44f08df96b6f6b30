"""Computes equal values once, such as a mask that an exporter builds again in each layer."""

from collections.abc import Hashable

import numpy as np

from cudaep.fusion.rewrite import rewrite
from cudaep.ir.values import Value
from cudaep.plan.sizes import Size


def _key(part: object) -> Hashable:
    if isinstance(part, tuple):
        return tuple([each if type(each) is int else _key(each) for each in part])
    if isinstance(part, np.ndarray):
        return _key(tuple(part.flat)) if part.dtype == object else part.tobytes()
    return part.terms if isinstance(part, Size) else part


def share_repeats(outputs: list[Value]) -> list[Value]:
    first: dict[Hashable, Value] = {}

    def earliest(value: Value, _: object) -> Value:
        parts = [getattr(value, name) for name in value.__dataclass_fields__ if name != "origins"]
        return first.setdefault(_key((type(value), *parts)), value)

    return rewrite(outputs, earliest)
