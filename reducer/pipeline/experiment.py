"""The one check behind every claim about the user's model: run it with some edits, and judge it against the truth."""

from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..cure.change import Change
from ..errors import SideCannotStart
from ..model.case import Case
from ..oracle.failure import Status, Trial
from ..oracle.run import Run
from ..oracle.subject import Subject
from ..runtime.outcome import Outcome

CHECKS_WITH_OUTPUTS = 3  # the older ones keep only their results, since outputs can be large


@dataclass(frozen=True)
class Experiment:
    """The user's model and samples, their target, the truth, and the limit that they have set."""

    case: Case
    run: Run  # its target, tolerance and metric count; its reference does not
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
                run, case = change.applied(replace(self.run, excuses=None), self.case)
                self._keep(change, run.against(case, self.truth))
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
        return replace(self.run, excuses=None).judge(self.case, self.truth, actual)

    def start_from(self, actual: Outcome) -> "Experiment":
        """Take the run of the user's own file as the check of no change at all."""
        self._keep(Change(), self.judge(actual))
        return self

    def _keep(self, change: Change, trial: Trial) -> None:
        self._checks[change] = trial
        for older in list(self._checks)[1:-CHECKS_WITH_OUTPUTS]:
            self._checks[older] = replace(self._checks[older], actual=None)


class AgainstOriginal(NamedTuple):
    """The outputs of an --original, and the run whose limit and metric judge a conversion of it."""

    outputs: Outcome
    run: Run

    def experiment(self, case: Case, on_target: Run, subject: Subject) -> Experiment:
        """Return the experiment for a case of this subject, which is the converted model or a restored one."""
        metric = replace(self.run.metric, users_name=subject.names.restore)
        tolerance = max(self.run.tolerance, on_target.tolerance)  # another target may round more
        return Experiment(case, replace(on_target, tolerance=tolerance, metric=metric), self.outputs, has_original=True)
