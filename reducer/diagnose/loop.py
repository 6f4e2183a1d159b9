"""The loop of a reduction: find a cause of the model's failure, take it away, and check the whole model again.

`diagnose` yields the rounds on one target, and a `Diagnosis` sums them up for a report.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from ..cure.change import Change
from ..errors import Lost, OutOfTime
from ..explain.conclusions import (
    Agreement,
    Conclusion,
    ErrorsAddUp,
    JustBeyondTolerance,
    MeetsMetric,
    MissesMetric,
    Unexplained,
)
from ..explain.findings import Bug, Finding, Report, Workaround
from ..job import Job, Progress
from ..model.inputs import Sample
from ..oracle.failure import Status
from ..result import WRITTEN, Verdict
from ..rounding.number_types import in_low_precision
from . import conclude, notes
from .bugs import finish_round, retry_in_new_processes
from .investigate import Round, investigate
from .observed import explain_observed
from .whole_model import WholeModel, refuse_if_file_is_at_fault

MOST_ROUNDS = 12
STOPPED_EARLY = "it was stopped before a repro could be verified"
# These come after the findings with a repro, and before rounding.
MOST_SEVERE_FIRST = (Verdict.NOT_SHAREABLE, Verdict.MODEL, Verdict.CONVERSION, Verdict.UNEXPLAINED, Verdict.UNDECIDED)
CURED_BY_SETTINGS = (Verdict.TF32, Verdict.STALE_CACHE)


def diagnose(job: Job, first: WholeModel) -> Iterator[Round]:
    """Yield one round for each cause, until the model is right or nothing takes away what is left."""
    findings: list[Finding] = []
    whole = first
    for _ in range(MOST_ROUNDS):
        latest = _run_round(job, first, whole, findings)
        yield latest
        if latest.finding:
            findings.append(latest.finding)
        if latest.after is None or job.control.should_stop():
            return
        if latest.after.is_settled and any(finding.bug for finding in findings):
            return
        whole = latest.after


def _run_round(
    job: Job, first: WholeModel, whole: WholeModel, earlier: Sequence[Finding], known: Bug | None = None
) -> Round:
    """Find one cause in `whole`, which is the user's `first` model with the earlier causes taken away.

    A `known` bug spares the search for one.
    """
    if _has_users_metric(whole) and whole.is_settled:
        return Round(Finding(MeetsMetric(whole.comparator.metric.judges_text), error=whole.relative_error))
    job.control.show("compare", whole.case.node_count)
    progress = Progress(job, whole.case, whole.user_model.names, whole.comparator.fetch)
    cause: Bug | Round | None = None
    job.pool.meter.enforce(job.control.seconds_late)
    try:
        if known:
            progress.begin()
            progress.cutting(known.failing)
        cause = known or investigate(job, whole.judge_by_tolerance(), progress)
        if isinstance(cause, Bug):
            return finish_round(job, first, whole, cause, earlier, progress)
        return _restate_for_metric(cause, whole)
    except Lost as lost:
        refuse_if_file_is_at_fault(whole)
        # A failure that is lost may depend on what its process did before, so it gets a second try in new ones.
        if not job.control.should_stop() and not whole.comparator.target.fresh_process:
            known = retry_in_new_processes(cause) if isinstance(cause, Bug) else None
            return _run_round(job, first, whole.in_fresh_processes(), earlier, known)
        reason = STOPPED_EARLY if job.control.should_stop() else str(lost)
    except OutOfTime:
        reason = STOPPED_EARLY
    finally:
        job.pool.meter.relax()
    return Round(conclude.make_finding_without_repro(job, whole, progress, reason))


def _has_users_metric(whole: WholeModel) -> bool:
    return whole.comparator.metric.is_users and whole.side.gives_outputs


def _restate_for_metric(investigated: Round, whole: WholeModel) -> Round:
    """Put the metric back into a round that was judged by the tolerance alone."""
    finding, after = investigated.finding, investigated.after
    if finding and _has_users_metric(whole) and not finding.change.pinned:
        missed = MissesMetric(finding.conclusion, whole.checked_error, whole.comparator.metric.judges_text)
        finding = replace(finding, conclusion=missed)
    return Round(finding, after.judge_like(whole) if after else None)


@dataclass
class Diagnosis:
    """A diagnosis holds the rounds on one target."""

    first: WholeModel  # the model as the user has it
    rounds: list[Round] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    @property
    def findings(self) -> list[Finding]:
        return [one.finding for one in self.rounds if one.finding]

    @property
    def has_nothing_to_reduce(self) -> bool:
        """Whether no round has found anything to reduce."""
        return not any(finding.bug or finding.unshared for finding in self.findings)

    @property
    def last(self) -> WholeModel:
        """The model with every change so far."""
        return next((one.after for one in reversed(self.rounds) if one.after), self.first)

    @property
    def settings(self) -> Change:
        """The sum of the settings that cure the target."""
        curing = (one for one in self.findings if one.blames_target or one.conclusion.verdict in CURED_BY_SETTINGS)
        return sum((finding.change.settings for finding in curing), Change())

    def close(self, was_stopped: bool) -> None:
        """End the diagnosis, so that its findings agree with the check of the user's own model."""
        first = self.first
        has_ended_early = self.rounds[-1].after is not None and not self.last.is_settled
        if not self.has_nothing_to_reduce:
            if has_ended_early:
                self.notes.append("The model is still wrong without these causes, and the run ended before the next.")
            return
        error, tolerance = first.relative_error, first.comparator.tolerance
        if self._is_just_beyond_tolerance():
            self.rounds = [one for one in self.rounds if one.finding is None]
            is_coarse = in_low_precision(first.comparator, first.case)
            self._add(JustBeyondTolerance(error, self.last.relative_error, tolerance, is_coarse), error)
            return
        if has_ended_early and not first.is_right:
            self._add(conclude.stopped(first) if was_stopped else Unexplained(error), error)
        elif not self.findings:
            self._add(Agreement(error, tolerance) if first.trial.passed else Unexplained(error), error)
        only_agrees = all(one.conclusion.verdict is Verdict.AGREE and not one.change.pinned for one in self.findings)
        if first.experiment.has_original and only_agrees and not first.is_right:
            self._add(ErrorsAddUp(first.checked_error, error), first.checked_error)

    def _add(self, conclusion: Conclusion, error: float) -> None:
        self.rounds.append(Round(Finding(conclusion, error=error)))

    def _is_just_beyond_tolerance(self) -> bool:
        """Return whether the model fails, but passes without nodes that add too little to be called its bug."""
        after = self.rounds[0].after
        is_dismissed = self.rounds[0].finding is None and after is not None and after.trial.passed
        return is_dismissed and self.first.trial.mismatch is not None and not self.first.comparator.metric.decides

    def report(self, job: Job, observed: list[Sample]) -> Report:
        """Sum the rounds up. `observed` holds the outputs that the user's own program has saved, if any."""
        whole, findings = self.first, sort_by_severity(self.findings)
        comparator = whole.comparator
        remarks = list(self.notes)
        for one in self.rounds:
            remarks += [one.note, *(one.finding.notes if one.finding else ())]
        reference = comparator.reference if whole.side.engine.has_sessions else None
        report = Report(
            findings,
            str(reference.side.own_settings()) if reference else None,
            str(whole.side.own_settings()),
            whole.case.node_count,
            list(dict.fromkeys(filter(None, remarks))),
            self._check_workaround(),
            passes=whole.is_right,
            measures=comparator.measure(whole.case, whole.trial) if comparator.metric.is_users else None,
            target_sessions=findings[0].sessions or comparator.target.sessions,
        )
        if not self.has_nothing_to_reduce:
            return report
        if observed:
            conclusion = explain_observed(findings[0].conclusion, whole, observed, job)
            report = replace(report, findings=[replace(findings[0], conclusion=conclusion), *findings[1:]])
        return replace(report, output_errors=notes.output_errors(whole), tried=notes.tried(whole))

    def _check_workaround(self) -> Workaround | None:
        """Return the settings of all bugs together, with what they do to the user's model. None if no bug has any."""
        bugs = [finding for finding in self.findings if finding.blames_target]
        if not any(finding.change.settings for finding in bugs):
            return None
        side = self.settings.on_side(self.first.side).own_settings()
        if not all(finding.change.settings for finding in bugs):
            return Workaround(self.settings, side, False, None)
        # This is one run of just what is printed. Where the loop has made that run, it is not made again.
        check = self.first.experiment.check(self.settings)
        cures_model = None if check.status is Status.UNKNOWN else check.passed
        return Workaround(self.settings, side, cures_model, check.relative_error)


def sort_by_severity(findings: list[Finding]) -> list[Finding]:
    """Return the findings with the most severe first: bugs by the size of their error, and rounding as it was found."""

    def rank(finding: Finding) -> tuple[int, float]:
        kind = finding.conclusion.verdict
        if kind.exit_code == WRITTEN:
            return -1, -finding.error
        if kind in MOST_SEVERE_FIRST:
            return MOST_SEVERE_FIRST.index(kind), 0
        return len(MOST_SEVERE_FIRST) + (kind is Verdict.AGREE), 0

    return sorted(findings, key=rank)
