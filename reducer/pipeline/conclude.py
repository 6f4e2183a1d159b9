"""Turn findings into a command's result."""

from collections.abc import Sequence
from dataclasses import replace

from ..explain import locate
from ..explain.findings import Conclusion, Findings
from ..model import graph
from ..model.edit import cut
from ..report import page, summary
from ..result import NO_FILES, Result, Verdict, Written, result_of
from ..runtime.sides import command_line
from .isolate import Progress
from .job import Bench, Job


def basics(bench: Bench, verdict: Conclusion) -> Findings:
    reference = str(bench.job.plan.reference) if bench.oracle.reference and bench.as_given else None
    target = str(bench.as_given.own_settings()) if bench.as_given else "your command"
    sessions = bench.oracle.target.tally["sessions"]
    return Findings(verdict, reference, target, bench.job.case.node_count, target_sessions=sessions)


def with_nodes(bench: Bench, progress: Progress, found: Findings, notes: Sequence[str]) -> Findings:
    """Add the failure, and where it lies in the user's model."""
    whole, small, restore = (
        bench.triaged.case,
        progress.with_own_values or progress.best,
        bench.job.original.names.restore,
    )
    failure = bench.triaged.trial.failure
    assert failure
    notes = [*notes, *["The search was stopped early, so the repro may not be minimal."] * progress.stopped]
    if shortages := bench.oracle.shortages:
        notes.append(f"{len(shortages)} candidates ran out of memory or disk, which was not taken for the failure.")
    nodes = [node for node in graph.all_nodes(progress.best.model) if node.op_type != "Constant"]
    return replace(
        found,
        failure=failure,
        nodes=[(restore(node.name), restore(node.op_type)) for node in nodes],
        same_pattern=[restore(name) for name in locate.same_pattern(whole, small)],
        fault_ways=[locate.way(whole, index) for index in locate.fault_indices(whole, small)],
        notes=notes,
    )


def result(job: Job, found: Findings, written: Written = NO_FILES) -> Result:
    text = summary.summary(found, written.shareable, written.private)
    ended = result_of(found.conclusion.verdict, text, written, summary.as_json(found))
    return replace(ended, exit_code=Verdict.INTERRUPTED.exit_code) if job.control.interrupted else ended


def nothing_to_reduce(job: Job, found: Findings) -> Result:
    job.outputs.discard_checkpoint()
    return result(job, found)


def not_shareable(bench: Bench, progress: Progress, reason: str, notes: Sequence[str]) -> Result:
    job, outputs = bench.job, bench.job.outputs
    again = ["ortreduce", str(outputs.private(".onnx")), "--inputs", str(outputs.private(".npz"))]
    again += ["--out", str(outputs.out.with_name(f"{outputs.out.stem}-2.onnx"))]
    cure = f"To go on from the best case so far, add your other options to: {command_line(again)}"
    verdict = Conclusion(Verdict.NOT_SHAREABLE, f"No shareable repro was written: {reason}.", cure)
    found = with_nodes(bench, progress, basics(bench, verdict), notes)
    with outputs.staging() as staged:
        staged.write_private_case(cut.declare_edges(progress.best, bench.recorder.fetch), job.original.names)
        staged.private(".html").write_bytes(page.page(found).encode())
        return result(job, found, outputs.publish(staged))
