"""A decoder's right answers: its graph in float32 on the GPU, since the CPU would take minutes."""

from collections.abc import Sequence
from functools import cache, partial
from pathlib import Path

import torch

from benchmarks.decoding import Case, checked, present_name
from benchmarks.interpreter import interpret
from benchmarks.measure import Measure, Measurement, Prepare
from benchmarks.rows import Row

_cases: list[Case] = []  # all of the worker's rows, which one pass over the weights answers


def _interpreted(cases: Sequence[Case]) -> list[Measurement]:
    feeds = [case.inputs() for case in cases]
    answers = []
    for case, feed, outputs in zip(cases, feeds, interpret(cases[0].path, feeds), strict=True):
        logits = outputs["logits"][:, -1:] if case.stepwise else outputs["logits"]
        appended = [outputs[present_name(name)] for name in feed if name.startswith("past")]
        answers.append(Measurement({}, checked(logits, appended)))
    return answers


@cache
def _answers() -> dict[Case, Measurement]:
    answers = dict(zip(_cases, _interpreted(_cases), strict=True))
    torch.cuda.empty_cache()
    return answers


def _prepare(case: Case) -> Measure:
    answer = _answers()[case]
    return lambda: answer


def ways(row: Row, path: Path) -> dict[str, Prepare]:
    _cases.append(Case.of(row, path))
    return {"reference": partial(_prepare, _cases[-1])}


def facts() -> dict[str, str]:
    return {"torch": str(torch.__version__)}
