"""private-repro.html: one page on a run, for the user alone."""

from collections.abc import Iterable
from html import escape

import numpy as np

from ..explain import diagram, shares
from ..explain.findings import Findings, Repro
from ..standalone.compare import show
from . import advice, drawing, fix, markup, plot, receipt, wording


def page(found: Findings) -> str:
    if found.failure:
        headline = f"{found.target} {wording.failure(found.failure)}"
    else:
        headline = f"{found.target} against {found.reference}" if found.reference else found.target
    parts = [f"<p>{escape(found.conclusion.text)}</p>"]
    if found.repro is None:
        parts.append(f"<p><b>Next:</b> {escape(advice.without_repro(found))}</p>")
    if found.output_errors:
        errors = ((name, shares.error(share)) for name, share in found.output_errors.items())
        parts += ["<h2>The error of each output</h2>", markup.table(errors)]
    if found.profile:
        caption = "the error that arises in each part, when it is fed the reference's values"
        parts += [
            "<h2>Error along your model</h2>",
            plot.errors({caption: found.profile}, found.fault_ways[-1:], "the nodes below"),
        ]
    parts += _nodes(found)
    if found.fix:
        parts += ["<h2>Your fixed model</h2>", markup.table(fix.rows(found.fix))]
    if found.repro:
        parts += _experiments(found, found.repro)
    if found.tried:
        parts += ["<h2>What was tried</h2>", markup.bullets(found.tried)]
    if found.notes:
        parts += ["<h2>Notes</h2>", markup.bullets(found.notes)]
    return markup.document(headline, parts)


def _nodes(found: Findings) -> list[str]:
    pictures = {}
    if found.neighbourhood.boxes:
        pictures["In your model, among their neighbours"] = found.neighbourhood
    if found.repro:
        pictures["In the repro"] = diagram.of_repro(found.repro.case)
    if not pictures and not found.nodes:
        return []
    heading = "The nodes that the verdict names"
    if found.nodes:
        heading = f"What still fails: {wording.count(len(found.nodes), 'node')} out of {found.nodes_before:,}"
    parts = [
        f"<h2>{heading}</h2>",
        _side_by_side((caption, drawing.graph(picture, caption)) for caption, picture in pictures.items()),
        markup.table((node.operator, node.name) for node in found.nodes),
    ]
    if found.same_pattern:
        parts.append(f"<p>The same operators, wired alike, also end at {escape(wording.some(found.same_pattern))}.</p>")
    return parts


def _experiments(found: Findings, repro: Repro) -> list[str]:
    explained = repro.explanation
    results = [
        (f"Reference: {found.reference}", _result(repro.expected, "No reference ran this model.")),
        (f"Target: {found.target}", _result(repro.actual, repro.failure.text)),
    ]
    lines = [*wording.evidence(explained), *(f"It passes {twin.change}." for twin in explained.twins if twin.passes)]
    parts = ["<h2>Both results, on the repro</h2>", _side_by_side(results), markup.bullets(lines)]
    if change := explained.workaround:
        code = "\n".join(wording.workaround_lines(change))
        parts.append(f"<h2>Workaround, which {wording.what_it_cures(change)}</h2><pre>{escape(code)}</pre>")
        parts.append(f"<p>{wording.error_left(change)}</p>")
    told = repro.disclosure
    return [*parts, markup.bullets(wording.warnings(told)), receipt.section(told, found.receipt)]


def _result(array: np.ndarray | None, otherwise: str) -> str:
    return f"<pre>{escape(otherwise if array is None else show(array))}</pre>"


def _side_by_side(columns: Iterable[tuple[str, str]]) -> str:
    """Each has a caption, and a content that is HTML already."""
    cells = "".join(f"<div><h3>{escape(caption)}</h3>{content}</div>" for caption, content in columns)
    return f'<div class="pair">{cells}</div>'
