"""Replace every learned value and name in a whole model, check that it still runs, audit it, and publish."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from ..control import Control
from ..errors import NotShareable, UsageError
from ..explain.findings import Anonymized, ChangedOutput, Work
from ..model import graph
from ..model.case import Case
from ..model.edit import cut
from ..model.io import save
from ..options import Options
from ..oracle import discontinuities
from ..oracle.failure import Failure
from ..oracle.recording import Recorder
from ..privacy import disclosure, rebuild, receipt
from ..privacy.anonymize import Anonymizer
from ..privacy.rebuild import Rebuilt
from ..privacy.shapes.experiment import Experiment
from ..report import anonymized, summary
from ..report.files import ANONYMIZED_SUFFIXES, OutputSet, Staging
from ..result import Result, Verdict, result_of
from ..runtime.defaults import Plan
from ..runtime.outcome import Outcome
from ..runtime.pool import Pool
from ..values import policy
from . import leaks
from .job import Job, make_oracle, prepare

SECONDS_FOR_A_RUN = 600


def run(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    outputs = OutputSet(options.out)
    outputs.check(ANONYMIZED_SUFFIXES, [".json", ".html"], options.files_read)
    job = prepare(options, plan, pool, control, outputs)
    try:
        return _anonymize(job)
    except NotShareable as reason:
        return result_of(Verdict.NOT_SHAREABLE, summary.table([("Verdict", f"Nothing was written: {reason}.")]))


def _anonymize(job: Job) -> Result:
    options, outputs = job.options, job.outputs
    job.control.show("replace")
    recorder = Recorder([job.plain], job.pool.folder, SECONDS_FOR_A_RUN)
    model = graph.copy_of(job.case.model)
    graph.prune(model, keep_inputs=job.case.feeds[0])
    original = cut.declare_edges(job.case.edited(model), recorder.fetch)
    rebuild.refuse_custom_operators(original, options.allow_custom_ops)
    before = _timed_run(job, original)
    if before.fault:
        said = job.original.names.quote(before.fault.text)
        raise UsageError(
            f"the model does not run on {job.plain.side} ({said}); name a side that runs it with --reference"
        )
    rebuilt = rebuild.rebuild(
        _with_our_values(job, original, before, recorder), options.allow_real_values, options.allow_custom_ops
    )
    work = _work(job, before, _timed_run(job, rebuilt.case))
    survived = _survives(job, rebuilt.case, recorder) if options.target else None

    job.control.show("audit")
    with outputs.staging() as staged:
        told, items = _write_and_audit(job, rebuilt, staged)
        found = Anonymized(told, items, work, bool(job.generated), bool(options.target), survived)
        names = {new: leaks.users_name(job, rebuilt, new) for new in rebuilt.sources if new[0] != "g"}
        mapping = json.dumps({"format": save.MARKER, "names": names}, indent=1)
        staged.private(".json").write_text(mapping + "\n", "utf-8")
        staged.private(".html").write_bytes(anonymized.page(found).encode())
        written = outputs.publish(staged)
    text = anonymized.summary(found, written.shareable, outputs.private(".json"), outputs.private(".html"))
    return result_of(Verdict.ANONYMIZED, text, written, anonymized.as_json(found))


def _with_our_values(job: Job, original: Case, before: Outcome, recorder: Recorder) -> Case:
    anonymizer = Anonymizer(lambda case: _run(job, case), before.runs, job.options.seed)
    case = anonymizer.replace_weights(original, Experiment(original, recorder))
    case = anonymizer.replace_inputs(case, [job.original.inputs[name] for name in job.generated])
    needed = policy.with_real_values(case)
    if needed and not job.options.allow_real_values:
        cause = job.original.names.quote(anonymizer.obstacles[needed[0].key])
        places = " and ".join(leaks.users_place(job, slot) for slot in needed[:6])
        raise NotShareable(
            f"the model does not work with other values in {places} ({cause}); --allow-real-values publishes those"
        )
    return case


def _run(job: Job, case: Case) -> Outcome:
    with _loadable(job, case) as loadable:
        return job.plain.run(loadable, SECONDS_FOR_A_RUN)


@contextlib.contextmanager
def _loadable(job: Job, case: Case) -> Iterator[Case]:
    """Large weights reach a worker as a file, as the original's did."""
    with tempfile.TemporaryDirectory(dir=job.pool.folder, ignore_cleanup_errors=True) as folder:
        model = graph.copy_of(case.model)
        save.move_weights_out(model, case.folder, Path(folder, "weights"))
        yield replace(case.edited(model), folder=Path(folder))
        job.plain.release()  # Windows deletes no file that a session still maps


def _timed_run(job: Job, case: Case) -> Outcome:
    """A session's first run is slow, so the first feed is run once more for the time."""
    outcome = _run(job, replace(case, feeds=(*case.feeds, case.feeds[0])))
    return replace(outcome, runs=outcome.runs[: len(case.feeds)])


def _work(job: Job, before: Outcome, after: Outcome) -> Work:
    if after.fault:
        raise NotShareable(f"the rebuilt model does not run ({' '.join(after.fault.text.split())[-240:]})")
    names = [job.original.names.restore(name) for name in job.case.outputs]
    changed = {
        name: ChangedOutput(name, list(old.shape), list(new.shape))
        for runs in zip(before.runs, after.runs)
        for name, old, new in zip(names, *runs)
        if old.shape != new.shape
    }
    return Work(before.last_run_seconds, after.last_run_seconds, list(changed.values()))


def _write_and_audit(job: Job, rebuilt: Rebuilt, staged: Staging) -> tuple[disclosure.Disclosure, list[receipt.Item]]:
    model_path, inputs_path = staged.shareable(".onnx"), staged.shareable(".npz")
    save.write_model(rebuilt.case.model, rebuilt.case.folder, model_path, staged.shareable(".onnx.data"))
    inputs_path.write_bytes(save.npz_bytes(rebuilt.case.feeds))
    files = {path.name: path.read_bytes() for path in (model_path, inputs_path)}
    shared = receipt.read_back(rebuilt.case, files[model_path.name], files[inputs_path.name], staged.folder)
    given = [{name: array for name, array in feed.items() if name not in job.generated} for feed in job.feeds]
    secrets = replace(leaks.secrets(job), feeds=given)
    items = leaks.full_receipt(job, rebuilt, shared, secrets)
    leaks.refuse_leaks(job, files, secrets, shared, items, folder=staged.folder)
    return disclosure.disclose(shared, items), items


def _survives(job: Job, public: Case, recorder: Recorder) -> bool | None:
    """None if the original does not fail."""
    oracle = replace(make_oracle(job, job.plan.targets[0]), timeout=SECONDS_FOR_A_RUN)

    def failure(case: Case) -> Failure | None:
        found = oracle.check(case).failure
        return (
            oracle.check(discontinuities.steadied(case, recorder.fetch)).failure
            if found and found.is_mismatch
            else found
        )

    if (before := failure(job.case)) is None:
        return None
    with _loadable(job, public) as loadable:
        after = failure(loadable)
    return after is not None and after.same_as(before, upstream=True)
