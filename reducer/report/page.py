"""Write private-repro.html, the page that is for the user alone, and publish all the files of a reduction."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from html import escape

import numpy as np

from ..explain import locate
from ..explain.findings import Finding, Report, Repro
from ..model.names import Names
from ..result import NO_FILES, OF_CONVERSIONS, Result, Verdict, Written, result_of
from ..standalone.compare import show
from . import conversion, costs, fix, layout, measures, receipt, summary, texts, verdicts, wording
from .files import OutputSet
from .layout import draw_graph
from .wording import describe_error

GITHUB_LIMIT_BYTES = 25_000_000


def private_page(report: Report) -> str:
    """Return the HTML of the private page."""
    most_severe, parts = report.most_severe, []
    is_conversion = most_severe.conclusion.verdict in (Verdict.CONVERSION, Verdict.EXPORTER)
    if most_severe.failure:
        parts.append(f"<p>{escape(report.target)} {escape(wording.failure(most_severe.failure))}.</p>")
    parts.append(f"<p>{escape(verdicts.in_words(most_severe).evidence)}</p>")
    if not most_severe.files:
        parts.append(f"<p><b>Next:</b> {escape(summary.without_repro(report))}</p>")
    parts += _cures(report)
    if report.costs:
        parts += costs.section(report.costs, [way for finding in report.findings for way in finding.fault_ways[-1:]])
    if report.texts:
        parts += ["<h2>The texts</h2>", layout.html_table(texts.rows(report.texts))]
    if len(report.causes) > 1:
        parts += ["<h2>Causes</h2>", layout.html_list([verdicts.cause(one, report) for one in report.causes])]
    if report.output_errors and not is_conversion:
        errors = ((name, describe_error(relative_error)) for name, relative_error in report.output_errors.items())
        parts += ["<h2>The error of each output</h2>", layout.html_table(errors)]
    for against, measured in (
        ("reference", report.measures),
        ("original", report.conversion and report.conversion.measures),
    ):
        if measured and (lines := measures.describe_outputs(measured, most=None)):
            parts += [f"<h2>Measures against the {against}</h2>", layout.html_list(lines)]
    for number, finding in enumerate(report.causes or [most_severe], 1):
        if number > 1:
            parts.append(f"<h1>Cause {number}</h1><p>{escape(verdicts.in_words(finding).text)}</p>")
        parts += _finding(report, finding)
    if report.tried and not is_conversion:
        parts += ["<h2>What was tried</h2>", layout.html_list(report.tried)]
    if report.notes:
        parts += ["<h2>Notes</h2>", layout.html_list(report.notes)]
    return layout.html_document(verdicts.answer(report), parts)


def _cures(report: Report) -> list[str]:
    """Return the section on the fixed model, or else on the workaround, if there is either."""
    if report.fix:
        return ["<h2>Your fixed model</h2>", layout.html_table(fix.rows(report.fix))]
    if found := report.workaround:
        code = escape("\n".join(wording.workaround_lines(found)))
        return [
            f"<h2>Workaround, which {wording.what_it_cures(found)}</h2><pre>{code}</pre>",
            f"<p>{wording.error_left(found)}</p>",
        ]
    return []


def _finding(report: Report, found: Finding) -> list[str]:
    """Return the sections on one cause."""
    if found.conclusion.verdict in OF_CONVERSIONS and report.conversion:
        first = next(one for one in report.findings if one.conclusion.verdict in OF_CONVERSIONS)
        parts = conversion.section(report.conversion) if found is first else []
        if script := found.torch_repro:
            parts.append(f"<h2>The repro</h2><pre>{escape(script.source)}</pre>")
            parts.append(f"<h3>It prints</h3><pre>{escape(script.result)}</pre>")
            parts.append(receipt.section(script.disclosure, found.receipt))
        return parts
    parts = []
    if found.profile:
        caption = "the error that arises in each subgraph, when it is fed the reference's values"
        drawn = layout.plot_errors({caption: found.profile}, found.fault_ways[-1:], "the nodes below")
        parts += ["<h2>Error along your model</h2>", drawn]
    parts += _nodes(found, report.nodes_before)
    return [*parts, *_experiments(report, found, found.repro)] if found.repro else parts


def _nodes(found: Finding, nodes_before: int) -> list[str]:
    """Return the pictures and the table of a finding's nodes."""
    pictures = {}
    if found.neighbourhood.boxes:
        pictures["In your model, among their neighbours"] = found.neighbourhood
    if found.repro:
        pictures["In the repro"] = locate.diagram_of_repro(found.repro.case)
    if not pictures and not found.nodes:
        return []
    heading = "The nodes that the verdict names"
    if found.nodes:
        heading = f"What still fails: {wording.count(len(found.nodes), 'node')} out of {nodes_before:,}"
    parts = [
        f"<h2>{heading}</h2>",
        _side_by_side((caption, draw_graph(picture, caption)) for caption, picture in pictures.items()),
        layout.html_table((node.operator, node.name) for node in found.nodes),
    ]
    if found.same_pattern:
        parts.append(f"<p>The same operators, wired alike, also end at {escape(wording.some(found.same_pattern))}.</p>")
    return parts


def _experiments(report: Report, found: Finding, repro: Repro) -> list[str]:
    """Return the sections on a repro: both results, the evidence, and the receipt."""
    explained, told = repro.explanation, repro.disclosure
    results = [
        (f"Reference: {report.reference}", _result(repro.expected, "No reference ran this model.")),
        (f"Target: {report.target}", _result(repro.actual, repro.failure.text)),
    ]
    lines = [*wording.evidence(explained), *(f"It passes {twin.change}." for twin in explained.twins if twin.passes)]
    shown = f"<p>{escape(' '.join(costs.of_repro(repro, repro.cost)))}</p>" if repro.cost else _side_by_side(results)
    parts = ["<h2>Both results, on the repro</h2>", shown, layout.html_list(lines)]
    return [*parts, layout.html_list(wording.warnings(told)), receipt.section(told, found.receipt)]


def _result(array: np.ndarray | None, otherwise: str) -> str:
    return f"<pre>{escape(otherwise if array is None else show(array))}</pre>"


def _side_by_side(columns: Iterable[tuple[str, str]]) -> str:
    """Return columns as HTML. Each has a caption, and a content that is HTML already."""
    cells = "".join(f"<div><h3>{escape(caption)}</h3>{content}</div>" for caption, content in columns)
    return f'<div class="pair">{cells}</div>'


def publish(report: Report, outputs: OutputSet, names: Names | None = None, is_final: bool = True) -> Result:
    """Write the report's files, and return the command's result.

    `names` are the user's, for a case that could not be shared. A report that is not final, since the run goes on or
    was stopped, removes no repro of an earlier run.
    """
    notes = list(report.notes)
    if any(len(finding.files.get(".zip", b"")) > GITHUB_LIMIT_BYTES for finding in report.findings):
        notes.append("The zip is larger than the 25 MB that GitHub takes.")
    report, places = replace(report, notes=notes), [outputs, *outputs.later_bugs()]
    # The findings that have a repro come first, so they get the first places.
    files = [sorted(map(place.public, finding.files)) for finding, place in zip(report.findings, places)]
    written = _write(report, outputs, places, names or Names(), is_final)
    written = written._replace(shareable=tuple(path for paths in files for path in paths))
    report = replace(report, notes=[*notes, *outputs.notes()])
    text = summary.summary(report, files, written.private)
    if report.fix:
        written = written._replace(private=(*written.private, *report.fix.files))
    return result_of(report.most_severe.conclusion.verdict, text, written, summary.as_json(report, files))


def _write(report: Report, outputs: OutputSet, places: Sequence[OutputSet], names: Names, is_final: bool) -> Written:
    """Stage the repros, any case that could not be shared and the private page, and move them into place."""
    if report.most_severe.conclusion.verdict is Verdict.CONVERSION and report.conversion is None:
        return NO_FILES
    unshared = next((finding.unshared for finding in report.findings if finding.unshared), None)
    if not report.most_severe.files and unshared is None:
        outputs.discard_checkpoint()
    with outputs.staging() as staged:
        for finding, place in zip(report.findings, places):
            for suffix, data in finding.files.items():
                staged.shareable(suffix, place).write_bytes(data)
        if unshared:
            staged.write_private_case(unshared, names)
        staged.private(outputs.page_suffix(staged)).write_bytes(private_page(report).encode())
        return outputs.publish(staged, is_final)
