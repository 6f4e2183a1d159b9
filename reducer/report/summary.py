"""What the user reads in the terminal, and the same as JSON. Both are private."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..cure.workarounds import Workaround
from ..explain.findings import Explanation, Findings
from ..explain.first_release import History
from ..oracle.failure import Failure
from ..privacy.disclosure import Disclosure
from ..result import Verdict
from . import advice, conversion, fix, receipt, wording
from .terminal import Rows, layout, table


def summary(found: Findings, shareable: Sequence[Path], private: Sequence[Path]) -> str:
    rows: Rows = []
    if found.repro:
        rows += [("Warning", line) for line in wording.warnings(found.repro.disclosure)]
    rows += _failure(found, found.failure) if found.failure else _no_failure(found)
    if found.conversion:
        rows += conversion.rows(found.conversion)
    if found.fix:
        rows += fix.rows(found.fix)
    rows += [("Note", note) for note in found.notes]
    if private:
        rows.append(("Keep", f"{', '.join(map(str, private))} (private; do not post)"))
    told = disclosure(found.repro.disclosure, private[0]) if found.repro else ""
    return layout(rows, told, advice.next_step(found, shareable))


def disclosure(told: Disclosure, page: Path) -> str:
    rows = [*wording.disclosure(told), ("receipt", f"{page} lists all of it, each with the reason that it stayed")]
    return "What the shared files still tell about your model:\n" + table(rows, "  ")


def _no_failure(found: Findings) -> Rows:
    compared = f"{found.target} (the target)"
    if found.conclusion.verdict is Verdict.CONVERSION:
        compared = "the model against its original"
    elif found.reference:
        compared += f" against {found.reference} (the reference)"
    return [("Compared", compared), ("Verdict", found.conclusion.text)]


def _failure(found: Findings, failure: Failure) -> Rows:
    against = f"; the reference is {found.reference}" if found.reference else ""
    rows = [("Failure", f"{found.target} {wording.failure(failure)}{against}")]
    if found.repro and found.repro.reference_is_wrong:
        rows = [("Failure", f"{found.reference} {wording.failure(failure)}; {found.target} is right")]
    if failure.kind == "error":
        rows.append(("", brief(failure.text)))
    return [*rows, ("Verdict", found.conclusion.text), *_reduction(found), *_explanation(found)]


def brief(message: str) -> str:
    return textwrap.shorten(re.sub(r"^\[ONNXRuntimeError\] : \d+ : ", "", message), 300, placeholder=" ...")


def _reduction(found: Findings) -> Rows:
    if not found.nodes:
        return []
    after, size = len(found.nodes), ""
    if found.repro:
        values = sum(array.size for array in found.repro.case.feeds[0].values())
        after, size = found.repro.case.node_count, f" with {wording.count(values, 'input value')}"
    return [
        ("Reduced", f"{wording.count(found.nodes_before, 'node')} to {after}{size}"),
        ("Your nodes", wording.some([f"{node.name} ({node.operator})" for node in found.nodes], 8)),
        ("Also at", wording.some(found.same_pattern, 4)),
    ]


def _explanation(found: Findings) -> Rows:
    if found.repro is None:
        return []
    explained = found.repro.explanation
    rows = [("Evidence", " ".join(wording.evidence(explained)))]
    rows.append(("It passes", "; ".join([twin.change for twin in explained.twins if twin.passes][:4])))
    change = explained.workaround
    if change and not found.fix:
        rows.append(("Workaround", f"{wording.workaround(change)} {wording.what_it_cures(change)}:"))
        rows += [("", f"    {line}") for line in wording.workaround_lines(change)]
        rows.append(("", wording.error_left(change)))
    if found.next_command:
        rows.append(("Second bug", f"reduce it with: {found.next_command}"))
    return rows


def as_json(found: Findings) -> dict[str, Any]:
    repro = found.repro
    explained = repro.explanation if repro else Explanation()
    return {
        "explanation": found.conclusion.text,
        "cure": found.conclusion.cure or None,
        "reference": found.reference,
        "target": found.target,
        "failure": _failure_as_json(found.failure) if found.failure else None,
        "nodes_before": found.nodes_before,
        "nodes_after": repro.case.node_count if repro else len(found.nodes) or None,
        "nodes": [node.name for node in found.nodes] or list(found.conclusion.nodes),
        "same_pattern": list(found.same_pattern),
        "workaround": _workaround_as_json(explained.workaround) if explained.workaround else None,
        "next_command": found.next_command or None,
        "twins": [asdict(twin) for twin in explained.twins],
        "third_opinion": explained.opinion.agrees_with if explained.opinion else None,
        "rate": explained.rate._asdict() if explained.rate else None,
        "fails_on_cuda": explained.behind.fails if explained.behind else None,
        "needs": dict(explained.needs),
        "disclosure": receipt.as_json(repro.disclosure, found.receipt) if repro else None,
        "fix": fix.as_json(found.fix) if found.fix else None,
        "conversion": conversion.as_json(found.conversion) if found.conversion else None,
        "notes": list(found.notes),
        "target_sessions": found.target_sessions,
    }


def _failure_as_json(failure: Failure) -> dict[str, Any]:
    return {
        "kind": failure.category,
        "mismatch": failure.kind if failure.is_mismatch else None,
        "stage": failure.stage,
        "run": failure.run,
        "message": failure.text or None,
        "share": fix.finite(failure.share) if failure.is_mismatch else None,
    }


def _workaround_as_json(change: Workaround) -> dict[str, Any]:
    return {
        "change": wording.workaround(change),
        "python": wording.workaround_lines(change),
        "cures_model": change.cures_model,
        "share": fix.finite(change.share_left),
    }


def history(found: History, note: str) -> str:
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
    return layout([("Note", note), ("First failing", first), ("Latest", latest), *skipped], "", step)
