import json
import sys

from benchmarks import report
from benchmarks.loading import __main__ as loading


def test_loading_results_become_a_table_that_shows_misses_and_failures(tmp_path, monkeypatch):
    ready = {"cudaep": 100.0, "cudaep-packed": 125.0, "cudaep-generator": 130.0, "ort": 200.0}

    def child(_, engine, *rest):
        peak = 2 * 10**9 if engine == "cudaep-generator" else 10**8
        return {
            "ready_ms": [ready[engine]],
            "logits": [1.0],
            "started_at": 0.0,
            "token_at": 1.0,
            "peak_host_bytes": peak,
        }

    monkeypatch.setattr(loading, "child", child)
    (tmp_path / "model.data").write_bytes(b"weights")
    rows = list(loading.warm(tmp_path / "model", 64, ["ort"], 1))
    results = {"date": "today", "card": "H100", "cores": 16, "model": "m", "bytes": 7, "loading": rows}
    (tmp_path / "results.json").write_text(json.dumps(results))
    page = tmp_path / "loading.md"
    page.write_text(report.PAGE.with_name("loading.md").read_text("utf-8"), "utf-8")
    monkeypatch.setattr(sys, "argv", ["report", str(tmp_path / "results.json"), "--page", str(page)])
    report.main()
    text = page.read_text("utf-8")
    assert "| 100 ms | ONNX Runtime: 200 ms | 2.00x | 1.70x |" in text
    assert "| 125 ms | raw: 100 ms | 0.80x | 0.87x (missed) |" in text
    assert "FAILED: it held 2,000,000,000 bytes" in text
