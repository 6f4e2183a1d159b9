"""Write the summary that the user reads in the terminal, and the same as JSON. Both are private.

A summary ends with the one thing that the user should do next.
"""

import re
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..explain.conclusions import CostlyNodes, ExportRounds, Observed
from ..explain.findings import Explanation, Finding, Report, Repro, TorchRepro, Workaround
from ..explain.first_release import History
from ..oracle.failure import Failure
from ..privacy.receipt import Disclosure
from ..result import OF_CONVERSIONS, Verdict
from ..runtime import trackers
from . import conversion, costs, fix, measures, receipt, texts, verdicts, wording
from .layout import Rows, labelled, lay_out_summary, printable, text_table

Files = Sequence[Sequence[Path]]  # for each finding, its shareable files

WHEN_ALL_IS_RIGHT = (
    "If your program still goes wrong, run `ortreduce capture -- python app.py`, which saves its real inputs and "
    "settings."
)


def summary(report: Report, files: Files, private: Sequence[Path]) -> str:
    """Return the text that `reduce` prints. `private` has the paths of the private files that were written."""
    most_severe, repros = report.most_severe, [finding.disclosure for finding in report.findings if finding.disclosure]
    rows: Rows = [("Warning", line) for repro in repros for line in wording.warnings(repro)]
    rows += _failure(report, most_severe, most_severe.failure) if most_severe.failure else _no_failure(report)
    rows += costs.rows(report.costs, "original" if report.conversion else "reference") if report.costs else []
    rows += texts.rows(report.texts) if report.texts else []
    rows += _causes(report, files)
    rows += labelled("Measures", measures.describe_outputs(report.measures) if report.measures else [])
    if report.workaround and not report.fix:
        rows += _workaround(report.workaround)
    if report.conversion:
        rows += conversion.rows(report.conversion)
    if report.fix:
        rows += fix.rows(report.fix)
    rows += [("Note", note) for note in report.notes]
    if private:
        rows.append(("Keep", f"{', '.join(map(str, private))} (private; do not post)"))
    pages = [path for path in private if path.suffix == ".html"]
    subjects = ["the shared files"] if len(repros) == 1 else [f"{paths[0].stem}.*" for paths in files if paths]
    told = [disclosure(repro, pages[0], subject) for repro, subject in zip(repros, subjects)]
    body = lay_out_summary(rows, "\n\n".join(told), next_step(report, files))
    return f"{printable(verdicts.answer(report))}\n\n{body}"


def disclosure(told: Disclosure, page: Path, subject: str = "the shared files") -> str:
    """Return the paragraph that says what the shared files still tell about the user's model."""
    rows = [*wording.disclosure(told), ("receipt", f"{page} lists all of it, each with the reason that it stayed")]
    return f"What {subject} still tell about your model:\n" + text_table(rows, "  ")


def _no_failure(report: Report) -> Rows:
    conclusion, compared = report.most_severe.conclusion, f"{report.target} (the target)"
    if not report.costs and (conclusion.verdict in OF_CONVERSIONS or isinstance(conclusion, ExportRounds)):
        compared = "the model against its original" if report.nodes_before else ""  # or there is no model yet
    elif report.reference:
        compared += f" against {report.reference} (the reference)"
    return [("Compared", compared), ("Verdict", verdicts.in_words(report.most_severe).evidence)]


def _failure(report: Report, found: Finding, failure: Failure) -> Rows:
    failure = verdicts.with_needed_run(failure, found)
    against = f"; the reference is {report.reference}" if report.reference else ""
    does = costs.symptom(report.costs) if report.costs else wording.failure(failure)
    rows = [("Failure", f"{report.target} {does}{against}")]
    if found.repro and found.repro.reference_is_wrong:
        rows = [("Failure", f"{report.reference} {wording.failure(failure)}; {report.target} is right")]
    if failure.kind == "error":
        rows.append(("", brief(failure.text)))
    elif failure.printed:
        rows.append(("", brief(failure.printed)))
    return [*rows, ("Verdict", verdicts.in_words(found).evidence), *_reduction(report, found), *_explanation(found)]


def _causes(report: Report, files: Files) -> Rows:
    if len(report.causes) < 2:
        return []
    rows = [("Causes", f"There are {len(report.causes)}, the most severe first:")]
    for number, (cause, paths) in enumerate(_causes_with_files(report, files), 1):
        where = f" Its repro is {paths[0].stem}.*." if paths else ""
        rows.append(("", f"  {number}. {verdicts.cause(cause, report)}{where}"))
    return rows


def _causes_with_files(report: Report, files: Files) -> list[tuple[Finding, Sequence[Path]]]:
    """Pair each cause with its shareable files. A cause beyond the end of `files` has none."""
    return [(cause, files[index] if index < len(files) else ()) for index, cause in enumerate(report.causes)]


def brief(message: str) -> str:
    """Return an engine's message on one line, shortened and without ONNX Runtime's prefix."""
    return textwrap.shorten(re.sub(r"^\[ONNXRuntimeError\] : \d+ : ", "", message), 300, placeholder=" ...")


def _reduction(report: Report, found: Finding) -> Rows:
    if not found.nodes:
        return []
    after, size = len(found.nodes), ""
    if found.repro:
        values = sum(array.size for array in found.repro.case.feeds[0].values())
        after, size = found.repro.case.node_count, f" with {wording.count(values, 'input value')}"
    return [
        ("Reduced", f"{wording.count(report.nodes_before, 'node')} to {after}{size}"),
        ("Your nodes", wording.some([f"{node.name} ({node.operator})" for node in found.nodes], 8)),
        ("Shares", _shares(found.conclusion.shares) if isinstance(found.conclusion, CostlyNodes) else ""),
        ("Also at", wording.some(found.same_pattern, 4)),
    ]


def _shares(of_places: Mapping[str, float]) -> str:
    return (
        wording.some([f"{wording.percent(share)} at {name}" for name, share in of_places.items()], 8)
        if len(of_places) > 1
        else ""
    )


def _explanation(found: Finding) -> Rows:
    if found.repro is None:
        return []
    explained = found.repro.explanation
    passing = [twin.change for twin in explained.twins if twin.passes]
    return [("Evidence", " ".join(wording.evidence(explained))), ("It passes", "; ".join(passing[:4]))]


def _workaround(found: Workaround) -> Rows:
    rows = [("Workaround", f"{wording.workaround(found.change)} {wording.what_it_cures(found)}:")]
    return [*rows, *(("", f"    {line}") for line in wording.workaround_lines(found)), ("", wording.error_left(found))]


def as_json(report: Report, files: Files) -> dict[str, Any]:
    """Return the report as JSON. The keys that describe a cause, other than `causes`, are of the most severe one."""
    found, repro = report.most_severe, report.most_severe.repro
    explained = repro.explanation if repro else Explanation()
    with_files = _causes_with_files(report, files)
    changes = found.conclusion.changes if isinstance(found.conclusion, Observed) else ()
    return {
        "answer": verdicts.answer(report),
        "passes": report.passes,
        "explanation": verdicts.in_words(found).text,
        "cure": verdicts.in_words(found).advice_text(report.given_flags) or None,
        "causes": [_cause_as_json(cause, report.portion_of(cause), paths) for cause, paths in with_files],
        "reference": report.reference,
        "target": report.target,
        "failure": _failure_as_json(found.failure) if found.failure else None,
        "nodes_before": report.nodes_before,
        "nodes_after": repro.case.node_count if repro else len(found.nodes) or None,
        "nodes": found.node_names,
        "same_pattern": list(found.same_pattern),
        "workaround": _workaround_as_json(report.workaround) if report.workaround else None,
        "next_command": None,
        "twins": [asdict(twin) for twin in explained.twins],
        "third_opinion": explained.opinion.agrees_with if explained.opinion else None,
        "rate": explained.rate._asdict() if explained.rate else None,
        "fails_on_cuda": explained.behind.fails if explained.behind else None,
        "needs": dict(explained.needs),
        "disclosure": receipt.as_json(found.disclosure, found.receipt) if found.disclosure else None,
        "fix": fix.as_json(report.fix) if report.fix else None,
        "conversion": conversion.as_json(report.conversion) if report.conversion else None,
        "input_change": [change.kind for change in changes],
        "measures": measures.as_json(report.measures),
        "generation": texts.as_json(report.texts),
        "cost": costs.as_json(report.costs),
        "notes": list(report.notes),
        "target_sessions": report.target_sessions,
    }


def _cause_as_json(cause: Finding, portion: float | None, files: Sequence[Path]) -> dict[str, Any]:
    return {
        "verdict": cause.conclusion.verdict.key,
        "nodes": cause.node_names,
        "share": portion,
        "error": wording.finite(cause.error),
        "shares": dict(cause.conclusion.shares) if isinstance(cause.conclusion, CostlyNodes) else None,
        "files": list(map(str, files)),
        "explanation": verdicts.in_words(cause).text,
        "disclosure": receipt.as_json(cause.disclosure, cause.receipt) if cause.disclosure else None,
    }


def _failure_as_json(failure: Failure) -> dict[str, Any]:
    return {
        "kind": failure.category,
        "mismatch": failure.kind if failure.is_mismatch else None,
        "stage": failure.stage,
        "run": failure.run,
        "message": failure.text or None,
        "share": wording.finite(failure.relative_error) if failure.is_mismatch else None,
        "ratio": failure.ratio or None,
    }


def _workaround_as_json(found: Workaround) -> dict[str, Any]:
    return {
        "change": wording.workaround(found.change),
        "python": wording.workaround_lines(found),
        "cures_model": found.cures_model,
        "share": wording.finite(found.error_left),
    }


def history(found: History, note: str) -> str:
    """Return the text that `bisect` prints."""
    if found.first_bad is None:
        first = "no release that was tried fails"
    elif found.last_good:
        first = f"{found.first_bad}; {found.last_good} passes"
    else:
        first = f"{found.first_bad}, the oldest that could be tried"
    if found.latest is None:
        latest = "none could be tried"
    else:
        latest = f"{found.latest} {'still fails' if found.latest_fails else 'passes'}"
    if found.first_fixed:
        latest += f"; {found.first_fixed} is the first with the fix"
    skipped = [("Skipped", f"{release}: {why}") for release, why in found.skipped.items()]
    if found.first_bad is None:
        step = "Check that repro.py still fails here, and name its --reference and --target."
    elif found.latest and not found.latest_fails:
        step = f"Use {found.first_fixed or found.latest} or a later release."
    else:
        step = "Add these lines to your report."
    return lay_out_summary([("Note", note), ("First failing", first), ("Latest", latest), *skipped], "", step)


def next_step(report: Report, files: Sequence[Sequence[Path]]) -> str:
    """Return the one thing that the user should do next."""
    found, by_suffix = report.most_severe, {path.suffix: path for path in files[0]}
    if found.repro:
        step = _with_repro(found.repro, by_suffix)
        if found.conclusion.verdict is Verdict.FAILS_ON_BOTH and not found.repro.model_is_invalid:
            step = f"Check your model and inputs against the error above. Only if they are right: {step}"
    elif found.torch_repro:
        step = f"{_with_torch_repro(found.torch_repro, by_suffix)} {_instead_of_the_export(report)}".strip()
    else:
        return without_repro(report)
    others = [str(path) for paths in files[1:] for path in paths if path.suffix == ".md"]
    return f"{step} Each other bug needs an issue of its own: {', '.join(others)}." if others else step


def without_repro(report: Report) -> str:
    """Return the next step for a report whose most severe finding has no repro."""
    if report.fix:
        files = "the parts" if report.fix.parts else report.fix.files[0]
        return f"Use {files} in the place of your model, with the lines under 'Load it'."
    return verdicts.in_words(report.most_severe).advice_text(report.given_flags) or _if_no_advice(report)


def _with_torch_repro(repro: TorchRepro, files: dict[str, Path]) -> str:
    if repro.is_known_limit:
        return (
            f"{files['.py']} shows a documented limit of this exporter, so it needs no report. "
            "Keep that decision in tensors, as with torch.cond or torch.where."
        )
    link = trackers.pytorch_search_link(repro.functions)
    return f"Look for an earlier report at {link} and, if there is none, paste {files['.md']} into an issue."


def _instead_of_the_export(report: Report) -> str:
    return (
        without_repro(report) if report.fix else verdicts.in_words(report.most_severe).advice_text(report.given_flags)
    )


def _if_no_advice(report: Report) -> str:
    if report.most_severe.conclusion.verdict is Verdict.AGREE or report.passes:
        return WHEN_ALL_IS_RIGHT
    return "There is nothing more to try from here. The private page has all that was measured."


def _with_repro(repro: Repro, files: dict[str, Path]) -> str:
    """Return the next step for a repro. The keys of `files` are suffixes."""
    if repro.fixed_in:
        return f"There is nothing to report, since {repro.fixed_in} is right. Use that release."
    if repro.saturates and not repro.cost:
        return "There is nothing to report. Use that setting, or quantize with reduce_range=True or QUInt8 weights."
    if repro.model_is_invalid:
        return f"Send {files['.zip']} to the authors of the exporter or converter that wrote your model."
    post = f"paste {files['.md']} into an issue and attach {files['.zip']}"
    side = repro.wrong_side.side if repro.wrong_side else None
    if side is None or side.check:  # only the user knows which engine is in their program
        return f"Look for an earlier report in the tracker of your program's engine and, if there is none, {post}."
    link = trackers.search_link(side, repro.operators)
    return f"Look for an earlier report at {link} and, if there is none, {post}."
