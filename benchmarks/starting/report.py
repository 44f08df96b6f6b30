"""The starting results as a table."""

from benchmarks.results import Record
from benchmarks.tables import table

MOST_IMPORT_MS = 150
MOST_LATER_MS = {"warm": 0, "unplanned": 0, "empty": 2000}  # than ONNX Runtime


def misses(row: Record) -> list[str]:
    ms = row["ms"]
    timed = [way for way in MOST_LATER_MS if isinstance(ms[way], float) and isinstance(ms["ort"], float)]
    return [way for way in timed if ms[way] > ms["ort"] + MOST_LATER_MS[way]]


def _cell(row: Record, way: str) -> str:
    ms = row["ms"][way]
    return f"{ms:,.0f}" + " **missed**" * (way in misses(row)) if isinstance(ms, float) else "**FAILED**"


def _line(row: Record, limits: Record) -> dict[str, str]:
    warm, theirs, metrics = row["ms"]["warm"], row["ms"]["ort"], row["metrics"]
    nbytes = metrics["warm"].get("loaded_bytes") if limits and isinstance(warm, float) else None
    return {
        "model": row["model"],
        "ONNX Runtime, ms": _cell(row, "ort"),
        "warm cache, ms": _cell(row, "warm"),
        "speed-up": f"{theirs / warm:.2f}x" if isinstance(warm, float) and isinstance(theirs, float) else "",
        "share of limit": f"{1e3 * nbytes / limits['link'] / warm:.1%} link" if nbytes else "-",
        "warm kernels, no stored plan, ms": _cell(row, "unplanned"),
        "empty cache, ms": _cell(row, "empty"),
        "kernels compiled": str(metrics["empty"].get("kernels_compiled", "")),
        **{name: str(metrics["warm"].get(name, "")) for name in ("captures", "fallbacks")},
    }


def tables(results: Record) -> dict[str, str]:
    imported = results["import_ms"]
    missed = " **missed**" * (imported >= MOST_IMPORT_MS)
    lines = (_line(row, results.get("limits", {})) for row in results["starting"])
    return {
        "starting": f"{table(lines)}\n"
        f"`import cudaep` takes {imported:.1f} ms (target: under {MOST_IMPORT_MS}{missed}). "
        f"Measured on {results['date']}, on an {results['card']} with {results['cores']} cores.\n"
    }
