"""Turn nodes that fail with the user's values into shared files: rewrite, rebuild, explain, verify and audit.

To verify a repro, repro.py and the short script of repro.md run in new processes. The results that are published come
from those processes.
"""

import contextlib
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

from ..cure import workarounds
from ..cure.change import Change
from ..cure.workarounds import Remedies
from ..errors import Lost, OutOfTime, SideCannotStart
from ..explain import evidence
from ..explain.evidence import read_optimized_graph
from ..explain.findings import Behind, Bug, Explanation, Repro
from ..job import Job, Progress
from ..model import save
from ..model.case import Case
from ..model.load import ModelFile
from ..oracle import validity
from ..oracle.comparator import SMALL_NODES, Comparator
from ..oracle.failure import Failure, Status
from ..oracle.prepare import UserModel
from ..oracle.validity import Complaint, Specification
from ..privacy.receipt import Item
from ..report import issue, script
from ..report.snippet import snippets
from ..rounding import number_types
from ..runtime import witness
from ..runtime.providers import WEB_RUNTIME
from ..runtime.runner import Runner
from ..runtime.witness import SnippetEnding, Witness
from ..search.state import FailingCase
from ..standalone.compare import alike, difference
from ..standalone.processes import crash_name
from .auditor import Auditor, prepare_in_background
from .draft import PAGE_ROLE, Draft, draft_repro, script_runners
from .simplify import (
    ignore_rounding,
    ignore_ties,
    make_oracle,
    private_values,
    refuse_real_values,
    require_same_bug,
    require_valid,
    simplify,
)

TWIN_SESSIONS = 20
COSTLY_TWIN_SESSIONS = {"crash": 6, "hang": 2, "check": 6}  # each takes a restart, a timeout, or the user's program
TWIN_SESSIONS_WITH_BUILDS = 4

START_SECONDS = 60
NOT_BY_THE_SCRIPT = (
    "the repro fails in our workers, but not when repro.py runs it in a new process. If the failure comes and goes, "
    "pass --repeat 20; else it depends on what the process did before"
)


class VerifiedRepro(NamedTuple):
    """A VerifiedRepro is a repro that has failed in a new process and passed the audit."""

    repro: Repro
    files: dict[str, bytes]  # by suffix
    receipt: list[Item]
    invalid: Complaint | None  # what ONNX's checker has against the user's model
    comparator: Comparator  # the one on which the repro fails
    sessions: int  # the number of the target's sessions before the explanation


class ReproRequest(NamedTuple):
    """A ReproRequest holds what the diagnosis knows about a bug, as far as its repro needs it."""

    bug: Bug
    users_target: Runner  # the search may have had TF32 off, but the repro is for the user's own side
    setting: Change | None  # a change of settings that cures the failing nodes
    cures_model: bool  # whether that setting alone makes the user's whole model right
    right_side: str  # "reference" or "target" if the user's --original sides with one, else ""
    is_last: bool  # whether no worker is needed afterwards


def make_repro(job: Job, user_model: UserModel, request: ReproRequest, progress: Progress) -> VerifiedRepro:
    """Replace the values of failing nodes, shrink and rebuild them, then explain, verify and audit the result."""
    bug, options = request.bug, job.options
    auditor = Auditor(user_model.file, job.plan.sides, options, job.pool.folder)
    secrets = auditor.secrets(user_model.feeds, private_values(bug.failing.case, bug.comparator.recorder))
    prepare_in_background(secrets)
    rewritten, sessions = _rewrite(job, bug, request.setting, progress)
    refuse_real_values(rewritten, user_model.names, progress.stopped, options.allow_real_values)

    job.control.show("rebuild", rewritten.case.node_count)
    comparator = replace(bug.comparator, target=request.users_target)
    draft = draft_repro(rewritten, comparator, auditor.public_message, options)
    repro = draft.repro
    job.pool.meter.refuse_if_late()
    # The scripts hardly depend on the explanation, so they run meanwhile.
    with verify(draft, comparator) as witness, trying_snippets(repro, comparator) as proven_snippet:
        job.control.show("explain")
        with contextlib.suppress(OutOfTime):
            if not job.control.should_stop():
                explanation = _explain(
                    draft,
                    bug._replace(comparator=comparator),
                    request.setting,
                    Specification(job.pool),
                    request.right_side,
                )
                repro = replace(repro, explanation=replace(explanation, cures_model=request.cures_model))
        if request.is_last:
            job.pool.stop_workers()
        job.control.show("verify")
        invalid = _find_invalidity(repro, user_model.file)
        seen = witness()
        repro = as_witnessed(replace(repro, model_is_invalid=invalid is not None), seen, auditor.public_message)
        repro = replace(repro, snippet=proven_snippet(repro))

    job.control.show("audit")
    loose = {**draft.files, ".md": issue.issue(repro).encode()}
    files = {**loose, ".zip": save.zip_bytes({f"repro{suffix}": content for suffix, content in loose.items()})}
    named = {job.outputs.public(suffix).name: content for suffix, content in files.items()}
    results = [*seen.expected, *seen.actual]
    receipt = auditor.audit(named, draft.rebuilt, repro.case, secrets, results, repro.failure.text)
    return VerifiedRepro(repro, files, receipt, invalid, comparator, sessions)


def _find_invalidity(repro: Repro, file: ModelFile) -> Complaint | None:
    """Return what ONNX's checker has against the user's model, if the failing nodes alone are refused too."""
    opinion = repro.explanation.opinion
    if opinion is None or opinion.agrees_with != "invalid":
        return None
    found = validity.ask_checker(file.as_written)
    return None if found is None or found.is_about_unknown_operator else found


def _rewrite(job: Job, bug: Bug, setting: Change | None, progress: Progress) -> tuple[FailingCase, int]:
    """Replace the bug's values and shrink it. Return the result, and the number of target sessions so far."""
    comparator, start = bug.comparator, bug.failing
    oracle = ignore_rounding(make_oracle(job, comparator), comparator)
    oracle = ignore_ties(oracle, start.case) if start.failure.is_mismatch else oracle
    oracle = require_valid(oracle, start.case, comparator, job.pool)
    failing, sessions = simplify(start, oracle, comparator.recorder, progress), comparator.target.sessions
    if progress.stopped:
        return failing, sessions
    attributes = (
        workarounds.needed_attributes(comparator, start.case, failing.case) if start.failure.is_mismatch else ()
    )
    remedies = Remedies(
        setting, attributes, start.case if start.failure.is_mismatch and comparator.repeat == 1 else None
    )
    if remedies.cure(comparator, failing.case):
        return failing, sessions
    # The search has slipped to another bug, which is rare. Search again, and accept only cases of the same bug.
    failing = simplify(start, require_same_bug(oracle, remedies, comparator), comparator.recorder, progress)
    return failing, comparator.target.sessions


def _explain(
    draft: Draft, bug: Bug, setting: Change | None, specification: Specification, right_side: str
) -> Explanation:
    """Run the experiments that maintainers would ask for, and return their results."""
    repro = draft.repro
    comparator = replace(bug.comparator, tolerance=repro.tolerance)  # "passes" means what it does in repro.py
    side = comparator.target.side
    third = evidence.ask_third_opinion(comparator, repro.case, draft.trial, specification, bug.failing.case)
    if right_side and repro.failure.is_mismatch:
        third = evidence.by_original(right_side, third)
    target_is_right = repro.failure.is_mismatch and third.agrees_with == "target"
    if len(bug.failing.case.nodes) > SMALL_NODES and side.engine.has_sessions:  # too large for an earlier try
        setting = workarounds.find(comparator, repro.case)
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
        optimized=read_optimized_graph(repro.case, comparator.target, comparator.timeout) if is_optimizers_bug else (),
        workaround=setting,
        twins=evidence.find_twins(repro.case, repro.failure, comparator, specification, sessions),
        opinion=third,
        behind=None if target_is_right else _try_provider_behind(repro.case, comparator),
        needs=_find_needed_feeding(repro.case, comparator),
    )


def _find_needed_feeding(case: Case, comparator: Comparator) -> dict[str, bool]:
    """Return, for threads= and io=binding, whether the failure needs that setting."""
    side, sides_without = comparator.target.side, {}
    if side.threads > 1:
        sides_without[f"threads={side.threads}"] = side.without(["threads"])
    if side.feeding.get("io") == "binding":
        sides_without["io=binding"] = side.without(["io", side.facts.graph_switch])
    trials = {setting: comparator.on(without).trial(case) for setting, without in sides_without.items()}
    return {setting: trial.passed for setting, trial in trials.items() if trial.status is not Status.UNKNOWN}


def _try_provider_behind(case: Case, comparator: Comparator) -> Behind | None:
    """Try the case on the provider behind the target, as CUDA is behind TensorRT. Return None if that cannot tell."""
    side = comparator.target.side.behind()
    if side is None:
        return None
    try:
        trial = number_types.for_nodes(comparator.on(side), case).trial(case)
    except SideCannotStart:
        return None
    return None if trial.status is Status.UNKNOWN else Behind(side.facts.label, fails=not trial.passed)


def prepare_interpreters(comparator: Comparator) -> None:
    """Start the interpreters for the scripts, which takes longer than running them will."""
    runners = script_runners(comparator)
    if comparator.target.side.engine is WEB_RUNTIME:
        comparator.target.pool.prepare(witness.interpreter_for(comparator.target))
        if comparator.reference:
            comparator.target.pool.process(PAGE_ROLE, comparator.reference.side)
        return
    for interpreter in (*map(witness.interpreter_for, runners), *map(witness.snippet_interpreter, runners[-1:])):
        comparator.target.pool.prepare(interpreter)


@contextlib.contextmanager
def verify(draft: Draft, comparator: Comparator) -> Iterator[Callable[[], Witness]]:
    """Start repro.py, and yield a function that waits for what it saw and raises Lost if it saw no failure."""
    pool, check = comparator.target.pool, comparator.target.side.check
    path, settings = witness.written(draft.files, pool), script.settings_of(draft.repro)
    if check and draft.repro.failure.kind == "check":
        running = witness.with_command(path, check, pool)
    elif draft.repro.is_in_browser:
        running = witness.in_browser(path, draft.sides["target"], draft.expected)
    else:
        running = witness.on_sides(path, settings, draft.sides, script.judge_of(draft.repro))
    with running as wait:

        def seen() -> Witness:
            found = wait()
            if found is None:
                raise Lost(NOT_BY_THE_SCRIPT)
            return found

        yield seen


def as_witnessed(repro: Repro, seen: Witness, clean: Callable[[str, Case], str]) -> Repro:
    """Return the repro with what repro.py saw: the failing output of each side, or the error."""
    failure, outputs = repro.failure, repro.case.outputs
    if seen.error:
        failure = replace(failure, text=clean(seen.error, repro.case))
    if not seen.expected:
        return replace(repro, failure=failure)
    position = failure.run * len(outputs) + (outputs.index(failure.output) if failure.output else 0)
    expected = seen.expected[position]
    in_each_session = seen.actual[position :: len(outputs) * len(repro.case.feeds)]
    worst = max(in_each_session, key=lambda array: difference(expected, array, repro.tolerance).share, default=None)
    return replace(repro, failure=failure, expected=expected, actual=worst)


@contextlib.contextmanager
def trying_snippets(draft: Repro, comparator: Comparator) -> Iterator[Callable[[Repro], str]]:
    """Yield a function that gives the finished repro's short script, or "" if none shows the failure.

    The draft's first script is nearly always the right one, so it is started at once.
    """
    runners = {runner.role: runner for runner in script_runners(comparator)}
    with contextlib.ExitStack() as processes:
        endings: dict[str, Callable[[], SnippetEnding | None]] = {}

        def start(text: str, repro: Repro) -> Callable[[], SnippetEnding | None]:
            if text not in endings:
                runner = runners["reference" if repro.reference_is_wrong else "target"]
                timeout = START_SECONDS + (1 + repro.sessions) * repro.timeout
                endings[text] = processes.enter_context(witness.run_snippet(text, runner, timeout))
            return endings[text]

        def proven(repro: Repro) -> str:
            for text in snippets(repro):
                ending = start(text, repro)()
                if ending and _shows(repro.failure, ending):
                    return text
            return ""

        for text in snippets(draft)[:1]:
            start(text, draft)
        yield proven


def _shows(failure: Failure, ending: SnippetEnding) -> bool:
    """Return whether the short script ended in the way that this failure should make it end."""
    if failure.kind == "crash":
        return crash_name(ending.status) == failure.text
    if failure.kind == "hang":
        return ending.status == 1 and re.search(r"^Timeout \(", ending.printed, re.MULTILINE) is not None
    is_asserted = ending.status == 1 and re.search(r"^AssertionError", ending.printed, re.MULTILINE) is not None
    return is_asserted and (failure.is_mismatch or alike(failure.text, ending.printed))
