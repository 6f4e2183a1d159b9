"""private-repro.html: one offline page, for the user alone. It has no script, and every text in it is escaped."""

import math
from collections.abc import Iterable, Sequence
from html import escape

from ..explain.findings import Findings, Point
from ..model.save import MARKER
from . import issue, wording

STYLE = """
:root { color-scheme: light dark; --ink: #1c2330; --soft: #5d6878; --line: #d9dee6; --card: #f5f7fa; --paper: #fff;
  --plot: #2563c9; --fault: #c92a2a }
@media (prefers-color-scheme: dark) { :root { --ink: #e6e9ef; --soft: #9aa5b5; --line: #38414f; --card: #1d232d;
  --paper: #14181f; --plot: #74a7ff; --fault: #ff8787 } }
body { font: 15px/1.5 system-ui, sans-serif; color: var(--ink); background: var(--paper); max-width: 60rem;
  margin: 1.5rem auto; padding: 0 1rem; overflow-wrap: anywhere }
h1 { font-size: 1.45rem; line-height: 1.25; margin: .5rem 0 } h2 { font-size: 1.05rem; margin: 1.5rem 0 .4rem }
h3 { font-size: .9rem; margin: 0 0 .3rem; color: var(--soft) } p, ul { margin: .4rem 0 }
.private { color: var(--fault); font-weight: 600; font-size: .85rem }
pre { background: var(--card); padding: .7rem; margin: 0; border-radius: 6px; font-size: 13px; white-space: pre-wrap }
.pair { display: grid; grid-template-columns: repeat(auto-fit, minmax(17rem, 1fr)); gap: 1rem }
table { border-collapse: collapse; width: 100% }
td { border-top: 1px solid var(--line); padding: .25rem .8rem .25rem 0; vertical-align: top }
td:first-child { color: var(--soft); width: 9rem }
svg { width: 100% } svg text { fill: var(--soft); font-size: 12px } svg .grid { stroke: var(--line) }
svg polyline { fill: none; stroke: var(--plot); stroke-width: 2 } svg circle { fill: var(--plot) }
svg line.fault { stroke: var(--fault); stroke-width: 2; stroke-dasharray: 5 3 } svg text.fault { fill: var(--fault) }
"""
LEFT, RIGHT, TOP, BOTTOM = 70, 940, 22, 172
LOWEST, HIGHEST = -8, 2  # powers of ten


def page(found: Findings) -> str:
    assert found.failure
    headline = f"{found.target} {wording.failure(found.failure)}"
    parts = [
        f'<!doctype html>\n<!-- {MARKER} -->\n<html lang="en"><meta charset="utf-8">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        "<meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">",
        f"<title>Private: {escape(headline)}</title><style>{STYLE}</style>",
        '<p class="private">Private: this page holds the names in your model. Do not post it.</p>',
        f"<h1>{escape(headline)}</h1><p>{escape(found.verdict.text)} {escape(found.verdict.cure)}</p>",
        f"<h2>Error along your model</h2>{_plot(found)}",
        f"<h2>The {wording.count(len(found.nodes), 'node')} that still fail, out of {found.nodes_before:,}</h2>",
        _table((op_type, name) for name, op_type in found.nodes),
        *(
            [f"<p>The same pattern also ends at {escape(wording.some(found.same_pattern))}.</p>"]
            * bool(found.same_pattern)
        ),
        *_repro(found),
        _list(found.notes),
    ]
    return "\n".join(parts) + "\n</html>\n"


def _repro(found: Findings) -> list[str]:
    if found.repro is None:
        return []
    explained = found.repro.explanation
    labels = (f"Reference: {found.reference}", f"Target: {found.target}")
    sides = "".join(
        f"<div><h3>{escape(a)}</h3><pre>{escape(b)}</pre></div>" for a, b in zip(labels, issue.results(found.repro))
    )
    lines = [*wording.evidence(explained), *(f"It passes {twin.change}." for twin in explained.twins if twin.passes)]
    parts = [f'<h2>Both results, on the repro</h2><div class="pair">{sides}</div>', _list(lines)]
    if change := explained.workaround:
        cure = {True: ", which cures your full model", False: ", which does not cure your full model", None: ""}
        code = "\n".join(wording.workaround_lines(change))
        parts.append(f"<h2>Workaround{cure[change.cures_model]}</h2><pre>{escape(code)}</pre>")
    told = found.repro.disclosure
    return [
        *parts,
        "<h2>What the shared files still tell</h2>",
        _list(wording.warnings(told)),
        _table(wording.disclosure(told, 200)),
    ]


def _table(rows: Iterable[tuple[str, str]]) -> str:
    return f"<table>{''.join(f'<tr><td>{escape(a)}</td><td>{escape(b)}</td></tr>' for a, b in rows)}</table>"


def _list(lines: Sequence[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(line)}</li>' for line in lines)}</ul>" if lines else ""


def _plot(found: Findings) -> str:
    def x(share_of_way: float) -> float:
        return round(LEFT + (RIGHT - LEFT) * share_of_way, 1)

    def y(share: float) -> float:
        power = min(max(math.log10(share) if share else LOWEST, LOWEST), HIGHEST)
        return round(BOTTOM - (BOTTOM - TOP) * (power - LOWEST) / (HIGHEST - LOWEST), 1)

    def dot(point: Point) -> str:
        tip = escape(f"{point.node}: {point.share:.2g}")
        return f'<circle cx="{x(point.way)}" cy="{y(point.share)}" r="3"><title>{tip}</title></circle>'

    marks = []
    for power, label in ((LOWEST, "≤ 1e-8"), (-6, "1e-6"), (-4, "1e-4"), (-2, "1%"), (0, "100%")):
        level = y(10.0**power)
        marks.append(f'<line class="grid" x1="{LEFT}" x2="{RIGHT}" y1="{level}" y2="{level}"/>')
        marks.append(f'<text x="{LEFT - 8}" y="{level + 4}" text-anchor="end">{label}</text>')
    for way in found.fault_ways[-1:]:
        marks.append(f'<line class="fault" x1="{x(way)}" x2="{x(way)}" y1="{TOP - 4}" y2="{BOTTOM}"/>')
        marks.append(f'<text class="fault" x="{x(way)}" y="{TOP - 9}" text-anchor="middle">the fault</text>')
    marks.append(f'<polyline points="{" ".join(f"{x(p.way)},{y(p.share)}" for p in found.profile)}"/>')
    marks += map(dot, found.profile)
    caption = (
        "the error that arises in each stretch, as a share of its scale"
        if found.profile
        else "no values were compared in this run"
    )
    for place, anchor, text in (
        (LEFT, "start", "first node"),
        (x(0.5), "middle", caption),
        (RIGHT, "end", "last node"),
    ):
        marks.append(f'<text x="{place}" y="{BOTTOM + 20}" text-anchor="{anchor}">{text}</text>')
    return f'<svg viewBox="0 0 960 200" role="img" aria-label="Error along the model">{"".join(marks)}</svg>'
