"""private-repro.html: one page on a failure, for the user alone."""

import math
from html import escape

from ..explain.findings import Findings, Point
from . import fix, issue, markup, receipt, wording

LEFT, RIGHT, TOP, BOTTOM = 70, 940, 22, 172
LOWEST, HIGHEST = -8, 2  # powers of ten


def page(found: Findings) -> str:
    assert found.failure
    headline = f"{found.target} {wording.failure(found.failure)}"
    parts = [
        f"<p>{escape(found.conclusion.text)} {escape(found.conclusion.cure)}</p>",
        f"<h2>Error along your model</h2>{_plot(found)}",
        f"<h2>The {wording.count(len(found.nodes), 'node')} that still fail, out of {found.nodes_before:,}</h2>",
        markup.table((node.operator, node.name) for node in found.nodes),
    ]
    if found.same_pattern:
        parts.append(f"<p>The same pattern also ends at {escape(wording.some(found.same_pattern))}.</p>")
    if found.fix:
        parts += ["<h2>Your fixed model</h2>", markup.table(fix.rows(found.fix))]
    parts += [*_repro(found), markup.bullets(found.notes)]
    return markup.document(headline, parts)


def _repro(found: Findings) -> list[str]:
    if found.repro is None:
        return []
    explained = found.repro.explanation
    labels = (f"Reference: {found.reference}", f"Target: {found.target}")
    sides = "".join(
        f"<div><h3>{escape(a)}</h3><pre>{escape(b)}</pre></div>" for a, b in zip(labels, issue.results(found.repro))
    )
    lines = [*wording.evidence(explained), *(f"It passes {twin.change}." for twin in explained.twins if twin.passes)]
    parts = [f'<h2>Both results, on the repro</h2><div class="pair">{sides}</div>', markup.bullets(lines)]
    if change := explained.workaround:
        code = "\n".join(wording.workaround_lines(change))
        parts.append(f"<h2>Workaround, which {wording.what_it_cures(change, 'your')}</h2><pre>{escape(code)}</pre>")
        parts.append(f"<p>{wording.error_left(change)}</p>")
    told = found.repro.disclosure
    return [*parts, markup.bullets(wording.warnings(told)), receipt.section(told, found.receipt)]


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
    if found.fault_ways:
        way = found.fault_ways[-1]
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
