"""Rewrite the measured tables and pictures of the docs, from the results files in a folder.

A page marks each table's place with `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import argparse
import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from benchmarks.loading import report as loading
from benchmarks.operators import report as operators
from benchmarks.overhead import report as overhead
from benchmarks.paging import report as paging
from benchmarks.report import chart, lines, speed
from benchmarks.results import Record
from benchmarks.sharing import report as sharing
from benchmarks.starting import report as starting

ROOT = Path(__file__).parents[2]
PAGES = ("performance*.md", "loading.md", "memory.md", "onnxruntime.md", "packing.md", "sharing.md")
TABLES = {  # by the name of their results file
    "rows": speed.tables,
    "loading": loading.tables,
    "paging": paging.tables,
    "operators": operators.tables,
    "overhead": overhead.tables,
    "ratios": loading.ratio_tables,
    "sharing": sharing.tables,
    "starting": starting.tables,
}
MARKED = re.compile(r"(<!-- begin (\S+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)


def rewrite(page: str, tables: Mapping[str, str]) -> str:
    """The page with every marked table made anew, so that no figure of an earlier run is left."""
    return MARKED.sub(lambda match: match[1] + (tables.get(match[2]) or "Not measured.\n") + match[3], page)


def _card(results: Record) -> str:
    return str(results.get("machine", results).get("card"))


def _beside(main: Record, results: Record, found: Sequence[lines.Line]) -> str:
    """A table for the page of the main results, which says so if it is from another card or day."""
    apart = results["date"] != main["date"] or _card(main) not in _card(results)
    return f"Measured on {results['date']}, on an {_card(results)}.\n\n" * apart + lines.tabulated(found)


def write(measured: Path, docs: Path) -> None:
    files = {name: json.loads(path.read_text()) for name in TABLES if (path := measured / f"{name}.json").exists()}
    limits = files.get("rows", {}).get("limits", {})
    tables: dict[str, str] = {}
    for file, results in files.items():
        tables |= TABLES[file]({"limits": limits} | results)
    if "paging" in files:
        (docs / "paging.svg").write_text(paging.picture(files["paging"]))
    if main := files.get("rows"):
        loads = list(lines.of_loading(files["loading"], limits)) if "loading" in files else []
        pages = list(lines.of_paging(files["paging"], limits)) if "paging" in files else []
        for name, found in ("loading", loads), ("paging", pages):
            tables[f"{name}-rows"] = _beside(main, files[name], found) if found else ""
        own = {name: speed.compared(main, name) for name in speed.COMPARED}
        left = {"Forward": own["forward"], "Varied requests, NumPy": own["requests"], "Other families": own["wide"]}
        right = {
            "Decoders": [line for line in own["decoders"] if line.target],
            "Loading 16 GB": [line for line in loads if line.target and line.peer == loading.NAMES["ort"]],
            "Paging 16 GB, beside Accelerate": pages,
        }
        (docs / "speed.svg").write_text(
            chart.picture(f"Speed-up over the fastest peer, on an {_card(main)}", left, right)
        )
    for page in (page for pattern in PAGES for page in docs.glob(pattern)):
        page.write_text(rewrite(page.read_text("utf-8"), tables), "utf-8")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    names = ", ".join(f"{name}.json" for name in TABLES)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "benchmarks" / "measured", help=f"with {names}")
    folder = parser.parse_args().folder
    if not any((folder / f"{name}.json").exists() for name in TABLES):  # every table would be emptied
        parser.error(f"{folder} is not a folder with any of {names}")
    write(folder, ROOT / "docs")
