"""Turn a results file into tables: `python -m benchmarks.report FILE` rewrites them in docs/performance.md.

The paging results go to docs/memory.md instead, with their picture beside it.
The page marks each table's place with `<!-- begin NAME -->` and `<!-- end NAME -->`.
"""

import argparse
import json
import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks.coverage import report as coverage
from benchmarks.loading import report as loading
from benchmarks.operators import report as operators
from benchmarks.paging import report as paging
from benchmarks.results import COUNTERS, DECODER_PEERS, DEVICE_PEERS, NUMPY_PEERS, Record
from benchmarks.rows import DECODER_KINDS, KV_SLACK, KV_SLACK_BYTES
from benchmarks.sharing import report as sharing
from benchmarks.tables import table

PAGE = Path(__file__).parent.parent / "docs" / "performance.md"
OTHER_PAGES = {  # by a key of their results
    "evicted": ("sharing.md", sharing.tables),
    "curves": ("memory.md", paging.tables),
    "models": ("performance-models.md", coverage.tables),
    "loading": ("loading.md", loading.tables),
    "operators": ("performance-operators.md", operators.tables),
    "ratios": ("packing.md", loading.ratio_tables),
}
MARKED = re.compile(r"(<!-- begin (\S+) -->\n).*?(<!-- end \2 -->)", re.DOTALL)
MIB = 1 << 20


def _number(value: float | None, form: str = "") -> str:
    return "-" if value is None else format(value, form)


def _ratio(value: float | None) -> str:
    return "-" if value is None else f"{value:.2f}x"


def _label(row: Record) -> str:
    label = f"{row['model']} {'x'.join(map(str, row['shape']))}{' TF32' if row['tf32'] else ''}"
    return label if row["passed"] else f"{label} **FAILED**"


def _time(row: Record, way: str, figure: str = "ms", scale: float = 1) -> str:
    ms = row["engines"].get(way, {}).get(figure)
    return "-" if ms is None else f"{ms * scale:.{3 if ms * scale < 10 else 1}f}"


def _error(row: Record, ways: Sequence[str]) -> str:
    errors = (max(row["engines"][way]["errors"]) for way in ways if "errors" in row["engines"].get(way, {}))
    return _number(next(errors, None), ".1e")


def _comparison(row: Record, peers: Sequence[str]) -> dict[str, str]:
    return {
        row["kind"] + ", ms": _label(row),
        **{way: _time(row, way) for way in (row["ours"], *peers)},
        "speed-up": _ratio(row["ratio"]),
        **({"target": _ratio(row["target"])} if row["target"] else {}),
        "error": _error(row, [row["ours"]]),
        "ORT's error": _error(row, NUMPY_PEERS),
        **{counter: _number(row[counter]) for counter in COUNTERS},
    }


def _numpy(row: Record) -> dict[str, str]:
    return {
        "NumPy in and out, ms": _label(row),
        **{way: _time(row, way) for way in (*(each["ours"] for each in row["numpy"]), *NUMPY_PEERS)},
        **{f"speed-up of {each['ours']}": _ratio(each["ratio"]) for each in row["numpy"]},
    }


def _mean(mean: Record) -> dict[str, str]:
    return {
        "geometric mean": mean["ours"],
        "against": mean["against"],
        "rows": str(mean["rows"]),
        "speed-up": _ratio(mean["ratio"]),
        "target": _ratio(mean["target"]),
    }


def _memory(row: Record) -> list[dict[str, str]]:
    points = row["engines"].get(row["ours"], {}).get("memory", [])
    return [
        {
            "memory, MiB": _label(row),
            "requests": str(point["requests"]),
            "plans": str(point["plans"]),
            "peak device": f"{point['peak_device_bytes'] / MIB:.1f}",
            "growth on the card": f"{(point['card_bytes'] - points[0]['card_bytes']) / MIB:.1f}",
            "RSS": f"{point['rss_bytes'] / MIB:.1f}",
        }
        for point in points
    ]


def _call(row: Record) -> dict[str, str]:
    times = {way: _time(row, way, scale=1e3) for way in ("cudaep-numpy", "cudaep.run", "ort-numpy")}
    return {"one node, µs": _label(row), **times, "target": _number(row["target_us"])}


def _startup(row: Record) -> dict[str, str]:
    return {
        "startup, ms": _label(row),
        **{
            f"{engine} {title}": _time(row, f"{engine}-numpy", figure)
            for engine in ("cudaep", "ort")
            for title, figure in (("session", "create_ms"), ("first call", "first_ms"))
        },
        "kernels compiled": _number(row["engines"].get(row["ours"], {}).get("metrics", {}).get("kernels_compiled")),
    }


def _decoder(row: Record) -> dict[str, str]:
    def errors(way: str) -> str:
        return ", ".join(f"{error:.1e}" for error in row["engines"].get(way, {}).get("errors", [])) or "-"

    return {
        "decoder, ms": f"{row['kind']}: {_label(row)}",
        "cudaep": _time(row, "cudaep"),
        "ORT, best": _time(row, row["best_peer"]),
        "its set-up": row["best_peer"] or "-",
        "speed-up": _ratio(row["ratio"]),
        **({"target": _ratio(row["target"])} if row["target"] else {}),
        "error in logits, cache": errors("cudaep"),
        "ORT's error": errors(DECODER_PEERS[0]),
        **{counter: _number(row[counter]) for counter in ("captures", "replays", "fallbacks")},
    }


def _packed(row: Record) -> dict[str, str]:
    metrics = row["engines"]["cudaep-packed"].get("metrics", {})
    return {
        "packed, ms": f"{row['kind']}: {_label(row)}",
        "cudaep": _time(row, "cudaep-packed"),
        "raw": _time(row, "cudaep"),
        "ORT, best": _time(row, row["best_peer"]),
        "speed-up": _ratio(row["packed"]["ratio"]),
        "target": _ratio(row["packed_target"]),
        **{counter: _number(metrics.get(counter)) for counter in ("captures", "replays", "fallbacks")},
    }


def _generate(row: Record) -> dict[str, str]:
    return {
        "generate, ms a token": f"{row['kind']}: {_label(row)}",
        "Generator": _time(row, "cudaep"),
        "bare step": _number(row["engines"].get("cudaep", {}).get("bare_step", {}).get("ms"), ".3f"),
        "share of its rate": _number(row["ratio"], ".1%"),
        "target": _number(row["target"], ".0%"),
    }


def _cache(row: Record) -> list[dict[str, str]]:
    return [
        {
            "KV cache, MiB": f"{row['kind']}: {_label(row)}",
            "distinct tokens": str(point["tokens"]),
            "used": f"{point['used_bytes'] / MIB:.1f}",
            "committed": f"{point['committed_bytes'] / MIB:.1f}",
            "target": f"{(point['used_bytes'] * (1 + KV_SLACK) + KV_SLACK_BYTES) / MIB:.1f}",
            **{counter: str(point[counter]) for counter in ("captures", "invalidations")},
        }
        for point in row["engines"].get("cudaep", {}).get("cache", [])
    ]


def tables(results: Record) -> dict[str, str]:
    """Markdown by name. A table whose rows were not run is empty."""

    def rows(*kinds: str) -> list[Record]:
        return [row for row in results["rows"] if row["kind"] in kinds]

    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    return {
        "machine": f"Measured on {results['date']} at commit {results['commit']}: {machine}.\n",
        "forward": table(_comparison(row, DEVICE_PEERS) for row in rows("forward")),
        "untuned": table(_comparison(row, ("ort-graph", "ort-bound")) for row in rows("untuned")),
        "numpy": table(map(_numpy, rows("forward", "untuned"))),
        "numpy-mean": table(map(_mean, results["numpy_means"])),
        "requests": table(_comparison(row, NUMPY_PEERS) for row in rows("requests")),
        "memory": table(line for row in rows("requests") for line in _memory(row)),
        "call": table(map(_call, rows("call"))),
        "startup": table(map(_startup, rows("startup"))),
        "decoder": table(_decoder(row) for row in rows(*DECODER_KINDS) if row["target"]),
        "decoder-untuned": table(_decoder(row) for row in rows(*DECODER_KINDS) if not row["target"]),
        "packed": table(_packed(row) for row in rows(*DECODER_KINDS) if "packed" in row),
        "generate": table(map(_generate, rows("greedy", "sampled"))),
        "kv-cache": table(line for row in rows("growth", "prefix") for line in _cache(row)),
    }


def rewrite(page: str, results: Record) -> str:
    """The page with every marked table made anew, so that no figure of an earlier run is left."""
    made = next((make for key, (_, make) in OTHER_PAGES.items() if key in results), tables)(results)
    marked = {match[2] for match in MARKED.finditer(page)}
    if not marked or marked - made.keys():
        raise ValueError(f"the page marks {sorted(marked)}; mark some of {list(made)} with <!-- begin/end NAME -->")
    return MARKED.sub(lambda match: match[1] + (made[match[2]] or "Not measured.\n") + match[3], page)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.report", description=__doc__)
    parser.add_argument("results", type=Path, help="the JSON that `python -m benchmarks` wrote")
    parser.add_argument("--page", type=Path)
    args = parser.parse_args()
    results = json.loads(args.results.read_text())
    page = args.page or next((PAGE.with_name(name) for key, (name, _) in OTHER_PAGES.items() if key in results), PAGE)
    page.write_text(rewrite(page.read_text("utf-8"), results), "utf-8")
    if "curves" in results:
        page.with_name("paging.svg").write_text(paging.picture(results))


if __name__ == "__main__":
    main()
