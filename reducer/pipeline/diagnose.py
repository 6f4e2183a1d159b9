"""The loop: find a cause of the model's failure, take it away, and run the whole model again."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from ..cure import workarounds
from ..cure.change import Change
from ..errors import Lost, NotShareable, OutOfTime
from ..explain import locate, verdict
from ..explain.findings import Finding
from ..model import graph
from ..oracle.run import SMALL_NODES
from ..report import wording
from . import conclude, repro, verify
from .investigate import Culprit, investigate
from .job import FIXED_ROLE, Job
from .progress import Progress
from .whole import Whole, refuse_if_file_is_at_fault

MOST_ROUNDS = 8
STOPPED_EARLY = "it was stopped before a repro could be verified"


class Round(NamedTuple):
    finding: Finding | None  # None for nodes that are wrong, but add nothing new to the user's error
    change: Change
    after: Whole | None  # the model with that change; None where it cannot be run
    note: str = ""


def diagnose(job: Job, whole: Whole) -> Iterator[Round]:
    """Until the model is right, or nothing takes away what is left."""
    found: list[Finding] = []
    for _ in range(MOST_ROUNDS):
        latest = _round(job, whole, found)
        yield latest
        found += [latest.finding] if latest.finding else []
        if latest.after is None or job.control.should_stop():
            return
        if latest.after.trial.passed and any(finding.bug for finding in found):
            return
        whole = latest.after


def _round(job: Job, whole: Whole, earlier: Sequence[Finding]) -> Round:
    """A failure that is lost may depend on what its process did before, so it gets a second try in new ones."""
    if whole.run.metric.is_users and whole.trial.passed and whole.side.gives_outputs:
        return Round(Finding(verdict.meets_metric(whole.share), error=whole.share), Change(), None)
    progress = Progress(job, whole)
    job.pool.meter.enforce(job.control.seconds_late)
    try:
        found = investigate(job, whole.by_arithmetic(), progress)
        if isinstance(found, Culprit):
            return _with_bug(job, whole, found, earlier, progress)
        finding, after = found
        if whole.run.metric.is_users and whole.trial.mismatch and not finding.change.pinned:
            finding = replace(finding, conclusion=verdict.missing_metric(finding.conclusion, whole.share))
        return Round(finding, finding.change, after)
    except Lost as lost:
        refuse_if_file_is_at_fault(whole)
        if not job.control.should_stop() and not whole.run.target.fresh_process:
            return _round(job, whole.in_fresh_processes(), earlier)
        reason = STOPPED_EARLY if job.control.should_stop() else str(lost)
    except OutOfTime:
        reason = STOPPED_EARLY
    finally:
        job.pool.meter.relax()
    return Round(conclude.without_repro(job, whole, progress, reason), Change(), None)


def _with_bug(job: Job, whole: Whole, culprit: Culprit, earlier: Sequence[Finding], progress: Progress) -> Round:
    """It is the user's bug only if their outputs change once it is cured."""
    before = whole.run.target.sessions
    setting = _setting_that_cures(culprit) if not progress.stopped else None
    change = setting or _pinning(whole, culprit)
    after = _after(whole, change) if change and not progress.stopped else None
    trying_sessions, error = whole.run.target.sessions - before, whole.error_gone(after)
    nodes = wording.some([node.name for node in conclude.users_nodes(culprit.found.case, whole)], 4)
    if not _matters(error, whole):
        return Round(
            None, change, after, f"These nodes are wrong on their own, but your outputs do not show it: {nodes}."
        )
    if any(_is_same_bug(finding, culprit) for finding in earlier):
        return Round(None, change, after, f"The same operators are also wrong at {nodes}.")

    progress.is_bug = True
    verify.prepare(whole.run)
    if job.options.fix:
        job.pool.process(FIXED_ROLE, whole.run.target.side)
    cures_model = setting is not None and not earlier and after is not None and after.trial.passed
    is_last = not job.options.fix and (after is None or after.trial.passed)
    try:
        finding = repro.reduced(job, whole, culprit, setting, progress, cures_model, is_last)
    except Lost:
        raise
    except NotShareable as refusal:
        finding = conclude.without_repro(job, whole, progress, str(refusal), culprit.run)
    sessions = finding.sessions - trying_sessions
    return Round(
        replace(finding, error=error, change=change, profile=culprit.profile, sessions=sessions), change, after
    )


def _setting_that_cures(culprit: Culprit) -> Change | None:
    run, case = culprit.run, culprit.found.case
    return (
        workarounds.find(run, case) if run.target.side.engine.has_sessions and len(case.nodes) <= SMALL_NODES else None
    )


def _pinning(whole: Whole, culprit: Culprit) -> Change:
    """Of all places with the same operators, since the same bug in another place is no second bug.

    Under the user's own limit nearly any node may be off, and without a reference there is nothing to pin one to.
    """
    if whole.run.user_set_limit or whole.run.reference is None or not whole.side.engine.has_sessions:
        return Change()
    places = locate.places(whole.case, culprit.found.case)
    holders = locate.holders(whole.case, {node.name for place in places for node in place.values()})
    return Change(pinned=tuple(whole.case.nodes[index].name for index in holders))


def _after(whole: Whole, change: Change) -> Whole | None:
    """Where a model that ran no longer does once it is cut, that failure is of our own making."""
    after = whole.after(change)
    ran = whole.trial.actual is not None and not whole.trial.actual.fault
    breaks = after is not None and after.trial.failure is not None and not after.trial.mismatch
    return None if change.pinned and ran and breaks else after


def _matters(error: float, whole: Whole) -> bool:
    """However small the user's error is, if it is most of that. A failure that comes and goes could pass by chance."""
    if whole.run.user_set_limit or whole.run.repeat > 1 or math.isinf(error):
        return True
    return error > whole.run.tolerance.share or error >= whole.share / 2


def _is_same_bug(finding: Finding, culprit: Culprit) -> bool:
    if finding.bug is None or finding.failure is None or finding.failure.category != culprit.found.failure.category:
        return False
    cases = (finding.bug.case, culprit.found.case)
    first, second = ({node.op_type for node in graph.all_nodes(case.model)} for case in cases)
    return first == second
