"""Ask ONNX's own reference implementation which side is right."""

import onnx

from ..model.case import Case
from ..oracle.specification import Specification
from ..oracle.trial import Trial
from ..runtime.outcome import Outcome
from ..standalone.compare import Tolerance, difference
from .findings import Opinion

TEXTS = {
    "reference": "onnx.reference agrees with the reference.",
    "target": "onnx.reference agrees with the target, so it is the reference that is wrong.",
    "both": "onnx.reference is within the tolerance of both results.",
    "neither": "onnx.reference agrees with neither result.",
}


def third_opinion(case: Case, trial: Trial, tolerance: Tolerance, specification: Specification) -> Opinion:
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return Opinion(
            "invalid", "ONNX's strict type and shape check refuses the repro, so it may be outside the specification."
        )
    evaluated = specification.evaluate(case, known_to_end=trial.expected is not None)
    if evaluated is None:
        return Opinion("unknown", "onnx.reference was not asked, since it might take too long.")
    if evaluated.fault:
        return Opinion("unknown", "onnx.reference cannot run the repro.")
    agreeing = [role for role, outcome in trial.outcomes.items() if _agree(outcome, evaluated, tolerance)]
    if len(agreeing) == 2:
        return Opinion("both", TEXTS["both"])
    if agreeing:
        return Opinion(agreeing[0], TEXTS[agreeing[0]])
    return Opinion("neither", TEXTS["neither"] if trial.expected else "onnx.reference runs the repro without an error.")


def _agree(side: Outcome, evaluated: Outcome, tolerance: Tolerance) -> bool:
    if side.fault:
        return False
    for side_run, evaluated_run in zip(side.runs, evaluated.runs):
        if any(difference(ours, theirs, tolerance).kind for ours, theirs in zip(side_run, evaluated_run)):
            return False
    return True
