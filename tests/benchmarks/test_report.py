import json

import numpy as np
import pytest

from benchmarks import report
from benchmarks.measure import Measurement
from benchmarks.results import judge, numpy_means
from benchmarks.rows import Row


def timed(ms, error=0.0):
    return Measurement({"ms": ms}, [np.array([1 + error])])


def forward(error):
    outcomes = {"cudaep": timed(1, error), "cudaep-numpy": timed(2), "ort-numpy": timed(6, 2e-3)}
    outcomes |= {"ort-graph": timed(1.8), "torch-compile": timed(1.7), "reference": timed(0)}
    return judge(Row("forward", "bert-base-fp16", (1, 128), target=1.5), outcomes)


@pytest.mark.parametrize(("error", "passed"), [(2.9e-3, True), (3.1e-3, False), (np.nan, False)])
def test_fp16_is_held_to_onnx_runtimes_error(error, passed):
    assert forward(error)["passed"] is passed


def test_only_the_marked_tables_are_rewritten():
    rows = [forward(5e-3)]
    results = {"commit": "abc", "date": "2030-01-01", "machine": {}, "rows": rows, "numpy_means": numpy_means(rows)}
    results = json.loads(json.dumps(results))
    marks = "".join(f"<!-- begin {name} -->\nold\n<!-- end {name} -->\n" for name in ("forward", "numpy-mean", "call"))

    page = report.rewrite(f"Before.\n{marks}After.\n", results)

    assert page.startswith("Before.\n") and page.endswith("Not measured.\n<!-- end call -->\nAfter.\n")
    assert "old" not in page
    assert "**FAILED** | 1.000 | 1.800 | - | 1.700 | 1.70x | 1.50x | 5.0e-03 | 2.0e-03 |" in page
    assert "default options on both sides | 1 | 3.00x | 2.50x |" in page
    assert report.rewrite(page, results) == page
    with pytest.raises(ValueError, match="typo"):
        report.rewrite("<!-- begin typo -->\n<!-- end typo -->", results)


def tables(rows):
    return report.tables({"commit": "abc", "date": "2030-01-01", "machine": {}, "rows": rows, "numpy_means": []})


def decoded(ms, logits_error, cache_error):
    return Measurement({"ms": ms}, [np.array([1 + logits_error]), np.array([1 + cache_error])])


@pytest.mark.parametrize(("errors", "passed"), [((5e-3, 2e-3), True), ((7e-3, 2e-3), False), ((5e-3, 4e-3), False)])
def test_a_decoders_logits_and_cache_are_each_held_to_onnx_runtimes_error(errors, passed):
    outcomes = {"cudaep": decoded(0.4, *errors), "reference": decoded(0, 0, 0)}
    outcomes |= {"ort-bound": decoded(2, 4e-3, 2e-3), "ort-graph-fpa": decoded(0.9, 9e-3, 9e-3)}
    row = judge(Row("decode", "qwen2-05b-int4", (1, 512), target=2.2), outcomes)

    assert row["passed"] is passed
    assert "| 0.400 | 0.900 | ort-graph-fpa | 2.25x | 2.20x |" in tables([row])["decoder"]


def test_the_generator_is_compared_with_the_bare_step_and_with_its_use_of_memory():
    def generated(kind, **figures):
        outcome = Measurement({"ms": 0.5, **figures}, [np.ones(1)], [np.ones(1)])
        return judge(Row(kind, "qwen2-05b-int4", (1, 512), target=0.97), {"cudaep": outcome})

    point = {"tokens": 8000, "used_bytes": 100 << 20, "committed_bytes": 102 << 20, "captures": 1, "invalidations": 0}
    made = tables([generated("greedy", bare_step={"ms": 0.49}), generated("growth", cache=[point])])

    assert "1x512 | 0.500 | 0.490 | 98.0% | 97% |" in made["generate"]
    assert "| 8000 | 100.0 | 102.0 | 174.0 | 1 | 0 |" in made["kv-cache"]
