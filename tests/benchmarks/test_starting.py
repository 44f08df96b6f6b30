from benchmarks import models
from benchmarks.rows import Row
from benchmarks.starting import __main__ as starting
from benchmarks.starting import report


def test_a_later_process_compiles_nothing_and_another_answer_than_the_peers_is_a_failure(tmp_path, monkeypatch):
    opened, peer = starting.opened, {"values": [1.0], "started_at": 0.0, "result_at": 1.0}
    monkeypatch.setattr(starting, "opened", lambda *given, **named: peer if "ort" in given else opened(*given, **named))
    monkeypatch.setitem(starting.FIRST_ROWS, "relu-fp32", Row("forward", "relu-fp32", (1,)))
    row = starting.measure("relu-fp32", models.provide("relu-fp32", tmp_path))
    assert row["metrics"]["empty"]["kernels_compiled"] > row["metrics"]["warm"]["kernels_compiled"] == 0
    assert row["ms"]["warm"] > 0 and row["ms"]["empty"] == "its answer is not ONNX Runtime's"


def test_the_table_marks_misses_and_failures():
    metrics = {"empty": {"kernels_compiled": 7}, "warm": {"captures": 0, "fallbacks": 0, "loaded_bytes": 10**9}}
    times = {"early": (400.0, 2800.0), "late": (801.0, 2801.0), "broken": (500.0, "it crashed")}
    rows = [
        {"model": name, "ms": {"ort": 800.0, "warm": warm, "unplanned": 700.0, "empty": empty}, "metrics": metrics}
        for name, (warm, empty) in times.items()
    ]
    machine = {"date": "today", "card": "H100", "cores": 16, "limits": {"link": 50e9}}
    text = report.tables({"starting": rows, "import_ms": 2.0, **machine})["starting"]
    assert "| early | 800 | 400 | 2.00x | 5.0% link | 700 | 2,800 | 7 | 0 | 0 |" in text
    assert "| late | 800 | 801 **missed** | 1.00x | 2.5% link | 700 | 2,801 **missed** |" in text
    assert "| broken | 800 | 500 | 1.60x | 4.0% link | 700 | **FAILED** |" in text
