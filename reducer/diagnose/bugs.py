"""Decide what a bug means for the user's model: take it away, weigh it, and have its repro made.

Nodes that fail on their own are not yet the user's bug. They may fail only under a setting of ours, add nothing to the
user's error, or be an earlier bug in another place.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from .. import thresholds
from ..cure import workarounds
from ..cure.change import Change
from ..errors import Lost, NotShareable
from ..explain import evidence, locate
from ..explain.findings import Bug, Finding
from ..job import FIXED_ROLE, Job, Progress
from ..model import graph
from ..model.case import Case
from ..oracle.comparator import SMALL_NODES, Comparator
from ..report import wording
from ..repro import make
from ..values import slots
from . import conclude
from .investigate import Round
from .weigh import weigh
from .whole_model import WholeModel

NODES_NAMED = 4
# If no more than this fraction of the error is left once a bug is pinned, the bug needs no weighing.
NEXT_TO_NOTHING = 0.01
ONLY_IN_A_USED_PROCESS = "the failing nodes pass in a new process, so the failure depends on what a process did before"
SETTING_BREAKS_MORE = "With the setting that cures the repro, other nodes fail. They do not fail without it."
ADDS_LITTLE = "These nodes are wrong on their own, but add little or nothing to your outputs' error"


class Remedy(NamedTuple):
    """A remedy is a change that takes a bug away, with the model after that change."""

    change: Change
    after: WholeModel | None  # None if no run could tell


def finish_round(
    job: Job, first: WholeModel, whole: WholeModel, bug: Bug, earlier: Sequence[Finding], progress: Progress
) -> Round:
    """Return the round for a bug that was found in `whole`. It has a repro if the bug is a new cause of the failure.

    `first` is the user's model as they gave it, and `whole` is that model with the `earlier` causes taken away.
    """
    sessions_before = whole.comparator.target.sessions
    if _fails_only_under_our_settings(first, bug, earlier):
        return Round(None, note=SETTING_BREAKS_MORE)
    cure = _find_remedy(whole, bug, progress)
    remedy = _prefer_pinning_if_more_is_hidden(whole, bug, cure)
    error = whole.relative_error if progress.stopped else _measure_effect(first, whole, bug, remedy)
    nodes = wording.some([node.name for node in conclude.users_nodes(bug.case, whole)], NODES_NAMED)
    if error is None:
        return Round(None, remedy.after, f"{ADDS_LITTLE}: {nodes}.")
    if any(_is_same_bug(finding, bug, cure.change) for finding in earlier):
        return Round(None, remedy.after, f"The same bug is also at {nodes}.")
    weighing_sessions = whole.comparator.target.sessions - sessions_before

    finding = _make_finding(job, whole, bug, cure, remedy.after, progress)
    sessions = finding.sessions - weighing_sessions
    return Round(
        replace(finding, error=error, change=cure.change, profile=bug.profile, sessions=sessions), remedy.after
    )


def retry_in_new_processes(bug: Bug) -> Bug | None:
    """Return the bug as it fails with a new process for each session, or None if it does not fail so.

    A kernel that reads stale memory finds only zeros in a new process. A second run gives it the first one's leftovers.
    """
    comparator = _with_new_processes(bug.comparator)
    for case in (bug.case, slots.run_twice(bug.case)):
        failure = comparator.trial(case).failure
        if failure and failure.same_as(bug.failure, upstream=True):
            return bug._replace(failing=bug.failing._replace(case=case, failure=failure), comparator=comparator)
    return None


def _with_new_processes(comparator: Comparator) -> Comparator:
    return replace(comparator, target=replace(comparator.target, fresh_process=True))


def _make_finding(
    job: Job, whole: WholeModel, bug: Bug, cure: Remedy, after: WholeModel | None, progress: Progress
) -> Finding:
    """Have the bug's repro made, and return the finding with it, or with the reason why none may be shared."""
    progress.is_bug = True
    make.prepare_interpreters(whole.comparator)
    if job.options.fix:
        job.pool.process(FIXED_ROLE, whole.comparator.target.side)
    setting = cure.change.settings or None
    request = make.ReproRequest(
        bug,
        users_target=bug.comparator.target if whole.comparator.lowered else whole.comparator.target,
        setting=setting,
        cures_model=setting is not None and not whole.change and cure.after is not None and cure.after.is_right,
        right_side=_side_nearer_to_original(whole),
        is_last=not job.options.fix and (after is None or (after.is_settled and not after.change.pinned)),
    )
    try:
        made = make.make_repro(job, whole.user_model, request, progress)
    except Lost:
        raise
    except NotShareable as refusal:
        return conclude.make_finding_without_repro(job, whole, progress, str(refusal), bug.comparator)
    finding = conclude.make_finding(
        conclude.on_repro(made.repro, whole, made.invalid), whole, progress, made.comparator
    )
    return replace(finding, repro=made.repro, files=made.files, receipt=made.receipt, sessions=made.sessions)


def _side_nearer_to_original(whole: WholeModel) -> str:
    """Return the role of the side whose outputs are clearly nearer to the --original's, or "" for neither."""
    if not whole.experiment.has_original or whole.change.pinned or len(whole.trial.outcomes) < 2:
        return ""
    outcomes = whole.trial.outcomes
    errors = {role: whole.experiment.judge(outcome).relative_error or 0 for role, outcome in outcomes.items()}
    nearer, further = sorted(errors, key=errors.__getitem__)
    return nearer if errors[further] > thresholds.CLEARLY_NEARER * errors[nearer] else ""


def _fails_only_under_our_settings(first: WholeModel, bug: Bug, earlier: Sequence[Finding]) -> bool:
    """Return whether the nodes pass without the settings with which we have cured the earlier bugs."""
    cures = sum((finding.change.settings for finding in earlier if finding.bug), Change())
    if not cures:
        return False
    keys = {*cures.removed, *(key for key, _ in cures.added)}
    users_settings = [(key, value) for key, value in first.comparator.target.side.settings() if key in keys]
    users_side = bug.comparator.target.side.without(keys).with_settings(users_settings)
    return bug.comparator.on(users_side).trial(bug.case).passed


def _find_remedy(whole: WholeModel, bug: Bug, progress: Progress) -> Remedy:
    """Return a setting that cures the bug, or else the pinning of its nodes. Neither may stop a model that ran."""
    if progress.stopped or not bug.comparator.target.side.engine.has_sessions:
        return Remedy(Change(), None)
    has_run = whole.trial.actual is not None and not whole.trial.actual.fault

    def stops_running(after: WholeModel | None) -> bool:
        return has_run and after is not None and after.trial.failure is not None and not after.trial.mismatch

    setting = workarounds.find(bug.comparator, bug.case) if len(bug.case.nodes) <= SMALL_NODES else None
    if setting:
        _refuse_cure_by_new_process(bug, setting)
        after = whole.run_with(setting)
        if not stops_running(after):
            return Remedy(setting, after)
    pinning = _pin_all_places(whole, bug)
    after = whole.run_with(pinning) if pinning else None
    return Remedy(pinning, None if stops_running(after) else after)


def _refuse_cure_by_new_process(bug: Bug, setting: Change) -> None:
    """Raise Lost if a variable seems to cure the bug only because setting it takes a new process."""
    sets_variable = any(key.startswith("env.") for key, _ in setting.added)
    if not sets_variable or bug.comparator.target.fresh_process or bug.comparator.repeat > 1:
        return
    if _with_new_processes(bug.comparator).trial(bug.case).passed:
        raise Lost(ONLY_IN_A_USED_PROCESS)


def _prefer_pinning_if_more_is_hidden(whole: WholeModel, bug: Bug, cure: Remedy) -> Remedy:
    """Return the pinning of the bug's nodes in the place of a setting that cures, and so hides, another bug too."""
    if not cure.change.settings or not whole.trial.mismatch:
        return cure
    pinning = _pin_all_places(whole, bug)
    covers_all_suspects = bug.suspected and not any(nodes.isdisjoint(pinning.pinned) for nodes in bug.suspected)
    if not pinning or covers_all_suspects:
        return cure
    pinned = whole.run_with(pinning)
    if pinned is None or not pinned.trial.mismatch or cure.after is None:
        return cure
    setting_cures_more = cure.after.relative_error < pinned.relative_error * thresholds.MOST_LEFT_BY_MAIN_CAUSE
    return Remedy(pinning, pinned) if setting_cures_more else cure


def _pin_all_places(whole: WholeModel, bug: Bug) -> Change:
    """Return the change that pins every place with this bug, since the same bug in another place is no second bug.

    The change is empty under the user's own tolerance, where nearly any node may be off, and without a reference, where
    there are no values to pin a node to.
    """
    if whole.comparator.has_users_tolerance or whole.comparator.reference is None:
        return Change()
    own, *others = locate.find_places(whole.case, bug.case)
    if any(node.attribute != own.get(name, node).attribute for place in others for name, node in place.items()):
        # A place is left alone if it has an attribute with which the bug's own nodes pass.
        sparings = evidence.find_what_spares(bug.comparator, bug.case)
        others = [
            place for place in others if not any(one.is_set_in(node) for one in sparings for node in place.values())
        ]
    holders = locate.holders(whole.case, {node.name for place in (own, *others) for node in place.values()})
    return Change(pinned=tuple(whole.case.nodes[index].name for index in holders))


def _measure_effect(first: WholeModel, whole: WholeModel, bug: Bug, remedy: Remedy) -> float | None:
    """Return the relative error that the bug adds to the user's outputs, or None if it adds too little to count."""
    comparator, after = whole.comparator, remedy.after
    # A crash has no size, and a failure that comes and goes could pass by chance. Neither can be weighed.
    if comparator.has_users_tolerance or comparator.repeat > 1 or not bug.failure.is_mismatch:
        return whole.relative_error
    is_cured = after is not None and _is_clearly_cured(whole, after)
    if after and is_cured:
        is_all_gone = after.relative_error <= whole.relative_error * NEXT_TO_NOTHING
        if is_all_gone or not after.change.pinned:
            return whole.relative_error

    places = locate.find_places(first.case, bug.case)
    names = remedy.change.pinned or {node.name for place in places for node in place.values()}
    weight = weigh(first, locate.holders(first.case, names), bug.comparator)
    if weight is None:
        return whole.relative_error
    if weight.spoils:
        return weight.error
    if after is None:
        return None if whole.trial.passed else whole.relative_error
    if is_cured:
        return whole.relative_error
    # However small the user's error is, this is their bug if it makes most of that error, and curing it shows so.
    makes_most = weight.error >= first.relative_error * (1 - thresholds.MOST_LEFT_BY_MAIN_CAUSE)
    leaves_little = after.relative_error <= whole.relative_error * thresholds.MOST_LEFT_BY_MAIN_CAUSE
    return weight.error if makes_most and leaves_little else None


def _is_clearly_cured(before: WholeModel, after: WholeModel) -> bool:
    """Return whether a remedy has made a failing model pass, and by more than a shuffle of its rounding could."""
    if before.change.pinned or not before.trial.failure or not after.trial.passed:
        return False
    has_fallen = after.relative_error <= before.relative_error * thresholds.MOST_LEFT_BY_A_CURE
    return has_fallen or before.comparator.metric.decides


def _is_same_bug(earlier: Finding, bug: Bug, cure: Change) -> bool:
    """Return whether two bugs have the same operators, words and cure, and what spares one spares the other."""
    other = earlier.bug
    if other is None or earlier.change.settings != cure.settings or _operators(other.case) != _operators(bug.case):
        return False
    if not bug.failure.same_as(other.failure, upstream=True):
        return False
    return evidence.is_spared_alike(evidence.find_what_spares(other.comparator, other.case), bug.comparator, bug.case)


def _operators(case: Case) -> set[str]:
    return {node.op_type for node in graph.all_nodes(case.model)}
