"""TF32, with which NVIDIA's GPUs multiply float32 numbers at about float16's precision. Its experiment: turn it off."""

from ..model import graph
from ..model.case import Case
from ..oracle.oracle import Oracle
from ..oracle.trial import Trial
from ..runtime.outcome import Outcome
from . import discontinuities
from .causes import Cause, Rounding
from .normal import largest_share

MODEST_SHARE = 0.1  # a smaller difference has to show with TF32 off as well
LEAST_FALL = 8  # so many times smaller a difference must get, for TF32 to be called its cause


def excusing(oracle: Oracle, case: Case, trial: Trial) -> Trial:
    """The trial, but passed if it shows a modest difference that goes away with TF32 off."""
    exact, failure = _without_tf32(oracle), trial.failure
    is_modest = failure is not None and failure.kind == "values" and failure.share < MODEST_SHARE
    if exact and is_modest and exact.against(case, trial.expected).passed:
        return trial.excused("TF32")
    return trial


def explains(oracle: Oracle, case: Case, trial: Trial) -> bool:
    """Whether a difference of any size goes away. A failure that comes and goes could do so by chance."""
    exact = _without_tf32(oracle)
    if exact is None or oracle.repeat > 1 or not any(map(discontinuities.multiplies, graph.all_nodes(case.model))):
        return False
    return exact.against(case, trial.expected).passed


def measure(oracle: Oracle, case: Case, trial: Trial) -> Rounding | None:
    """TF32 as the cause of the difference in the user's whole model, if it is."""
    exact = _without_tf32(oracle)
    if not (exact and trial.expected and trial.actual):
        return None
    expected = Outcome(trial.expected.runs[: len(case.feeds)])
    outcome = exact.target.run(case, oracle.timeout)
    before, after = largest_share(expected.runs, trial.actual.runs), largest_share(expected.runs, outcome.runs)
    if oracle.judge(case, expected, outcome).passed and after < before / LEAST_FALL:
        return Rounding(Cause.TF32, left=after)
    return None


def _without_tf32(oracle: Oracle) -> Oracle | None:
    side = oracle.target.side
    if oracle.user_set_bar or side.tf32_off is None:
        return None
    return oracle.aimed_at(side.with_settings([side.tf32_off]))
