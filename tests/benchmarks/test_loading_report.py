from benchmarks.loading import __main__ as loading
from benchmarks.report import lines


def test_loading_results_become_a_table_that_shows_misses_and_failures(tmp_path, monkeypatch):
    ready = {"cudaep": 100.0, "cudaep-packed": 125.0, "cudaep-generator": 130.0, "ort": 200.0}
    ready[loading.UNPLANNED] = 160.0

    def opened(engine, *rest, **named):
        peak = 2 * 10**9 if engine == "cudaep-generator" else 10**8
        return {
            "ready_ms": [ready[engine]],
            "values": [1.0],
            "started_at": 0.0,
            "result_at": 1.0,
            "peak_host_bytes": peak,
        }

    monkeypatch.setattr(loading, "opened", opened)
    (tmp_path / "model.data").write_bytes(b"weights")
    rows = list(loading.warm(tmp_path / "model", "call", ["ort"], 1))
    results = {"date": "today", "card": "H100", "cores": 16, "model": "m", "bytes": 7, "loading": rows}
    text = lines.tabulated(lines.of_loading(results, {"link": 100}))
    assert "| 100.0 | ONNX Runtime | 200.0 | 2.00x | 1.70x | 70% link |" in text
    assert "| 125.0 | raw | 100.0 | 0.80x | 0.87x **missed** |" in text
    assert "by `Generator` **FAILED**" in text
