"""The frame of our private pages. They are offline and have no script, and every text in them is escaped."""

from collections.abc import Iterable, Sequence
from html import escape

from ..model.io.save import MARKER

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
svg .second circle, svg .second text { fill: var(--other) }
svg line.fault { stroke: var(--fault); stroke-width: 2; stroke-dasharray: 5 3 } svg text.fault { fill: var(--fault) }
.graph { max-width: 34rem } .graph text { text-anchor: middle } .graph .title { fill: var(--ink); font-weight: 600 }
.graph path { fill: none; stroke: var(--soft) } .graph rect { fill: var(--card); stroke: var(--line) }
.graph .blamed rect { stroke: var(--fault); stroke-width: 2 } .graph .value rect { fill: var(--paper) }
"""


def document(title: str, parts: Iterable[str]) -> str:
    """`parts` are HTML already."""
    head = [
        f'<!doctype html>\n<!-- {MARKER} -->\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Private: {escape(title)}</title><style>{STYLE}</style>",
        '<p class="private">Private: this page holds the names in your model. Do not post it.</p>',
        f"<h1>{escape(title)}</h1>",
    ]
    return "\n".join([*head, *parts]) + "\n</html>\n"


def table(rows: Iterable[Sequence[str]], headings: Sequence[str] = ()) -> str:
    lines = [_row("th", headings), *(_row("td", cells) for cells in rows)]
    return f"<table>{''.join(lines)}</table>"


def bullets(lines: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>" if lines else ""


def _row(tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>\n" if cells else ""
