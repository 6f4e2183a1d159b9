"""Put the files in place, and make the command's result."""

from collections.abc import Mapping
from dataclasses import replace

from ..explain.findings import Findings, Repro
from ..model.case import Case
from ..model.io import save
from ..model.names import Names
from ..report import conversion, issue, page, summary
from ..report.files import OutputSet
from ..result import NO_FILES, Result, Written, result_of

GITHUB_LIMIT_BYTES = 25_000_000


def with_issue_and_zip(files: Mapping[str, bytes], repro: Repro) -> dict[str, bytes]:
    """All shared files, by suffix."""
    loose = {**files, ".md": issue.issue(repro).encode()}
    return {**loose, ".zip": save.zip_bytes({f"repro{suffix}": content for suffix, content in loose.items()})}


def publish(files: Mapping[str, bytes], found: Findings, outputs: OutputSet) -> Result:
    if len(files[".zip"]) > GITHUB_LIMIT_BYTES:
        found = replace(found, notes=[*found.notes, "The zip is larger than the 25 MB that GitHub takes."])
    with outputs.staging() as staged:
        for suffix, content in files.items():
            staged.shareable(suffix).write_bytes(content)
        staged.private(".html").write_bytes(page.page(found).encode())
        return _result(found, outputs.publish(staged))


def keep_private(best: Case, found: Findings, names: Names, outputs: OutputSet) -> Result:
    with outputs.staging() as staged:
        staged.write_private_case(best, names)
        staged.private(".html").write_bytes(page.page(found).encode())
        return _result(found, outputs.publish(staged))


def blame_conversion(found: Findings, outputs: OutputSet) -> Result:
    if found.conversion is None:
        return _result(found, NO_FILES)
    return _result(found, outputs.publish_page(conversion.page(found).encode()))


def nothing_to_reduce(found: Findings, outputs: OutputSet) -> Result:
    outputs.discard_checkpoint()
    return _result(found, outputs.publish_page(page.page(found).encode()))


def _result(found: Findings, written: Written) -> Result:
    text = summary.summary(found, written.shareable, written.private)
    if found.fix:
        written = written._replace(private=(*written.private, *found.fix.files))
    return result_of(found.conclusion.verdict, text, written, summary.as_json(found))
