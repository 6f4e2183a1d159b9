"""Put what a search has found into words, with the user's names."""

from dataclasses import replace

from ..explain import diagram, locate
from ..explain.findings import Bug, Conclusion, Finding, Repro, UsersNode
from ..model import graph
from ..model.case import Case
from ..model.io.load import Original
from ..oracle import checker
from ..oracle.checker import Complaint
from ..oracle.failure import LARGE_SHARES, Failure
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
    return Finding(
        conclusion,
        whole.trial.failure or Failure("values", stage="run", share=whole.share),
        error=whole.share,
        nodes=users_nodes(progress.best, whole),
        same_pattern=[names.restore(place[small.nodes[-1].name].name) for place in others],
        fault_ways=[locate.way(model, index) for index in blamed],
        neighbourhood=diagram.among_neighbours(model, blamed, names.restore),
        notes=notes,
        bug=Bug(small, run, progress.best),
        sessions=run.target.sessions,
    )


def without_repro(job: Job, whole: Whole, progress: Progress, reason: str, run: Run | None = None) -> Finding:
    """`run` is the one on which the nodes have failed alone, if they have."""
    failure = whole.trial.failure
    if not progress.has_begun or (failure is None and not progress.is_bug):
        return Finding(out_of_time(whole), error=whole.share)
    resume, best = _how_to_resume(job, whole, progress.best), progress.best_with_edges()
    if not progress.is_bug and whole.trial.mismatch and job.control.should_stop():
        return Finding(out_of_time(whole, resume), failure, whole.share, unshared=best)
    conclusion = Conclusion(Verdict.NOT_SHAREABLE, f"No shareable repro was written: {reason}.", resume)
    return replace(on_nodes(conclusion, whole, progress, run or whole.run), unshared=best)


def invalidity(repro: Repro, original: Original) -> Complaint | None:
    """What ONNX's checker has against the user's model, if the failing nodes alone are refused too."""
    opinion = repro.explanation.opinion
    if opinion is None or opinion.agrees_with != "invalid":
        return None
    found = checker.complaint(original.as_written)
    return None if found is None or found.is_about_unknown_operator else found


def on_repro(repro: Repro, whole: Whole, invalid: Complaint | None) -> Conclusion:
    found = _on_failure(repro, whole)
    if invalid is None:
        return found
    text = "Your model is invalid, which is the fault of the tool that wrote it, not of the runtime."
    return replace(found, text=f"{text} ONNX's checker says: {invalid.reason[:400]}")


def _on_failure(repro: Repro, whole: Whole) -> Conclusion:
    failure = repro.failure
    if repro.reference_is_wrong:
        text = "It is the reference that is wrong: on these nodes, onnx.reference gives the target's results."
        if repro.fixed_in:
            text += f" So release {repro.fixed_in} has fixed a bug, and your outputs have changed for the better."
        return Conclusion(Verdict.BEYOND_TOLERANCE if whole.run.user_set_limit else Verdict.BUG, text)
    if whole.run.user_set_limit and failure.is_mismatch:
        text = "The difference is beyond your --atol and --rtol"
        if failure.share < min(LARGE_SHARES):
            text += "; at this size it may well be rounding"
        return Conclusion(Verdict.BEYOND_TOLERANCE, f"{text}.")
    if whole.reference_fault:
        return Conclusion(Verdict.FAILS_ON_BOTH, "The reference fails too, so first check the model and its inputs.")
    if failure.kind == "check":
        return Conclusion(Verdict.COMMAND_FAILS, "Your command fails in the same way on these nodes alone.")
    text = "A bug: these nodes fail on their own"
    if not repro.disclosure.real_values:
        text += ", on synthetic values"
    if failure.is_mismatch:
        text += ", and rounding does not explain it"
    return Conclusion(Verdict.BUG, f"{text}.")


def out_of_time(whole: Whole, resume: str = "Run it again with a larger --time-limit.") -> Conclusion:
    if whole.trial.passed:
        return Conclusion(
            Verdict.AGREE, "The difference is within the limit. The time was up before its cause was found.", resume
        )
    text = "The outputs differ. It was stopped before it could tell rounding from a bug, so no node is blamed."
    if any(map(is_random, whole.subject.case.nodes)):
        text += " The model draws random numbers, which alone can make two runs differ."
    return Conclusion(Verdict.UNEXPLAINED, text, resume)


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
    return f"To go on from the smallest failing model so far, run: {command_line(words)}"
