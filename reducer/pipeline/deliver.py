"""From the final case to published files: rebuild, explain, verify, audit."""

import threading
from dataclasses import replace

from ..explain.findings import Conclusion, Repro
from ..model.case import Case
from ..model.edit import cut
from ..model.io import save
from ..oracle.failure import LARGE_SHARES, Failure
from ..oracle.trial import Trial
from ..privacy import rebuild, receipt
from ..report import issue, page, script
from ..result import Result, Verdict
from ..runtime import verify
from ..search.state import Lost, Search
from . import conclude, describe, experiments, leaks
from .isolate import Progress
from .job import Bench

GITHUB_LIMIT_BYTES = 25_000_000


def deliver(bench: Bench, search: Search, progress: Progress, notes: list[str]) -> Result:
    job, options = bench.job, bench.job.options
    sessions = bench.oracle.target.tally["sessions"]
    job.control.show("rebuild", search.best.node_count)
    declared = cut.declare_edges(search.best, bench.recorder.fetch)
    rebuilt = rebuild.rebuild(declared, options.allow_real_values, options.allow_custom_ops)
    files = {".onnx": rebuilt.case.serialized, ".npz": save.npz_bytes(rebuilt.case.feeds)}
    case = receipt.read_back(rebuilt.case, files[".onnx"], files[".npz"])
    trial = _still_failing(bench, case, search.failure)
    repro = describe.describe(bench, case, trial)
    files[".py"] = script.script(repro).encode()

    # The script does not depend on the explanation, so it is verified meanwhile.
    with verify.running(files, job.pool.folder, describe.script_arguments(bench, repro)) as witness:
        job.control.show("explain")
        secrets = leaks.secrets(job, progress.activations)
        gathering = threading.Thread(target=lambda: secrets.words, daemon=True)  # while we wait for the workers
        gathering.start()
        found = conclude.with_nodes(bench, progress, conclude.basics(bench, _verdict(bench, repro)), notes)
        found = replace(found, repro=repro, target_sessions=sessions)
        if not job.control.should_stop():
            found = experiments.explain(bench, progress, found, trial)
        job.pool.stop_workers()
        job.control.show("verify")
        if (seen := witness()) is None:
            raise Lost

    job.control.show("audit")
    gathering.join()
    repro = describe.as_witnessed(bench, found.repro or repro, seen)
    found = replace(found, repro=repro, receipt=leaks.full_receipt(job, rebuilt, case, secrets))
    files[".md"] = issue.issue(repro).encode()
    files[".zip"] = save.zip_bytes({f"repro{suffix}": content for suffix, content in files.items()})
    named = {job.outputs.public(suffix).name: content for suffix, content in files.items()}
    leaks.refuse_leaks(job, named, secrets, case, found.receipt, [*seen.expected, *seen.actual])
    if len(files[".zip"]) > GITHUB_LIMIT_BYTES:
        found = replace(found, notes=[*found.notes, "The zip is larger than the 25 MB that GitHub takes."])
    with job.outputs.staging() as staged:
        for suffix, content in files.items():
            staged.shareable(suffix).write_bytes(content)
        staged.private(".html").write_bytes(page.page(found).encode())
        return conclude.result(job, found, job.outputs.publish(staged))


def _verdict(bench: Bench, repro: Repro) -> Conclusion:
    if bench.oracle.user_set_bar and repro.failure.is_mismatch:
        small = "; at this size it may well be rounding" * (repro.failure.share < min(LARGE_SHARES))
        return Conclusion(Verdict.BEYOND_TOLERANCE, f"The difference is beyond your --atol and --rtol{small}.")
    if bench.triaged.reference_fault:
        return Conclusion(Verdict.FAILS_ON_BOTH, "The reference fails too, so first check the model and its inputs.")
    if bench.target is None:
        return Conclusion(Verdict.COMMAND_FAILS, "Your command fails in the same way on these nodes alone.")
    values = "" if repro.disclosure.real_values else ", on synthetic values"
    rounding = ", and rounding does not explain it" * repro.failure.is_mismatch
    return Conclusion(Verdict.BUG, f"A bug: these nodes fail on their own{values}{rounding}.")


def _still_failing(bench: Bench, case: Case, failure: Failure) -> Trial:
    for _ in range(1 if bench.oracle.repeat == 1 else 3):
        trial = bench.oracle.observe(case)
        if trial.failure and trial.failure.same_as(failure):
            return trial
    raise Lost
