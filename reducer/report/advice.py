"""The one thing that the user should do next."""

from collections.abc import Sequence
from pathlib import Path

from ..explain.findings import Findings, Repro
from ..runtime import trackers

WHEN_ALL_IS_RIGHT = (
    "If your program still goes wrong, run `ortreduce capture -- python app.py`, which saves its real inputs and "
    "settings."
)


def next_step(found: Findings, shareable: Sequence[Path]) -> str:
    if found.repro:
        return _with_repro(found.repro, {path.suffix: path for path in shareable})
    return without_repro(found)


def without_repro(found: Findings) -> str:
    if found.fix:
        return f"Use {found.fix.files[0]} in the place of your model, with the lines under 'Load it'."
    return found.conclusion.cure or WHEN_ALL_IS_RIGHT


def _with_repro(repro: Repro, files: dict[str, Path]) -> str:
    if repro.fixed_in:
        return f"There is nothing to report, since {repro.fixed_in} is right. Use that release."
    if repro.model_is_invalid:
        return f"Send {files['.zip']} to the authors of the exporter or converter that wrote your model."
    post = f"paste {files['.md']} into an issue and attach {files['.zip']}"
    side = repro.wrong_side.side if repro.wrong_side else None
    link = trackers.search_link(side, repro.operators)
    return f"Look for an earlier report at {link} and, if there is none, {post}."
