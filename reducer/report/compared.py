"""Word the result of `compare` for the terminal, and as JSON."""

from typing import Any

from ..explain.findings import Compared, SampleResult
from . import measures, wording
from .fix import finite
from .layout import Rows, labelled, lay_out_summary
from .summary import brief

SAMPLES_NAMED = 5
OUTPUTS_NAMED = 3


def summary(found: Compared) -> str:
    """Return the text for the terminal: the answer, the worst samples, and the next step."""
    wrong = [sample for sample in found.samples if not sample.ok]
    total, measured = wording.count(len(found.samples), "sample"), found.measures
    result = f"The model fails: {len(wrong):,} of {total} failed." if wrong else f"The model passes: {total} passed."
    if wrong and (missed := measures.describe_missed_limit(measured)):
        result = f"The model misses your metric on {total}: {missed}."
    step = f"Find the cause: {found.command}" if found.command else "There is nothing to do."
    if found.is_open:
        result, step = f"It cannot tell: on {total}, the measures disagree.", measures.suggest_metric(measured)
    compared = f"{found.target} (the target) against {found.reference} (the reference)"
    label = measures.name_of_bound(measured.metric).capitalize()
    rows: Rows = [("Compared", compared), (label, measures.describe_tolerance(measured.metric, measured.tolerance))]
    rows += labelled("Measures", measures.describe_outputs(measured))
    worst_first = sorted(wrong or found.samples, key=lambda sample: sample.severity, reverse=True)
    for position, sample in enumerate(worst_first[: SAMPLES_NAMED if wrong else 1]):
        rows.append(("" if position else "Worst", f"{sample.name}: {_describe_sample(sample)}"))
    rows += [("Note", note) for note in found.notes]
    return f"{result}\n\n{lay_out_summary(rows, '', step)}"


def as_json(found: Compared) -> dict[str, Any]:
    """Return the result as JSON. An error is null where it has no size, as for a wrong shape or a NaN."""
    samples = [
        {
            "name": sample.name,
            "ok": sample.ok,
            "outputs": {name: finite(relative_error) for name, relative_error in sample.errors.items()},
            "error": sample.fault.text if sample.fault else None,
        }
        for sample in found.samples
    ]
    return {
        "reference": found.reference,
        "target": found.target,
        "tolerance": found.measures.tolerance._asdict(),
        "measures": measures.as_json(found.measures),
        "samples": samples,
        "next_command": found.command or None,
        "notes": list(found.notes),
    }


def _describe_sample(sample: SampleResult) -> str:
    """Describe how one sample fails, or which of its outputs differ most."""
    if sample.fault:
        return f"the target fails ({brief(sample.fault.text)})"
    worst_first = sorted(sample.errors, key=sample.errors.__getitem__, reverse=True)
    differing = [
        f"in '{name}', {wording.describe_error(sample.errors[name])}" for name in worst_first if sample.errors[name]
    ]
    return "; ".join(differing[:OUTPUTS_NAMED]) or "no output differs"
