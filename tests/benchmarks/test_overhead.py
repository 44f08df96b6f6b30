import json

from benchmarks.overhead import __main__ as overhead
from benchmarks.overhead import report


def test_a_run_becomes_a_table_in_which_only_rows_with_a_target_miss(tmp_path, monkeypatch):
    saved = tmp_path / "overhead.json"
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    monkeypatch.setattr("sys.argv", ["overhead", "--rounds=1", "--calls=2", "--libraries", f"--json={saved}"])
    overhead.main()

    results = json.loads(saved.read_text())
    for row in results["overhead"]:
        row["added_microseconds"] = 10
    lines = report.tables(results)["overhead"].splitlines()[4:]
    assert [line.split(" | ")[0] for line in lines if "missed" not in line] == ["| cudaep's part of any from_dlpack"]
    assert len(lines) == 7
