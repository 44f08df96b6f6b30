"""The table of what the compatibility layer and DLPack add to a call."""

from benchmarks.results import Record
from benchmarks.tables import table

TARGET_MICROSECONDS = 10


def misses(row: Record) -> bool:
    return bool(row["judged"] and row["added_microseconds"] >= TARGET_MICROSECONDS)


def line(row: Record) -> dict[str, str]:
    return {
        "call": row["name"],
        "plain, µs": f"{row['plain_microseconds']:.1f}",
        "added, µs": f"{row['added_microseconds']:.1f}" + " **missed**" * misses(row),
        **{name: str(row[name]) for name in ("captures", "fallbacks")},
    }


def tables(results: Record) -> dict[str, str]:
    machine = f"Measured on {results['date']}, on an {results['card']}."
    return {"overhead": f"{machine}\n\n{table(map(line, results['overhead']))}"}
