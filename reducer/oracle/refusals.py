"""The first runs: the user's own file on the target, just as their program would run it."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from ..errors import SideCannotStart, UsageError, last_words
from ..model.case import Case, Feed
from ..model.io import generate, inputs
from ..model.io.load import Original
from ..model.names import Names
from ..runtime import profiles
from ..runtime.outcome import Fault, Outcome
from ..runtime.runner import Runner
from ..runtime.sides import Side
from .run import Oracle
from .trial import Trial

HANG_AFTER_WITHOUT_REFERENCE = 600


@dataclass(frozen=True)
class Triaged:
    case: Case  # with all the user's samples, but none after one that the target cannot run
    side: Side  # the target with all the user's settings; the oracle's has those that suit any model
    oracle: Oracle
    trial: Trial
    reference_fault: Fault | None = None  # why there is no reference, if one was asked for
    varied: bool = False  # the failing feed is a variation of ours


def run_as_written(runner: Runner, original: Original, feeds: list[Feed], timeout: float | None) -> Outcome:
    return runner.run(original.as_written_case(feeds), timeout, original.loadable_path)


def first_runs(original: Original, case: Case, feeds: list[Feed], oracle: Oracle, side: Side) -> Triaged:
    """`case` and `feeds` hold the same inputs, under neutral names and under the user's."""
    refuse_other_shapes(feeds, side)
    expected = oracle.reference.run(case, reference_timeout(oracle.timeout)) if oracle.reference else None
    reference_fault = expected.fault if expected else None
    if oracle.reference and reference_fault:
        refuse_if_not_a_failure(reference_fault, oracle.reference, oracle.timeout, original.names)
        oracle, expected = replace(oracle, reference=None), None
    given_timeout = oracle.timeout
    oracle = replace(oracle, timeout=given_timeout or target_timeout(side, expected))

    target, strict = oracle.target.on(side), replace(oracle, excuses=None)
    for _ in range(oracle.repeat):
        actual = run_as_written(target, original, feeds, oracle.timeout)
        if actual.fault:
            refuse_if_not_a_failure(actual.fault, target, given_timeout, original.names)
            refuse_if_unloadable(actual.fault, side, original.names)
        trial = _without_placement(strict.judge(case, expected, actual))
        if trial.failure and trial.failure.is_mismatch:  # it may be rounding, and a later sample may hold a bug
            return Triaged(case, side, oracle, trial, reference_fault)
        if trial.failure:
            return Triaged(oracle.up_to_failure(case, trial.failure), side, oracle, trial, reference_fault)
    if not side.gives_outputs:
        return Triaged(case, side, oracle, trial, reference_fault)
    if expected is None:
        raise UsageError(_nothing_to_compare(reference_fault, original.names))
    prove_placement(side, actual)
    if case.state:  # a run of our own would not follow from the last
        return Triaged(case, side, oracle, trial)
    return _with_more_runs(original, feeds, Triaged(case, side, oracle, trial))


def refuse_if_file_is_at_fault(original: Original, feeds: list[Feed], triaged: Triaged) -> None:
    """For an error at load that the same graph has not shown under neutral names."""
    oracle, failure = triaged.oracle, triaged.trial.failure
    if failure is None or failure.kind != "error" or failure.stage == "run" or oracle.reference is None:
        return
    case, said = original.as_written_case(feeds), last_words(failure.text)
    if not oracle.reference.open(case, oracle.timeout, original.loadable_path).fault:
        return
    if oracle.reference.open(case, oracle.timeout, None).fault:
        raise UsageError(f"no side loads {original.path} ({said}); export it again, or tell its converter's authors")
    raise UsageError(f"the runtime cannot open the path {original.path} ({said}); copy the model to a plainer one")


def reference_timeout(given: float | None) -> float:
    """For the reference's first run, which has nothing to be scaled from and may be far slower than the target's."""
    return 10 * (given or HANG_AFTER_WITHOUT_REFERENCE)


def target_timeout(side: Side, expected: Outcome | None) -> float:
    patience = side.facts.patience
    if expected is None:
        return max(patience.seconds, HANG_AFTER_WITHOUT_REFERENCE)
    return patience.seconds + patience.times_reference * expected.seconds


def _without_placement(trial: Trial) -> Trial:
    """It has the user's names for the nodes, and the search has others."""
    return replace(trial, failure=replace(trial.failure, on_provider=None)) if trial.failure else trial


def refuse_if_not_a_failure(fault: Fault, runner: Runner, timeout: float | None, names: Names) -> None:
    if fault.out_of_resources:
        raise UsageError(
            f"the {runner.role} ran out of memory or disk, or was killed ({names.quote(fault.text)}); "
            "free some, or use smaller inputs"
        )
    if fault.kind == "unknown" and runner.side.engine.has_sessions:
        raise UsageError(f"'{runner.side}' cannot be fed this model: {fault.text}")
    if fault.kind == "unknown":
        raise UsageError("the --check command exits 125 on the model, or fails without matching --match; check both")
    if fault.stage != "run" or fault.kind == "check":
        runner.prove_alive(timeout)


def refuse_if_unloadable(fault: Fault, side: Side, names: Names) -> None:
    for pattern, fix in side.engine.unloadable.items():
        if re.search(pattern, fault.text, re.IGNORECASE):
            raise UsageError(f"{side.engine.label} cannot load the model ({names.quote(fault.text)}); {fix}")


def _nothing_to_compare(fault: Fault | None, names: Names) -> str:
    if fault is None:
        return "the target runs the model, and there is no reference to compare it with; name one with --reference"
    said = names.quote(fault.text)
    return (
        f"the target runs the model, but the reference does not ({said}); choose another --reference, or swap the two"
    )


def prove_placement(side: Side, actual: Outcome) -> None:
    if actual.providers and side.provider not in actual.providers:
        raise SideCannotStart(
            f"the target '{side}' took none of the model's nodes, which ran on {', '.join(actual.providers)}; "
            "choose another --target"
        )


def _with_more_runs(original: Original, feeds: list[Feed], passed: Triaged) -> Triaged:
    """Go on in the target's session: the last feed again, then with other values and shapes."""
    oracle, expected, actual = passed.oracle, passed.trial.expected, passed.trial.actual
    assert oracle.reference and expected and actual
    more, runs = [feeds[-1]], [*expected.runs, expected.runs[-1]]
    for variation in _variations(feeds[-1], original, passed.side, oracle.reference):
        outcome = oracle.reference.resume(Outcome(), original.case([variation]).feeds, oracle.timeout)
        if not outcome.fault:  # else the model does not take it, or was too large to keep a session on each side
            more.append(variation)
            runs += outcome.runs
    actual = oracle.target.on(passed.side).resume(actual, more, oracle.timeout)
    longer = replace(original.case([*feeds, *more]), runtime_schemas=passed.case.runtime_schemas)
    trial = _without_placement(oracle.judge(longer, replace(expected, runs=runs), actual))
    if trial.failure is None:
        return replace(passed, trial=trial)
    shortened = oracle.up_to_failure(longer, trial.failure)
    return replace(passed, case=shortened, trial=trial, varied=len(shortened.feeds) > len(feeds) + 1)


def _variations(feed: Feed, original: Original, target: Side, reference: Runner) -> Iterator[Feed]:
    """So many that each thread has other values. A side that was built for some shapes is asked for no others."""
    keeps_shapes = any(side.replays_graph or side.engine.builds_for_feeds for side in (target, reference.side))
    keeps_shapes = keeps_shapes or profiles.is_given(target) or reference.profile is not None
    whole_numbers = {name: array for name, array in feed.items() if array.dtype.kind == "i" and array.ndim == 1}
    for places in range(1, max(target.threads, 2)):
        yield generate.moved(feed, places) | (whole_numbers if keeps_shapes else {})  # these may be shapes
    if not keeps_shapes:
        yield from generate.reshaped(feed, inputs.ports(original.as_written.graph.input))


def refuse_other_shapes(feeds: list[Feed], side: Side) -> None:
    if side.replays_graph and any(
        array.shape != feeds[0][name].shape for feed in feeds for name, array in feed.items()
    ):
        raise UsageError(
            f"with {side.facts.graph_switch}, each run replays the first, but your samples differ in shape; "
            "give samples of one shape, or leave that option out"
        )
