"""Make a finding of what a search has found, with the user's names."""

from collections.abc import Sequence
from dataclasses import replace

from ..explain import locate
from ..explain.conclusions import Agreement, Conclusion, NodesFail, Stopped, Unshared, UsersNode
from ..explain.findings import Bug, Finding, Repro
from ..job import Job, Progress
from ..model import graph
from ..model.case import Case
from ..oracle.comparator import Comparator
from ..oracle.failure import Failure
from ..oracle.validity import Complaint
from ..result import Verdict
from ..rounding.step_functions import is_random
from ..search.state import FailingCase
from ..standalone.processes import command_line
from .whole_model import WholeModel


def users_nodes(case: Case, whole: WholeModel) -> list[UsersNode]:
    """Return the nodes of a case under the user's names, except for Constants."""
    names = whole.user_model.names
    nodes = (node for node in graph.all_nodes(case.model) if node.op_type != "Constant")
    return [UsersNode(names.restore(node.name), names.kind_of(node)) for node in nodes]


def make_finding(conclusion: Conclusion, whole: WholeModel, progress: Progress, comparator: Comparator) -> Finding:
    """Make a finding about the nodes that a search has reached, with the failure and their place in the model."""
    model, names = whole.user_model.case, whole.user_model.names
    small = progress.with_own_values
    notes = []
    if progress.stopped:
        notes.append("The search was stopped early, so the repro may not be minimal.")
    if comparator.shortages:
        notes.append(
            f"{len(comparator.shortages)} candidates ran out of memory or disk, which was not taken for the failure."
        )
    blamed = locate.holders(model, {node.name for node in graph.all_nodes(small.model)})
    _, *others = locate.find_places(model, small, progress.best)
    failure = whole.trial.failure or Failure("values", stage="run", relative_error=whole.relative_error)
    return Finding(
        conclusion,
        failure,
        error=whole.relative_error,
        nodes=users_nodes(progress.best, whole),
        same_pattern=[names.restore(place[small.nodes[-1].name].name) for place in others],
        fault_ways=[locate.way(model, index) for index in blamed],
        neighbourhood=locate.diagram_among_neighbours(model, blamed, names.restore),
        notes=notes,
        bug=Bug(FailingCase(small, progress.failure or failure), comparator, simplest=progress.best),
        sessions=comparator.target.sessions,
    )


def make_finding_without_repro(
    job: Job, whole: WholeModel, progress: Progress, reason: str, comparator: Comparator | None = None
) -> Finding:
    """Make the finding for a round that has reached no repro, for this `reason`.

    `comparator` is the one on which the nodes have failed alone, if they have.
    """
    failure = whole.trial.failure
    was_stopped = job.control.should_stop()
    if not progress.has_begun or (failure is None and not progress.is_bug):
        if was_stopped:
            return Finding(stopped(whole), error=whole.relative_error)
        passes = Agreement(whole.relative_error, whole.comparator.tolerance, in_doubt=True)
        return Finding(Unshared(reason) if failure else passes, failure, whole.relative_error)
    resume, best = _how_to_resume(job, whole, progress.best), progress.best_with_edges()
    if not progress.is_bug and whole.trial.mismatch and was_stopped:
        return Finding(stopped(whole, resume), failure, whole.relative_error, unshared=best)
    return replace(
        make_finding(Unshared(reason, resume), whole, progress, comparator or whole.comparator), unshared=best
    )


def on_repro(repro: Repro, whole: WholeModel, invalid: Complaint | None) -> NodesFail:
    """Return the conclusion for nodes that have a repro."""
    if whole.comparator.has_users_tolerance and repro.failure.is_mismatch:
        return NodesFail(Verdict.BEYOND_TOLERANCE, invalid)
    if whole.reference_fault:
        return NodesFail(Verdict.FAILS_ON_BOTH, invalid)
    return NodesFail(Verdict.COMMAND_FAILS if repro.failure.kind == "check" else Verdict.BUG, invalid)


def stopped(whole: WholeModel, resume: str = "") -> Stopped:
    """Return the conclusion for a command that was stopped early."""
    return Stopped(whole.trial.passed, any(map(is_random, whole.user_model.case.nodes)), resume)


def named_nodes(names: Sequence[str], whole: WholeModel) -> list[UsersNode]:
    """Return the user's nodes for these neutral names."""
    known, by_name = whole.user_model.names, {node.name: node for node in whole.user_model.case.nodes}
    return [UsersNode(known.restore(name), known.kind_of(by_name[name]) if name in by_name else "") for name in names]


def _how_to_resume(job: Job, whole: WholeModel, best: Case) -> str:
    """Return the command that goes on from the private files, with all of the user's options that still apply."""
    restore = whole.user_model.names.restore
    again = replace(
        job.options,
        model=job.outputs.private(".onnx"),
        inputs=[job.outputs.private(".npz")],
        shapes=(),
        original=None,
        metric=(),
        outputs=(),
        mask=(),
        padding=(),
        class_axis=(),
        threshold=(),
        generate=None,
        prompt=(),
        state=[f"{restore(output)}={restore(name)}" for name, output in best.state.items()],
    )
    words = [*again.words_to_reduce(str(whole.side.own_settings())), "--out", str(job.options.out_to_resume)]
    return command_line(words)
