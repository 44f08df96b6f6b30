"""What an operator's annotations say about its attributes.

Those checks need no shapes, so they reach every node at load, even behind a seam or in a branch that is not taken.
"""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from onnx import TensorProto

from cudaep.errors import ModelError, UnsupportedError

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True)
class Limit:
    """On an attribute's value, or on each item of a list. It stands in `Annotated`."""

    admits: Callable[[Any], object]
    accepted: str
    remedy: str = ""  # of a limit that is cudaep's own, and no rule of the operator


def one_of(choices: Collection[object], remedy: str = "") -> Limit:
    """As `Literal`, for choices that stand in a table, or that come with a remedy."""
    *others, last = map(repr, choices)
    accepted = f"{', '.join(others)} and {last} are accepted" if others else f"only {last} is accepted"
    return Limit(choices.__contains__, accepted, remedy)


def between(least: float, most: float = math.inf) -> Limit:
    accepted = f"{least} or more is accepted" if most == math.inf else f"{least} to {most} are accepted"
    return Limit(lambda item: least <= item <= most, accepted)


_TYPE_CODES = Limit(TensorProto.DataType.values().__contains__, "the number of an ONNX type is accepted")

Positive: TypeAlias = Annotated[int, between(1)]
Count: TypeAlias = Annotated[int, between(0)]
Steps: TypeAlias = Annotated[Sequence[int] | None, between(1)]
Pads: TypeAlias = Annotated[Sequence[int] | None, between(0)]
Extents: TypeAlias = Annotated[Sequence[int], between(1)]
TypeCode: TypeAlias = Annotated[int, _TYPE_CODES]
OptionalTypeCode: TypeAlias = Annotated[int | None, _TYPE_CODES]


@dataclass(frozen=True)
class Attribute:
    kind: Any
    limit: Limit | None = None

    @staticmethod
    def annotated(annotation: Any) -> "Attribute":
        if get_origin(annotation) is Literal:
            return Attribute(type(get_args(annotation)[0]), one_of(get_args(annotation)))
        if get_origin(annotation) is Annotated:
            kind, limit, *_ = get_args(annotation)
            return Attribute(kind, limit if isinstance(limit, Limit) else None)
        return Attribute(annotation)

    def check(self, name: str, value: object, domain: str) -> None:
        if not _fits(value, self.kind):
            raise ModelError(f"the attribute {name!r} has a type that ONNX does not allow for it")
        limit = self.limit
        if limit and not all(map(limit.admits, value if isinstance(value, tuple) else (value,))):
            # onnx.reference may take over what is only unsupported, but not what breaks the rules of ONNX.
            problem = UnsupportedError if domain or limit.remedy else ModelError
            shown = list(value) if isinstance(value, tuple) else value
            raise problem(f"{name}={shown!r}, where {'. '.join(filter(None, (limit.accepted, limit.remedy)))}")


def _fits(value: object, kind: Any) -> bool:
    if kind is Any or kind is inspect.Parameter.empty:
        return True
    if get_origin(kind) in (Sequence, list, tuple):
        return isinstance(value, tuple) and all(_fits(item, get_args(kind)[0]) for item in value)
    if get_origin(kind) is Literal:
        return value in get_args(kind)
    if choices := get_args(kind):
        return any(_fits(value, choice) for choice in choices)
    return isinstance(value, int | float if kind is float else kind)


def attributes_of(base: Callable[..., Any], *without: str) -> Callable[[F], F]:
    """Declares that a function's `**attributes` are those of `base`, so that the registry checks them."""

    def declare(lower: F) -> F:
        own = [p for p in inspect.signature(lower).parameters.values() if p.kind is not p.VAR_KEYWORD]
        taken = {*without, *(p.name for p in own)}
        more = [p for p in inspect.signature(base).parameters.values() if p.kind is p.KEYWORD_ONLY]
        lower.__signature__ = inspect.Signature([*own, *(p for p in more if p.name not in taken)])  # type: ignore[attr-defined]
        return lower

    return declare
