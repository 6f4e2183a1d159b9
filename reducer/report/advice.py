"""The one thing that the user should do next."""

from collections.abc import Sequence
from pathlib import Path

from ..explain.findings import Report, Repro
from ..result import Verdict
from ..runtime import trackers
from . import verdicts

WHEN_ALL_IS_RIGHT = (
    "If your program still goes wrong, run `ortreduce capture -- python app.py`, which saves its real inputs and "
    "settings."
)


def next_step(report: Report, files: Sequence[Sequence[Path]]) -> str:
    if report.gravest.repro is None:
        return without_repro(report)
    step = _with_repro(report.gravest.repro, {path.suffix: path for path in files[0]})
    others = [str(path) for paths in files[1:] for path in paths if path.suffix == ".md"]
    return f"{step} Each other bug needs an issue of its own: {', '.join(others)}." if others else step


def without_repro(report: Report) -> str:
    if report.fix:
        return f"Use {report.fix.files[0]} in the place of your model, with the lines under 'Load it'."
    return verdicts.in_words(report.gravest).cure(report.given_flags) or _if_no_advice(report)


def _if_no_advice(report: Report) -> str:
    if report.gravest.conclusion.verdict is Verdict.AGREE or report.passes:
        return WHEN_ALL_IS_RIGHT
    return "There is nothing more to try from here. The private page has all that was measured."


def _with_repro(repro: Repro, files: dict[str, Path]) -> str:
    if repro.fixed_in:
        return f"There is nothing to report, since {repro.fixed_in} is right. Use that release."
    if repro.model_is_invalid:
        return f"Send {files['.zip']} to the authors of the exporter or converter that wrote your model."
    post = f"paste {files['.md']} into an issue and attach {files['.zip']}"
    side = repro.wrong_side.side if repro.wrong_side else None
    if side and side.check:  # only the user knows which engine is in their program
        return f"Look for an earlier report in the tracker of your program's engine and, if there is none, {post}."
    link = trackers.search_link(side, repro.operators)
    return f"Look for an earlier report at {link} and, if there is none, {post}."
