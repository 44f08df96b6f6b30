"""The paging results as tables, and their curves as a picture."""

from collections.abc import Iterator

from benchmarks.results import Record
from benchmarks.tables import table

MIB = 1 << 20
COLUMNS, WIDTH, HEIGHT = 3, 300, 210  # of one panel
LEFT, TOP, RIGHT, BOTTOM = 48, 28, 16, 38


def _line(name: str, point: Record) -> dict[str, str]:
    return {
        "workload": name + "".join(f" **FAILED: {failure}**" for failure in point["failures"]),
        "limit, MiB": f"{point['limit'] / MIB:,.0f}",
        "peak": f"{point['peak_device_bytes'] / MIB:,.0f}",
        "streamed": f"{point['streamed_bytes'] / MIB:,.1f}",
        "ring": f"{point['ring_bytes'] / MIB:,.1f}",
        "NVML beside the ledger": f"{(point['overhead_bytes'] or 0) / MIB:,.0f}",
        "ms": f"{point['ms']:.3f}",
        "floor": f"{point['floor_ms']:.3f}",
        "over the floor": f"{point['ms'] / point['floor_ms'] - 1:.0%}"
        + ("" if point["within_target"] else " (missed)"),
    }


def tables(results: Record) -> dict[str, str]:
    rate, card = results["link_bytes_per_second"], results["machine"]["card"]
    return {
        "paging-machine": f"Measured on {results['date']} on an {card}, whose link gave {rate / 1e9:.1f} GB/s.\n",
        "paging-curves": table(_line(curve["name"], point) for curve in results["curves"] for point in curve["points"]),
    }


def _panel(curve: Record) -> Iterator[str]:
    points = curve["points"]
    most_bytes, most_ms = max(point["limit"] for point in points), max(point["ms"] for point in points)
    right, bottom = WIDTH - RIGHT, HEIGHT - BOTTOM

    def places(figure: str) -> list[tuple[float, float]]:
        return [
            (LEFT + (right - LEFT) * point["limit"] / most_bytes, bottom - (bottom - TOP) * point[figure] / most_ms)
            for point in points
        ]

    yield f'<text x="{LEFT}" y="16" font-weight="bold">{curve["name"]}</text>'
    yield f'<path d="M{LEFT} {TOP}V{bottom}H{right}" fill="none" stroke="#555"/>'
    for share in 0, 0.5, 1:
        x, y = LEFT + (right - LEFT) * share, bottom - (bottom - TOP) * share
        yield f'<text x="{x:.0f}" y="{bottom + 14}" text-anchor="middle">{most_bytes * share / MIB:.0f}</text>'
        yield f'<text x="{LEFT - 5}" y="{y + 4:.0f}" text-anchor="end">{most_ms * share:.3g}</text>'
    yield f'<text x="{(LEFT + right) / 2}" y="{HEIGHT - 9}" text-anchor="middle">ms against the limit in MiB</text>'
    for figure, style in ("floor_ms", 'stroke="#888" stroke-dasharray="4 3"'), ("ms", 'stroke="#0969da"'):
        line = " ".join(f"{x:.1f},{y:.1f}" for x, y in places(figure))
        yield f'<polyline points="{line}" fill="none" stroke-width="1.5" {style}/>'
    yield from (f'<circle cx="{x:.1f}" cy="{y:.1f}" r="2.5" fill="#0969da"/>' for x, y in places("ms"))


def picture(results: Record) -> str:
    """An SVG with a panel for each curve. The dashed line is the floor."""
    curves = results["curves"]
    size = f'width="{WIDTH * COLUMNS}" height="{HEIGHT * -(-len(curves) // COLUMNS)}"'
    lines = [f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">']
    lines.append(f'<rect {size} fill="white"/>')
    for index, curve in enumerate(curves):
        row, column = divmod(index, COLUMNS)
        lines += [f'<g transform="translate({column * WIDTH} {row * HEIGHT})">', *_panel(curve), "</g>"]
    return "\n".join([*lines, "</svg>", ""])
