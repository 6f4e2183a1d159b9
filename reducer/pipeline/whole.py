"""The user's whole model on a target: first their own file, as their program would run it, then with changes."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field, replace

from ..control import duration
from ..cure.change import Change
from ..errors import SideCannotStart, UsageError, last_words
from ..model.case import Case, Feed
from ..model.edit import cut
from ..model.io import generate, inputs
from ..model.io.load import Original
from ..oracle import refusals
from ..oracle.failure import Status, Trial
from ..oracle.metric import Metric
from ..oracle.run import Run
from ..oracle.subject import Subject
from ..rounding import number_types
from ..rounding.step_functions import is_random
from ..runtime import precision
from ..runtime.outcome import Fault, Outcome
from ..runtime.runner import Runner
from ..runtime.sides import Side
from .experiment import AgainstOriginal, Experiment
from .job import Job

SLOW_SECONDS = 20
SMALL_BUILDS, FEW_NODES, LEAST_BUILD_SECONDS = 40, 4, 2


class OnlyTheTargetRuns(UsageError):
    """So there is nothing to compare it with."""


@dataclass(frozen=True)
class Whole:
    subject: Subject
    case: Case  # with all the user's samples, and any of ours that the failure needs
    side: Side  # the target with all the user's settings; the run's has those that suit any model
    run: Run
    trial: Trial  # against the reference, with no difference excused
    experiment: Experiment  # says whether the user's outputs are right
    reference_fault: Fault | None = None  # why there is no reference, if one was asked for
    unvaried: "Whole | None" = None  # the user's own samples, which pass, if the failing feed is a variation of ours
    seconds: float | None = None  # of one run
    is_random: bool = True  # False once the reference has given the same outputs twice

    change: Change = field(default_factory=Change)  # all that has been done to the user's model and side

    @property
    def is_right(self) -> bool:
        """Whether the user's own outputs pass against the truth. A model with pinned nodes is not theirs."""
        return not self.change.pinned and self.experiment.check(self.change).passed

    @property
    def is_settled(self) -> bool:
        """Whether no further cause needs to be looked for."""
        return self.is_right if self.run.metric.is_users else self.trial.passed

    @property
    def checked_share(self) -> float:
        """The error against the truth."""
        return self.experiment.check(self.change).share or 0.0

    @property
    def share(self) -> float:
        """How far the sides are apart on the case's feeds."""
        if self.trial.failure:
            return self.trial.failure.share if self.trial.failure.is_mismatch else math.inf
        return max((max(errors.values(), default=0) for errors in self.errors()), default=0)

    def errors(self) -> list[dict[str, float]]:
        """For each feed, the error of each output."""
        if self.trial.expected is None or self.trial.actual is None or not self.side.gives_outputs:
            return []
        count, outputs = len(self.case.feeds), self.case.outputs
        errors: list[dict[str, float]] = [{} for _ in self.trial.actual.runs[:count]]
        for one in self.run.compare(outputs, self.trial.expected.runs[:count], self.trial.actual.runs):
            errors[one.run][one.output] = one.difference.share
        return errors

    def by_arithmetic(self) -> "Whole":
        """The same runs, judged by what the types allow. The metric says whether to look, and not what is found."""
        return self._under(self.run.metric.selecting_only()) if self.run.metric.decides else self

    def judged_like(self, other: "Whole") -> "Whole":
        """Return the same runs under another's metric. That undoes `by_arithmetic`, unless nodes are pinned."""
        return self._under(other.run.metric) if other.run.metric.decides and not self.change.pinned else self

    def _under(self, metric: Metric) -> "Whole":
        if self.trial.actual is None:
            return self
        run = replace(self.run, metric=metric)
        trial = replace(run, excuses=None).judge(self.case, self.trial.expected, self.trial.actual)
        return replace(self, run=run, trial=_without_placement(trial))

    def after(self, change: Change) -> "Whole | None":
        """Return the same model with this change of settings or these nodes pinned, or None if no run can tell."""
        case = cut.without(self.case, change.pinned, self.run.fetch) if change.pinned else self.case
        if case is None:
            return None
        run = self.run.on(change.on_side(self.run.target.side))
        if change.pinned:
            run = replace(run, metric=self._metric_without(change.pinned, case))
        changed = replace(self, case=case, side=change.on_side(self.side), run=run, change=self.change + change)
        return changed._tried(None if change.pinned else self.trial.expected)

    def _metric_without(self, pinned: Collection[str], rest: Case) -> Metric:
        """Choose the outputs that count in the rest of a model whose nodes are pinned.

        What those nodes read has become an output. It counts, and without a mask, if they lead to one that counted.
        """
        metric, case = self.run.metric, self.case
        behind = case.ancestors(name for name in case.outputs if metric.users_name(name) not in metric.ignored)
        read = {name for index in behind if case.nodes[index].name in pinned for name in case.reads[index]}
        counting = {metric.users_name(name) for name in read}
        new = {metric.users_name(name) for name in rest.outputs if name not in case.outputs}
        masks = {name: mask for name, mask in metric.masks.items() if name not in counting}
        return replace(metric.selecting_only(), ignored=(metric.ignored | new) - counting, masks=masks)

    def in_float32(self) -> "Whole | None":
        """With both sides told not to round float32 tensors to a coarser type. None if they do not anyway."""
        run, change = self.run, self.change_to_float32()
        reference = run.reference
        if reference and reference.lowered:
            reference = reference.on(precision.in_float32(reference.side))
        if run.user_set_limit or (reference is run.reference and not change):
            return None
        exact = replace(run.on(change.on_side(run.target.side)), reference=reference)
        exact = replace(exact, tolerance=number_types.normal_tolerance(self.case, exact.lowered))
        changed = replace(self, side=change.on_side(self.side), run=exact, change=self.change + change)
        return changed._tried(self.trial.expected if reference is run.reference else None)

    def change_to_float32(self) -> Change:
        """In a model of 16 bits, TF32 adds nothing that matters."""
        side = self.run.target.side
        exact = precision.in_float32(side) if self.run.target.lowered else side
        added = [setting for setting in exact.settings() if setting not in side.settings()]
        if side.tf32_off and number_types.uses_tf32(self.run, self.case) and not number_types.has_half_types(self.case):
            added.append(side.tf32_off)
        if self.run.target.lowered and side.facts.exact_operands and number_types.may_quantize_operands(self.case):
            added.append(side.facts.exact_operands)
        return Change(added=tuple(added))

    def in_fresh_processes(self) -> "Whole":
        target = replace(self.run.target, fresh_process=True)
        on_users_side = replace(self.experiment.run, target=target.on(self.experiment.run.target.side))
        return replace(
            self, run=replace(self.run, target=target), experiment=replace(self.experiment, run=on_users_side)
        )

    def _tried(self, expected: Outcome | None) -> "Whole | None":
        """Run this model. Unless nodes are pinned, the target's run is that of the experiment's check."""
        strict = replace(self.run, excuses=None)
        try:
            if self.change.pinned:
                trial = strict.against(self.case, expected) if expected else strict.trial(self.case)
            else:
                if expected is None and strict.reference:
                    expected = strict.outcome(strict.reference, self.case)
                actual = None if expected and expected.fault else self.experiment.outcome(self.change)
                trial = strict.judge(self.case, expected, actual) if actual else Trial(Status.UNKNOWN)
        except SideCannotStart:  # this release lacks an option
            return None
        return None if trial.status is Status.UNKNOWN else replace(self, trial=trial)


def first_runs(job: Job, subject: Subject, side: Side, original: AgainstOriginal | None = None) -> Whole:
    """Run the user's file on the reference and on this target. Without an `original`, the reference is the truth."""
    refusals.refuse_other_shapes(subject.feeds, side)
    run, given_timeout = job.run_on(subject, side), job.options.timeout
    expected = run.reference.run(subject.case, refusals.reference_timeout(given_timeout)) if run.reference else None
    reference_fault = expected.fault if expected else None
    if run.reference and reference_fault:
        refusals.refuse_if_not_a_failure(reference_fault, run.reference, given_timeout, subject.names)
        run, expected = replace(run, reference=None), None
    timeout = given_timeout or refusals.target_timeout(side, expected)
    run = replace(run, timeout=timeout, recorder=job.recorder(timeout, None if run.reference else run.target))

    target = run.target.on(side)
    for _ in range(run.repeat):
        actual = run_as_written(target, subject.original, subject.feeds, timeout)
        if actual.fault:
            refusals.refuse_if_not_a_failure(actual.fault, target, given_timeout, subject.names)
            refusals.refuse_if_unloadable(actual.fault, side, subject.names)
        trial = _without_placement(replace(run, excuses=None).judge(subject.case, expected, actual))
        if trial.failure:
            break
    whole = Whole(subject, subject.case, side, run, trial, Experiment(subject.case, run, expected), reference_fault)
    if trial.mismatch and any(map(is_random, subject.case.nodes)):
        whole = replace(whole, is_random=_varies(whole))
    if job.options.fix and not actual.fault:
        whole = replace(whole, seconds=seconds_of_a_run(target, actual, subject, timeout))
    if side.gives_outputs and not trial.failure:
        if expected is None:
            raise OnlyTheTargetRuns(_nothing_to_compare(reference_fault, subject))
        refusals.prove_placement(side, actual)
        # Our own feeds would not follow from the last one's state, and are no part of the user's task.
        if not (subject.case.state or run.metric.decides or run.metric.masks):
            whole = _with_more_runs(whole)
    target.release()
    if actual.seconds > SLOW_SECONDS and side.facts.builds and not (whole.trial.passed and side.build_only):
        job.control.tell(_forecast(actual.seconds, whole, bool(job.options.fix)))

    def with_experiment(one: Whole) -> Whole:
        experiment = (
            original.experiment(one.case, run, subject) if original else Experiment(one.case, run, one.trial.expected)
        )
        return replace(one, experiment=experiment.start_from(one.trial.actual or actual))

    return replace(with_experiment(whole), unvaried=whole.unvaried and with_experiment(whole.unvaried))


def _forecast(first: float, whole: Whole, fixes: bool) -> str:
    """A build's time is taken to grow with its nodes."""
    if whole.trial.passed:
        return f"the first build took {duration(first)}. The model seems right, and one more like it will tell."
    large = (2 if whole.trial.mismatch else 3) + fixes
    small = max(first * FEW_NODES / max(whole.case.node_count, FEW_NODES), LEAST_BUILD_SECONDS)
    return (
        f"the first build took {duration(first)}. One bug takes about {large} more like it, and some {SMALL_BUILDS} of "
        f"a few nodes: likely {duration(large * first + SMALL_BUILDS * small)} from now. Ctrl-C or --time-limit "
        "delivers the best so far."
    )


def _varies(whole: Whole) -> bool:
    """Noise that is multiplied by zero, as a speech model's can be, has no part in the result."""
    run, expected = whole.run, whole.trial.expected
    assert run.reference and expected
    again = run.reference.resume(Outcome(), whole.case.feeds, run.timeout)
    return bool(again.fault or whole.case.state or number_types.largest_share(expected.runs, again.runs))


def run_as_written(runner: Runner, original: Original, feeds: list[Feed], timeout: float | None) -> Outcome:
    return runner.run(original.as_written_case(feeds), timeout, original.loadable_path)


def seconds_of_a_run(runner: Runner, session: Outcome, subject: Subject, timeout: float | None) -> float:
    """A session's first run says little about its speed, so a model with one sample runs that again."""
    if len(subject.feeds) > 1:
        return session.last_run_seconds
    return runner.resume(session, subject.feeds, timeout).last_run_seconds


def refuse_if_file_is_at_fault(whole: Whole) -> None:
    """For an error at load that the same graph has not shown under neutral names."""
    original, reference, failure = whole.subject.original, whole.run.reference, whole.trial.failure
    if failure is None or failure.kind != "error" or failure.stage == "run" or reference is None:
        return
    case, said = original.as_written_case(whole.subject.feeds), last_words(failure.text)
    if not reference.open(case, whole.run.timeout, original.loadable_path).fault:
        return
    if reference.open(case, whole.run.timeout, None).fault:
        raise UsageError(f"no side loads {original.path} ({said}); export it again, or tell its converter's authors")
    raise UsageError(f"the runtime cannot open the path {original.path} ({said}); copy the model to a plainer one")


def _without_placement(trial: Trial) -> Trial:
    """It has the user's names for the nodes, and the search has others."""
    return replace(trial, failure=replace(trial.failure, on_provider=None)) if trial.failure else trial


def _nothing_to_compare(fault: Fault | None, subject: Subject) -> str:
    if fault is None:
        return "the target runs the model, and there is no reference to compare it with; name one with --reference"
    said = subject.names.quote(fault.text)
    return (
        f"the target runs the model, but the reference does not ({said}); choose another --reference, or swap the two"
    )


def _with_more_runs(passed: Whole) -> Whole:
    """Go on in the target's session: the last feed again, then with other values and shapes."""
    run, expected, actual = passed.run, passed.trial.expected, passed.trial.actual
    original, feeds = passed.subject.original, passed.subject.feeds
    assert run.reference and expected and actual
    more, runs = [feeds[-1]], [*expected.runs, expected.runs[-1]]
    for variation in _variations(feeds[-1], original, passed.side, run.reference):
        outcome = run.reference.resume(Outcome(), original.case([variation]).feeds, run.timeout)
        if not outcome.fault:  # else the model does not take it, or was too large to keep a session on each side
            more.append(variation)
            runs += outcome.runs
    actual = run.target.on(passed.side).resume(actual, more, run.timeout)
    longer = replace(original.case([*feeds, *more]), runtime_schemas=passed.case.runtime_schemas)
    trial = _without_placement(run.judge(longer, replace(expected, runs=runs), actual))
    if trial.failure is None:
        return replace(passed, trial=trial)
    shortened = run.up_to_failure(longer, trial.failure)
    is_varied = len(shortened.feeds) > len(feeds) + 1
    return replace(passed, case=shortened, trial=trial, unvaried=passed if is_varied else None)


def _variations(feed: Feed, original: Original, target: Side, reference: Runner) -> Iterator[Feed]:
    """So many that each thread has other values. A side that builds for its shapes is asked for no others."""
    keeps_shapes = any(side.replays_graph or side.facts.builds for side in (target, reference.side))
    whole_numbers = {name: array for name, array in feed.items() if array.dtype.kind == "i" and array.ndim == 1}
    for places in range(1, max(target.threads, 2)):
        yield generate.moved(feed, places) | (whole_numbers if keeps_shapes else {})  # these may be shapes
    if not keeps_shapes:
        yield from generate.reshaped(feed, inputs.ports(original.as_written.graph.input))
