"""The one check behind every claim about the user's model: run it with some edits, and judge it against the truth.

`compare` and a reduction both get the truth, and the tolerance that goes with it, from here.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import NamedTuple, Protocol

import numpy as np

from ..conversion import pair, tolerance
from ..cure.change import Change
from ..errors import SideCannotStart, UsageError
from ..export.truth import Caller, TorchTruth, find_truth
from ..job import Job
from ..model import generate, inputs
from ..model.case import Case, Feed
from ..model.load import ModelFile
from ..options import TorchModel
from ..oracle import prepare
from ..oracle.comparator import Comparator
from ..oracle.failure import Status, Trial
from ..oracle.metric import Score
from ..oracle.prepare import UserModel, reference_timeout
from ..report import measures
from ..runtime import profiles
from ..runtime.runner import Outcome, Runner
from ..values import slots

CHECKS_WITH_OUTPUTS = 3  # older checks keep only their results, since outputs can be large


@dataclass(frozen=True)
class Experiment:
    """An experiment holds the user's model and samples, their target, the truth, and their tolerance or metric."""

    case: Case
    comparator: Comparator  # its target, tolerance and metric count; its reference does not
    truth: Outcome | None  # None where there is no reference, so that only an error, a crash or a hang can fail
    has_original: bool = False  # the truth is that of an --original, and not the reference's run of this model
    _checks: dict[Change, Trial] = field(default_factory=dict)

    def check(self, change: Change) -> Trial:
        """Return how the user's own outputs do with this change. Each change is run once.

        A change that pins nodes is refused: a model that is given recorded values says nothing about the user's.
        """
        assert not change.pinned
        if change not in self._checks:
            try:
                comparator, case = change.apply(replace(self.comparator, excuses=None), self.case)
                self._keep(change, comparator.run_against(case, self.truth))
            except SideCannotStart:  # this release lacks an option
                self._keep(change, Trial(Status.UNKNOWN))
        return self._checks[change]

    def outcome(self, change: Change) -> Outcome | None:
        """Return the target's outputs with this change, or None if it cannot tell."""
        if self.check(change).actual is None and self.check(change).status is not Status.UNKNOWN:
            del self._checks[change]
        return self.check(change).actual

    def judge(self, actual: Outcome) -> Trial:
        """Judge a run that was made elsewhere, as of the user's own file or of the fixed one."""
        return replace(self.comparator, excuses=None).judge(self.case, self.truth, actual)

    def score(self) -> Score:
        """Return the score of the user's model without any change, over the samples that it has run."""
        actual = self.outcome(Change())
        return sum(self.comparator.scores(self.case, self.truth, actual), Score()) if self.truth and actual else Score()

    def start_from(self, actual: Outcome) -> "Experiment":
        """Take the run of the user's own file as the check of no change at all."""
        self._keep(Change(), self.judge(actual))
        return self

    def _keep(self, change: Change, trial: Trial) -> None:
        self._checks[change] = trial
        for older in list(self._checks)[1:-CHECKS_WITH_OUTPUTS]:
            self._checks[older] = replace(self._checks[older], actual=None)


class AgainstOriginal(NamedTuple):
    """This holds the outputs of an --original, and the comparator that judges a conversion of it."""

    outputs: Outcome
    comparator: Comparator

    def experiment(self, case: Case, on_target: Comparator, user_model: UserModel) -> Experiment:
        """Return the experiment for a case of this user model, which is the converted model or a restored one."""
        metric = replace(self.comparator.metric, users_name=user_model.names.restore)
        tolerance = max(self.comparator.tolerance, on_target.tolerance)  # another target may round more
        return Experiment(case, replace(on_target, tolerance=tolerance, metric=metric), self.outputs, has_original=True)


class Truth(Protocol):
    """A truth gives what the user's outputs should be. It is the reference, an original ONNX model, or PyTorch."""

    @property
    def notes(self) -> Sequence[str]:
        """What the user should know about the way in which it was run."""

    def run(self, feeds: Sequence[Feed], timeout: float | None) -> Outcome:
        """Return the outputs for these samples, in the model's order. A state goes on from the last call."""

    def forget_state(self) -> None:
        """Let the next sample start from its own state."""


class ModelSession:
    """A model session runs all samples with one loading of a model. After a failure in a run, it loads it again."""

    def __init__(self, runner: Runner, model: ModelFile, link: pair.Link | None = None) -> None:
        """Open no session yet. With a `link`, the model is an original, run with the ports of its conversion."""
        self.runner, self.model, self.link = runner, model, link
        self.notes = link.notes if link else ()
        self.opened: Outcome | None = None  # the latest session as it was loaded
        self._session: Outcome | None = None
        self._built_for: object = None

    def run(self, feeds: Sequence[Feed], timeout: float | None) -> Outcome:
        """Run the feeds in the open session. An engine that was built for other shapes is built again first."""
        side, link = self.runner.side, self.link
        feeds = [link.feed(feed) for feed in feeds] if link else feeds
        needs_these_shapes = side.engine.builds_for_feeds and not profiles.is_given(side) and not self.model.state
        shapes = [[array.shape for array in feed.values()] for feed in feeds] if needs_these_shapes else None
        if self._session is None or shapes != self._built_for:
            self._session = self.runner.open(self.model.as_written_case(feeds), timeout, self.model.loadable_path)
            self.opened, self._built_for = self._session, shapes
        if self._session.fault:
            return self._session
        outcome = self.runner.resume(self._session, feeds, timeout)
        if outcome.fault:
            self._session = None
        return replace(outcome, runs=list(map(link.in_converted_order, outcome.runs))) if link else outcome

    def forget_state(self) -> None:
        self._session = None


def truth_for(job: Job, user_model: UserModel, comparator: Comparator) -> tuple[Truth, Comparator]:
    """Return the truth that the user has named, and the comparator that judges their model by it."""
    assert comparator.reference
    original = job.options.original
    if original is None:
        return ModelSession(comparator.reference, user_model.file), comparator
    if isinstance(original, TorchModel):
        return module_as_truth(job, user_model, comparator)
    return model_as_truth(pair.load_original(original, user_model.file), user_model, comparator)


def model_as_truth(
    original: ModelFile, user_model: UserModel, comparator: Comparator
) -> tuple[ModelSession, Comparator]:
    """Return an ONNX original as the truth, and the comparator that judges its conversion."""
    assert comparator.reference
    link = pair.link_ports(original, user_model, comparator)
    with_state = replace(original, state=link.state_of_original(user_model.file.state))
    truth = ModelSession(comparator.reference, with_state, link)
    return truth, tolerance.for_conversion(comparator, Case(original.neutral, ()), user_model.case)


def module_as_truth(job: Job, user_model: UserModel, comparator: Comparator) -> tuple[TorchTruth, Comparator]:
    """Return a PyTorch original as the truth, and the comparator that judges its export."""
    reference, file = comparator.reference, user_model.file
    assert job.module and reference

    @cache
    def exported() -> Sequence[np.ndarray]:
        runs = reference.run(slots.only_runs(user_model.case, [0]), reference_timeout(comparator.timeout)).runs
        return runs[0] if runs else ()

    taken, extra = prepare.input_ports(file), prepare.dropped_ports(file, job.options)
    samples = inputs.named_samples(job.options.inputs if extra else (), taken | extra)
    dropped = [{name: array for name, array in sample.arrays.items() if name in extra} for sample in samples]
    # The order in which the user has given the inputs is the best hint at the place of a dropped one.
    order = [*(inputs.undeclared_ports(job.options.inputs, next(iter(taken))) if extra else ()), *taken]
    feed = {**(dropped[0] if dropped else {}), **user_model.feeds[0]}
    caller = Caller(job.module, {name: (taken | extra)[name] for name in order if name in feed})
    truth = find_truth(caller, list(inputs.ports(file.as_written.graph.output).values()), feed, exported)
    truth.dropped, truth.state_positions = dropped, file.as_written_case([]).state_positions
    if extra:
        truth.notes.append(f"The export has no input {', '.join(map(repr, extra))}, so only your module got that.")
    return truth, tolerance.for_conversion(comparator, tolerance.PLAIN, user_model.case)


def other_feeds(job: Job, truth: TorchTruth, user_model: UserModel) -> list[Feed]:
    """Return more inputs that PyTorch takes, since whatever an export has frozen is right on its example.

    Where the user has given an input or a size, there are none, unless that was the example of our own export.
    """
    options, feed = job.options, user_model.feeds[0]
    if options.prompt or user_model.file.state or ((options.inputs or options.shapes) and not options.exporter):
        return []
    feeds = [
        *generate.at_other_sizes(feed, truth.caller.inputs),
        *([generate.moved(feed, 1)] if options.exporter else []),
    ]
    return [other for other in feeds if truth.run_afresh(other) is not None]


def refuse_if_metric_is_open(comparator: Comparator, case: Case, trial: Trial) -> None:
    """Raise UsageError if the user's own metric has not decided this trial, with the flag that would settle it."""
    if trial.is_open and comparator.metric.is_users and (measured := comparator.measure(case, trial)):
        question = measures.ask(measured)
        raise UsageError(f"{question.doubt}. {question.advice}")
