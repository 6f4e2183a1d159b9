"""Make a finding of what a search has found, with the user's names."""

from collections.abc import Sequence
from dataclasses import replace

from ..explain import diagram, locate
from ..explain.conclusions import Agreement, Conclusion, NodesFail, Stopped, Unshared, UsersNode
from ..explain.findings import Bug, Finding, Repro
from ..model import graph
from ..model.case import Case
from ..model.io.load import Original
from ..oracle import checker
from ..oracle.checker import Complaint
from ..oracle.failure import Failure
from ..oracle.run import Run
from ..result import Verdict
from ..rounding.step_functions import is_random
from ..standalone.shell import command_line
from .job import Job
from .progress import Progress
from .whole import Whole


def users_nodes(case: Case, whole: Whole) -> list[UsersNode]:
    names = whole.subject.names
    nodes = (node for node in graph.all_nodes(case.model) if node.op_type != "Constant")
    return [UsersNode(names.restore(node.name), names.kind_of(node)) for node in nodes]


def on_nodes(conclusion: Conclusion, whole: Whole, progress: Progress, run: Run) -> Finding:
    """With the failure, and where it lies in the user's model."""
    model, names, small, notes = whole.subject.case, whole.subject.names, progress.with_own_values, []
    if progress.stopped:
        notes.append("The search was stopped early, so the repro may not be minimal.")
    if run.shortages:
        notes.append(f"{len(run.shortages)} candidates ran out of memory or disk, which was not taken for the failure.")
    blamed = locate.holders(model, {node.name for node in graph.all_nodes(small.model)})
    _, *others = locate.places(model, small, progress.best)
    failure = whole.trial.failure or Failure("values", stage="run", share=whole.share)
    return Finding(
        conclusion,
        failure,
        error=whole.share,
        nodes=users_nodes(progress.best, whole),
        same_pattern=[names.restore(place[small.nodes[-1].name].name) for place in others],
        fault_ways=[locate.way(model, index) for index in blamed],
        neighbourhood=diagram.among_neighbours(model, blamed, names.restore),
        notes=notes,
        bug=Bug(small, progress.failure or failure, run, progress.best),
        sessions=run.target.sessions,
    )


def without_repro(job: Job, whole: Whole, progress: Progress, reason: str, run: Run | None = None) -> Finding:
    """`run` is the one on which the nodes have failed alone, if they have."""
    failure = whole.trial.failure
    was_stopped = job.control.should_stop()
    if not progress.has_begun or (failure is None and not progress.is_bug):
        if was_stopped:
            return Finding(stopped(whole), error=whole.share)
        passes = Agreement(whole.share, whole.run.tolerance, in_doubt=True)
        return Finding(Unshared(reason) if failure else passes, failure, whole.share)
    resume, best = _how_to_resume(job, whole, progress.best), progress.best_with_edges()
    if not progress.is_bug and whole.trial.mismatch and was_stopped:
        return Finding(stopped(whole, resume), failure, whole.share, unshared=best)
    return replace(on_nodes(Unshared(reason, resume), whole, progress, run or whole.run), unshared=best)


def invalidity(repro: Repro, original: Original) -> Complaint | None:
    """What ONNX's checker has against the user's model, if the failing nodes alone are refused too."""
    opinion = repro.explanation.opinion
    if opinion is None or opinion.agrees_with != "invalid":
        return None
    found = checker.complaint(original.as_written)
    return None if found is None or found.is_about_unknown_operator else found


def on_repro(repro: Repro, whole: Whole, invalid: Complaint | None) -> NodesFail:
    if whole.run.user_set_limit and repro.failure.is_mismatch:
        return NodesFail(Verdict.BEYOND_TOLERANCE, invalid)
    if whole.reference_fault:
        return NodesFail(Verdict.FAILS_ON_BOTH, invalid)
    return NodesFail(Verdict.COMMAND_FAILS if repro.failure.kind == "check" else Verdict.BUG, invalid)


def stopped(whole: Whole, resume: str = "") -> Stopped:
    return Stopped(whole.trial.passed, any(map(is_random, whole.subject.case.nodes)), resume)


def named_nodes(names: Sequence[str], whole: Whole) -> list[UsersNode]:
    """Return the user's nodes for these neutral names."""
    known, by_name = whole.subject.names, {node.name: node for node in whole.subject.case.nodes}
    return [UsersNode(known.restore(name), known.kind_of(by_name[name]) if name in by_name else "") for name in names]


def _how_to_resume(job: Job, whole: Whole, best: Case) -> str:
    """From the private files, with all of the user's options that still apply."""
    restore = whole.subject.names.restore
    again = replace(
        job.options,
        model=job.outputs.private(".onnx"),
        inputs=[job.outputs.private(".npz")],
        shapes=(),
        original=None,
        metric=(),
        outputs=(),
        mask=(),
        state=[f"{restore(output)}={restore(name)}" for name, output in best.state.items()],
    )
    words = [*again.words_to_reduce(str(whole.side.own_settings())), "--out", str(job.options.out_to_resume)]
    return command_line(words)
