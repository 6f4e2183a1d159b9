"""Lay out reports: tables for the terminal, and the HTML frame, tables and SVG pictures of the private pages."""

import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from html import escape

from ..explain.locate import Box, Diagram, Point
from ..model.save import MARKER

# Each row has a label and a text. One without a label continues the row before, and one without a text is left out.
Rows = list[tuple[str, str]]

STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5d6878; --line: #d9dee6; --card: #f5f7fa; --paper: #fff;
  --plot: #2563c9; --other: #a15c00; --fault: #c92a2a }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa5b5; --line: #38414f; --card: #1d232d;
  --paper: #14181f; --plot: #74a7ff; --other: #f0b252; --fault: #ff8787 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 60rem;
  margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.45rem; line-height: 1.25; margin: .5rem 0 } h2 { font-size: 1.05rem; margin: 1.5rem 0 .4rem }
h3 { font-size: .9rem; margin: .8rem 0 .3rem; color: var(--soft) } p, ul { margin: .4rem 0 }
.private { color: var(--fault); font-weight: 600; font-size: .85rem }
pre { background: var(--card); padding: .7rem; margin: 0; border-radius: 6px; font-size: 13px; white-space: pre-wrap }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(17rem, 1fr)); gap: 1rem }
table { border-collapse: collapse; width: 100% }
td { border-top: 1px solid var(--line); padding: .25rem .8rem .25rem 0; vertical-align: top }
th { text-align: left; font-size: .85rem; padding-right: .8rem }
td:first-child { color: var(--soft); width: 9rem }
svg { width: 100% } svg text { fill: var(--soft); font-size: 12px } svg .grid { stroke: var(--line) }
svg polyline { fill: none; stroke: var(--plot); stroke-width: 2 } svg circle { fill: var(--plot) }
svg .first text { fill: var(--plot) } svg .second polyline { stroke: none }
svg .second circle, svg .second text, svg .other circle, svg .other text { fill: var(--other) }
svg .other polyline { stroke: var(--other) }
svg line.fault { stroke: var(--fault); stroke-width: 2; stroke-dasharray: 5 3 } svg text.fault { fill: var(--fault) }
.graph { max-width: 34rem } .graph text { text-anchor: middle } .graph .title { fill: var(--ink); font-weight: 600 }
.graph path { fill: none; stroke: var(--soft) } .graph rect { fill: var(--card); stroke: var(--line) }
.graph .blamed rect { stroke: var(--fault); stroke-width: 2 } .graph .value rect { fill: var(--paper) }
"""

# The sizes in the picture of a graph.
WIDTH, WIDEST_BOX, GAP = 460, 300, 8
BOX_HEIGHT, ROW_HEIGHT = 38, 62
NARROWEST_BOX = 90
CHARACTER_WIDTH = 7

# The edges and the vertical axis of the plot of errors.
LEFT, RIGHT, TOP, BOTTOM = 70, 940, 22, 172
LOWEST, HIGHEST = -8, 2  # powers of ten
LEVELS = {LOWEST: "≤ 1e-8", -6: "1e-6", -4: "1e-4", -2: "1%", 0: "100%"}
STYLES = ("first", "second")


def lay_out_summary(rows: Rows, aside: str, next_step: str) -> str:
    """Return the rows as a table, then the aside, then the next step, which comes last, where the eye lands."""
    *lines, last = text_table([*rows, ("Next", next_step)]).splitlines()
    return "\n".join([*lines, "", aside, "", last] if aside else [*lines, last])


def text_table(rows: Rows, indent: str = "") -> str:
    """Return the rows as lines of text, with their labels in a column."""
    width = max(len(label) for label, _ in rows) + 2
    lines = (f"{indent}{label:{width}}{text}" for label, text in rows if text)
    return "\n".join(map(printable, lines))


def printable(line: str) -> str:
    """Escape control characters. A model's names may hold some, and they must not reach a terminal."""
    return "".join(one if one.isprintable() else one.encode("unicode_escape").decode() for one in line)


def labelled(label: str, lines: Sequence[str]) -> Rows:
    """Return one row for each line, with the label on the first row only."""
    return [("" if number else label, line) for number, line in enumerate(lines)]


def html_document(title: str, parts: Iterable[str]) -> str:
    """Return a whole private page around `parts`, which are HTML already.

    Our private pages work offline and have no script, and every text in them is escaped.
    """
    head = [
        f'<!doctype html>\n<!-- {MARKER} -->\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Private: {escape(title)}</title><style>{STYLE}</style>",
        '<p class="private">Private: this page holds the names in your model. Do not post it.</p>',
        f"<h1>{escape(title)}</h1>",
    ]
    return "\n".join([*head, *parts]) + "\n</html>\n"


def html_table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> str:
    lines = [_row("th", headings), *(_row("td", cells) for cells in rows)]
    return f"<table>{''.join(lines)}</table>"


def html_list(lines: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>" if lines else ""


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>\n" if cells else ""


def draw_graph(diagram: Diagram, description: str) -> str:
    """Return a graph as an SVG picture, in which values flow from the top down."""
    rows = _rows(diagram)
    width = max(WIDTH, (NARROWEST_BOX + GAP) * max(map(len, rows)))
    corners: dict[int, tuple[float, int]] = {}  # the middle of each box's upper side
    boxes = []
    for number, row in enumerate(rows):
        room = width / len(row)
        for position, place in enumerate(row):
            corners[place] = (round(room * (position + 0.5), 1), 2 + number * ROW_HEIGHT)
            boxes.append(_box(diagram.boxes[place], *corners[place], min(WIDEST_BOX, int(room) - GAP)))
    edges = [_edge(corners[source], corners[reader], width) for source, reader in diagram.edges]
    height = (len(rows) - 1) * ROW_HEIGHT + BOX_HEIGHT + 4
    frame = f'<svg class="graph" viewBox="0 0 {width} {height}" role="img" aria-label="{escape(description)}">'
    return f"{frame}{''.join([*edges, *boxes])}</svg>"


def _rows(diagram: Diagram) -> list[list[int]]:
    """Return the positions of the boxes in each row of the picture.

    Each box lies below all that it reads. A box that reads nothing lies just above its first reader.
    """
    depths = [0] * len(diagram.boxes)
    for source, reader in sorted(diagram.edges, key=lambda edge: edge[1]):
        depths[reader] = max(depths[reader], depths[source] + 1)
    for place in [place for place, depth in enumerate(depths) if depth == 0]:
        depths[place] = min((depths[reader] - 1 for source, reader in diagram.edges if source == place), default=0)
    return [[place for place, depth in enumerate(depths) if depth == row] for row in sorted(set(depths))]


def _edge(source: tuple[float, int], reader: tuple[float, int], width: int) -> str:
    (from_x, top), (to_x, to_y) = source, reader
    from_y = top + BOX_HEIGHT
    middle = (from_y + to_y) / 2
    if to_y - top > ROW_HEIGHT:  # the edge bends around the boxes in between
        bends = f"{width},{from_y + 12} {width},{to_y - 12}"
    else:
        bends = f"{from_x},{middle} {to_x},{middle}"
    return f'<path d="M{from_x},{from_y} C{bends} {to_x},{to_y}"/>'


def _box(box: Box, x: float, y: int, width: int) -> str:
    most = width // CHARACTER_WIDTH
    title, detail = (text if len(text) <= most else f"…{text[1 - most :]}" for text in (box.title, box.detail))
    return (
        f'<g class="{box.kind}"><title>{escape(f"{box.title}: {box.detail}")}</title>'
        f'<rect x="{x - width / 2:.1f}" y="{y}" width="{width}" height="{BOX_HEIGHT}" rx="6"/>'
        f'<text class="title" x="{x}" y="{y + 16}">{escape(title)}</text>'
        f'<text x="{x}" y="{y + 31}">{escape(detail)}</text></g>'
    )


def plot_errors(lines: Mapping[str, Sequence[Point]], marked_ways: Sequence[float], mark: str) -> str:
    """Return an SVG plot of the error along a model.

    The keys of `lines` are their captions. Each of `marked_ways` is a place between the first node (0) and the last (1)
    that gets a vertical line, and `mark` is written at the first of them.
    """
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
    return _framed_plot(parts, len(lines), "Error along the model")


def _line(points: Sequence[Point]) -> str:
    corners = " ".join(f"{_x(point.way)},{_y(point.relative_error)}" for point in points)
    return f'<polyline points="{corners}"/>' + "".join(map(_dot, points))


def _dot(point: Point) -> str:
    return _circle(_x(point.way), _y(point.relative_error), f"{point.node}: {point.relative_error:.2g}")


def _circle(x: float, y: float, tip: str) -> str:
    return f'<circle cx="{x}" cy="{y}" r="3"><title>{escape(tip)}</title></circle>'


def _text(x: float, y: float, anchor: str, text: str, style: str = "") -> str:
    return f'<text class="{style}" x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def _x(way: float) -> float:
    return round(LEFT + (RIGHT - LEFT) * way, 1)


def _y(relative_error: float) -> float:
    power = min(max(math.log10(relative_error) if relative_error else LOWEST, LOWEST), HIGHEST)
    return round(BOTTOM - (BOTTOM - TOP) * (power - LOWEST) / (HIGHEST - LOWEST), 1)


def plot_times(lines: Mapping[str, Sequence[tuple[float, str, float]]], marked_ways: Sequence[float]) -> str:
    """Return an SVG plot of the time that has passed along a model. A point is a way, a node and its seconds."""
    most = max(sum(seconds for _, _, seconds in points) for points in lines.values()) or 1

    def level(seconds: float) -> float:
        return round(BOTTOM - (BOTTOM - TOP) * seconds / most, 1)

    parts = [f'<line class="fault" x1="{_x(way)}" x2="{_x(way)}" y1="{TOP - 4}" y2="{BOTTOM}"/>' for way in marked_ways]
    for seconds in (0, most / 2, most):
        parts.append(f'<line class="grid" x1="{LEFT}" x2="{RIGHT}" y1="{level(seconds)}" y2="{level(seconds)}"/>')
        parts.append(_text(LEFT - 8, level(seconds) + 4, "end", f"{seconds * 1000:.3g} ms"))
    for row, (style, (caption, points)) in enumerate(zip(("first", "other"), lines.items()), 1):
        so_far = list(itertools.accumulate(seconds for _, _, seconds in points))
        corners = " ".join(f"{_x(way)},{level(total)}" for (way, _, _), total in zip(points, so_far))
        dots = [
            _circle(_x(way), level(total), f"{node}: {seconds * 1000:.3g} ms")
            for (way, node, seconds), total in zip(points, so_far)
            if seconds > most / 50
        ]
        caption_text = _text(_x(0.5), BOTTOM + 18 * row, "middle", caption)
        parts.append(f'<g class="{style}"><polyline points="{corners}"/>{"".join(dots)}{caption_text}</g>')
    return _framed_plot(parts, len(lines), "Time along the model")


def _framed_plot(parts: Sequence[str], captions: int, description: str) -> str:
    ends = _text(LEFT, BOTTOM + 18, "start", "first node") + _text(RIGHT, BOTTOM + 18, "end", "last node")
    frame = f'<svg viewBox="0 0 960 {BOTTOM + 10 + 18 * captions}" role="img" aria-label="{description}">'
    return f"{frame}{''.join(parts)}{ends}</svg>"
