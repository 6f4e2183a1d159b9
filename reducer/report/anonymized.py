"""Word the result of `anonymize` for the terminal, for the private page, and as JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..explain.findings import Anonymized, Work
from . import layout, receipt, wording
from .layout import Rows, lay_out_summary
from .summary import disclosure

ARCHITECTURE = "The architecture remains visible: every operator and connection, and the shape of every weight."
SURVIVAL = {
    True: "survived: the anonymized model fails on the target as the original does",
    False: "was lost: the original fails on the target, but the anonymized model does not; reduce it instead",
    None: "none to keep: the original does not fail on the target",
}
# A change of speed is reported only beyond this ratio plus these seconds. One run is timed, so less may be noise.
OTHER_SPEED_RATIO = 1.5
OTHER_SPEED_SECONDS = 0.002


def summary(found: Anonymized, shareable: Sequence[Path], names: Path, page: Path, notes: Sequence[str]) -> str:
    """Return the text for the terminal. `names` and `page` are the paths of the two private files."""
    rows = [
        *_rows(found),
        *(("Note", note) for note in notes),
        ("Keep", f"{names} (private: it maps the new names to yours), {page} (private: the receipt)"),
    ]
    advice = f"Read the receipt in {page}. If all of it may be known, share {', '.join(map(str, shareable))}."
    return lay_out_summary(rows, disclosure(found.disclosure, page), advice)


def page(found: Anonymized) -> str:
    """Return the private page, which holds the receipt."""
    parts = [layout.html_table(_rows(found)), receipt.section(found.disclosure, found.receipt)]
    return layout.html_document("The receipt for an anonymized model", parts)


def as_json(found: Anonymized) -> dict[str, Any]:
    return {
        "failure_survived": found.failure_survived,
        "work": asdict(found.work),
        "disclosure": receipt.as_json(found.disclosure, found.receipt),
    }


def _rows(found: Anonymized) -> Rows:
    rows = [("Warning", ARCHITECTURE)]
    if found.disclosure.real_values:
        rows.insert(0, ("Warning", wording.real_values("model", found.disclosure.real_values)))
    rows += [
        ("Replaced", "every name, and every value but those on the receipt; all metadata is gone"),
        ("Checked", "on the shared inputs, its outputs are finite wherever the original's are"),
        *_work(found.work),
    ]
    if found.has_target:
        rows.append(("Failure", SURVIVAL[found.failure_survived]))
    return rows


def _work(work: Work) -> Rows:
    before, after = work.seconds_before, work.seconds_after
    rows = [("Speed", f"one run takes {after * 1000:,.1f} ms, and one of your model {before * 1000:,.1f} ms")]
    if max(before, after) > OTHER_SPEED_RATIO * min(before, after) + OTHER_SPEED_SECONDS:
        rows.append(("Warning", f"It is {'faster' if after < before else 'slower'}, so a profile of it may mislead."))
    changes = [f"'{one.name}' is {one.shape_after}, not {one.shape_before}" for one in work.changed_outputs]
    if changes:
        rows.append(("Warning", f"It does other work, since shapes depend on values: {wording.some(changes, 4)}."))
    return rows
