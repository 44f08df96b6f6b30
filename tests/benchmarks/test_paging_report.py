import json
from xml.etree import ElementTree

from benchmarks.report.__main__ import ROOT, write


def point(limit, ms, floor_ms, *failures):
    sizes = dict.fromkeys(("limit", "peak_device_bytes", "streamed_bytes", "overhead_bytes"), limit << 20)
    return sizes | {"ms": ms, "ring_bytes": 0, "floor_ms": floor_ms, "within_target": ms < 3, "failures": failures}


def test_paging_results_become_tables_and_a_picture(tmp_path):
    curve = {"name": "bert", "points": [point(10, 4.0, 2.0), point(200, 1.0, 1.0, "wrong bits")]}
    results = {"date": "today", "machine": {"card": "H100"}, "link_bytes_per_second": 5e10, "curves": [curve]}
    (tmp_path / "paging.json").write_text(json.dumps(results))
    page = tmp_path / "memory.md"
    page.write_text((ROOT / "docs" / "memory.md").read_text("utf-8"), "utf-8")
    write(tmp_path, tmp_path)
    text = page.read_text("utf-8")
    assert "| 100% (missed) |" in text and "FAILED: wrong bits" in text
    assert len(ElementTree.parse(tmp_path / "paging.svg").findall(".//{*}circle")) == 2
