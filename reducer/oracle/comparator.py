"""The comparator, which runs a case on both sides and judges it.

It holds the two sides, the tolerance, the budget and the latest outcomes. Finding a bug, naming rounding, blaming a
conversion and curing a model are one act: change something, and ask for a trial. Whether a difference is rounding is
for `rounding/` to say.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import wait
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import numpy as np

from ..errors import OutOfTime, SideCannotStart
from ..model import cut
from ..model.case import Case
from ..model.cut import Value
from ..runtime import side_settings
from ..runtime.lanes import Lanes
from ..runtime.runner import LARGE_MODEL_BYTES, Fault, Outcome, Runner, Runs
from ..runtime.sides import Side
from ..standalone.compare import Difference, Tolerance, difference
from ..thresholds import FLOAT32_ROUNDING
from .failure import MISMATCHES, Failure, Status, Trial
from .metric import Measures, Metric, Ruling, Score
from .recording import Recorder, as_outcome
from .validity import infers_strictly

SMALL_NODES = 32
LARGE_OUTPUT_BYTES = 64 << 20
REMEMBERED_BYTES = 8 << 20  # a larger outcome is not remembered
REMEMBERED_OUTCOMES = 16  # how many of each side's latest outcomes are remembered

Key = tuple[str, str, str, bytes]  # a role, a side, a shape profile, and a case's fingerprint
Result = TypeVar("Result")


class Comparison(NamedTuple):
    """A comparison holds one output of one run from both sides, and their difference."""

    run: int
    output: str
    expected: np.ndarray
    actual: np.ndarray
    difference: Difference


@dataclass(frozen=True)
class Comparator:
    """A comparator runs a case on the reference and on the target, and judges the result.

    A variant, such as `comparator.on(side)`, uses the same recording, outcomes and count of sessions.
    """

    reference: Runner | None
    target: Runner
    recorder: Recorder
    tolerance: Tolerance
    timeout: float | None
    repeat: int = 1
    # Tells whether this difference in this output of this case is allowed, although it is beyond the tolerance.
    excuses: Callable[[Case, str, Difference], bool] | None = None
    float32_tolerance: Tolerance | None = None  # for the float32 subgraphs of a 16-bit model
    metric: Metric = field(default_factory=Metric)  # for the whole model; subgraphs get the empty metric
    should_stop: Callable[[], bool] = lambda: False
    session_limit: float = math.inf  # for `passes`
    shortages: list[Fault] = field(default_factory=list)  # runs that ran out of memory or disk
    lanes: Lanes | None = None
    _outcomes: dict[Key, Outcome] = field(default_factory=dict)
    _exact_cases: set[Key] = field(default_factory=set)

    @property
    def has_users_tolerance(self) -> bool:
        """Whether the user gave --atol or --rtol. Any difference beyond them is then reduced, rounding or not."""
        return not self.tolerance.share

    @property
    def judges_cost(self) -> bool:
        """Whether a trial is about time or memory."""
        return False

    @property
    def lowered(self) -> str:
        """The coarser type in which a side computes float32 tensors, if any."""
        return side_settings.coarsest_type([self.target.lowered, self.reference.lowered if self.reference else ""])

    @property
    def is_spent(self) -> bool:
        """Whether the budget of sessions is used up, or the command has to stop."""
        return self.target.cost >= self.session_limit or self.should_stop()

    def on(self, side: Side) -> "Comparator":
        """Return a variant whose target is this side."""
        return replace(self, target=self.target.on(side))

    def with_metric(self, **changes: Any) -> "Comparator":
        """Return a variant with these fields of its metric changed."""
        return replace(self, metric=replace(self.metric, **changes))

    def within(self, sessions: int) -> "Comparator":
        """Return a variant whose budget is this many more sessions."""
        return replace(self, session_limit=self.target.cost + sessions)

    def fetch(self, case: Case, names: Iterable[str]) -> dict[str, Value]:
        """Return the recorded values of these tensors."""
        return self.recorder.fetch(case, names)

    def run_in_turn(self, runner: Runner, cases: Iterable[Case], like: Outcome | None) -> Iterator[Outcome]:
        """Yield the outcome of each case. If `like` was slow, the later ones run meanwhile, where there is room."""
        if self.lanes and like and like.is_slow:
            return self.lanes.run_all(runner, list(cases), self.timeout)
        return (runner.run(case, self.timeout) for case in cases)

    def trial(self, case: Case) -> Trial:
        """Run the case on both sides and judge it.

        A small case goes to the reference first, so that the target is spared the invalid ones.
        """
        expected = actual = None
        if self.reference and len(case.nodes) > SMALL_NODES:
            expected, actual = self._on_both_sides(partial(self.outcome, self.reference, case), case)
        elif self.reference:
            expected = self.outcome(self.reference, case)
        if expected and expected.fault:
            return Trial(Status.UNKNOWN, expected=expected, remark="the reference refuses it")
        return self.run_against(case, expected, actual)

    def trial_given(self, case: Case, expected: Outcome | None) -> Trial:
        """Judge the case against an outcome that is already known, or else run it on both sides."""
        return self.run_against(case, expected) if expected else self.trial(case)

    def _on_both_sides(self, on_reference: Callable[[], Result], case: Case) -> tuple[Result, Outcome | None]:
        """Do this work on the reference while the target runs the case. Where it cannot do so, its outcome is None."""
        # A program's model is declared from recorded values, for which the reference's worker has to be free.
        is_a_program = any(runner and runner.side.check for runner in (self.reference, self.target))
        if is_a_program or case.external_bytes > LARGE_MODEL_BYTES:
            return on_reference(), None
        pending = self.target.pool.beside.submit(on_reference)
        try:
            actual = self.outcome(self.target, case)
        except OutOfTime:
            wait([pending])  # the report still needs that worker, and would get the answer to this run
            raise
        return pending.result(), actual

    def run_against(self, case: Case, expected: Outcome | None, first: Outcome | None = None) -> Trial:
        """Run the target until it differs from `expected`, at most `repeat` times.

        `first` is an outcome of the target that the caller already has.
        """
        trial = self.judge(case, expected, first or self.outcome(self.target, case))
        for _ in range(self.repeat - 1):
            if trial.failure:
                break
            later = self.judge(case, expected, self._new_outcome(self.target, case))
            if not later.passed:
                trial = later
        return trial

    def passes(self, case: Case, expected: Outcome | None = None) -> bool:
        """Return whether the case passes, as a cure has to.

        Once the budget is spent no new case passes, so a search keeps the last one that ran.
        """
        if self.is_spent and self._key(self.target, case) not in self._outcomes:
            return False
        try:
            return self.trial_given(case, expected).passed
        except SideCannotStart:  # this release lacks an option
            return False

    def recorded_outcome(self, subgraph: Case) -> Outcome | None:
        """Return the reference's outcome for a subgraph as the recording has it, or None if it takes a run."""
        if self.reference is None or not self.recorder.records_as(self.reference.side):
            return None
        values = self.fetch(subgraph, subgraph.outputs)
        return as_outcome(values, subgraph.outputs) if values.keys() >= set(subgraph.outputs) else None

    def outcome_around_slow_nodes(self, case: Case) -> Outcome | None:
        """Run the reference with the recorded results of slow nodes in their place. Return None if that is of no use.

        The recording rounds a little otherwise than the reference. On the CPU, the target may round just as the
        reference does, so that would be a difference of our own making.
        """
        reference, slow = self.reference, self.recorder.slow_values(case)
        if not (slow and reference and self.recorder.records_as(reference.side)) or self.target.side.is_on_cpu:
            return None
        outcome = self.outcome(reference, cut.extract(case, case.outputs, slow))
        spared = max(value.slow_seconds for value in slow.values())
        return None if outcome.fault else replace(outcome, last_run_seconds=outcome.last_run_seconds + spared)

    def trial_unless_exact(self, subgraph: Case, case: Case) -> Trial | None:
        """Return None if the target surely gives the subgraph's recorded values, to within float32's rounding.

        The target runs `case`, which may repeat the subgraph's feeds, and a case is proven once. If it is not exact,
        the result is the trial of the subgraph's own feeds.
        """
        if self.repeat > 1 or self.target.fresh_process:
            return Trial(Status.UNKNOWN)
        key = self._key(self.target, case)
        if key in self._exact_cases:
            return None
        recorded, actual = self._on_both_sides(partial(self.recorded_outcome, subgraph), case)
        if recorded is None:
            return Trial(Status.UNKNOWN)
        actual = actual or self.outcome(self.target, case)
        compared = self.compare(case.outputs, recorded.runs * len(case.feeds), actual.runs)
        if actual.fault or any(one.difference.kind or one.difference.share > FLOAT32_ROUNDING for one in compared):
            return self.judge(subgraph, recorded, actual)
        self._exact_cases.add(key)
        return None

    def outcome(self, runner: Runner, case: Case) -> Outcome:
        """Run the case on one side, or return the outcome that is remembered for it.

        A small case is not run twice on a side, unless the failure comes and goes.
        """
        if runner.fresh_process or (self.repeat > 1 and runner is self.target) or len(case.nodes) > SMALL_NODES:
            return self._new_outcome(runner, case)
        key = self._key(runner, case)
        outcome = self._outcomes.pop(key, None) or self._slow_outcome(runner, case) or self._new_outcome(runner, case)
        if _output_bytes(outcome) <= REMEMBERED_BYTES:
            self._outcomes[key] = outcome
            # By role, since looking ahead runs the reference, and that must not change what the target is spared.
            for oldest in [one for one in self._outcomes if one[0] == runner.role][:-REMEMBERED_OUTCOMES]:
                del self._outcomes[oldest]
        return outcome

    def _slow_outcome(self, runner: Runner, case: Case) -> Outcome | None:
        """Return the recorded outcome of a cut that the reference would take long to compute again."""
        outcome = self.recorder.slow_outcome(case) if runner is self.reference else None
        if outcome is None or not self.recorder.records_as(runner.side):
            return None
        runner.pool.meter.reference_seconds = outcome.last_run_seconds  # the cuts that follow are likely as slow
        return outcome

    def _key(self, runner: Runner, case: Case) -> Key:
        return runner.role, repr(runner.side), repr(runner.profile), case.fingerprint

    def _new_outcome(self, runner: Runner, case: Case) -> Outcome:
        """Run the case, and release its session if the outputs are large.

        A session holds several times the memory of its outputs, and comparing them is about to need that memory.
        """
        given, lanes = self._as_given_to(runner, case), self.lanes
        if lanes and lanes.are_in_use and runner is self.target:
            outcome = runner.run(given, self.timeout, elsewhere=lambda: lanes.take(self._key(runner, case)))
        else:
            outcome = runner.run(given, self.timeout)
        if _output_bytes(outcome) > LARGE_OUTPUT_BYTES:
            runner.release()
        return outcome

    def _as_given_to(self, runner: Runner, case: Case) -> Case:
        """The user's program may be stricter about declarations than ONNX Runtime is."""
        return cut.declare_edges(case, self.fetch) if runner.side.check else case

    def free_lanes(self) -> int:
        """Return how many trials could now start ahead of time. Timing, and a failure that comes and goes, get none."""
        if self.lanes is None or self.repeat > 1 or self.judges_cost:
            return 0
        return self.lanes.free_for(self.target)

    def start_trial(self, case: Case) -> None:
        """Have a free lane run the target's half of a trial that is likely to be asked for."""
        if not self.lanes or not self.free_lanes():
            return
        key, is_small = self._key(self.target, case), len(case.nodes) <= SMALL_NODES
        if key in self._outcomes or self.lanes.has_started(key):
            return
        if not (is_small and self.reference and self.outcome(self.reference, case).fault):
            self.lanes.start(key, self.target, self._as_given_to(self.target, case), self.timeout)

    def judge(self, case: Case, expected: Outcome | None, actual: Outcome) -> Trial:
        """Turn the outcomes of both sides into a trial.

        Wrong outputs count even where a later run has run out of memory.
        """
        fault, on_provider = actual.fault, actual.nodes_on(self.target.side.provider)
        if fault and not fault.tells_nothing:
            failure = Failure(
                fault.kind, len(actual.runs), fault.stage, fault.text, on_provider=on_provider, printed=fault.printed
            )
            return Trial(Status.FAILED, failure, expected, actual)
        if fault and fault.out_of_resources:
            self.shortages.append(fault)
        compared = list(self.compare(case.outputs, expected.runs if expected else [], actual.runs))
        relative_error = max((one.difference.share for one in compared), default=None)
        if self.metric.decides and expected and compared and not fault:
            return replace(self._judge_by_metric(case, expected, actual, compared), relative_error=relative_error)
        if not self.metric.decides and (wrong := self.wrong(case, compared)):
            failure = _as_failure(wrong[0], on_provider)
            return Trial(Status.FAILED, failure, expected, actual, relative_error=relative_error)
        if fault:
            remark = "out of memory or disk" if fault.out_of_resources else "the target cannot tell"
            return Trial(Status.UNKNOWN, None, expected, actual, remark)
        return Trial(Status.PASSED, None, expected, actual, relative_error=relative_error)

    def accepts(self, case: Case, expected: Outcome, actual: Outcome) -> bool:
        """Return whether these outcomes pass. With a metric this is quicker than `judge`, which looks for blame."""
        if not self.metric.decides or actual.fault or not actual.runs:
            return self.judge(case, expected, actual).passed
        scores = self.with_metric(only_rules=True).scores(case, expected, actual)
        return self.metric.ruling(sum(scores, Score()), self.tolerance) is Ruling.RIGHT

    def _judge_by_metric(self, case: Case, expected: Outcome, actual: Outcome, compared: Sequence[Comparison]) -> Trial:
        """Judge by the metric. A failure names the output and the run that the metric finds worst."""
        metric, scores = self.metric, self.with_metric(only_rules=True).scores(case, expected, actual)
        total = sum(scores, Score())
        ruling = metric.ruling(total, self.tolerance)
        if ruling is Ruling.RIGHT:
            return Trial(Status.PASSED, None, expected, actual)
        of_samples = [metric.ruling(score, self.tolerance) for score in scores]
        of_outputs = {name: metric.on_output(name, figures, self.tolerance) for name, figures in total.figures.items()}

        def blame(one: Comparison) -> tuple[int, Ruling, float]:
            return of_outputs.get(metric.users_name(one.output), -1), of_samples[one.run], one.difference.share

        failure = _as_failure(max(compared, key=blame), None)
        failure = replace(failure, kind=failure.kind or "values")
        return Trial(Status.FAILED, failure, expected, actual, is_open=ruling.is_open)

    def scores(self, case: Case, expected: Outcome, actual: Outcome) -> list[Score]:
        """Return the metric's score for each sample."""
        samples = enumerate(zip(expected.runs, actual.runs, self.metric.feeds))
        return [self.metric.score(case.outputs, run, wanted, got, self.tolerance) for run, (wanted, got, _) in samples]

    def measure(self, case: Case, trial: Trial) -> Measures | None:
        """Return the trial's measures, or None where the model has not run on both sides."""
        if trial.expected is None or trial.actual is None or trial.relative_error is None:
            return None
        return Measures(self.metric, self.tolerance, sum(self.scores(case, trial.expected, trial.actual), Score()))

    def compare(self, outputs: Sequence[str], expected: Runs, actual: Runs) -> Iterator[Comparison]:
        """Yield a comparison for each output of each run."""
        for run, (expected_run, actual_run) in enumerate(zip(expected, actual)):
            for name, right, given in zip(outputs, expected_run, actual_run):
                wanted, got = self.metric.select(name, run, right, given)
                yield Comparison(run, name, wanted, got, difference(wanted, got, self.tolerance))

    def wrong(self, case: Case, compared: Iterable[Comparison]) -> list[Comparison]:
        """Return the comparisons that are beyond the tolerance and not excused, the most severe first."""
        beyond = [one for one in compared if one.difference.kind]
        counted = [one for one in beyond if not (self.excuses and self.excuses(case, one.output, one.difference))]
        return sorted(counted, key=_severity, reverse=True)

    def up_to_failure(self, case: Case, failure: Failure) -> Case:
        """Return the case without the feeds after the failing one.

        Later feeds cannot have caused the failure, unless threads ran them at the same time.
        """
        if self.target.side.threads > 1 or failure.run + 1 >= len(case.feeds):
            return case
        return replace(case, feeds=case.feeds[: failure.run + 1], lineage=object())

    def empty_outputs(self, case: Case) -> int | None:
        """Count the case's outputs that have no elements, or return None if it is invalid. The target does not run."""
        if self.reference:
            outcome = self.outcome(replace(self.reference, single_thread=True), case)
            return None if outcome.fault else sum(not array.size for run in outcome.runs for array in run)
        return 0 if infers_strictly(case) else None


def _output_bytes(outcome: Outcome) -> int:
    return sum(array.nbytes for run in outcome.runs for array in run)


def _severity(wrong: Comparison) -> tuple[int, float, int]:
    """Return a sort key: the kind of difference weighs most, then its size. The earliest run wins a tie."""
    return MISMATCHES.index(wrong.difference.kind), wrong.difference.share, -wrong.run


def _as_failure(wrong: Comparison, on_provider: frozenset[str] | None) -> Failure:
    found = wrong.difference
    return Failure(
        found.kind,
        wrong.run,
        stage="run",
        output=wrong.output,
        relative_error=found.share,
        gap=found.gap,
        finite_reference=wrong.expected.dtype.kind != "f" or bool(np.isfinite(wrong.expected).all()),
        on_provider=on_provider,
    )
