"""Ask ONNX's own reference implementation which side is right."""

import warnings

import numpy as np
import onnx

from ..model import graph, slots, tensors
from ..model.case import Case
from ..oracle.oracle import Trial
from ..runtime.standalone.compare import Tolerance, difference
from ..runtime.standalone.session import as_array
from .findings import Opinion

MAX_VALUES = 200_000  # it is written in Python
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
    may_not_end = any(node.op_type == "Loop" for node in graph.all_nodes(case.model)) and not trial.expected
    if may_not_end or sum(slot.size for slot in slots.slots(case)) > MAX_VALUES:
        return Opinion("unknown", "onnx.reference was not asked, since it might take too long.")
    try:
        runs = _evaluate(case)
    except Exception:  # it lacks many operators, and says so in many ways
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


def _evaluate(case: Case) -> list[list[np.ndarray]]:
    from onnx.reference import ReferenceEvaluator  # slow to import, and healthy models never need it

    types = {value.name: tensors.numpy_type(value.type.tensor_type.elem_type) for value in case.model.graph.input}
    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        evaluator = ReferenceEvaluator(case.model)
        runs = [evaluator.run(None, {name: a.astype(types[name]) for name, a in feed.items()}) for feed in case.feeds]
    return [[tensors.portable(as_array(result)) for result in run] for run in runs]
