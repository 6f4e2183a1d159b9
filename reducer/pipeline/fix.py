"""Write the user's model with a cure in it, once a new process has run that file on all their samples."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

from ..cure import edits, find
from ..cure.change import Cure
from ..cure.trials import CureTrials
from ..cure.workarounds import Workaround
from ..explain.findings import Findings, Fix, Measured
from ..model import graph
from ..model.case import Case
from ..model.edit import normalize
from ..model.io.load import inline_attributes
from ..oracle.refusals import Triaged, run_as_written
from ..oracle.run import Oracle
from ..oracle.subject import Subject
from ..report import fixed_file
from ..result import Verdict
from ..rounding.judge import RoundingJudge
from ..rounding.number_types import largest_share
from ..runtime import caches
from ..runtime.outcome import Outcome
from ..runtime.sides import Side

NO_CURE = "no setting, and no nodes in float32, on the CPU or in another form, made the model right on the target"
NOT_AS_A_FILE = "a cure worked in our workers, but not as a file in a new process"


def with_fix(
    found: Findings,
    path: Path,
    subject: Subject,
    triaged: Triaged,
    judge: RoundingJudge,
    suspects: Sequence[int],
    should_stop: Callable[[], bool],
) -> Findings:
    """`suspects` are the indices of the nodes to start from."""
    if found.repro and found.repro.reference_is_wrong:
        return _without_fix(found, "the target is the side that is right")
    longest = max(subject.case, triaged.case, key=lambda case: len(case.feeds))
    trials = CureTrials(longest, triaged.trial.expected, judge, should_stop)
    known = _known_change(found, triaged)
    if triaged.trial.passed and triaged.side.build_only:
        return _without_fix(found, "the model already builds")
    if triaged.trial.passed and known is None:
        return _without_fix(found, "the model is already within the bar on the target; --atol and --rtol set your own")
    # Where no setting cures the repro, none can cure the model.
    settings_may_help = found.repro is None or known is not None
    cure = find.find(trials, [trials.case.nodes[index] for index in suspects], known, settings_may_help)
    if cure is None:
        return _without_fix(found, "it was stopped before a cure was found" if should_stop() else NO_CURE)
    fix = _write(cure, trials, subject, triaged, path)
    if fix is None and (surer := trials.surer_than(cure)):
        fix = _write(surer, trials, subject, triaged, path)
    return replace(found, fix=fix) if fix else _without_fix(found, NOT_AS_A_FILE)


def _known_change(found: Findings, triaged: Triaged) -> Workaround | None:
    """What earlier experiments have shown to help."""
    if found.repro:
        return found.repro.explanation.workaround
    if found.conclusion.verdict is Verdict.TF32 and triaged.side.tf32_off:
        return Workaround([triaged.side.tf32_off])
    if found.conclusion.verdict is Verdict.STALE_CACHE and (cache_off := caches.engine_cache_off(triaged.side)):
        return Workaround([cache_off])
    return None


def _without_fix(found: Findings, reason: str) -> Findings:
    return replace(found, notes=[*found.notes, f"No fixed model was written: {reason}."])


def _write(cure: Cure, trials: CureTrials, subject: Subject, triaged: Triaged, path: Path) -> Fix | None:
    original, oracle = subject.original, trials.judge.oracle
    as_written = graph.copy_of(original.as_written)
    inline_attributes(as_written, original.folder)
    normalize.sort_nodes(as_written.graph)
    half_types = trials.half_types if cure.in_float32 else {}
    model, change = cure.applied_to(as_written, original.folder, half_types, subject.names.restore)
    side = change.applied_to(triaged.side)
    case = Case(model, tuple(subject.feeds), original.folder, state=original.state)
    written = _checked(case, side, triaged.side, trials.expected, oracle, subject, path, lambda: bool(trials.steadied))
    if written is None:
        return None
    expanded = [edits.key_of(node) for node in subject.case.nodes if node.op_type in cure.expanded]
    return replace(
        written,
        change=change,
        in_float32=_users_nodes(cure.in_float32, subject),
        on_cpu=_users_nodes(cure.on_cpu, subject),
        expanded=_users_nodes(expanded, subject),
    )


def with_restored(
    case: Case, nodes: Sequence[str], truth: Outcome, oracle: Oracle, subject: Subject, path: Path
) -> Fix | None:
    """`case` has parts of the original model in the place of these `nodes`."""
    side = oracle.target.side
    written = _checked(case, side, side, truth, oracle, subject, path, lambda: False)
    return written and replace(written, restored=nodes)


def _checked(
    fixed: Case,
    side: Side,
    side_before: Side,
    expected: Outcome | None,
    oracle: Oracle,
    subject: Subject,
    path: Path,
    amplifies_rounding: Callable[[], bool],
) -> Fix | None:
    """Write the file, and keep it if it is right. Step functions and random operators may leave a difference."""
    # The first feed comes again at the end, since a session's first run says little about its speed.
    feeds = subject.feeds if fixed.state else [*subject.feeds, subject.feeds[0]]
    fixed = replace(fixed, feeds=tuple(feeds))
    expected = expected and replace(expected, runs=expected.runs[: len(subject.feeds)])
    with fixed_file.drafting(path) as draft:
        fixed_file.write(graph.copy_of(fixed.model), fixed.folder, draft)
        # The user's engine cache would take the fixed model for the old one, whose names it has.
        runner = replace(oracle.target, fresh_process=True).on(caches.for_any_model(side))
        after = runner.run(fixed, oracle.timeout, draft)
        runner.release()
        if side.build_only and oracle.reference and not after.fault:
            after = oracle.reference.run(fixed, oracle.timeout, draft)
            oracle.reference.release()
        trial = oracle.judge(subject.case, expected, after)
        if not trial.passed and not (trial.failure and trial.failure.is_mismatch and amplifies_rounding()):
            return None
        before = run_as_written(oracle.target.on(side_before), subject.original, feeds, oracle.timeout)
        files = fixed_file.publish(draft, path)
    return Fix(files, side.own_settings(), _measured(expected, before), _measured(expected, after), trial.passed)


def _users_nodes(keys: Collection[str], subject: Subject) -> list[str]:
    return [subject.names.restore(node.name) for node in subject.case.nodes if edits.key_of(node) in keys]


def _measured(expected: Outcome | None, actual: Outcome) -> Measured:
    if actual.fault:
        return Measured(None, None)
    return Measured(largest_share(expected.runs, actual.runs) if expected else None, actual.last_run_seconds)
