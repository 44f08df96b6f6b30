"""Einsum, as transposes, sums and matrix products."""

import re
from collections import Counter
from collections.abc import Container, Sequence
from dataclasses import dataclass
from typing import Annotated, TypeAlias

from cudaep import dtypes
from cudaep.errors import InputError, ModelError, UnsupportedError
from cudaep.ir import functions as fn
from cudaep.ir import views
from cudaep.ir.compute import apply, matmul, reduce, require, require_alike
from cudaep.ir.values import Value
from cudaep.ops.attributes import Limit
from cudaep.ops.registry import operator
from cudaep.plan.sizes import Dim, hint, hints, product, same

MOST_OPERANDS = 256
_TERM = r"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"


def _is_equation(text: str) -> bool:
    return bool(re.fullmatch(f"{_TERM}(,{_TERM})*(->{_TERM})?", "".join(text.split())))


Equation: TypeAlias = Annotated[
    str, Limit(_is_equation, "terms of letters, each with one ellipsis at most, are accepted")
]


@dataclass(frozen=True)
class _Term:
    value: Value
    labels: list[str]  # one for each axis. Those of an ellipsis are numbers, which count from its end

    def arranged(self, labels: Sequence[str]) -> Value:
        """With size 1 for the labels that it lacks."""
        sources = [(self.labels.index(label), 1) if label in self.labels else None for label in labels]
        return views.view(self.value, [self.value.shape[s[0]] if s else 1 for s in sources], sources)

    def summed_to(self, needed: Container[str]) -> "_Term":
        axes = [axis for axis, label in enumerate(self.labels) if label not in needed]
        total = views.squeeze(reduce(fn.ADD, self.value, axes), axes)
        return _Term(total, [label for label in self.labels if label in needed])


def _labels(term: str, spanned: int) -> list[str]:
    before, ellipsis, after = term.partition("...")
    return [*before, *(str(i) for i in range(-spanned if ellipsis else 0, 0)), *after]


def _term(x: Value, labels: list[str], sizes: dict[str, Dim]) -> _Term:
    """Takes the diagonal of a repeated label, and drops the axes that only broadcast."""
    own = {
        label: size for label, size in zip(labels, x.shape, strict=True) if not same(size, 1) and size == sizes[label]
    }
    if any(size != own.get(label, 1) for label, size in zip(labels, x.shape, strict=True)):
        raise InputError(f"the shape {hints(x.shape)} has no diagonal for a label that it repeats")
    kept = list(own)
    if len(set(labels)) == len(labels):
        return _Term(_Term(x, labels).arranged(kept), kept)
    shape = list(own.values())
    indices = [
        views.positions(shape, kept.index(i)) if i in own else views.full(shape, 0, dtypes.INT64) for i in labels
    ]
    return _Term(views.take(x, indices), kept)


def _contract(a: _Term, b: _Term, result: list[str], later: set[str], sizes: dict[str, Dim]) -> _Term:
    needed = {*result, *later}
    a, b = a.summed_to({*needed, *b.labels}), b.summed_to({*needed, *a.labels})
    # Of two batches of matrices, the one with the result's last axis goes right, so that nothing is transposed after.
    if result and result[-1] in {*a.labels} - {*b.labels} and {*a.labels} & {*b.labels} & needed:
        a, b = b, a
    batch = [label for label in a.labels if label in b.labels and label in needed]
    inner = [label for label in a.labels if label not in needed]
    rows, columns = ([label for label in x.labels if label not in y.labels] for x, y in ((a, b), (b, a)))
    labels = [*batch, *rows, *columns]
    if not inner:
        return _Term(apply(fn.MULTIPLY, a.arranged(labels), b.arranged(labels)), labels)

    def matrices(term: _Term, down: list[str], across: list[str]) -> Value:
        sides = (product(sizes[label] for label in side) for side in (down, across))
        return views.reshape(term.arranged([*batch, *down, *across]), [*(sizes[label] for label in batch), *sides])

    total = matmul(matrices(a, rows, inner), matrices(b, inner, columns))
    return _Term(views.reshape(total, [sizes[label] for label in labels]), labels)


@operator("Einsum")
def einsum(first: Value, *rest: Value, equation: Equation) -> Value:
    operands = first, *rest
    if len(operands) > MOST_OPERANDS:
        raise UnsupportedError(f"it has {len(operands)} inputs, where up to {MOST_OPERANDS} are supported")
    require(first, dtypes.NUMBERS)
    require_alike(*operands)
    left, arrow, right = "".join(equation.split()).partition("->")
    texts = left.split(",")
    if len(texts) != len(operands):
        raise ModelError(f"{equation!r} is no equation for {len(operands)} inputs")
    spans = [x.rank - len(text.replace("...", "")) for x, text in zip(operands, texts, strict=True)]
    if any(span < 0 or (span and "..." not in text) for span, text in zip(spans, texts, strict=True)):
        raise InputError(f"{equation!r} does not fit the shapes {[hints(x.shape) for x in operands]}")
    labelled = [_labels(text, span) for text, span in zip(texts, spans, strict=True)]
    sizes: dict[str, Dim] = {}
    for x, labels in zip(operands, labelled, strict=True):
        for label, size in zip(labels, x.shape, strict=True):
            if sizes.setdefault(label, size) != size and 1 not in (size, sizes[label]):
                raise InputError(f"one axis of {equation!r} has the sizes {hint(sizes[label])} and {hint(size)}")
            (sizes[label],) = views.broadcast_shapes([sizes[label]], [size])
    once = sorted(label for label, count in Counter(left).items() if count == 1 and label.isalpha())
    result = _labels(right if arrow else "..." + "".join(once), max(spans))
    if len(set(result)) != len(result) or not sizes.keys() >= set(result):
        raise ModelError(f"the result of {equation!r} repeats a label, or has one that no input has")
    total, *terms = (_term(x, labels, sizes) for x, labels in zip(operands, labelled, strict=True))
    while terms:
        # A term that shares no label would make an outer product, so it waits for those that do.
        term = terms.pop(next((i for i, term in enumerate(terms) if set(term.labels) & set(total.labels)), 0))
        total = _contract(total, term, result, {label for later in terms for label in later.labels}, sizes)
    return total.summed_to(result).arranged(result)
