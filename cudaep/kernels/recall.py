"""A model's layers repeat the same expressions over other buffers, so the code for each is written once a plan."""

from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

import numpy as np

from cudaep.kernels.expression import Affine, Expression, Load, Lookup, parts
from cudaep.kernels.spelling import Parameters
from cudaep.plan.sizes import Shape, Size
from cudaep.plan.steps import Operand

R = TypeVar("R")

# The result, and each parameter: the position of its part if it is one's, and else its identity; its type; its value.
_written: ContextVar[dict[Hashable, tuple[Any, list[tuple[int | None, object, str, Operand]]]] | None]
_written = ContextVar("written", default=None)


@contextmanager
def recalling() -> Iterator[None]:
    """Around the making of one plan's steps."""
    token = _written.set({})
    try:
        yield
    finally:
        _written.reset(token)


def _plain(field: Any) -> Any:
    """Hashable, and equal only for equal fields."""
    kind = type(field)
    if kind is tuple:
        return tuple([each if type(each) is int else _plain(each) for each in field])
    if kind is Size:
        return field.trace, field.terms
    if kind is Affine or kind is Lookup:
        return _plain(tuple(vars(field).values()))
    return (field.dtype, field.tobytes()) if isinstance(field, np.ndarray | np.generic) else field


def _structure(positions: dict[Expression, int]) -> tuple[object, ...]:
    """Every field of every part. Of buffers, code depends only on their kind and on which are the same."""
    buffers: dict[object, int] = {}
    found: list[object] = []
    for part in positions:
        found.append(type(part))
        for name, field in vars(part).items():
            if name == "operands":
                found.append(tuple([positions[operand] for operand in field]))
            elif name == "buffer":
                found.append((type(field), buffers.setdefault(field, len(buffers))))
            else:
                found.append(_plain(field))
    return tuple(found)


def recall(
    form: Hashable, root: Expression, shape: Shape, out: Load, parameters: Parameters, write: Callable[[], R]
) -> R:
    """What `write` returns, and what it adds to `parameters`. It must depend on nothing but the other arguments."""
    written = _written.get()
    if written is None or type(parameters) is not Parameters or parameters.entries:
        return write()
    found = list(dict.fromkeys((*parts(root), *parts(out))))
    positions = {part: position for position, part in enumerate(found)}
    key = form, parameters.prefix, _plain(shape), positions[root], positions[out], _structure(positions)
    if (earlier := written.get(key)) is None:
        result = write()
        places = [positions[own] if isinstance(own, Expression) else None for own, _, _ in parameters.entries]
        written[key] = result, [(place, *entry) for place, entry in zip(places, parameters.entries, strict=True)]
        return result
    for position, identity, kind, operand in earlier[1]:
        part = identity if position is None else found[position]
        parameters.name(part, kind, part.address if isinstance(part, Load) else operand)
    recalled: R = earlier[0]
    return recalled
