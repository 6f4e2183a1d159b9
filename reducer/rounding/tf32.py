"""TF32, with which NVIDIA's GPUs multiply float32 numbers at about float16's precision. Its experiment: turn it off."""

from ..model import graph
from ..model.case import Case
from ..oracle.failure import Failure
from ..oracle.run import Oracle
from ..oracle.trial import Trial
from ..runtime.outcome import Outcome
from . import step_functions
from .causes import Cause, Rounding
from .number_types import largest_share

MODEST_SHARE = 0.1  # a smaller difference has to show with TF32 off as well
LEAST_FALL = 8  # so many times smaller a difference must get, for TF32 to be called its cause


def excusing(oracle: Oracle, case: Case, trial: Trial) -> Trial:
    """The trial, but passed if it shows a modest difference that goes away with TF32 off."""
    exact, failure = _without_tf32(oracle), trial.failure
    is_modest = failure is not None and failure.kind == "values" and failure.share < MODEST_SHARE
    if exact and is_modest and _multiplies(case) and exact.against(case, trial.expected).passed:
        return trial.excused("TF32")
    return trial


def explains(oracle: Oracle, case: Case, trial: Trial) -> bool:
    """Whether a difference of any size goes away. A failure that comes and goes could do so by chance."""
    exact = _without_tf32(oracle)
    if exact is None or oracle.repeat > 1 or not _multiplies(case):
        return False
    return exact.against(case, trial.expected).passed


def exact_trial(oracle: Oracle, case: Case, trial: Trial) -> Trial | None:
    """The trial of the user's whole model once more, with TF32 off. None where that is not in play."""
    exact = _without_tf32(oracle)
    if not (exact and trial.expected and trial.actual and _multiplies(case)):
        return None
    return exact.judge(case, Outcome(trial.expected.runs[: len(case.feeds)]), exact.target.run(case, oracle.timeout))


def as_cause(trial: Trial, exact: Trial | None) -> Rounding | None:
    if not (exact and exact.passed and exact.expected and exact.actual and trial.actual):
        return None
    before, after = (largest_share(exact.expected.runs, actual.runs) for actual in (trial.actual, exact.actual))
    return Rounding(Cause.TF32, left=after) if after < before / LEAST_FALL else None


def has_no_part(failure: Failure, exact: Trial | None) -> bool:
    """Whether the model fails just so with TF32 off. A search can then do without it, and without its noise."""
    found = exact.failure if exact else None
    return found is not None and found.kind == failure.kind and found.share >= failure.share / 2


def _multiplies(case: Case) -> bool:
    """An operator outside ONNX's own may do anything."""
    return any(step_functions.multiplies(node) or node.domain for node in graph.all_nodes(case.model))


def _without_tf32(oracle: Oracle) -> Oracle | None:
    side = oracle.target.side
    if oracle.user_set_bar or side.tf32_off is None:
        return None
    return oracle.aimed_at(side.with_settings([side.tf32_off]))
