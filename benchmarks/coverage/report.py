"""The table of docs/performance-models.md."""

from benchmarks.results import Record
from benchmarks.tables import table


def _line(row: Record) -> dict[str, str]:
    def figure(way: str, name: str, form: str) -> str:
        value = row["engines"].get(way, {}).get(name)
        return "-" if value is None else format(max(value) if name == "errors" else value, form)

    def ratio(value: float | None) -> str:
        return "-" if value is None else f"{value:.2f}x"

    missed = row["ratio"] is not None and row["ratio"] < row["target"]
    return {
        "model": row["model"] + " TF32" * row["tf32"] + " **FAILED**" * (not row["passed"]),
        "sizes": "x".join(map(str, row["shape"])),
        "cudaep, ms": figure("cudaep", "ms", ".3g"),
        "ORT's best, ms": figure("ort-best", "ms", ".3g"),
        "speed-up": ratio(row["ratio"]) + " (missed)" * missed,
        "with NumPy": ratio(row["numpy"][0]["ratio"]),
        "ORT's set-up": figure("ort-best", "set_up", ""),
        "error": figure("cudaep", "errors", ".1e"),
        "ORT's error": figure("ort-numpy", "errors", ".1e"),
        **{counter: "-" if row[counter] is None else str(row[counter]) for counter in ("captures", "fallbacks")},
    }


def tables(results: Record) -> dict[str, str]:
    card, peer = (results["machine"].get(name, "?") for name in ("card", "onnxruntime"))
    return {
        "models-machine": f"Measured on {results['date']} on an {card}, beside ONNX Runtime {peer}.\n",
        "models": table(map(_line, results["models"])),
    }
