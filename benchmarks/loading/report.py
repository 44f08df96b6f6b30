"""The loading results, and the ratios of packing, as tables."""

from benchmarks.results import Record
from benchmarks.tables import table

NAMES = {"ort": "ONNX Runtime", "cudaep": "raw", "instanttensor": "InstantTensor", "cufile": "cuFile"}
NAMES["instanttensor-mmap"] = "InstantTensor, by mmap"


def _cell(row: Record, way: str) -> str:
    ms, peak = row["ms"].get(way), row.get("peak_host_bytes", {}).get(way)
    if not isinstance(ms, float):
        return f"**FAILED: {ms}**" if ms else "not measured"
    return f"{ms:,.0f} ms" + (f", {peak / 1e9:.2f} GB of host memory" if peak else "")


def _line(row: Record) -> dict[str, str]:
    ratio, target = row["ratio"], row["target"]
    return {
        "": row["name"],
        "cudaep": _cell(row, row["ours"]),
        "peer": f"{NAMES.get(row['peer'], row['peer'] or 'any')}: {_cell(row, row['peer'])}",
        "speed-up": f"{ratio:.2f}x" if ratio else "",
        "target": f"{target:.2f}x" + " (missed)" * bool(ratio and ratio < target) if target else "",
    }


def tables(results: Record) -> dict[str, str]:
    rows = results["loading"]
    failures = {way: ms for row in rows for way, ms in row["ms"].items() if isinstance(ms, str) and "cudaep" not in way}
    return {
        "loading": f"{results['model']} ({results['bytes'] / 1e9:.2f} GB), measured on {results['date']} on an "
        f"{results['card']} with {results['cores']} cores.\n\n{table(map(_line, rows))}"
        + "".join(f"\n{NAMES.get(way, way)} could not be timed: `{why}`\n" for way, why in failures.items())
    }


def ratio_tables(results: Record) -> dict[str, str]:
    lines = (
        {
            "checkpoint": record["name"] + " **FAILED: other bits**" * (not record["same_bits"]),
            "type": record["dtype"],
            "raw, MB": f"{record['raw_bytes'] / 1e6:.1f}",
            "held, MB": f"{record['held_bytes'] / 1e6:.1f}",
            "bits an element": f"{record['bits']:.2f}",
            "ratio": f"{record['raw_bytes'] / record['held_bytes']:.2f}",
        }
        for record in results["ratios"]
    )
    return {"packing-ratios": table(lines)}
