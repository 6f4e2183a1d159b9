"""Ask ONNX's own reference implementation which side is right."""

from itertools import product

import onnx

from ..cure.change import Change
from ..cure.rewrites import REWRITES, CannotRewrite, by_definition
from ..model.case import Case
from ..model.graph import key_of
from ..oracle.failure import Trial
from ..oracle.run import Run
from ..oracle.specification import Specification
from ..runtime.outcome import Outcome
from ..runtime.providers import ONNX_REFERENCE
from ..standalone.compare import Tolerance, difference
from .findings import Opinion

MOST_REWRITTEN = 4  # of a repro's nodes
TEXTS = {
    "reference": "onnx.reference agrees with the reference.",
    "target": "onnx.reference agrees with the target, so it is the reference that is wrong.",
    "both": "onnx.reference is within the tolerance of both results.",
    "neither": "onnx.reference agrees with neither result.",
}


def third_opinion(run: Run, case: Case, trial: Trial, specification: Specification, own: Case | None = None) -> Opinion:
    """`own` is the same case with the user's values and sizes. Shrinking can wake a bug of the evaluator's."""
    try:
        onnx.checker.check_model(case.model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        text = "ONNX's strict type and shape check refuses the repro, so it may be outside the specification."
        return Opinion("invalid", text)
    if any(runner and runner.side.engine is ONNX_REFERENCE for runner in (run.reference, run.target)):
        return Opinion("unknown", "")  # no engine is evidence for itself
    found = _opinion(case, trial, run.tolerance, specification)
    if found.agrees_with != "target":
        return found
    trials = [(case, trial)]
    if own is not None:
        trials.append((own, run.trial(own)))
        if _opinion(*trials[-1], run.tolerance, specification).agrees_with in ("reference", "neither"):
            return Opinion("unknown", "onnx.reference gives no clear answer, since it changes sides with the sizes.")
    if any(_contradicts_itself(*pair, run, specification) for pair in trials):
        text = "onnx.reference has the target's fault too: it gives the reference's results once a node is rewritten."
        return Opinion("unknown", text)
    return found


def _contradicts_itself(case: Case, trial: Trial, run: Run, specification: Specification) -> bool:
    """Return whether the evaluator sides with the reference once a node is rewritten. It may share the target's bug."""
    # ONNX's definitions are left out, since some lose digits that the operators keep.
    exact = [name for name, rewrite in REWRITES.items() if rewrite is not by_definition]
    for name, node in product(exact, case.nodes[:MOST_REWRITTEN]):
        try:
            _, rewritten = Change(rewritten=((key_of(node), name),)).applied(run, case)
        except CannotRewrite:
            continue
        if _opinion(rewritten, trial, run.tolerance, specification).agrees_with == "reference":
            return True
    return False


def by_original(right_side: str, evaluators: Opinion) -> Opinion:
    """Return the opinion of the user's original, which ONNX's evaluator never outvotes."""
    if evaluators.agrees_with in (right_side, "invalid"):
        return evaluators
    text = f"The model that this one was made from gives the {right_side}'s results."
    if evaluators.agrees_with in ("reference", "target"):
        text += " onnx.reference has the other side's fault too."
    return Opinion(right_side, text, is_originals=True)


def _opinion(case: Case, trial: Trial, tolerance: Tolerance, specification: Specification) -> Opinion:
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
