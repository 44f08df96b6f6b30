"""The right answers, for every output."""

from pathlib import Path

from benchmarks.coverage.cases import feed_for, path_of
from benchmarks.engines import reference
from benchmarks.measure import Measure, Measurement, Prepare
from benchmarks.rows import Row

facts = reference.facts


def ways(row: Row, folder: Path) -> dict[str, Prepare]:
    path = path_of(row, folder)

    def prepare() -> Measure:
        answers = Measurement({}, reference.answers(path, feed_for(row, path)))
        return lambda: answers

    return {"reference": prepare}
