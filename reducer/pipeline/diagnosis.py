"""The rounds on one target, summed up for a report."""

from dataclasses import dataclass, field, replace

from ..cure.change import Change
from ..explain import verdict
from ..explain.findings import Finding, Report, Workaround
from ..model.io.inputs import Sample
from ..result import WRITTEN, Verdict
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
        """For a run that has ended with nothing found that explains what is left."""
        last = self.last
        is_open = self.rounds[-1].after is not None and not last.trial.passed
        if is_open and not self.is_healthy:
            self.notes.append("The model is still wrong without these causes, and the run ended before the next.")
            return
        if is_open:
            conclusion = conclude.out_of_time(self.first) if was_stopped else verdict.unexplained(last.share)
        elif not self.findings:
            conclusion = verdict.small_difference(None, last.share, last.side, last.run.tolerance, "")
        else:
            return
        self.rounds.append(Round(Finding(conclusion, error=last.share), Change(), None))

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
        side, last_round = self.settings.on_side(self.first.side).own_settings(), self.rounds[-1]
        if not all(finding.change.settings for finding in bugs):
            return Workaround(self.settings, side, False, None)
        is_rounding = last_round.finding is not None and last_round.finding.conclusion.verdict.exit_code == 1
        is_right = last_round.after is not None and last_round.after.trial.passed
        was_run = self.last.case is self.first.case and self.last is not self.first
        cures = (is_right or is_rounding) if was_run or is_right or is_rounding else None
        return Workaround(self.settings, side, cures, self.last.trial.share if was_run else None)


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
