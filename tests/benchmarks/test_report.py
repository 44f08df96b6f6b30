import json
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.measure import Measurement
from benchmarks.report import speed
from benchmarks.report.__main__ import ROOT, write
from benchmarks.results import judge
from benchmarks.rows import select

LIMITS = {"bandwidth": 3e12, "link": 5e10, "half": 9e14, "tf32": 4e14, "int8": 1e15}


def timed(ms, *errors, **figures):
    return Measurement({"ms": ms, **figures}, [np.array([1 + error]) for error in errors or [0]])


def results(**outcomes):
    rows = {(row := select([name])[0]).name: judge(row, own) for name, own in outcomes.items()}
    return {"commit": "abc", "date": "2030-01-01", "machine": {"card": "H100"}, "limits": LIMITS, "rows": rows}


def forward(error):
    ours = timed(1, error, work={"flops": 4.5e11, "bytes": 1e9}, metrics={"captures": 1, "fallbacks": 0})
    outcomes = {"cudaep": ours, "cudaep-numpy": timed(2), "ort-numpy": timed(6, 2e-3), "reference": timed(0)}
    return results(**{"forward/bert-base-fp16/32x": outcomes | {"ort-best": timed(1.8), "torch-compile": timed(1.55)}})


@pytest.mark.parametrize(("error", "passed"), [(2.9e-3, True), (3.1e-3, False), (np.nan, False)])
def test_fp16_is_held_to_onnx_runtimes_error(error, passed):
    assert ("FAILED" not in speed.tables(forward(error))["forward"]) is passed


def test_the_docs_show_the_stored_results(tmp_path):
    docs = shutil.copytree(ROOT / "docs", tmp_path / "docs")
    write(ROOT / "benchmarks" / "measured", docs)
    assert [file.name for file in docs.iterdir() if file.read_bytes() != (ROOT / "docs" / file.name).read_bytes()] == []


def test_a_run_replaces_every_table_of_the_page_and_the_chart(tmp_path):
    (tmp_path / "rows.json").write_text(json.dumps(forward(1e-3)))
    shutil.copy(ROOT / "docs" / "performance.md", page := tmp_path / "performance.md")

    write(tmp_path, tmp_path)

    text = page.read_text("utf-8")
    assert (
        "| 1.000 | torch.compile | 1.550 | 1.55x | 1.60x **missed** | 50% arithmetic | 1.0e-03, 2.0e-03 | 1 | 0 |"
        in text
    )
    assert "| 2.000 | 6.000 | 3.00x | - | 3.00x | 25% arithmetic |" in text
    assert "| geometric mean (target 2.50x) |  |  | **3.00x** |" in text
    assert "Not measured.\n<!-- end decoders -->" in text and "| resnet50" not in text
    assert "1.55x" in [each.text for each in ElementTree.parse(tmp_path / "speed.svg").findall(".//{*}text")]
    write(tmp_path, tmp_path)
    assert page.read_text("utf-8") == text


@pytest.mark.parametrize(("errors", "passed"), [((5e-3, 2e-3), True), ((7e-3, 2e-3), False), ((5e-3, 4e-3), False)])
def test_a_decoders_logits_and_cache_are_each_held_to_onnx_runtimes_error(errors, passed):
    outcomes = {"cudaep": timed(0.4, *errors), "reference": timed(0, 0, 0)}
    outcomes |= {"ort-bound": timed(2, 4e-3, 2e-3), "ort-graph-fpa": timed(0.9, 9e-3, 9e-3)}
    made = speed.tables(results(**{"main/decode/qwen": outcomes}))["decoders"]

    assert ("FAILED" not in made) is passed
    assert "| 0.400 | ORT: graph, fpa | 0.900 | 2.25x | 2.20x |" in made


def test_each_way_in_meets_its_own_peer_and_has_its_own_mean():
    def outcomes(layer_ms):
        peers = {"ort-best": timed(2), "ort-numpy": timed(9), "ort-numpy-tuned": timed(4), "reference": timed(0)}
        return {"cudaep": timed(1), "cudaep-layer": timed(layer_ms, metrics={"captures": 2, "fallbacks": 1}), **peers}

    made = speed.tables(results(deberta=outcomes(8), convnext=outcomes(1)))["wide-ways"]

    assert "| 0.50x **missed** |" in made and "| 4.00x |  |  | 2 | 1 |" in made
    assert "| **1.41x** |" in made and "**2.00x** with device arrays, and **1.68x** over both" in made
    assert "FAILED" not in made
    assert "**FAILED**" in speed.tables(results(deberta=outcomes(1) | {"cudaep-command": "it crashed"}))["wide-ways"]


def test_the_generator_is_compared_with_the_bare_step_and_with_its_use_of_memory():
    def generated(**figures):
        return {"cudaep": Measurement({"ms": 0.5, **figures}, [np.ones(1)], [np.ones(1)])}

    point = {"tokens": 8000, "used_bytes": 100 << 20, "committed_bytes": 102 << 20, "captures": 1, "invalidations": 0}
    made = speed.tables(results(greedy=generated(bare_step={"ms": 0.49}), growth=generated(cache=[point])))

    assert "1x512 | 0.500 | 0.490 | 98.0% | 97% |" in made["generate"]
    assert "| 8000 | 100.0 | 102.0 | 174.0 | 1 | 0 |" in made["kv-cache"]
