"""From nodes that fail with the user's values to shared files: rewrite, rebuild, explain, verify and audit."""

import contextlib
from dataclasses import replace

from ..cure import workarounds
from ..cure.change import Change
from ..cure.workarounds import Remedies
from ..errors import OutOfTime, SideCannotStart
from ..explain import opinion, twins
from ..explain.findings import Behind, Explanation, Finding
from ..explain.optimized import optimized_graph
from ..model.case import Case
from ..model.io import save
from ..oracle.failure import Status
from ..oracle.run import SMALL_NODES, Run
from ..oracle.specification import Specification
from ..report import issue
from ..rounding import number_types
from ..search.state import Found
from . import conclude
from .audit import Auditor, prepare_in_background
from .draft import Draft, drafted
from .investigate import Culprit
from .job import Job
from .progress import Progress
from .rewrite import but_for_rounding, kept_to_one_bug, kept_valid, lab_for, private_values, refuse_real_values, rewrite
from .verify import as_witnessed, trying_snippets, verify
from .whole import Whole

CLEARLY_NEARER = 4  # times
TWIN_SESSIONS = 20
COSTLY_TWIN_SESSIONS = {"crash": 6, "hang": 2, "check": 6}  # each takes a restart, a timeout, or the user's program
TWIN_SESSIONS_WITH_BUILDS = 4


def reduced(
    job: Job,
    whole: Whole,
    culprit: Culprit,
    setting: Change | None,
    progress: Progress,
    cures_model: bool,
    is_last: bool,
) -> Finding:
    """`setting` cures the culprit. `is_last` says that no worker is needed after this."""
    run, subject, options = culprit.run, whole.subject, job.options
    auditor = Auditor(subject.original, job.plan.sides, options, job.pool.folder)
    secrets = auditor.secrets(subject.feeds, private_values(culprit.found.case, run.recorder))
    prepare_in_background(secrets)
    rewritten, sessions = _rewritten(job, culprit, setting, progress)
    refuse_real_values(rewritten, subject.names, progress.stopped, options.allow_real_values)

    job.control.show("rebuild", rewritten.case.node_count)
    if not whole.run.lowered:  # the search may have had TF32 off, but the repro is for the user's own side
        run = replace(run, target=whole.run.target)
    draft = drafted(rewritten, run, auditor.public_message, options)
    repro = draft.repro
    job.pool.meter.refuse_if_late()
    # The scripts hardly depend on the explanation, so they run meanwhile.
    with verify(draft, run) as witness, trying_snippets(repro, run) as proven_snippet:
        job.control.show("explain")
        with contextlib.suppress(OutOfTime):
            if not job.control.should_stop():
                explanation = _explanation(
                    draft, culprit._replace(run=run), setting, Specification(job.pool), _side_nearer_to_original(whole)
                )
                repro = replace(repro, explanation=replace(explanation, cures_model=cures_model))
        if is_last:
            job.pool.stop_workers()
        job.control.show("verify")
        invalid = conclude.invalidity(repro, subject.original)
        seen = witness()
        repro = as_witnessed(replace(repro, model_is_invalid=invalid is not None), seen, auditor.public_message)
        repro = replace(repro, snippet=proven_snippet(repro))

    job.control.show("audit")
    loose = {**draft.files, ".md": issue.issue(repro).encode()}
    files = {**loose, ".zip": save.zip_bytes({f"repro{suffix}": content for suffix, content in loose.items()})}
    named = {job.outputs.public(suffix).name: content for suffix, content in files.items()}
    results = [*seen.expected, *seen.actual]
    receipt = auditor.audit(named, draft.rebuilt, repro.case, secrets, results, repro.failure.text)
    finding = conclude.on_nodes(conclude.on_repro(repro, whole, invalid), whole, progress, run)
    return replace(finding, repro=repro, files=files, receipt=receipt, sessions=sessions)


def _rewritten(job: Job, culprit: Culprit, setting: Change | None, progress: Progress) -> tuple[Found, int]:
    """With the number of the target's sessions so far."""
    run, start = culprit.run, culprit.found
    lab = kept_valid(but_for_rounding(lab_for(job, run), run), start.case, run, job.pool)
    found, sessions = rewrite(start, lab, run.recorder, progress), run.target.sessions
    if progress.stopped:
        return found, sessions
    attributes = workarounds.needed_attributes(run, start.case, found.case) if start.failure.is_mismatch else ()
    remedies = Remedies(setting, attributes, start.case if start.failure.is_mismatch and run.repeat == 1 else None)
    if remedies.cure(run, found.case):
        return found, sessions
    # It has slipped to another bug, which is rare.
    return rewrite(start, kept_to_one_bug(lab, remedies, run), run.recorder, progress), run.target.sessions


def _explanation(
    draft: Draft, culprit: Culprit, setting: Change | None, specification: Specification, right_side: str
) -> Explanation:
    """The experiments that maintainers would ask for."""
    repro = draft.repro
    run = replace(culprit.run, tolerance=repro.tolerance)  # "passes" means what it does in repro.py
    side = run.target.side
    third = opinion.third_opinion(run, repro.case, draft.trial, specification, culprit.found.case)
    if right_side and repro.failure.is_mismatch:
        third = opinion.by_original(right_side, third)
    target_is_right = repro.failure.is_mismatch and third.agrees_with == "target"
    if len(culprit.found.case.nodes) > SMALL_NODES and side.engine.has_sessions:  # too many to have tried with them
        setting = workarounds.find(run, repro.case)
    sessions = COSTLY_TWIN_SESSIONS.get(repro.failure.kind, TWIN_SESSIONS)
    if side.facts.builds:
        sessions = min(sessions, TWIN_SESSIONS_WITH_BUILDS)
    if target_is_right:
        setting = None  # it would only make the target as wrong as the reference
    is_optimizers_bug = (
        setting is not None and setting.spares_optimizers and side.engine.records and not side.facts.builds
    )
    return replace(
        repro.explanation,
        optimized=optimized_graph(repro.case, run.target, run.timeout) if is_optimizers_bug else (),
        workaround=setting,
        twins=twins.twins(repro.case, repro.failure, run, specification, sessions),
        opinion=third,
        behind=None if target_is_right else _on_provider_behind(repro.case, run),
        needs=_feeding_needed(repro.case, run),
    )


def _side_nearer_to_original(whole: Whole) -> str:
    """Return the role of the side whose outputs are clearly nearer to the --original's, or "" for neither."""
    if not whole.experiment.has_original or whole.change.pinned or len(whole.trial.outcomes) < 2:
        return ""
    errors = {role: whole.experiment.judge(outcome).share for role, outcome in whole.trial.outcomes.items()}
    (nearer, least), (_, most) = sorted(((role, error or 0) for role, error in errors.items()), key=lambda one: one[1])
    return nearer if most > CLEARLY_NEARER * least else ""


def _feeding_needed(case: Case, run: Run) -> dict[str, bool]:
    side, sides_without = run.target.side, {}
    if side.threads > 1:
        sides_without[f"threads={side.threads}"] = side.without(["threads"])
    if side.feeding.get("io") == "binding":
        sides_without["io=binding"] = side.without(["io", side.facts.graph_switch])
    trials = {setting: run.on(without).trial(case) for setting, without in sides_without.items()}
    return {setting: trial.passed for setting, trial in trials.items() if trial.status is not Status.UNKNOWN}


def _on_provider_behind(case: Case, run: Run) -> Behind | None:
    side = run.target.side.behind()
    if side is None:
        return None
    try:
        trial = number_types.for_nodes(run.on(side), case).trial(case)
    except SideCannotStart:
        return None
    return None if trial.status is Status.UNKNOWN else Behind(side.facts.label, fails=not trial.passed)
