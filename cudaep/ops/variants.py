"""For operators that are one of ONNX's with something around it, as most of com.microsoft's are."""

import inspect
from collections.abc import Callable
from typing import Any, TypeVar

from cudaep.errors import InputError
from cudaep.ir import views
from cudaep.ir.values import Value
from cudaep.plan.sizes import hints

F = TypeVar("F", bound=Callable[..., Any])


def attributes_of(base: Callable[..., Any], *without: str) -> Callable[[F], F]:
    """Declares that a function's `**attributes` are those of the operator `base`, so that the registry checks them."""

    def declare(lower: F) -> F:
        own = [p for p in inspect.signature(lower).parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {*without, *(p.name for p in own)}
        more = [p for p in inspect.signature(base).parameters.values() if p.kind is p.KEYWORD_ONLY]
        lower.__signature__ = inspect.Signature([*own, *(p for p in more if p.name not in taken)])  # type: ignore[attr-defined]
        return lower

    return declare


def from_channels_last(x: Value, wanted: int = 1) -> Value:
    if wanted and x.rank < 2:
        raise InputError(f"the shape {hints(x.shape)} has no channels")
    return views.permute(x, [0, x.rank - 1, *range(1, x.rank - 1)]) if wanted else x


def to_channels_last(x: Value, wanted: int = 1) -> Value:
    return views.permute(x, [0, *range(2, x.rank), 1]) if wanted else x


def first(results: Value | list[Value]) -> Value:
    return results if isinstance(results, Value) else results[0]
