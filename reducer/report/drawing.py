"""A graph as an SVG picture. Values flow from the top down."""

from html import escape

from ..explain.findings import Box, Diagram

WIDTH, WIDEST_BOX, GAP = 460, 300, 8
BOX_HEIGHT, ROW_HEIGHT = 38, 62
NARROWEST_BOX = 90
CHARACTER_WIDTH = 7


def graph(diagram: Diagram, description: str) -> str:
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
    """Each box lies below all that it reads. One that reads nothing lies just above its first reader."""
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
    if to_y - top > ROW_HEIGHT:  # round the boxes in between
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
