from pathlib import Path

import pytest

from benchmarks import models
from benchmarks.results import judge
from benchmarks.rows import Row
from benchmarks.workers import Job, run_jobs


@pytest.fixture
def path(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return models.provide("relu-fp32", tmp_path)


def test_a_bad_engine_fails_its_own_row_only(path):
    right, wrong, raises, crashes = rows = [Row("call", "relu-fp32", (batch,)) for batch in range(1, 5)]
    jobs = [
        Job("stand_in_engine", {crashes: path}),
        Job("stand_in_engine", dict.fromkeys((raises, wrong, right), path)),
        Job("benchmarks.engines.reference", dict.fromkeys(rows, path)),
    ]
    done = list(run_jobs(jobs, rows[::-1], timeout=120))
    records = {row: judge(row, outcomes) for row, outcomes, _ in done}

    assert done[0][2]["card"] == "none"
    assert ["failure" in str(records[row]) for row in rows] == [False, True, True, True]
    assert records[right]["cudaep-numpy"]["ms"] > 0
    assert records[wrong]["cudaep-numpy"]["error"] == pytest.approx(1e-3, rel=0.01)
    assert "no kernel" in records[raises]["cudaep-numpy"]["failure"]
    assert "status 7" in records[crashes]["stand_in_engine"]["failure"]


def test_a_hung_engine_is_given_up(path):
    row = Row("call", "relu-fp32", (5,))
    ((_, outcomes, _),) = run_jobs([Job("stand_in_engine", {row: path})], [row], timeout=1)
    assert outcomes == {"stand_in_engine": "timed out"}
