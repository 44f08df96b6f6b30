"""The tables of docs/performance-operators.md."""

import statistics

from benchmarks.results import Record
from benchmarks.tables import table

COPY_SHARE_TARGET = 0.7
CALLS = {"large": "large, on the device", "small": "small, on the device", "numpy": "small, from the host"}


def _speed_up(call: Record) -> float | None:
    return None if "failure" in call else call["ort_us"] / call["us"]


def _share(call: Record, rate: float) -> float | None:
    return call["bytes"] and call["bytes"] / call["us"] * 1e6 / rate


def _marked(value: float | None, form: str, target: float) -> str:
    return "-" if value is None else form.format(value) if value >= target else f"**{form.format(value)}**"


def line(row: Record, rate: float) -> dict[str, str]:
    cells = {
        "operator": row["name"],
        "of the copy rate": _marked(_share(row["large"], rate), "{:.0%}", COPY_SHARE_TARGET),
    }
    for name, title in CALLS.items():
        call = row[name]
        times = f"{call['us']:.0f} / {call['ort_us']:.0f}"
        cells[title] = "**FAILED**" if "failure" in call else f"{_marked(_speed_up(call), '{:.2f}x', 1)} ({times})"
    return cells


def tables(results: Record) -> dict[str, str]:
    rows, rate = results["operators"], results["copy_bytes_per_second"]
    machine = ", ".join(f"{name} {value}" for name, value in results["machine"].items())
    summary = f"Measured on {results['date']}: {machine}. A copy moves {rate / 1e12:.2f} TB/s.\n\n"
    for size, title in CALLS.items():
        if ratios := [ratio for row in rows if (ratio := _speed_up(row[size]))]:
            summary += (
                f"- {title.capitalize()}: {sum(ratio >= 1 for ratio in ratios)} of {len(rows)} are no slower than ONNX "
                f"Runtime. The geometric mean of the speed-ups is {statistics.geometric_mean(ratios):.2f}x.\n"
            )
    shares = [share for row in rows if (share := _share(row["large"], rate))]
    reached = sum(share >= COPY_SHARE_TARGET for share in shares)
    summary += f"- Of the {len(shares)} that memory bounds, {reached} reach {COPY_SHARE_TARGET:.0%} of the copy rate.\n"
    return {"summary": summary, "operators": table(line(row, rate) for row in rows)}
