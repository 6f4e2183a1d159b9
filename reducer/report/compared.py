"""Word the result of `compare` for the terminal, and as JSON."""

import math
from typing import Any

from ..explain.findings import Compared, SampleResult
from ..oracle.metric import Measures
from . import costs, measures, texts, wording
from .layout import Rows, labelled, lay_out_summary
from .summary import brief

SAMPLES_NAMED = 5
OUTPUTS_NAMED = 3


def summary(found: Compared) -> str:
    """Return the text for the terminal: the answer, the worst samples, and the next step."""
    wrong, measured = [sample for sample in found.samples if not sample.ok], found.measures
    step = f"Find the cause: {found.command}" if found.command else "There is nothing to do."
    compared = f"{found.target} (the target) against {found.reference} (the reference)"
    label = measures.name_of_bound(measured.metric).capitalize()
    rows: Rows = [("Compared", compared)]
    if not measured.metric.judges_text:
        rows.append((label, measures.describe_tolerance(measured.metric, measured.tolerance)))
    rows += texts.rows(found.texts) if found.texts else []
    # Where texts part, the figures are only of the steps up to there.
    is_told_by_texts = measured.metric.judges_text and found.texts is not None and found.texts.worst.is_clear
    rows += [] if is_told_by_texts else labelled("Measures", measures.describe_outputs(measured))
    worst_first = sorted(wrong or found.samples, key=lambda sample: sample.severity, reverse=True)
    named = [sample for sample in worst_first if sample.fault or math.isinf(sample.severity[-1]) or not found.texts]
    rows += labelled(
        "Worst", [f"{one.name}: {_describe_sample(one, measured)}" for one in named[: SAMPLES_NAMED if wrong else 1]]
    )
    if found.costs:
        rows += costs.rows(found.costs)
    elif found.seconds:
        truth, target = (
            f"{seconds * 1000:,.3g} ms" if seconds < 1 else f"{seconds:,.1f} s" for seconds in found.seconds
        )
        rows.append(
            ("Time", f"about {target} on the target and {truth} on the reference; --slower RATIO measures with care")
        )
    rows += [("Note", note) for note in found.notes]
    if found.costs and found.costs.whole.is_open and not wrong:
        step = "Run it again on a quiet machine, or add cores=1 to both sides."
    return f"{_answer(found)}\n\n{lay_out_summary(rows, '', measures.ask(measured).advice if found.is_open else step)}"


def _answer(found: Compared) -> str:
    wrong, total = sum(not sample.ok for sample in found.samples), wording.count(len(found.samples), "sample")
    if found.costs and found.costs.fails:
        return f"The model fails: the target {costs.symptom(found.costs)}{', and its outputs differ' * bool(wrong)}."
    if found.costs and found.costs.whole.is_open and not wrong:
        return f"It cannot tell: the target {costs.symptom(found.costs)}, but the noise is too large."
    if found.costs and not wrong and not found.is_open:
        return f"The model passes: {total} passed, and the target {costs.symptom(found.costs)}."
    if found.is_open:
        return f"It cannot tell: on {total}, {measures.ask(found.measures).doubt}."
    has_fault = any(sample.fault for sample in found.samples)
    if (
        found.texts
        and found.measures.metric.judges_text
        and not has_fault
        and found.texts.worst.is_clear == bool(wrong)
    ):
        return f"The model {'fails' if wrong else 'passes'}: {texts.verdict(found.texts)}."
    if wrong and not found.measures.metric.judges_text and (missed := measures.describe_missed_limit(found.measures)):
        return f"The model misses your metric over {total}: {missed}."
    return f"The model fails: {wrong:,} of {total} failed." if wrong else f"The model passes: {total} passed."


def as_json(found: Compared) -> dict[str, Any]:
    """Return the result as JSON. An error is null where it has no size, as for a wrong shape or a NaN."""
    samples = [
        {
            "name": sample.name,
            "ok": sample.ok,
            "outputs": {name: wording.finite(relative_error) for name, relative_error in sample.errors.items()},
            "error": sample.fault.text if sample.fault else None,
        }
        for sample in found.samples
    ]
    return {
        "reference": found.reference,
        "target": found.target,
        "tolerance": found.measures.tolerance._asdict(),
        "measures": measures.as_json(found.measures),
        "generation": texts.as_json(found.texts),
        "samples": samples,
        "seconds": dict(zip(("reference", "target"), found.seconds)) if found.seconds else None,
        "cost": costs.as_json(found.costs),
        "next_command": found.command or None,
        "notes": list(found.notes),
    }


def _describe_sample(sample: SampleResult, measured: Measures) -> str:
    """Describe how one sample fails, or which of its outputs differ most."""
    if sample.fault:
        return f"the target fails ({brief(sample.fault.text)})"
    judged = [name for name in sample.errors if not measured.metric.decides or measures.is_worth_a_line(measured, name)]
    worst_first = sorted(judged, key=sample.errors.__getitem__, reverse=True)
    differing = [
        f"in '{name}', {wording.describe_error(sample.errors[name])}" for name in worst_first if sample.errors[name]
    ]
    return "; ".join(differing[:OUTPUTS_NAMED]) or "no output differs"
