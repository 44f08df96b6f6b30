import numpy as np
import onnxruntime
import pytest

import cudaep
from benchmarks.operators.cases import CASES
from benchmarks.operators.report import tables

QUICK = [case for case in CASES if not case.name.startswith(("Conv", "Einsum", "Gemm", "GridSample", "LSTM"))]


@pytest.mark.parametrize("case", QUICK, ids=lambda c: c.name)
def test_a_timed_operator_agrees_with_onnx_runtime(case):
    rng, n, feeds = np.random.default_rng(0), min(case.sizes[0], 16), {}
    for name, tensor in zip("abc", case.inputs, strict=False):
        *shape, below = (n if size == "N" else size for size in (*tensor.shape, tensor.below))
        drawn = rng.choice(below, shape, not tensor.distinct) if below else rng.standard_normal(shape)
        feeds[name] = drawn.astype(tensor.dtype)
    (expected,) = onnxruntime.InferenceSession(case.model()).run(None, feeds)
    with cudaep.Session(case.model()) as session:
        found = session.run(feeds)["y"].astype(float)
    assert found.shape == expected.shape
    assert np.linalg.norm(found - expected) <= np.linalg.norm(found) * (2e-3 if expected.dtype == "f2" else 1e-5)


def test_a_missed_target_stands_out():
    small, large = {"us": 10, "ort_us": 20, "bytes": 1}, {"us": 100, "ort_us": 90, "bytes": 100e6}
    rows = [{"name": "Add", "small": small, "large": large, "numpy": {**small, "failure": "wrong"}}]
    made = tables({"date": "", "machine": {}, "copy_bytes_per_second": 2e12, "operators": rows})
    assert "| Add | **50%** | **0.90x** (100 / 90) | 2.00x (10 / 20) | **FAILED** |" in made["operators"]
    assert "Large, on the device: 0 of 1" in made["summary"]
