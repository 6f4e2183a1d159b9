"""Put a reduction's files in place, and make the command's result."""

from collections.abc import Sequence
from dataclasses import replace

from ..explain.findings import Report
from ..model.names import Names
from ..result import NO_FILES, Result, Verdict, Written, result_of
from . import page, summary
from .files import OutputSet

GITHUB_LIMIT_BYTES = 25_000_000


def publish(report: Report, outputs: OutputSet, names: Names | None = None, is_final: bool = True) -> Result:
    """Write the report's files, and return the command's result.

    `names` are the user's, for a case that could not be shared. A report that is not final, since the run goes on or
    was stopped, removes no repro of an earlier run.
    """
    notes = list(report.notes)
    if any(len(finding.files.get(".zip", b"")) > GITHUB_LIMIT_BYTES for finding in report.findings):
        notes.append("The zip is larger than the 25 MB that GitHub takes.")
    report, places = replace(report, notes=notes), [outputs, *outputs.later_bugs()]
    # Those with a repro come first.
    files = [sorted(map(place.public, finding.files)) for finding, place in zip(report.findings, places)]
    written = _write(report, outputs, places, names or Names(), is_final)
    written = written._replace(shareable=tuple(path for paths in files for path in paths))
    report = replace(report, notes=[*notes, *outputs.notes()])
    text = summary.summary(report, files, written.private)
    if report.fix:
        written = written._replace(private=(*written.private, *report.fix.files))
    return result_of(report.gravest.conclusion.verdict, text, written, summary.as_json(report, files))


def _write(report: Report, outputs: OutputSet, places: Sequence[OutputSet], names: Names, is_final: bool) -> Written:
    if report.gravest.conclusion.verdict is Verdict.CONVERSION and report.conversion is None:
        return NO_FILES
    unshared = next((finding.unshared for finding in report.findings if finding.unshared), None)
    if not report.gravest.files and unshared is None:
        outputs.discard_checkpoint()
    with outputs.staging() as staged:
        for finding, place in zip(report.findings, places):
            for suffix, data in finding.files.items():
                staged.shareable(suffix, place).write_bytes(data)
        if unshared:
            staged.write_private_case(unshared, names)
        staged.private(outputs.page_suffix(staged)).write_bytes(page.page(report).encode())
        return outputs.publish(staged, is_final)
