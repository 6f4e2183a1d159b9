"""What the user reads in the terminal, and the same as JSON. Both are private."""

import math
import re
import textwrap
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from ..explain.findings import Findings
from ..explain.first_release import History
from ..privacy.disclosure import Disclosure
from . import receipt, wording

Rows = list[tuple[str, str]]


def summary(found: Findings, shareable: Sequence[Path], private: Sequence[Path]) -> str:
    rows: Rows = [("Warning", line) for line in (wording.warnings(found.repro.disclosure) if found.repro else ())]
    if found.failure is None:
        sides = f"{found.target} against {found.reference}" if found.reference else found.target
        rows += [("Compared", sides), ("Verdict", found.conclusion.text), ("Cure", found.conclusion.cure)]
    else:
        against = f"; the reference is {found.reference}" if found.reference else ""
        rows += [("Failure", f"{found.target} {wording.failure(found.failure)}{against}")]
        rows += [("", _brief(found.failure.text))] * (found.failure.kind == "error")
        rows += [
            ("Verdict", found.conclusion.text),
            ("Next", found.conclusion.cure),
            *_reduction(found),
            *_explanation(found),
        ]
    rows += [("Note", note) for note in found.notes]
    if shareable:
        by_suffix = {path.suffix: path for path in shareable}
        rows.append(("Post", f"paste {by_suffix['.md']} into an issue and attach {by_suffix['.zip']}"))
    rows.append(("Keep", f"{', '.join(map(str, private))} (private; do not post)" if private else ""))
    if found.repro is None:
        return table(rows)
    return f"{table(rows)}\n\n{disclosure(found.repro.disclosure, private[0])}"


def disclosure(told: Disclosure, page: Path) -> str:
    rows = [*wording.disclosure(told), ("receipt", f"{page} lists all of it, each with the reason that it stayed")]
    return "What the shared files still tell about your model:\n" + table(rows, "  ")


def table(rows: Rows, indent: str = "") -> str:
    """A model's names may hold control characters, which must not reach a terminal."""
    width = max(len(label) for label, _ in rows) + 2
    lines = (f"{indent}{label:{width}}{text}" for label, text in rows if text)
    return "\n".join("".join(c if c.isprintable() else ascii(c)[1:-1] for c in line) for line in lines)


def _brief(message: str) -> str:
    return textwrap.shorten(re.sub(r"^\[ONNXRuntimeError\] : \d+ : ", "", message), 300, placeholder=" ...")


def _reduction(found: Findings) -> Rows:
    if not found.nodes:
        return []
    values = sum(array.size for array in found.repro.case.feeds[0].values()) if found.repro else None
    size = f" with {wording.count(values, 'input value')}" if values is not None else ""
    after = found.repro.case.node_count if found.repro else len(found.nodes)
    return [
        ("Reduced", f"{wording.count(found.nodes_before, 'node')} to {after}{size}"),
        ("Your nodes", wording.some([f"{name} ({op_type})" for name, op_type in found.nodes], 8)),
        ("Also at", wording.some(found.same_pattern, 4)),
    ]


def _explanation(found: Findings) -> Rows:
    if found.repro is None:
        return []
    explained = found.repro.explanation
    rows = [("Evidence", " ".join(wording.evidence(explained)))]
    rows.append(("Passes", "; ".join([twin.change for twin in explained.twins if twin.passes][:4])))
    if change := explained.workaround:
        cure = {
            True: "cures your full model",
            False: "cures the repro, but not your full model",
            None: "cures the repro",
        }
        rows.append(("Workaround", f"{wording.workaround(change)} {cure[change.cures_model]}:"))
        rows += [("", f"    {line}") for line in wording.workaround_lines(change)]
    return [*rows, ("Second bug", found.next_command and f"reduce it with: {found.next_command}")]


def as_json(found: Findings) -> dict[str, Any]:
    failure, explained = found.failure, found.repro.explanation if found.repro else None
    change = explained.workaround if explained else None
    return {
        "explanation": found.conclusion.text,
        "cure": found.conclusion.cure or None,
        "reference": found.reference,
        "target": found.target,
        "failure": failure
        and {
            "kind": failure.category,
            "mismatch": failure.kind if failure.is_mismatch else None,
            "stage": failure.stage,
            "run": failure.run,
            "message": failure.text or None,
            "share": failure.share if failure.is_mismatch and math.isfinite(failure.share) else None,
        },
        "nodes_before": found.nodes_before,
        "nodes_after": found.repro.case.node_count if found.repro else len(found.nodes) or None,
        "nodes": [name for name, _ in found.nodes] or list(found.conclusion.nodes),
        "same_pattern": list(found.same_pattern),
        "workaround": change
        and {
            "change": wording.workaround(change),
            "python": wording.workaround_lines(change),
            "cures_model": change.cures_model,
        },
        "next_command": found.next_command or None,
        "twins": [asdict(twin) for twin in explained.twins] if explained else [],
        "third_opinion": explained.opinion.agrees_with if explained and explained.opinion else None,
        "rate": dict(zip(("failed", "sessions"), explained.rate)) if explained and explained.rate else None,
        "fails_on_cuda": explained.fails_on_cuda if explained else None,
        "disclosure": receipt.as_json(found.repro.disclosure, found.receipt) if found.repro else None,
        "notes": list(found.notes),
        "target_sessions": found.target_sessions,
    }


def history(found: History) -> str:
    first = (
        f"{found.first_bad}; {found.last_good} passes"
        if found.last_good
        else f"{found.first_bad}, the oldest that could be tried"
    )
    latest = (
        f"{found.latest} {'still fails' if found.latest_fails else 'passes'}" if found.latest else "none could be tried"
    )
    rows = [("First failing", first if found.first_bad else "no release that was tried fails"), ("Latest", latest)]
    return table([*rows, *(("Skipped", f"{release}: {why}") for release, why in found.skipped.items())])
