"""private-repro.html: one page on a run, for the user alone."""

from collections.abc import Iterable
from html import escape

import numpy as np

from ..explain import diagram, shares
from ..explain.findings import Finding, Report, Repro
from ..result import OF_CONVERSIONS, Verdict
from ..standalone.compare import show
from . import advice, conversion, drawing, fix, markup, plot, receipt, verdicts, wording


def page(report: Report) -> str:
    gravest, parts = report.gravest, []
    is_conversion = gravest.conclusion.verdict is Verdict.CONVERSION
    if gravest.failure:
        parts.append(f"<p>{escape(report.target)} {escape(wording.failure(gravest.failure))}.</p>")
    parts.append(f"<p>{escape(verdicts.in_words(gravest).evidence)}</p>")
    if gravest.repro is None:
        parts.append(f"<p><b>Next:</b> {escape(advice.without_repro(report))}</p>")
    parts += _cures(report)
    if len(report.causes) > 1:
        parts += ["<h2>Causes</h2>", markup.bullets([verdicts.cause(one, report) for one in report.causes])]
    if report.output_errors and not is_conversion:
        errors = ((name, shares.error(share)) for name, share in report.output_errors.items())
        parts += ["<h2>The error of each output</h2>", markup.table(errors)]
    for against, measures in (
        ("reference", report.measures),
        ("original", report.conversion and report.conversion.measures),
    ):
        if measures and (lines := measures.lines(most=None)):
            parts += [f"<h2>Measures against the {against}</h2>", markup.bullets(lines)]
    for number, finding in enumerate(report.causes or [gravest], 1):
        if number > 1:
            parts.append(f"<h1>Cause {number}</h1><p>{escape(verdicts.in_words(finding).text)}</p>")
        parts += _finding(report, finding)
    if report.tried and not is_conversion:
        parts += ["<h2>What was tried</h2>", markup.bullets(report.tried)]
    if report.notes:
        parts += ["<h2>Notes</h2>", markup.bullets(report.notes)]
    return markup.document(verdicts.answer(report), parts)


def _cures(report: Report) -> list[str]:
    if report.fix:
        return ["<h2>Your fixed model</h2>", markup.table(fix.rows(report.fix))]
    if found := report.workaround:
        code = escape("\n".join(wording.workaround_lines(found)))
        return [
            f"<h2>Workaround, which {wording.what_it_cures(found)}</h2><pre>{code}</pre>",
            f"<p>{wording.error_left(found)}</p>",
        ]
    return []


def _finding(report: Report, found: Finding) -> list[str]:
    if found.conclusion.verdict in OF_CONVERSIONS and report.conversion:
        return conversion.section(report.conversion)
    parts = []
    if found.profile:
        caption = "the error that arises in each part, when it is fed the reference's values"
        drawn = plot.errors({caption: found.profile}, found.fault_ways[-1:], "the nodes below")
        parts += ["<h2>Error along your model</h2>", drawn]
    parts += _nodes(found, report.nodes_before)
    return [*parts, *_experiments(report, found, found.repro)] if found.repro else parts


def _nodes(found: Finding, nodes_before: int) -> list[str]:
    pictures = {}
    if found.neighbourhood.boxes:
        pictures["In your model, among their neighbours"] = found.neighbourhood
    if found.repro:
        pictures["In the repro"] = diagram.of_repro(found.repro.case)
    if not pictures and not found.nodes:
        return []
    heading = "The nodes that the verdict names"
    if found.nodes:
        heading = f"What still fails: {wording.count(len(found.nodes), 'node')} out of {nodes_before:,}"
    parts = [
        f"<h2>{heading}</h2>",
        _side_by_side((caption, drawing.graph(picture, caption)) for caption, picture in pictures.items()),
        markup.table((node.operator, node.name) for node in found.nodes),
    ]
    if found.same_pattern:
        parts.append(f"<p>The same operators, wired alike, also end at {escape(wording.some(found.same_pattern))}.</p>")
    return parts


def _experiments(report: Report, found: Finding, repro: Repro) -> list[str]:
    explained, told = repro.explanation, repro.disclosure
    results = [
        (f"Reference: {report.reference}", _result(repro.expected, "No reference ran this model.")),
        (f"Target: {report.target}", _result(repro.actual, repro.failure.text)),
    ]
    lines = [*wording.evidence(explained), *(f"It passes {twin.change}." for twin in explained.twins if twin.passes)]
    parts = ["<h2>Both results, on the repro</h2>", _side_by_side(results), markup.bullets(lines)]
    return [*parts, markup.bullets(wording.warnings(told)), receipt.section(told, found.receipt)]


def _result(array: np.ndarray | None, otherwise: str) -> str:
    return f"<pre>{escape(otherwise if array is None else show(array))}</pre>"


def _side_by_side(columns: Iterable[tuple[str, str]]) -> str:
    """Each has a caption, and a content that is HTML already."""
    cells = "".join(f"<div><h3>{escape(caption)}</h3>{content}</div>" for caption, content in columns)
    return f'<div class="pair">{cells}</div>'
