"""Markdown tables."""

from collections.abc import Iterable


def table(lines: Iterable[dict[str, str]]) -> str:
    """Its titles are the first line's keys. Without lines it is empty."""
    cells = list(lines)
    if not cells:
        return ""
    rows = [list(cells[0]), ["---"] * len(cells[0]), *(list(line.values()) for line in cells)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
