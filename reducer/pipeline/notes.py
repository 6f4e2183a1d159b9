"""Verdicts that need no search, and remarks on the first runs."""

from ..explain import observed as observing
from ..explain import verdict
from ..explain.findings import Conclusion
from ..model.io import state
from ..model.io.inputs import Sample
from ..oracle import refusals
from ..oracle.refusals import Triaged
from ..oracle.specification import Specification
from ..oracle.subject import Subject
from ..oracle.trial import Status, Trial
from ..rounding import tf32
from ..rounding.judge import RoundingJudge
from ..rounding.number_types import largest_share
from ..runtime import caches
from ..runtime.outcome import Outcome
from ..runtime.pool import Pool
from ..runtime.providers import Setting
from ..standalone.compare import Tolerance

INPUTS_NAMED = 6


def dismiss(subject: Subject, triaged: Triaged, judge: RoundingJudge, exact: Trial | None) -> Conclusion | None:
    """None if there is a failure to reduce. `exact` is the trial with TF32 off."""
    case, trial, side = triaged.case, triaged.trial, triaged.side
    if not side.gives_outputs:
        return None if trial.failure else verdict.ends_well(side)
    if trial.failure is None:
        return verdict.small_difference(
            judge.cause_of_small(case, trial), _share(triaged), side, triaged.oracle.tolerance, judge.lowered
        )
    cache_off = caches.engine_cache_off(side)
    if cache_off and _passes_with(subject, triaged, [cache_off]):
        return verdict.stale_cache(side, cache_off)
    if rounding := tf32.as_cause(trial, exact):
        return verdict.tf32(rounding, side, f"{verdict.measured(_share(triaged))}.")
    return None


def with_observed(
    conclusion: Conclusion, subject: Subject, triaged: Triaged, observed: list[Sample], pool: Pool
) -> Conclusion:
    """Outputs that match neither side are put to ONNX's evaluator, since a kernel can be wrong on both."""
    if not observed:
        return conclusion
    match = _compare_observed(subject, triaged.trial, triaged.oracle.tolerance, observed)
    if match.roles:
        return verdict.observed_matches(conclusion, match)
    evaluated = Specification(pool).evaluate_whole(subject.case)
    sides_with = None
    if not evaluated.fault:
        tolerance, as_trial = triaged.oracle.tolerance, Trial(Status.PASSED, expected=evaluated)
        if _compare_observed(subject, as_trial, tolerance, observed).roles:
            sides_with = "observed"
        elif triaged.oracle.judge(subject.case, evaluated, triaged.trial.actual or Outcome()).passed:
            sides_with = "sides"
    return verdict.observed_differs(conclusion, match, sides_with)


def notes_if_healthy(subject: Subject, triaged: Triaged, judge: RoundingJudge) -> list[str]:
    notes = [*_on_inputs(subject), *_on_worst_sample(subject, triaged)]
    if triaged.side.gives_outputs:
        notes += verdict.not_tried(triaged.side, bool(subject.generated), judge.in_low_precision(subject.case))
        notes += verdict.state_not_tried([] if subject.case.state else state.likely(subject.original.as_written.graph))
    return notes


def notes_if_failing(subject: Subject, triaged: Triaged, observed: list[Sample]) -> list[str]:
    notes = [*_on_inputs(subject), *_on_worst_sample(subject, triaged)]
    if triaged.varied:
        notes.append("Your inputs pass. The failure came with a variation of them, fed later to the same session.")
    if fault := triaged.reference_fault:
        notes.append(f"The reference cannot run the model either: {subject.names.quote(fault.text)}")
    if observed:
        match = _compare_observed(subject, triaged.trial, triaged.oracle.tolerance, observed)
        notes.append(f"Your program's outputs match {match.in_words}.")
    if variables := triaged.side.provider_variables():
        notes.append(f"Set in the environment: {', '.join(variables)}; {_effect_of(variables, subject, triaged)}.")
    return notes


def _share(triaged: Triaged) -> float:
    """How far the sides are apart on the user's own inputs."""
    expected, actual, count = triaged.trial.expected, triaged.trial.actual, len(triaged.case.feeds)
    assert expected and actual
    return largest_share(expected.runs[:count], actual.runs[:count])


def _on_inputs(subject: Subject) -> list[str]:
    shapes = [f"{name}{list(subject.feeds[0][name].shape)}" for name in subject.generated]
    if len(shapes) > INPUTS_NAMED:
        shapes[INPUTS_NAMED:] = ["..."]
    return [f"The inputs were generated: {', '.join(shapes)}."] if shapes else []


def _on_worst_sample(subject: Subject, triaged: Triaged) -> list[str]:
    trial, count = triaged.trial, len(subject.sample_names)
    if count < 2 or triaged.varied:
        return []
    if trial.failure:
        worst = min(trial.failure.run, count - 1)  # the run after the last sample repeats it
    elif trial.expected and trial.actual and _share(triaged):
        pairs = zip(trial.expected.runs[:count], trial.actual.runs)
        shares = [largest_share([expected], [actual]) for expected, actual in pairs]
        worst = shares.index(max(shares))
    else:
        return []
    return [f"Of your {count} samples, the worst is {subject.sample_names[worst]}."]


def _effect_of(variables: list[str], subject: Subject, triaged: Triaged) -> str:
    if triaged.side.options:
        return f"{triaged.side.facts.label} ignores them, since provider options are given"
    passes = _passes_with(subject, triaged, [(f"env.{name}", "") for name in variables])
    return f"the failure {'goes away' if passes else 'stays'} without them"


def _compare_observed(subject: Subject, trial: Trial, tolerance: Tolerance, observed: list[Sample]) -> observing.Match:
    outputs = [value.name for value in subject.original.as_written.graph.output]
    return observing.matching_sides(observed, outputs, trial, tolerance)


def _passes_with(subject: Subject, triaged: Triaged, settings: list[Setting]) -> bool:
    """Whether the user's own file is right on the target with these settings too."""
    if triaged.varied:
        return False  # their inputs pass anyway
    oracle = triaged.oracle
    runner = oracle.target.on(triaged.side.with_settings(settings))
    actual = refusals.run_as_written(runner, subject.original, subject.feeds, oracle.timeout)
    runner.release()
    return oracle.judge(subject.case, triaged.trial.expected, actual).passed
