"""Run the user's whole model on a target: first their own file, as their program would run it, then with changes."""

import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..control import duration
from ..cure.change import Change
from ..errors import SideCannotStart, UsageError, last_words
from ..job import Job
from ..model import cut, generate, inputs
from ..model.case import Case, Feed
from ..model.load import ModelFile
from ..oracle import prepare
from ..oracle.comparator import Comparator
from ..oracle.failure import Status, Trial
from ..oracle.metric import Metric
from ..oracle.prepare import UserModel
from ..rounding import number_types
from ..rounding.step_functions import is_random
from ..runtime import side_settings
from ..runtime.runner import Fault, Outcome, Runner
from ..runtime.sides import Side
from .experiment import AgainstOriginal, Experiment, refuse_if_metric_is_open

SLOW_SECONDS = 20
TIMED_RUNS = 3
SHORT_SECONDS = 0.1
# For the forecast of a reduction's time.
SMALL_BUILDS = 40
FEW_NODES = 4
LEAST_BUILD_SECONDS = 2


class OnlyTheTargetRuns(UsageError):
    """The target runs the model and no reference does, so there is nothing to compare it with."""


@dataclass(frozen=True)
class WholeModel:
    """A whole model is the user's model on one target, with the changes so far and its latest trial."""

    user_model: UserModel
    case: Case  # with all the user's samples, and any of ours that the failure needs
    side: Side  # the target with all the user's settings; the comparator's has only those that suit any model
    comparator: Comparator
    trial: Trial  # against the reference, with no difference excused
    experiment: Experiment  # says whether the user's outputs are right
    reference_fault: Fault | None = None  # why there is no reference, if one was asked for
    # The model on the user's own samples, which pass, if the failing feed is a variation of ours.
    unvaried: "WholeModel | None" = None
    seconds: float | None = None  # of one run
    may_be_random: bool = True  # False once the reference has given the same outputs twice

    change: Change = field(default_factory=Change)  # all that has been done to the user's model and side

    @property
    def is_right(self) -> bool:
        """Whether the user's own outputs pass against the truth. A model with pinned nodes is not theirs."""
        return not self.change.pinned and self.experiment.check(self.change).passed

    @property
    def is_settled(self) -> bool:
        """Whether no further cause needs to be looked for."""
        return self.is_right if self.comparator.metric.is_users else self.trial.passed

    @property
    def checked_error(self) -> float:
        """The error against the truth."""
        return self.experiment.check(self.change).relative_error or 0.0

    @property
    def relative_error(self) -> float:
        """How far the sides are apart on the case's feeds."""
        if self.trial.failure:
            return self.trial.failure.relative_error if self.trial.failure.is_mismatch else math.inf
        return max((max(errors.values(), default=0) for errors in self.errors()), default=0)

    def errors(self) -> list[dict[str, float]]:
        """Return the relative error of each output, for each feed."""
        if self.trial.expected is None or self.trial.actual is None or not self.side.gives_outputs:
            return []
        count, outputs = len(self.case.feeds), self.case.outputs
        errors: list[dict[str, float]] = [{} for _ in self.trial.actual.runs[:count]]
        for one in self.comparator.compare(outputs, self.trial.expected.runs[:count], self.trial.actual.runs):
            errors[one.run][one.output] = one.difference.share
        return errors

    def judge_by_tolerance(self) -> "WholeModel":
        """Return the same runs, judged by the tolerance. The metric says whether to look, and not what is found."""
        return self._judge_under(self.comparator.metric.without_limits()) if self.comparator.metric.decides else self

    def judge_like(self, other: "WholeModel") -> "WholeModel":
        """Return the same runs under another's metric. That undoes `judge_by_tolerance`, unless nodes are pinned."""
        metric = other.comparator.metric
        return self._judge_under(metric) if metric.decides and not self.change.pinned else self

    def _judge_under(self, metric: Metric) -> "WholeModel":
        if self.trial.actual is None:
            return self
        comparator = replace(self.comparator, metric=metric)
        trial = replace(comparator, excuses=None).judge(self.case, self.trial.expected, self.trial.actual)
        return replace(self, comparator=comparator, trial=_without_placement(trial))

    def run_with(self, change: Change) -> "WholeModel | None":
        """Return the same model with this change of settings or these nodes pinned, or None if no run can tell."""
        case = cut.without(self.case, change.pinned, self.comparator.fetch) if change.pinned else self.case
        if case is None:
            return None
        comparator = self.comparator.on(change.on_side(self.comparator.target.side))
        if change.pinned:
            comparator = replace(comparator, metric=self._metric_without(change.pinned, case))
        changed = replace(
            self, case=case, side=change.on_side(self.side), comparator=comparator, change=self.change + change
        )
        return changed._run(None if change.pinned else self.trial.expected)

    def _metric_without(self, pinned: Collection[str], rest: Case) -> Metric:
        """Choose the outputs that count in the rest of a model whose nodes are pinned.

        What those nodes read has become an output. It counts, and without a mask, if they lead to one that counted.
        """
        metric, case = self.comparator.metric, self.case
        behind = case.ancestors(name for name in case.outputs if metric.users_name(name) not in metric.ignored)
        read = {name for index in behind if case.nodes[index].name in pinned for name in case.reads[index]}
        counting = {metric.users_name(name) for name in read}
        new = {metric.users_name(name) for name in rest.outputs if name not in case.outputs}
        masks = {name: mask for name, mask in metric.masks.items() if name not in counting}
        return replace(metric.without_limits(), ignored=(metric.ignored | new) - counting, masks=masks)

    def run_in_float32(self) -> "WholeModel | None":
        """Run again with both sides told not to round float32 tensors to a coarser type.

        Return None if neither side does so anyway, if the user has set the tolerance, or if no run can tell.
        """
        comparator, change = self.comparator, self.change_to_float32()
        reference = comparator.reference
        if reference and reference.lowered:
            reference = reference.on(side_settings.in_float32(reference.side))
        if comparator.has_users_tolerance or (reference is comparator.reference and not change):
            return None
        exact = replace(comparator.on(change.on_side(comparator.target.side)), reference=reference)
        exact = replace(exact, tolerance=number_types.tolerance_by_types(self.case, exact.lowered))
        changed = replace(self, side=change.on_side(self.side), comparator=exact, change=self.change + change)
        return changed._run(self.trial.expected if reference is comparator.reference else None)

    def change_to_float32(self) -> Change:
        """Return the settings that keep the target from rounding float32 tensors to a coarser type.

        TF32 stays on for a 16-bit model, where it adds nothing that matters.
        """
        side = self.comparator.target.side
        exact = side_settings.in_float32(side) if self.comparator.target.lowered else side
        added = [setting for setting in exact.settings() if setting not in side.settings()]
        comparator, case = self.comparator, self.case
        if side.tf32_off and number_types.uses_tf32(comparator, case) and not number_types.has_half_types(case):
            added.append(side.tf32_off)
        if comparator.target.lowered and side.facts.exact_operands and number_types.may_quantize_operands(case):
            added.append(side.facts.exact_operands)
        return Change(added=tuple(added))

    def in_fresh_processes(self) -> "WholeModel":
        """Return the same model with a new process for each of the target's sessions."""
        target = replace(self.comparator.target, fresh_process=True)
        on_users_side = replace(self.experiment.comparator, target=target.on(self.experiment.comparator.target.side))
        return replace(
            self,
            comparator=replace(self.comparator, target=target),
            experiment=replace(self.experiment, comparator=on_users_side),
        )

    def _run(self, expected: Outcome | None) -> "WholeModel | None":
        """Run this model. Unless nodes are pinned, the target's run is that of the experiment's check."""
        strict = replace(self.comparator, excuses=None)
        try:
            if self.change.pinned:
                trial = strict.trial_given(self.case, expected or strict.outcome_around_slow_nodes(self.case))
            else:
                if expected is None and strict.reference:
                    expected = strict.outcome(strict.reference, self.case)
                actual = None if expected and expected.fault else self.experiment.outcome(self.change)
                trial = strict.judge(self.case, expected, actual) if actual else Trial(Status.UNKNOWN)
        except SideCannotStart:  # this release lacks an option
            return None
        return None if trial.status is Status.UNKNOWN else replace(self, trial=trial)


def run_users_model(job: Job, user_model: UserModel, side: Side, original: AgainstOriginal | None = None) -> WholeModel:
    """Run the user's file on the reference and on this target. Without an `original`, the reference is the truth."""
    prepare.refuse_other_shapes(user_model.feeds, side)
    comparator, expected, reference_fault = _run_reference(job, user_model, side)
    target = comparator.target.on(side)
    actual, trial = _run_target(job, user_model, comparator, target, expected)
    if original is None:
        refuse_if_metric_is_open(comparator, user_model.case, trial)
    experiment = Experiment(user_model.case, comparator, expected)
    whole = WholeModel(user_model, user_model.case, side, comparator, trial, experiment, reference_fault)
    if trial.mismatch and any(map(is_random, user_model.case.nodes)):
        whole = replace(whole, may_be_random=_varies(whole))
    if job.options.fix and not actual.fault:
        whole = replace(whole, seconds=seconds_of_a_run(target, actual, user_model.feeds, comparator.timeout))
    if side.gives_outputs and not trial.failure:
        whole = _question_a_pass(whole, actual)
    target.release()
    if actual.seconds > SLOW_SECONDS and side.facts.builds and not (whole.trial.passed and side.build_only):
        job.control.tell(_forecast(actual.seconds, whole, bool(job.options.fix)))
    unvaried = _start_experiment(whole.unvaried, original, actual) if whole.unvaried else None
    return replace(_start_experiment(whole, original, actual), unvaried=unvaried)


def _run_reference(job: Job, user_model: UserModel, side: Side) -> tuple[Comparator, Outcome | None, Fault | None]:
    """Return the comparator for this target, the reference's outputs, and the reference's fault if it has one.

    A reference that cannot run the model is dropped. The target's timeout follows from the reference's time.
    """
    comparator, given_timeout = job.make_comparator(user_model, side), job.options.timeout
    expected, fault = None, None
    if reference := comparator.reference:
        expected = reference.run(user_model.case, prepare.reference_timeout(given_timeout))
        if fault := expected.fault:
            prepare.refuse_if_not_a_failure(fault, reference, given_timeout, user_model.names)
            comparator, expected = replace(comparator, reference=None), None
    timeout = given_timeout or prepare.target_timeout(side, expected)
    recorder = job.recorder(timeout, None if comparator.reference else comparator.target)
    return replace(comparator, timeout=timeout, recorder=recorder), expected, fault


def _run_target(
    job: Job, user_model: UserModel, comparator: Comparator, target: Runner, expected: Outcome | None
) -> tuple[Outcome, Trial]:
    """Run the user's file on the target until it fails, at most --repeat times. No difference is excused."""
    for _ in range(comparator.repeat):
        actual = run_as_written(target, user_model.file, user_model.feeds, comparator.timeout)
        if actual.fault:
            prepare.refuse_if_not_a_failure(actual.fault, target, job.options.timeout, user_model.names)
            prepare.refuse_if_unloadable(actual.fault, target.side, user_model.names)
        trial = _without_placement(replace(comparator, excuses=None).judge(user_model.case, expected, actual))
        if trial.failure:
            break
    return actual, trial


def _question_a_pass(passed: WholeModel, actual: Outcome) -> WholeModel:
    """Make sure that a pass means something: there was a reference, the target took nodes, and later runs pass too."""
    if passed.experiment.truth is None:
        raise OnlyTheTargetRuns(_nothing_to_compare(passed.reference_fault, passed.user_model))
    prepare.prove_placement(passed.side, actual)
    metric = passed.comparator.metric
    # Our own feeds would not follow from the last one's state, and are no part of the user's task.
    return passed if passed.case.state or metric.decides or metric.masks else _run_more_feeds(passed)


def _start_experiment(whole: WholeModel, original: AgainstOriginal | None, actual: Outcome) -> WholeModel:
    """Give the model the experiment for its final feeds, with the run of the user's file as the first check."""
    if original:
        experiment = original.experiment(whole.case, whole.comparator, whole.user_model)
    else:
        experiment = Experiment(whole.case, whole.comparator, whole.trial.expected)
    return replace(whole, experiment=experiment.start_from(whole.trial.actual or actual))


def _forecast(first: float, whole: WholeModel, fixes: bool) -> str:
    """Return a message on how long the remaining builds may take, given that a build's time grows with its nodes."""
    if whole.trial.passed:
        return f"the first build took {duration(first)}. The model seems right, and one more like it will tell."
    large = 2 if whole.trial.mismatch else 3
    if fixes:
        large += 1
    small = max(first * FEW_NODES / max(whole.case.node_count, FEW_NODES), LEAST_BUILD_SECONDS)
    return (
        f"the first build took {duration(first)}. One bug takes about {large} more like it, and some {SMALL_BUILDS} of "
        f"a few nodes: likely {duration(large * first + SMALL_BUILDS * small)} from now. Ctrl-C or --time-limit "
        "delivers the best so far."
    )


def _varies(whole: WholeModel) -> bool:
    """Return whether the reference may give other outputs when it runs again.

    Noise that is multiplied by zero, as a speech model's can be, has no part in the result.
    """
    comparator, expected = whole.comparator, whole.trial.expected
    assert comparator.reference and expected
    again = comparator.reference.resume(Outcome(), whole.case.feeds, comparator.timeout)
    return bool(again.fault or whole.case.state or number_types.largest_error(expected.runs, again.runs))


def run_as_written(runner: Runner, file: ModelFile, feeds: list[Feed], timeout: float | None) -> Outcome:
    """Run the user's own file under their own names."""
    return runner.run(file.as_written_case(feeds), timeout, file.loadable_path)


def seconds_of_a_run(runner: Runner, session: Outcome, feeds: Sequence[Feed], timeout: float | None) -> float:
    """Return how long the last feed takes.

    A session's first run says little about its speed, so a single sample runs again. A short run is the best of a few.
    """
    times = [session.last_run_seconds] if len(feeds) > 1 else []
    while not times or (len(times) < TIMED_RUNS and sum(times) < SHORT_SECONDS and not session.state):
        times.append(runner.resume(session, feeds[-1:], timeout).last_run_seconds)
    return min(times)


def refuse_if_file_is_at_fault(whole: WholeModel) -> None:
    """Raise UsageError if the reference cannot load the user's file either.

    This is for an error at load that the same graph has not shown under neutral names.
    """
    file, reference, failure = whole.user_model.file, whole.comparator.reference, whole.trial.failure
    if failure is None or failure.kind != "error" or failure.stage == "run" or reference is None:
        return
    case, said = file.as_written_case(whole.user_model.feeds), last_words(failure.text)
    if not reference.open(case, whole.comparator.timeout, file.loadable_path).fault:
        return
    if reference.open(case, whole.comparator.timeout, None).fault:
        raise UsageError(f"no side loads {file.path} ({said}); export it again, or tell its converter's authors")
    raise UsageError(f"the runtime cannot open the path {file.path} ({said}); copy the model to a plainer one")


def _without_placement(trial: Trial) -> Trial:
    """Drop the failure's list of nodes on the provider, which has the user's names where the search has others."""
    return replace(trial, failure=replace(trial.failure, on_provider=None)) if trial.failure else trial


def _nothing_to_compare(fault: Fault | None, user_model: UserModel) -> str:
    if fault is None:
        return "the target runs the model, and there is no reference to compare it with; name one with --reference"
    said = user_model.names.quote(fault.text)
    return (
        f"the target runs the model, but the reference does not ({said}); choose another --reference, or swap the two"
    )


def _run_more_feeds(passed: WholeModel) -> WholeModel:
    """Go on in the target's session: the last feed again, then with other values and shapes."""
    comparator, expected, actual = passed.comparator, passed.trial.expected, passed.trial.actual
    file, feeds = passed.user_model.file, passed.user_model.feeds
    assert comparator.reference and expected and actual
    more, runs = [feeds[-1]], [*expected.runs, expected.runs[-1]]
    for variation in _variations(feeds[-1], file, passed.side, comparator.reference):
        outcome = comparator.reference.resume(Outcome(), file.case([variation]).feeds, comparator.timeout)
        if not outcome.fault:  # else the model does not take it, or was too large to keep a session on each side
            more.append(variation)
            runs += outcome.runs
    target = comparator.target.on(passed.side)
    actual = target.resume(actual, more, comparator.timeout)
    if target.is_in_doubt(actual):
        actual = run_as_written(target, file, [*feeds, *more], comparator.timeout)
    longer = replace(file.case([*feeds, *more]), runtime_schemas=passed.case.runtime_schemas)
    trial = _without_placement(comparator.judge(longer, replace(expected, runs=runs), actual))
    if trial.failure is None:
        return replace(passed, trial=trial)
    shortened = comparator.up_to_failure(longer, trial.failure)
    is_varied = len(shortened.feeds) > len(feeds) + 1
    return replace(passed, case=shortened, trial=trial, unvaried=passed if is_varied else None)


def _variations(feed: Feed, file: ModelFile, target: Side, reference: Runner) -> Iterator[Feed]:
    """Yield variations of a feed, enough for each thread to have other values.

    A side that builds for its shapes is asked for no other shapes.
    """
    keeps_shapes = any(side.replays_graph or side.facts.builds for side in (target, reference.side))
    whole_numbers = {name: array for name, array in feed.items() if array.dtype.kind == "i" and array.ndim == 1}
    for places in range(1, max(target.threads, 2)):
        yield generate.moved(feed, places) | (whole_numbers if keeps_shapes else {})  # these may be shapes
    if not keeps_shapes:
        yield from generate.reshaped(feed, inputs.ports(file.as_written.graph.input))
