"""The loading results, and the ratios of packing, as tables."""

from benchmarks.results import Record
from benchmarks.tables import table

NAMES = {
    "ort": "ONNX Runtime",
    "cudaep": "raw",
    "instanttensor": "InstantTensor",
    "instanttensor-mmap": "InstantTensor, by mmap",
    "cufile": "cuFile",
}


def tables(results: Record) -> dict[str, str]:
    """What the rows of docs/performance.md leave out."""
    rows = results["loading"]
    peaks = {way: peak for row in rows for way, peak in row.get("peak_host_bytes", {}).items() if peak}
    theirs = peaks.pop("ort", None)
    lines = [f"The process held at most {max(peaks.values()) / 1e9:.2f} GB of host memory."] if peaks else []
    lines += [f"ONNX Runtime's held {theirs / 1e9:.2f} GB."] if theirs else []
    failures = {way: ms for row in rows for way, ms in row["ms"].items() if isinstance(ms, str)}
    lines += [f"{way} could not be timed: `{why}`" for way, why in failures.items()]
    return {"loading": " ".join(lines) + "\n"}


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
