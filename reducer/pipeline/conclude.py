"""Put what was found into words, with the user's names."""

from collections.abc import Sequence
from dataclasses import replace

from ..explain import diagram, locate
from ..explain.findings import Conclusion, Findings, Repro, UsersNode
from ..model import graph
from ..model.case import Case
from ..model.io.load import Original
from ..model.names import Names
from ..options import Options
from ..oracle import checker
from ..oracle.checker import Complaint
from ..oracle.failure import LARGE_SHARES
from ..oracle.refusals import Triaged
from ..report.files import OutputSet
from ..result import Verdict
from ..rounding.step_functions import is_random
from ..runtime.sides import Side
from ..standalone.shell import command_line
from .progress import Progress


def findings(conclusion: Conclusion, triaged: Triaged, notes: Sequence[str]) -> Findings:
    oracle, side = triaged.oracle, triaged.side
    reference = str(oracle.reference.side.own_settings()) if oracle.reference and side.engine.has_sessions else None
    return Findings(
        conclusion,
        reference,
        str(side.own_settings()),
        triaged.case.node_count,
        notes=notes,
        target_sessions=oracle.target.sessions,
    )


def with_nodes(found: Findings, triaged: Triaged, progress: Progress, names: Names) -> Findings:
    """Add the failure, and where it lies in the user's model."""
    whole, small, notes = triaged.case, progress.with_own_values, list(found.notes)
    if progress.stopped:
        notes.append("The search was stopped early, so the repro may not be minimal.")
    if shortages := triaged.oracle.shortages:
        notes.append(f"{len(shortages)} candidates ran out of memory or disk, which was not taken for the failure.")
    nodes = [node for node in graph.all_nodes(progress.best.model) if node.op_type != "Constant"]
    blamed = locate.fault_indices(whole, small)
    return replace(
        found,
        failure=triaged.trial.failure,
        nodes=[UsersNode(names.restore(node.name), names.restore(node.op_type)) for node in nodes],
        same_pattern=[names.restore(name) for name in locate.same_pattern(whole, small)],
        fault_ways=[locate.way(whole, index) for index in blamed],
        neighbourhood=diagram.among_neighbours(whole, blamed, names.restore),
        notes=notes,
    )


def invalidity(repro: Repro, original: Original) -> Complaint | None:
    """What ONNX's checker has against the user's model, if the failing nodes alone are refused too."""
    opinion = repro.explanation.opinion
    if opinion is None or opinion.agrees_with != "invalid":
        return None
    found = checker.complaint(original.as_written)
    return None if found is None or found.is_about_unknown_operator else found


def on_repro(repro: Repro, triaged: Triaged, invalid: Complaint | None = None) -> Conclusion:
    found = _on_failure(repro, triaged)
    if invalid is None:
        return found
    text = "Your model is invalid, which is the fault of the tool that wrote it, not of the runtime."
    return replace(found, text=f"{text} ONNX's checker says: {invalid.reason[:400]}")


def _on_failure(repro: Repro, triaged: Triaged) -> Conclusion:
    failure = repro.failure
    if repro.reference_is_wrong:
        text = "It is the reference that is wrong: on these nodes, onnx.reference gives the target's results."
        if repro.fixed_in:
            text += f" So release {repro.fixed_in} has fixed a bug, and your outputs have changed for the better."
        return Conclusion(Verdict.BEYOND_TOLERANCE if triaged.oracle.user_set_bar else Verdict.BUG, text)
    if triaged.oracle.user_set_bar and failure.is_mismatch:
        text = "The difference is beyond your --atol and --rtol"
        if failure.share < min(LARGE_SHARES):
            text += "; at this size it may well be rounding"
        return Conclusion(Verdict.BEYOND_TOLERANCE, f"{text}.")
    if triaged.reference_fault:
        return Conclusion(Verdict.FAILS_ON_BOTH, "The reference fails too, so first check the model and its inputs.")
    if not triaged.side.engine.has_sessions:
        return Conclusion(Verdict.COMMAND_FAILS, "Your command fails in the same way on these nodes alone.")
    text = "A bug: these nodes fail on their own"
    if not repro.disclosure.real_values:
        text += ", on synthetic values"
    if failure.is_mismatch:
        text += ", and rounding does not explain it"
    return Conclusion(Verdict.BUG, f"{text}.")


def not_shareable(reason: str, resume: str) -> Conclusion:
    return Conclusion(Verdict.NOT_SHAREABLE, f"No shareable repro was written: {reason}.", resume)


def out_of_time(triaged: Triaged, resume: str = "Run it again with a larger --time-limit.") -> Conclusion:
    if triaged.trial.passed:
        return Conclusion(
            Verdict.AGREE, "The difference is within the limit. The time was up before its cause was found.", resume
        )
    text = "The outputs differ. It was stopped before it could tell rounding from a bug, so no node is blamed."
    if any(map(is_random, triaged.case.nodes)):
        text += " The model draws random numbers, which alone can make two runs differ."
    return Conclusion(Verdict.UNEXPLAINED, text, resume)


def how_to_resume(best: Case, names: Names, side: Side, options: Options) -> str:
    """From the private files, with all of the user's options that still apply."""
    outputs = OutputSet(options.out)
    again = replace(
        options,
        model=outputs.private(".onnx"),
        inputs=[outputs.private(".npz")],
        shapes=(),
        original=None,
        state=[f"{names.restore(output)}={names.restore(name)}" for name, output in best.state.items()],
    )
    words = [*again.words_to_reduce(str(side.own_settings())), "--out", str(options.second_out)]
    return f"To go on from the smallest failing model so far, run: {command_line(words)}"


def with_other_targets(found: Findings, others: Sequence[Findings], notes: Sequence[str]) -> Findings:
    also = [f"Also tried {other.target}: {other.conclusion.text}" for other in others]
    return replace(found, notes=[*notes, *also, *found.notes])
