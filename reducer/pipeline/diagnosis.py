"""The rounds on one target, summed up for a report."""

from dataclasses import dataclass, field, replace

from ..cure.change import Change
from ..explain.conclusions import Agreement, Conclusion, ErrorsAddUp, JustBeyondLimit, Unexplained
from ..explain.findings import Finding, Report, Workaround
from ..model.io.inputs import Sample
from ..oracle.failure import Status
from ..result import WRITTEN, Verdict
from ..rounding.number_types import in_low_precision
from . import conclude, notes
from .diagnose import Round
from .job import Job
from .observed import explained
from .whole import Whole

# After the findings with a repro, and before rounding.
GRAVEST_FIRST = (Verdict.NOT_SHAREABLE, Verdict.CONVERSION, Verdict.UNEXPLAINED, Verdict.UNDECIDED)
CURED_BY_SETTINGS = (Verdict.TF32, Verdict.STALE_CACHE)


@dataclass
class Diagnosis:
    first: Whole  # as the user has it
    rounds: list[Round] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [one.finding for one in self.rounds if one.finding]

    @property
    def is_healthy(self) -> bool:
        """Whether there is nothing to reduce."""
        return not any(finding.bug or finding.unshared for finding in self.findings)

    @property
    def last(self) -> Whole:
        """With every change so far."""
        return next((one.after for one in reversed(self.rounds) if one.after), self.first)

    @property
    def settings(self) -> Change:
        """Those that cure the target, added up."""
        curing = (one for one in self.findings if one.blames_target or one.conclusion.verdict in CURED_BY_SETTINGS)
        return sum((finding.change.settings for finding in curing), Change())

    def close(self, was_stopped: bool) -> None:
        """End the diagnosis with a finding that agrees with the check of the user's own model."""
        last, first = self.last, self.first
        is_open = self.rounds[-1].after is not None and not last.is_settled
        if not self.is_healthy:
            if is_open:
                self.notes.append("The model is still wrong without these causes, and the run ended before the next.")
            return
        conclusion: Conclusion | None = None
        if self._is_just_beyond_limit():
            self.rounds = [one for one in self.rounds if one.finding is None]
            is_coarse = in_low_precision(first.run, first.case)
            conclusion = JustBeyondLimit(first.share, last.share, first.run.tolerance, is_coarse)
            self.rounds.append(Round(Finding(conclusion, error=first.share), Change(), None))
            return
        if is_open and not first.is_right:
            conclusion = conclude.stopped(first) if was_stopped else Unexplained(first.share)
        elif not self.findings:
            conclusion = Agreement(first.share, first.run.tolerance) if first.trial.passed else Unexplained(first.share)
        if conclusion:
            self.rounds.append(Round(Finding(conclusion, error=first.share), Change(), None))
        only_agrees = all(one.conclusion.verdict is Verdict.AGREE and not one.change.pinned for one in self.findings)
        if first.experiment.has_original and only_agrees and not first.is_right:
            together = Finding(ErrorsAddUp(first.checked_share, first.share), error=first.checked_share)
            self.rounds.append(Round(together, Change(), None))

    def _is_just_beyond_limit(self) -> bool:
        """Return whether the model fails, but passes without nodes that add too little to be called its bug."""
        after = self.rounds[0].after
        is_dismissed = self.rounds[0].finding is None and after is not None and after.trial.passed
        return is_dismissed and self.first.trial.mismatch is not None and not self.first.run.metric.decides

    def report(self, job: Job, observed: list[Sample]) -> Report:
        whole, findings = self.first, by_gravity(self.findings)
        remarks = [note for one in self.rounds for note in (one.note, *(one.finding.notes if one.finding else ()))]
        reference = whole.run.reference if whole.side.engine.has_sessions else None
        report = Report(
            findings,
            str(reference.side.own_settings()) if reference else None,
            str(whole.side.own_settings()),
            whole.case.node_count,
            list(dict.fromkeys(filter(None, [*self.notes, *remarks]))),
            self._workaround(),
            passes=whole.is_right,
            measures=notes.measured(whole.run, whole.case, whole.trial) if whole.run.metric.is_users else None,
            target_sessions=findings[0].sessions or whole.run.target.sessions,
        )
        if not self.is_healthy:
            return report
        if observed:
            conclusion = explained(findings[0].conclusion, whole, observed, job)
            report = replace(report, findings=[replace(findings[0], conclusion=conclusion), *findings[1:]])
        return replace(report, output_errors=notes.output_errors(whole), tried=notes.tried(whole))

    def _workaround(self) -> Workaround | None:
        bugs = [finding for finding in self.findings if finding.blames_target]
        if not any(finding.change.settings for finding in bugs):
            return None
        side = self.settings.on_side(self.first.side).own_settings()
        if not all(finding.change.settings for finding in bugs):
            return Workaround(self.settings, side, False, None)
        # It is one run of just what is printed. Where the loop has made that run, it is not made again.
        check = self.first.experiment.check(self.settings)
        return Workaround(self.settings, side, None if check.status is Status.UNKNOWN else check.passed, check.share)


def by_gravity(findings: list[Finding]) -> list[Finding]:
    """Bugs come by the size of their error, and kinds of rounding as they were found."""

    def rank(finding: Finding) -> tuple[int, float]:
        kind = finding.conclusion.verdict
        if kind.exit_code == WRITTEN:
            return -1, -finding.error
        if kind in GRAVEST_FIRST:
            return GRAVEST_FIRST.index(kind), 0
        return len(GRAVEST_FIRST) + (kind is Verdict.AGREE), 0

    return sorted(findings, key=rank)
