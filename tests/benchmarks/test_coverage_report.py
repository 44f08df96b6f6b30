import numpy as np

from benchmarks import report
from benchmarks.coverage.cases import ROWS
from benchmarks.measure import Measurement
from benchmarks.results import judge


def test_a_slower_or_wrong_model_shows_in_the_table():
    right = [np.ones(4), np.ones(2)]

    def judged(row, ms, outputs):
        theirs = Measurement({"ms": 2.0, "set_up": "fixed, graph"}, right)
        outcomes = {"reference": Measurement({}, right), "ort-best": theirs}
        return judge(row, outcomes | {"cudaep": Measurement({"ms": ms}, outputs)})

    first, second = [row for row in ROWS if row.full_precision][:2]
    rows = [judged(first, 4.0, right), judged(second, 1.0, [right[0], right[1] * 1.001])]
    page = report.PAGE.with_name("performance-models.md").read_text("utf-8")
    text = report.rewrite(page, {"date": "today", "machine": {}, "models": rows})
    assert f"| {first.model} | 1 | 4 | 2 | 0.50x (missed) |" in text
    assert f"| {second.model} **FAILED** |" in text
