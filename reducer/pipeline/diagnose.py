"""The loop: find a cause of the model's failure, take it away, and check the whole model again."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..cure import workarounds
from ..cure.change import Change
from ..errors import Lost, NotShareable, OutOfTime
from ..explain import locate, sparing
from ..explain.conclusions import MeetsMetric, MissesMetric
from ..explain.findings import Finding
from ..model import graph
from ..model.case import Case
from ..oracle.run import SMALL_NODES
from ..report import wording
from ..values import slots
from . import conclude, repro, verify
from .investigate import Culprit, investigate
from .job import FIXED_ROLE, Job
from .progress import Progress
from .weigh import weigh
from .whole import Whole, refuse_if_file_is_at_fault

MOST_ROUNDS = 12
NODES_NAMED = 4
NEXT_TO_NOTHING = 0.01  # of the error; if no more is left without a bug, that bug is all of it
BARELY_LESS = 0.8  # of the error; a cure that leaves more has shown nothing
STOPPED_EARLY = "it was stopped before a repro could be verified"
ONLY_IN_A_USED_PROCESS = "the failing nodes pass in a new process, so the failure depends on what a process did before"
SETTING_BREAKS_MORE = "With the setting that cures the repro, other nodes fail. They do not fail without it."


class Round(NamedTuple):
    finding: Finding | None  # None for nodes that are wrong, but add nothing new to the user's error
    change: Change
    after: Whole | None  # the model with that change; None where it cannot be run
    note: str = ""


class Remedy(NamedTuple):
    """What takes a culprit away, and the model without it."""

    change: Change
    after: Whole | None


def diagnose(job: Job, first: Whole) -> Iterator[Round]:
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


def _round(job: Job, first: Whole, whole: Whole, earlier: Sequence[Finding], known: Culprit | None = None) -> Round:
    """Find one cause in `whole`, which is the user's `first` with the earlier causes taken away.

    A `known` culprit spares the search for one.
    """
    has_metric = whole.run.metric.is_users and whole.side.gives_outputs
    if has_metric and whole.is_settled:
        return Round(Finding(MeetsMetric(whole.checked_share), error=whole.share), Change(), None)
    progress, found = Progress(job, whole.case, whole.subject.names, whole.run.fetch), None
    job.pool.meter.enforce(job.control.seconds_late)
    try:
        if known:
            progress.begin()
            progress.cutting(known.found)
        found = known or investigate(job, whole.by_arithmetic(), progress)
        if isinstance(found, Culprit):
            return _with_bug(job, first, whole, found, earlier, progress)
        finding, after = found
        if has_metric and not finding.change.pinned:
            finding = replace(finding, conclusion=MissesMetric(finding.conclusion, whole.checked_share))
        return Round(finding, finding.change, after and after.judged_like(whole))
    except Lost as lost:
        refuse_if_file_is_at_fault(whole)
        # A failure that is lost may depend on what its process did before, so it gets a second try in new ones.
        if not job.control.should_stop() and not whole.run.target.fresh_process:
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
    run, case = replace(culprit.run, target=replace(culprit.run.target, fresh_process=True)), culprit.found.case
    for candidate in (case, slots.run_twice(case)):
        failure = run.trial(candidate).failure
        if failure and failure.same_as(culprit.found.failure, upstream=True):
            return culprit._replace(found=culprit.found._replace(case=candidate, failure=failure), run=run)
    return None


def _with_bug(
    job: Job, first: Whole, whole: Whole, culprit: Culprit, earlier: Sequence[Finding], progress: Progress
) -> Round:
    """Make a repro of nodes that fail on their own, if they are a new cause of the user's own failure."""
    sessions_before = whole.run.target.sessions
    if _is_our_doing(first, culprit, earlier):
        return Round(None, Change(), None, SETTING_BREAKS_MORE)
    cure = _remedy(whole, culprit, progress)
    remedy = _showing_other_bugs(whole, culprit, cure)
    error = _error_from(first, whole, culprit, remedy) if not progress.stopped else whole.share
    nodes = wording.some([node.name for node in conclude.users_nodes(culprit.found.case, whole)], NODES_NAMED)
    if error is None:
        return Round(
            None,
            *remedy,
            f"These nodes are wrong on their own, but add little or nothing to your outputs' error: {nodes}.",
        )
    if any(_is_same_bug(finding, culprit, cure.change) for finding in earlier):
        return Round(None, *remedy, f"The same bug is also at {nodes}.")
    weighing_sessions = whole.run.target.sessions - sessions_before

    progress.is_bug = True
    verify.prepare(whole.run)
    if job.options.fix:
        job.pool.process(FIXED_ROLE, whole.run.target.side)
    setting, after = cure.change.settings or None, remedy.after
    cures_model = setting is not None and not whole.change and cure.after is not None and cure.after.is_right
    is_last = not job.options.fix and (after is None or (after.is_settled and not after.change.pinned))
    try:
        finding = repro.reduced(job, whole, culprit, setting, progress, cures_model, is_last)
    except Lost:
        raise
    except NotShareable as refusal:
        finding = conclude.without_repro(job, whole, progress, str(refusal), culprit.run)
    sessions = finding.sessions - weighing_sessions
    finding = replace(finding, error=error, change=cure.change, profile=culprit.profile, sessions=sessions)
    return Round(finding, *remedy)


def _is_our_doing(first: Whole, culprit: Culprit, earlier: Sequence[Finding]) -> bool:
    """Return whether the nodes fail only under the settings with which we have cured the earlier bugs."""
    cures = sum((finding.change.settings for finding in earlier if finding.bug), Change())
    if not cures:
        return False
    keys = {*cures.removed, *(key for key, _ in cures.added)}
    own = [setting for setting in first.run.target.side.settings() if setting[0] in keys]
    as_users = culprit.run.target.side.without(keys).with_settings(own)
    return culprit.run.on(as_users).trial(culprit.found.case).passed


def _remedy(whole: Whole, culprit: Culprit, progress: Progress) -> Remedy:
    """Return a setting that cures the culprit, or else pin it. Neither may stop a model that ran."""
    run, case = culprit.run, culprit.found.case
    if progress.stopped or not run.target.side.engine.has_sessions:
        return Remedy(Change(), None)
    ran = whole.trial.actual is not None and not whole.trial.actual.fault

    def breaks(after: Whole | None) -> bool:
        return ran and after is not None and after.trial.failure is not None and not after.trial.mismatch

    if setting := workarounds.find(run, case) if len(case.nodes) <= SMALL_NODES else None:
        _refuse_cure_by_new_process(culprit, setting)
        after = whole.after(setting)
        if not breaks(after):
            return Remedy(setting, after)
    pinning = _pinning(whole, culprit)
    after = whole.after(pinning) if pinning else None
    return Remedy(pinning, None if breaks(after) else after)


def _refuse_cure_by_new_process(culprit: Culprit, setting: Change) -> None:
    """Raise Lost if a setting seems to cure the culprit only because it takes a new process, as a variable does."""
    target = culprit.run.target
    if target.fresh_process or culprit.run.repeat > 1 or not any(key.startswith("env.") for key, _ in setting.added):
        return
    if replace(culprit.run, target=replace(target, fresh_process=True)).trial(culprit.found.case).passed:
        raise Lost(ONLY_IN_A_USED_PROCESS)


def _showing_other_bugs(whole: Whole, culprit: Culprit, cure: Remedy) -> Remedy:
    """Return the culprit's pinning in the place of a setting that may cure, and so hide, another bug as well."""
    if not cure.change.settings or not whole.trial.mismatch:
        return cure
    pinning = _pinning(whole, culprit)
    is_all_seen = culprit.suspected and not any(stretch.isdisjoint(pinning.pinned) for stretch in culprit.suspected)
    if not pinning or is_all_seen:
        return cure
    after = whole.after(pinning)
    is_hidden = after and after.trial.mismatch and cure.after and cure.after.share < after.share / 2
    return Remedy(pinning, after) if is_hidden else cure


def _pinning(whole: Whole, culprit: Culprit) -> Change:
    """Pin every place that has the culprit's bug, since the same bug in another place is no second bug.

    Under the user's own limit nearly any node may be off, and without a reference there is nothing to pin one to.
    """
    if whole.run.user_set_limit or whole.run.reference is None:
        return Change()
    own, *others = locate.places(whole.case, culprit.found.case)
    if any(node.attribute != own.get(name, node).attribute for place in others for name, node in place.items()):
        spared_by = sparing.what_spares(culprit.run, culprit.found.case)
        others = [
            place for place in others if not any(one.is_set_in(node) for one in spared_by for node in place.values())
        ]
    holders = locate.holders(whole.case, {node.name for place in (own, *others) for node in place.values()})
    return Change(pinned=tuple(whole.case.nodes[index].name for index in holders))


def _error_from(first: Whole, whole: Whole, culprit: Culprit, remedy: Remedy) -> float | None:
    """Return what the culprit adds to the error of the user's outputs, or None if they do not show it."""
    after, run = remedy.after, whole.run
    # A failure that comes and goes could pass by chance.
    if run.user_set_limit or run.repeat > 1 or not culprit.found.failure.is_mismatch:
        return whole.share
    is_cured = not whole.change.pinned and whole.trial.failure and after is not None and after.trial.passed
    if is_cured and after and not run.metric.decides and after.share > whole.share * BARELY_LESS:
        is_cured = False  # any change shuffles the rounding, and can take an error that is near the limit across it
    if is_cured and after and (not after.change.pinned or after.share <= whole.share * NEXT_TO_NOTHING):
        return whole.share
    places = locate.places(first.case, culprit.found.case)
    names = remedy.change.pinned or {node.name for place in places for node in place.values()}
    weight = weigh(first, locate.holders(first.case, names), culprit.run)
    if weight is None:
        return whole.share
    if weight.spoils:
        return weight.error
    if after is None:
        return None if whole.trial.passed else whole.share
    if is_cured:
        return whole.share
    # However small the user's error is, this is their bug if it makes most of that error, and curing it shows so.
    return weight.error if weight.error >= first.share / 2 and after.share <= whole.share / 2 else None


def _is_same_bug(earlier: Finding, culprit: Culprit, cure: Change) -> bool:
    """Return whether the two have the same operators, words and cure, and what spares one spares the other."""
    bug, found = earlier.bug, culprit.found
    if bug is None or earlier.change.settings != cure.settings or _operators(bug.case) != _operators(found.case):
        return False
    if not found.failure.same_as(bug.failure, upstream=True):
        return False
    return sparing.is_spared_alike(sparing.what_spares(bug.run, bug.case), culprit.run, found.case)


def _operators(case: Case) -> set[str]:
    return {node.op_type for node in graph.all_nodes(case.model)}
