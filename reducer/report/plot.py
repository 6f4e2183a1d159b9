"""The error along a model, as an SVG picture."""

import math
from collections.abc import Mapping, Sequence
from html import escape

from ..explain.locate import Point

LEFT, RIGHT, TOP, BOTTOM = 70, 940, 22, 172
LOWEST, HIGHEST = -8, 2  # powers of ten
LEVELS = {LOWEST: "≤ 1e-8", -6: "1e-6", -4: "1e-4", -2: "1%", 0: "100%"}
STYLES = ("first", "second")


def errors(lines: Mapping[str, Sequence[Point]], marked_ways: Sequence[float], mark: str) -> str:
    """`lines` go by their captions. `mark` is written at the first of the marked places."""
    parts = []
    for power, label in LEVELS.items():
        level = _y(10.0**power)
        parts.append(f'<line class="grid" x1="{LEFT}" x2="{RIGHT}" y1="{level}" y2="{level}"/>')
        parts.append(_text(LEFT - 8, level + 4, "end", label))
    parts += [
        f'<line class="fault" x1="{_x(way)}" x2="{_x(way)}" y1="{TOP - 4}" y2="{BOTTOM}"/>' for way in marked_ways
    ]
    if marked_ways:
        parts.append(_text(_x(marked_ways[0]), TOP - 9, "middle", mark, "fault"))
    for row, (style, (caption, points)) in enumerate(zip(STYLES, lines.items()), 1):
        parts.append(f'<g class="{style}">{_line(points)}{_text(_x(0.5), BOTTOM + 18 * row, "middle", caption)}</g>')
    parts += [_text(LEFT, BOTTOM + 18, "start", "first node"), _text(RIGHT, BOTTOM + 18, "end", "last node")]
    height = BOTTOM + 10 + 18 * len(lines)
    return f'<svg viewBox="0 0 960 {height}" role="img" aria-label="Error along the model">{"".join(parts)}</svg>'


def _line(points: Sequence[Point]) -> str:
    corners = " ".join(f"{_x(point.way)},{_y(point.share)}" for point in points)
    return f'<polyline points="{corners}"/>' + "".join(map(_dot, points))


def _dot(point: Point) -> str:
    tip = escape(f"{point.node}: {point.share:.2g}")
    return f'<circle cx="{_x(point.way)}" cy="{_y(point.share)}" r="3"><title>{tip}</title></circle>'


def _text(x: float, y: float, anchor: str, text: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _x(way: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * way, 1)


def _y(share: float) -> float:
    power = min(max(math.log10(share) if share else LOWEST, LOWEST), HIGHEST)
    return round(BOTTOM - (BOTTOM - TOP) * (power - LOWEST) / (HIGHEST - LOWEST), 1)
