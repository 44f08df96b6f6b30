"""What an operator's annotations say about its attributes.

Those checks need no shapes, so they reach every node at load, even behind a seam or in a branch that is not taken.
"""

import inspect
import math
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, TypeAlias, TypeVar, get_args, get_origin

from onnx import TensorProto

F = TypeVar("F", bound=Callable[..., Any])


@dataclass(frozen=True, eq=False)
class OneOf:
    """As `Literal`, for choices that stand in a table, or that come with a remedy."""

    choices: Collection[object]
    remedy: str = ""

    def admits(self, item: Any) -> bool:
        return item in self.choices

    def __str__(self) -> str:
        *others, last = map(repr, self.choices)
        accepted = f"{', '.join(others)} and {last} are accepted" if others else f"only {last} is accepted"
        return f"{accepted}. {self.remedy}" if self.remedy else accepted


@dataclass(frozen=True)
class Between:
    least: float
    most: float = math.inf

    def admits(self, item: Any) -> bool:
        return bool(self.least <= item <= self.most)

    def __str__(self) -> str:
        return (
            f"{self.least} or more is accepted"
            if self.most == math.inf
            else f"{self.least} to {self.most} are accepted"
        )


class _TypeCodes:
    def admits(self, item: Any) -> bool:
        return item in TensorProto.DataType.values()

    def __str__(self) -> str:
        return "the number of an ONNX type is accepted"


Positive: TypeAlias = Annotated[int, Between(1)]
Count: TypeAlias = Annotated[int, Between(0)]
Steps: TypeAlias = Annotated[Sequence[int] | None, Between(1)]
Pads: TypeAlias = Annotated[Sequence[int] | None, Between(0)]
Extents: TypeAlias = Annotated[Sequence[int], Between(1)]
TypeCode: TypeAlias = Annotated[int, _TypeCodes()]
OptionalTypeCode: TypeAlias = Annotated[int | None, _TypeCodes()]


@dataclass(frozen=True)
class Attribute:
    kind: Any
    limit: OneOf | Between | _TypeCodes | None = None  # of its value, or of each item of a list

    @staticmethod
    def annotated(annotation: Any) -> "Attribute":
        if get_origin(annotation) is Literal:
            return Attribute(type(get_args(annotation)[0]), OneOf(get_args(annotation)))
        if get_origin(annotation) is Annotated:
            kind, limit, *_ = get_args(annotation)
            return Attribute(kind, limit if isinstance(limit, OneOf | Between | _TypeCodes) else None)
        return Attribute(annotation)

    def has_type(self, value: object) -> bool:
        return _fits(value, self.kind)

    def admits(self, value: object) -> bool:
        return self.limit is None or all(map(self.limit.admits, value if isinstance(value, tuple) else (value,)))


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
