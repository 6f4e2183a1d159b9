"""private-repro.html: one page on a failure, for the user alone."""

from html import escape

from ..explain.findings import Findings
from . import fix, issue, markup, plot, receipt, wording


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
    caption = "the error that arises in each part, when it is fed the reference's values"
    return plot.errors(
        {caption if found.profile else "no values were compared": found.profile}, found.fault_ways[-1:], "the fault"
    )
