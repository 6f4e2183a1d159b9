"""The loop: find a cause of the model's failure, take it away, and check the whole model again."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from ..cure import workarounds
from ..cure.change import Change
from ..errors import Lost, NotShareable, OutOfTime
from ..explain import evidence, locate
from ..explain.conclusions import (
    Agreement,
    Conclusion,
    ErrorsAddUp,
    JustBeyondTolerance,
    MeetsMetric,
    MissesMetric,
    Unexplained,
)
from ..explain.findings import Culprit, Finding, Report, Workaround
from ..job import FIXED_ROLE, Job, Progress
from ..model import graph
from ..model.case import Case
from ..model.inputs import Sample
from ..oracle.comparator import SMALL_NODES
from ..oracle.failure import Status
from ..report import wording
from ..repro import make
from ..result import WRITTEN, Verdict
from ..rounding.number_types import in_low_precision
from ..values import slots
from . import conclude, notes
from .investigate import investigate
from .observed import explained
from .weigh import weigh
from .whole_model import WholeModel, refuse_if_file_is_at_fault

CLEARLY_NEARER = 4  # times
MOST_ROUNDS = 12
NODES_NAMED = 4
NEXT_TO_NOTHING = 0.01  # of the error; if no more is left without a bug, that bug is all of it
BARELY_LESS = 0.8  # of the error; a cure that leaves more has shown nothing
STOPPED_EARLY = "it was stopped before a repro could be verified"
ONLY_IN_A_USED_PROCESS = "the failing nodes pass in a new process, so the failure depends on what a process did before"
SETTING_BREAKS_MORE = "With the setting that cures the repro, other nodes fail. They do not fail without it."

# After the findings with a repro, and before rounding.
MOST_SEVERE_FIRST = (Verdict.NOT_SHAREABLE, Verdict.CONVERSION, Verdict.UNEXPLAINED, Verdict.UNDECIDED)
CURED_BY_SETTINGS = (Verdict.TF32, Verdict.STALE_CACHE)


class Round(NamedTuple):
    finding: Finding | None  # None for nodes that are wrong, but add nothing new to the user's error
    change: Change
    after: WholeModel | None  # the model with that change; None where it cannot be run
    note: str = ""


class Remedy(NamedTuple):
    """What takes a culprit away, and the model without it."""

    change: Change
    after: WholeModel | None


def diagnose(job: Job, first: WholeModel) -> Iterator[Round]:
    """Yield one round for each cause, until the model is right or nothing takes away what is left."""
    found: list[Finding] = []
    whole = first
    for _ in range(MOST_ROUNDS):
        latest = _round(job, first, whole, found)
        yield latest
        found += [latest.finding] if latest.finding else []
        if latest.after is None or job.control.should_stop():
            return
        if latest.after.is_settled and any(finding.bug for finding in found):
            return
        whole = latest.after


def _round(
    job: Job, first: WholeModel, whole: WholeModel, earlier: Sequence[Finding], known: Culprit | None = None
) -> Round:
    """Find one cause in `whole`, which is the user's `first` with the earlier causes taken away.

    A `known` culprit spares the search for one.
    """
    has_metric = whole.comparator.metric.is_users and whole.side.gives_outputs
    if has_metric and whole.is_settled:
        return Round(Finding(MeetsMetric(whole.checked_error), error=whole.relative_error), Change(), None)
    progress, found = Progress(job, whole.case, whole.user_model.names, whole.comparator.fetch), None
    job.pool.meter.enforce(job.control.seconds_late)
    try:
        if known:
            progress.begin()
            progress.cutting(known.failing)
        found = known or investigate(job, whole.by_arithmetic(), progress)
        if isinstance(found, Culprit):
            return _with_bug(job, first, whole, found, earlier, progress)
        finding, after = found
        if has_metric and not finding.change.pinned:
            finding = replace(finding, conclusion=MissesMetric(finding.conclusion, whole.checked_error))
        return Round(finding, finding.change, after and after.judged_like(whole))
    except Lost as lost:
        refuse_if_file_is_at_fault(whole)
        # A failure that is lost may depend on what its process did before, so it gets a second try in new ones.
        if not job.control.should_stop() and not whole.comparator.target.fresh_process:
            known = _in_fresh_processes(found) if isinstance(found, Culprit) else None
            return _round(job, first, whole.in_fresh_processes(), earlier, known)
        reason = STOPPED_EARLY if job.control.should_stop() else str(lost)
    except OutOfTime:
        reason = STOPPED_EARLY
    finally:
        job.pool.meter.relax()
    return Round(conclude.without_repro(job, whole, progress, reason), Change(), None)


def _in_fresh_processes(culprit: Culprit) -> Culprit | None:
    """Return the culprit as it fails in a new process, or None if it does not.

    A kernel that reads stale memory finds only zeros in a new process. A second run gives it the first one's leftovers.
    """
    comparator, case = (
        replace(culprit.comparator, target=replace(culprit.comparator.target, fresh_process=True)),
        culprit.failing.case,
    )
    for candidate in (case, slots.run_twice(case)):
        failure = comparator.trial(candidate).failure
        if failure and failure.same_as(culprit.failing.failure, upstream=True):
            return culprit._replace(
                failing=culprit.failing._replace(case=candidate, failure=failure), comparator=comparator
            )
    return None


def _with_bug(
    job: Job, first: WholeModel, whole: WholeModel, culprit: Culprit, earlier: Sequence[Finding], progress: Progress
) -> Round:
    """Make a repro of nodes that fail on their own, if they are a new cause of the user's own failure."""
    sessions_before = whole.comparator.target.sessions
    if _is_our_doing(first, culprit, earlier):
        return Round(None, Change(), None, SETTING_BREAKS_MORE)
    cure = _remedy(whole, culprit, progress)
    remedy = _showing_other_bugs(whole, culprit, cure)
    error = _error_from(first, whole, culprit, remedy) if not progress.stopped else whole.relative_error
    nodes = wording.some([node.name for node in conclude.users_nodes(culprit.failing.case, whole)], NODES_NAMED)
    if error is None:
        return Round(
            None,
            *remedy,
            f"These nodes are wrong on their own, but add little or nothing to your outputs' error: {nodes}.",
        )
    if any(_is_same_bug(finding, culprit, cure.change) for finding in earlier):
        return Round(None, *remedy, f"The same bug is also at {nodes}.")
    weighing_sessions = whole.comparator.target.sessions - sessions_before

    progress.is_bug = True
    make.prepare_interpreters(whole.comparator)
    if job.options.fix:
        job.pool.process(FIXED_ROLE, whole.comparator.target.side)
    setting, after = cure.change.settings or None, remedy.after
    cures_model = setting is not None and not whole.change and cure.after is not None and cure.after.is_right
    is_last = not job.options.fix and (after is None or (after.is_settled and not after.change.pinned))
    users_target = culprit.comparator.target if whole.comparator.lowered else whole.comparator.target
    request = make.ReproRequest(culprit, users_target, setting, cures_model, _side_nearer_to_original(whole), is_last)
    try:
        made = make.make_repro(job, whole.user_model, request, progress)
        finding = conclude.on_nodes(
            conclude.on_repro(made.repro, whole, made.invalid), whole, progress, made.comparator
        )
        finding = replace(finding, repro=made.repro, files=made.files, receipt=made.receipt, sessions=made.sessions)
    except Lost:
        raise
    except NotShareable as refusal:
        finding = conclude.without_repro(job, whole, progress, str(refusal), culprit.comparator)
    sessions = finding.sessions - weighing_sessions
    finding = replace(finding, error=error, change=cure.change, profile=culprit.profile, sessions=sessions)
    return Round(finding, *remedy)


def _side_nearer_to_original(whole: WholeModel) -> str:
    """Return the role of the side whose outputs are clearly nearer to the --original's, or "" for neither."""
    if not whole.experiment.has_original or whole.change.pinned or len(whole.trial.outcomes) < 2:
        return ""
    errors = {role: whole.experiment.judge(outcome).relative_error for role, outcome in whole.trial.outcomes.items()}
    (nearer, least), (_, most) = sorted(((role, error or 0) for role, error in errors.items()), key=lambda one: one[1])
    return nearer if most > CLEARLY_NEARER * least else ""


def _is_our_doing(first: WholeModel, culprit: Culprit, earlier: Sequence[Finding]) -> bool:
    """Return whether the nodes fail only under the settings with which we have cured the earlier bugs."""
    cures = sum((finding.change.settings for finding in earlier if finding.bug), Change())
    if not cures:
        return False
    keys = {*cures.removed, *(key for key, _ in cures.added)}
    own = [setting for setting in first.comparator.target.side.settings() if setting[0] in keys]
    as_users = culprit.comparator.target.side.without(keys).with_settings(own)
    return culprit.comparator.on(as_users).trial(culprit.failing.case).passed


def _remedy(whole: WholeModel, culprit: Culprit, progress: Progress) -> Remedy:
    """Return a setting that cures the culprit, or else pin it. Neither may stop a model that ran."""
    comparator, case = culprit.comparator, culprit.failing.case
    if progress.stopped or not comparator.target.side.engine.has_sessions:
        return Remedy(Change(), None)
    ran = whole.trial.actual is not None and not whole.trial.actual.fault

    def breaks(after: WholeModel | None) -> bool:
        return ran and after is not None and after.trial.failure is not None and not after.trial.mismatch

    if setting := workarounds.find(comparator, case) if len(case.nodes) <= SMALL_NODES else None:
        _refuse_cure_by_new_process(culprit, setting)
        after = whole.after(setting)
        if not breaks(after):
            return Remedy(setting, after)
    pinning = _pinning(whole, culprit)
    after = whole.after(pinning) if pinning else None
    return Remedy(pinning, None if breaks(after) else after)


def _refuse_cure_by_new_process(culprit: Culprit, setting: Change) -> None:
    """Raise Lost if a setting seems to cure the culprit only because it takes a new process, as a variable does."""
    target = culprit.comparator.target
    if (
        target.fresh_process
        or culprit.comparator.repeat > 1
        or not any(key.startswith("env.") for key, _ in setting.added)
    ):
        return
    if replace(culprit.comparator, target=replace(target, fresh_process=True)).trial(culprit.failing.case).passed:
        raise Lost(ONLY_IN_A_USED_PROCESS)


def _showing_other_bugs(whole: WholeModel, culprit: Culprit, cure: Remedy) -> Remedy:
    """Return the culprit's pinning in the place of a setting that may cure, and so hide, another bug as well."""
    if not cure.change.settings or not whole.trial.mismatch:
        return cure
    pinning = _pinning(whole, culprit)
    is_all_seen = culprit.suspected and not any(subgraph.isdisjoint(pinning.pinned) for subgraph in culprit.suspected)
    if not pinning or is_all_seen:
        return cure
    after = whole.after(pinning)
    is_hidden = after and after.trial.mismatch and cure.after and cure.after.relative_error < after.relative_error / 2
    return Remedy(pinning, after) if is_hidden else cure


def _pinning(whole: WholeModel, culprit: Culprit) -> Change:
    """Pin every place that has the culprit's bug, since the same bug in another place is no second bug.

    Under the user's own limit nearly any node may be off, and without a reference there is nothing to pin one to.
    """
    if whole.comparator.has_users_tolerance or whole.comparator.reference is None:
        return Change()
    own, *others = locate.places(whole.case, culprit.failing.case)
    if any(node.attribute != own.get(name, node).attribute for place in others for name, node in place.items()):
        spared_by = evidence.what_spares(culprit.comparator, culprit.failing.case)
        others = [
            place for place in others if not any(one.is_set_in(node) for one in spared_by for node in place.values())
        ]
    holders = locate.holders(whole.case, {node.name for place in (own, *others) for node in place.values()})
    return Change(pinned=tuple(whole.case.nodes[index].name for index in holders))


def _error_from(first: WholeModel, whole: WholeModel, culprit: Culprit, remedy: Remedy) -> float | None:
    """Return what the culprit adds to the error of the user's outputs, or None if they do not show it."""
    after, comparator = remedy.after, whole.comparator
    # A failure that comes and goes could pass by chance.
    if comparator.has_users_tolerance or comparator.repeat > 1 or not culprit.failing.failure.is_mismatch:
        return whole.relative_error
    is_cured = not whole.change.pinned and whole.trial.failure and after is not None and after.trial.passed
    if (
        is_cured
        and after
        and not comparator.metric.decides
        and after.relative_error > whole.relative_error * BARELY_LESS
    ):
        is_cured = False  # any change shuffles the rounding, and can take an error that is near the limit across it
    if (
        is_cured
        and after
        and (not after.change.pinned or after.relative_error <= whole.relative_error * NEXT_TO_NOTHING)
    ):
        return whole.relative_error
    places = locate.places(first.case, culprit.failing.case)
    names = remedy.change.pinned or {node.name for place in places for node in place.values()}
    weight = weigh(first, locate.holders(first.case, names), culprit.comparator)
    if weight is None:
        return whole.relative_error
    if weight.spoils:
        return weight.error
    if after is None:
        return None if whole.trial.passed else whole.relative_error
    if is_cured:
        return whole.relative_error
    # However small the user's error is, this is their bug if it makes most of that error, and curing it shows so.
    return (
        weight.error
        if weight.error >= first.relative_error / 2 and after.relative_error <= whole.relative_error / 2
        else None
    )


def _is_same_bug(earlier: Finding, culprit: Culprit, cure: Change) -> bool:
    """Return whether the two have the same operators, words and cure, and what spares one spares the other."""
    bug, failing = earlier.bug, culprit.failing
    if bug is None or earlier.change.settings != cure.settings or _operators(bug.case) != _operators(failing.case):
        return False
    if not failing.failure.same_as(bug.failure, upstream=True):
        return False
    return evidence.is_spared_alike(evidence.what_spares(bug.comparator, bug.case), culprit.comparator, failing.case)


def _operators(case: Case) -> set[str]:
    return {node.op_type for node in graph.all_nodes(case.model)}


# The rounds on one target, summed up for a report.


@dataclass
class Diagnosis:
    first: WholeModel  # as the user has it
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
    def last(self) -> WholeModel:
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
        if self._is_just_beyond_tolerance():
            self.rounds = [one for one in self.rounds if one.finding is None]
            is_coarse = in_low_precision(first.comparator, first.case)
            conclusion = JustBeyondTolerance(
                first.relative_error, last.relative_error, first.comparator.tolerance, is_coarse
            )
            self.rounds.append(Round(Finding(conclusion, error=first.relative_error), Change(), None))
            return
        if is_open and not first.is_right:
            conclusion = conclude.stopped(first) if was_stopped else Unexplained(first.relative_error)
        elif not self.findings:
            conclusion = (
                Agreement(first.relative_error, first.comparator.tolerance)
                if first.trial.passed
                else Unexplained(first.relative_error)
            )
        if conclusion:
            self.rounds.append(Round(Finding(conclusion, error=first.relative_error), Change(), None))
        only_agrees = all(one.conclusion.verdict is Verdict.AGREE and not one.change.pinned for one in self.findings)
        if first.experiment.has_original and only_agrees and not first.is_right:
            together = Finding(ErrorsAddUp(first.checked_error, first.relative_error), error=first.checked_error)
            self.rounds.append(Round(together, Change(), None))

    def _is_just_beyond_tolerance(self) -> bool:
        """Return whether the model fails, but passes without nodes that add too little to be called its bug."""
        after = self.rounds[0].after
        is_dismissed = self.rounds[0].finding is None and after is not None and after.trial.passed
        return is_dismissed and self.first.trial.mismatch is not None and not self.first.comparator.metric.decides

    def report(self, job: Job, observed: list[Sample]) -> Report:
        whole, findings = self.first, sort_by_severity(self.findings)
        remarks = [note for one in self.rounds for note in (one.note, *(one.finding.notes if one.finding else ()))]
        reference = whole.comparator.reference if whole.side.engine.has_sessions else None
        report = Report(
            findings,
            str(reference.side.own_settings()) if reference else None,
            str(whole.side.own_settings()),
            whole.case.node_count,
            list(dict.fromkeys(filter(None, [*self.notes, *remarks]))),
            self._workaround(),
            passes=whole.is_right,
            measures=notes.measured(whole.comparator, whole.case, whole.trial)
            if whole.comparator.metric.is_users
            else None,
            target_sessions=findings[0].sessions or whole.comparator.target.sessions,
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
        return Workaround(
            self.settings, side, None if check.status is Status.UNKNOWN else check.passed, check.relative_error
        )


def sort_by_severity(findings: list[Finding]) -> list[Finding]:
    """Bugs come by the size of their error, and kinds of rounding as they were found."""

    def rank(finding: Finding) -> tuple[int, float]:
        kind = finding.conclusion.verdict
        if kind.exit_code == WRITTEN:
            return -1, -finding.error
        if kind in MOST_SEVERE_FIRST:
            return MOST_SEVERE_FIRST.index(kind), 0
        return len(MOST_SEVERE_FIRST) + (kind is Verdict.AGREE), 0

    return sorted(findings, key=rank)
