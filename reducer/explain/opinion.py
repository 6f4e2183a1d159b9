"""Ask ONNX's own reference implementation which side is right."""

import onnx

from ..model.case import Case
from ..oracle import specification
from ..oracle.trial import Trial
from ..standalone.compare import Tolerance, difference
from .findings import Opinion

TEXTS = {
    "reference": "onnx.reference agrees with the reference.",
    "target": "onnx.reference agrees with the target, so the reference looks like the wrong side.",
    "both": "onnx.reference is within the tolerance of both sides.",
    "neither": "onnx.reference agrees with neither side.",
}


def third_opinion(case: Case, trial: Trial, tolerance: Tolerance) -> Opinion:
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return Opinion(
            "invalid", "ONNX's strict type and shape check refuses the repro, so it may be outside the specification."
        )
    if not specification.is_affordable(case, known_to_end=trial.expected is not None):
        return Opinion("unknown", "onnx.reference was not asked, since it might take too long.")
    try:
        runs = specification.evaluate(case)
    except Exception:
        return Opinion("unknown", "onnx.reference cannot run the repro.")
    agreeing = [
        role
        for role, outcome in (("reference", trial.expected), ("target", trial.actual))
        if outcome and not outcome.fault and len(outcome.runs) == len(runs)
        if not any(difference(*pair, tolerance).kind for run in zip(outcome.runs, runs) for pair in zip(*run))
    ]
    if not trial.expected and not agreeing:
        return Opinion("neither", "onnx.reference runs the repro without an error.")
    side = "both" if len(agreeing) == 2 else agreeing[0] if agreeing else "neither"
    return Opinion(side, TEXTS[side])
