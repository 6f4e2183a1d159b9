"""The truth: what the user's outputs should be. It is the reference, an original ONNX model, or a PyTorch module.

`compare` and a reduction both get an original's outputs, and the limit that goes with them, from here.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol

from ..conversion import bar, ports
from ..conversion.torch_truth import TorchTruth
from ..model.case import Case, Feed
from ..model.io import load as model_file
from ..model.io.load import Original
from ..options import TorchModel
from ..oracle.refusals import reference_timeout
from ..oracle.run import Run
from ..oracle.subject import Subject
from ..runtime import profiles
from ..runtime.outcome import Outcome
from ..runtime.pytorch import Module
from ..runtime.runner import Runner
from ..values import slots
from .job import Job


class Truth(Protocol):
    @property
    def notes(self) -> Sequence[str]:
        """What the user should know about the way in which it was run."""

    def run(self, feeds: Sequence[Feed], timeout: float | None) -> Outcome:
        """Return the outputs for these samples, in the model's order. A state goes on from the last call."""


class OpenModel:
    """A model in one session for all samples. After a failure in a run, the next sample gets a new session."""

    def __init__(self, runner: Runner, model: Original, link: ports.Link | None = None) -> None:
        """With a link, the model is an original, which takes and gives what its conversion does."""
        self.runner, self.model, self.link = runner, model, link
        self.notes = link.notes if link else ()
        self._session: Outcome | None = None
        self._built_for: object = None

    def run(self, feeds: Sequence[Feed], timeout: float | None) -> Outcome:
        side, link = self.runner.side, self.link
        feeds = [link.feed(feed) for feed in feeds] if link else feeds
        needs_these_shapes = side.engine.builds_for_feeds and not profiles.is_given(side) and not self.model.state
        shapes = [[array.shape for array in feed.values()] for feed in feeds] if needs_these_shapes else None
        if self._session is None or shapes != self._built_for:
            self._session = self.runner.open(self.model.as_written_case(feeds), timeout, self.model.loadable_path)
            self._built_for = shapes
        if self._session.fault:
            return self._session
        outcome = self.runner.resume(self._session, feeds, timeout)
        if outcome.fault:
            self._session = None
        return replace(outcome, runs=list(map(link.in_converted_order, outcome.runs))) if link else outcome


def truth_for(job: Job, subject: Subject, run: Run) -> tuple[Truth, Run]:
    """Return the truth that the user has named, and the run that judges their model by it."""
    assert run.reference
    original = job.options.original
    if original is None:
        return OpenModel(run.reference, subject.original), run
    if isinstance(original, TorchModel):
        return module_as_truth(job, original, subject, run)
    return model_as_truth(model_file.load(original), subject, run)


def model_as_truth(original: Original, subject: Subject, run: Run) -> tuple[OpenModel, Run]:
    assert run.reference
    link = ports.link(original, subject, run)
    truth = OpenModel(run.reference, replace(original, state=link.state_of_original(subject.original.state)), link)
    return truth, bar.for_conversion(run, Case(original.neutral, ()), subject.case)


def module_as_truth(job: Job, source: TorchModel, subject: Subject, run: Run) -> tuple[TorchTruth, Run]:
    assert run.reference
    has_several = len(subject.case.outputs) > 1  # they are then paired by their values
    first = slots.only_runs(subject.case, [0])
    sample = run.reference.run(first, reference_timeout(run.timeout)).runs if has_several else []
    truth = TorchTruth(Module(source, job.pool), subject.original, sample[0] if sample else ())
    return truth, bar.for_conversion(run, bar.PLAIN, subject.case)
