"""Markdown tables."""

from collections.abc import Iterable


def table(lines: Iterable[dict[str, str]]) -> str:
    """Its titles are the first line's keys, and later lines may lack some. Without lines it is empty."""
    cells = list(lines)
    if not cells:
        return ""
    titles = list(cells[0])
    rows = [titles, ["---"] * len(titles), *([line.get(title, "") for title in titles] for line in cells)]
    return "".join(f"| {' | '.join(row)} |\n" for row in rows)
