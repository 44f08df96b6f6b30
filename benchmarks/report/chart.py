"""Speed-ups as bars from 1x on a logarithmic axis, in two columns of an SVG."""

import math
from collections.abc import Iterator, Mapping, Sequence
from html import escape

from benchmarks.report.lines import Line

Sections = Mapping[str, Sequence[Line]]

WIDTH, NAMES, STEP, TOP = 490, 250, 15, 62  # of a column, of its names, of a line, and above the first
TICKS = (1, 1.5, 2, 3, 4)
LEAST, MOST = 0.7, 5.0  # a bar beyond these is cut there
MET, MISSED, SLOWER = "#1f6fb5", "#e39b2d", "#c5372c"


def _x(ratio: float) -> float:
    return NAMES + (WIDTH - NAMES - 40) * math.log(min(max(ratio, LEAST), MOST) / LEAST, MOST / LEAST)


def _bar(line: Line, ratio: float, y: int) -> Iterator[str]:
    colour = SLOWER if ratio < 1 or line.failed else MISSED if line.missed else MET
    left, right = sorted((_x(1), _x(ratio)))
    yield f'<text x="{NAMES - 6}" y="{y + 9}" text-anchor="end">{escape(line.name.replace("`", ""))}</text>'
    yield f'<rect x="{left:.1f}" y="{y}" width="{right - left:.1f}" height="10" fill="{colour}"/>'
    if line.target and line.target != 1:
        right = max(right, _x(line.target))
        yield f'<path d="M{_x(line.target):.1f} {y - 1}v12" stroke="#111" stroke-width="1.5"/>'
    figure = "failed" if line.failed else f"{ratio:.2f}x" if ratio < 10 else f"{ratio:.0f}x"
    yield f'<text x="{right + 4:.1f}" y="{y + 9}">{figure}</text>'


def _column(sections: Sections) -> tuple[list[str], int]:
    """And its height."""
    parts, y = [], TOP
    for title, lines in sections.items():
        if drawn := [(line, line.ratio) for line in lines if line.ratio]:
            parts.append(f'<text x="{NAMES - 6}" y="{y + 13}" text-anchor="end" font-weight="bold">{title}</text>')
            y += STEP + 5
            for line, ratio in drawn:
                parts += _bar(line, ratio, y)
                y += STEP
    for tick in TICKS:
        parts.insert(0, f'<path d="M{_x(tick):.1f} {TOP}V{y}" stroke="{"#555" if tick == 1 else "#e3e3e3"}"/>')
        parts.append(f'<text x="{_x(tick):.1f}" y="{TOP - 4}" text-anchor="middle" fill="#555">{tick}x</text>')
    return parts, y


def picture(title: str, *columns: Sections) -> str:
    drawn = list(map(_column, columns))
    size = f'width="{WIDTH * len(drawn)}" height="{max(height for _, height in drawn) + 10}"'
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="11">',
        f'<rect {size} fill="white"/>',
        f'<text x="12" y="20" font-size="14" font-weight="bold">{escape(title)}</text>',
    ]
    legend = (MET, 10, "meets its target"), (MISSED, 10, "misses it"), (SLOWER, 10, "slower"), ("#111", 1.5, "target")
    for x, (colour, width, meaning) in zip((12, 135, 220, 290), legend, strict=True):
        parts.append(f'<rect x="{x}" y="28" width="{width}" height="10" fill="{colour}"/>')
        parts.append(f'<text x="{x + width + 4}" y="37">{meaning}</text>')
    parts.append(f'<text x="350" y="37" fill="#555">Bars are cut at {MOST:g}x.</text>')
    for index, (own, _) in enumerate(drawn):
        parts += [f'<g transform="translate({index * WIDTH})">', *own, "</g>"]
    return "\n".join([*parts, "</svg>", ""])
