"""The `anonymize` command: replace every value and name in a whole model, check it, audit it, and publish."""

import json
from dataclasses import replace

from ..control import Control
from ..errors import NotShareable
from ..explain.findings import Anonymized
from ..model.io import save
from ..options import Options
from ..oracle.subject import Subject, load
from ..privacy import disclosure, rebuild, receipt
from ..privacy.rebuild import Rebuilt
from ..privacy.receipt import Item
from ..report import anonymized, terminal
from ..report.files import CASE_SUFFIXES, OutputSet, Staging
from ..result import Result, Verdict, result_of
from ..runtime.choose_runner import runner_for
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from . import anonymize_runs
from .anonymize_runs import SECONDS_FOR_A_RUN
from .audit import Auditor, users_name
from .job import Job


def command(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    outputs = OutputSet(options.out)
    outputs.check(CASE_SUFFIXES, [".json", ".html"], options.files_read)
    control.show("load")
    subject = load(replace(options, shares_shapes=True), plan, pool)
    try:
        return _anonymize(subject, options, plan, pool, control, outputs)
    except NotShareable as reason:
        rows = [("Verdict", f"Nothing was written: {reason}."), *(("Note", note) for note in outputs.notes())]
        return result_of(Verdict.NOT_SHAREABLE, terminal.table(rows))


def _anonymize(
    subject: Subject, options: Options, plan: Plan, pool: Pool, control: Control, outputs: OutputSet
) -> Result:
    control.show("replace")
    runner = runner_for(plan.recording[-1], "reference", pool)
    original = anonymize_runs.without_dead_parts(subject.case, runner)
    rebuild.refuse_custom_operators(original, options.allow_custom_ops)
    before = anonymize_runs.run_original(original, runner, subject.names)
    ours = anonymize_runs.with_our_values(original, before, subject, runner, options)

    control.show("rebuild")
    rebuilt = rebuild.rebuild(ours, options.allow_real_values, options.allow_custom_ops)
    work = anonymize_runs.compare_work(before, rebuilt.case, subject, runner)
    survived = None
    if plan.targets:
        run = replace(Job.of(options, plan, pool, control).run_on(subject, plan.targets[0]), timeout=SECONDS_FOR_A_RUN)
        survived = anonymize_runs.failure_survives(subject.case, rebuilt.case, run, runner)

    control.show("audit")
    with outputs.staging() as staged:
        auditor = Auditor(subject.original, plan.sides, options, pool.folder)
        told, items = _write_and_audit(rebuilt, subject, auditor, staged)
        found = Anonymized(told, items, work, bool(plan.targets), survived)

        control.show("publish")
        names = {new: users_name(new, rebuilt, subject.names) for new in rebuilt.sources if not new.startswith("g")}
        mapping = json.dumps({"format": save.MARKER, "names": names}, indent=1)
        staged.private(".json").write_text(mapping + "\n", "utf-8")
        staged.private(".html").write_bytes(anonymized.page(found).encode())
        written = outputs.publish(staged, is_final=True)
    text = anonymized.summary(
        found, written.shareable, outputs.private(".json"), outputs.private(".html"), outputs.notes()
    )
    return result_of(Verdict.ANONYMIZED, text, written, anonymized.as_json(found))


def _write_and_audit(
    rebuilt: Rebuilt, subject: Subject, auditor: Auditor, staged: Staging
) -> tuple[disclosure.Disclosure, list[Item]]:
    model_path, inputs_path = staged.shareable(".onnx"), staged.shareable(".npz")
    save.write_model(rebuilt.case.model, rebuilt.case.folder, model_path, staged.shareable(".onnx.data"))
    inputs_path.write_bytes(save.npz_bytes(rebuilt.case.feeds))
    files = {path.name: path.read_bytes() for path in (model_path, inputs_path)}
    shared = receipt.read_back(rebuilt.case, files[model_path.name], files[inputs_path.name], staged.folder)
    given = [{name: feed[name] for name in feed if name not in subject.generated} for feed in subject.feeds]
    items = auditor.audit(files, rebuilt, shared, auditor.secrets(given))
    return disclosure.disclose(shared, items), items
