"""The `anonymize` command replaces every value and name in a whole model, then checks, audits and publishes it."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..control import Control
from ..errors import NotShareable, UsageError, last_words
from ..explain.findings import Anonymized, ChangedOutput, Work
from ..job import Job
from ..model import cut, graph, save
from ..model.case import Case
from ..model.names import Names
from ..options import Options
from ..oracle.comparator import Comparator
from ..oracle.failure import Failure
from ..oracle.prepare import UserModel, load_user_model
from ..oracle.recording import Recorder
from ..privacy import anonymize, rebuild, receipt
from ..privacy.rebuild import Rebuilt
from ..privacy.receipt import Item
from ..privacy.shapes.probe import SizeProbe
from ..report import anonymized, layout
from ..report.files import CASE_SUFFIXES, OutputSet, Staging
from ..repro.auditor import Auditor, users_name, users_place
from ..result import Result, Verdict, result_of
from ..rounding import number_types, step_functions
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.runner import Outcome, Runner
from ..runtime.runners import runner_for
from ..values import policy

SECONDS_FOR_A_RUN = 600
PLACES_NAMED = 6


def command(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    """Write an anonymized copy of the user's model, or say why it cannot be shared."""
    outputs = OutputSet(options.out)
    outputs.check(CASE_SUFFIXES, [".json", ".html"], options.files_read)
    control.show("load")
    user_model = load_user_model(replace(options, shares_shapes=True), plan, pool)
    try:
        return _anonymize(user_model, options, plan, pool, control, outputs)
    except NotShareable as reason:
        rows = [("Verdict", f"Nothing was written: {reason}."), *(("Note", note) for note in outputs.notes())]
        return result_of(Verdict.NOT_SHAREABLE, layout.text_table(rows))


def _anonymize(
    user_model: UserModel, options: Options, plan: Plan, pool: Pool, control: Control, outputs: OutputSet
) -> Result:
    control.show("replace")
    runner = runner_for(plan.recording[-1], "reference", pool)
    original = without_dead_parts(user_model.case, runner)
    rebuild.refuse_custom_operators(original, options.allow_custom_ops)
    before = run_original(original, runner, user_model.names)
    ours = with_our_values(original, before, user_model, runner, options)

    control.show("rebuild")
    rebuilt = rebuild.rebuild(ours, options.allow_real_values, options.allow_custom_ops)
    work = compare_work(before, rebuilt.case, user_model, runner)
    survived = None
    if plan.targets:
        comparator = replace(
            Job.of(options, plan, pool, control).make_comparator(user_model, plan.targets[0]), timeout=SECONDS_FOR_A_RUN
        )
        survived = failure_survives(user_model.case, rebuilt.case, comparator, runner)

    control.show("audit")
    with outputs.staging() as staged:
        auditor = Auditor(user_model.file, plan.sides, options, pool.folder)
        told, items = _write_and_audit(rebuilt, user_model, auditor, staged)
        found = Anonymized(told, items, work, bool(plan.targets), survived)

        control.show("publish")
        names = {new: users_name(new, rebuilt, user_model.names) for new in rebuilt.sources if not new.startswith("g")}
        mapping = json.dumps({"format": save.MARKER, "names": names}, indent=1)
        staged.private(".json").write_text(mapping + "\n", "utf-8")
        staged.private(".html").write_bytes(anonymized.page(found).encode())
        written = outputs.publish(staged, is_final=True)
    text = anonymized.summary(
        found, written.shareable, outputs.private(".json"), outputs.private(".html"), outputs.notes()
    )
    return result_of(Verdict.ANONYMIZED, text, written, anonymized.as_json(found))


def _write_and_audit(
    rebuilt: Rebuilt, user_model: UserModel, auditor: Auditor, staged: Staging
) -> tuple[receipt.Disclosure, list[Item]]:
    """Write the model and its inputs into the staging folder, audit them, and return their disclosure and receipt."""
    model_path, inputs_path = staged.shareable(".onnx"), staged.shareable(".npz")
    save.write_model(rebuilt.case.model, rebuilt.case.folder, model_path, staged.shareable(".onnx.data"))
    inputs_path.write_bytes(save.npz_bytes(rebuilt.case.feeds))
    files = {path.name: path.read_bytes() for path in (model_path, inputs_path)}
    shared = receipt.read_back(rebuilt.case, files[model_path.name], files[inputs_path.name], staged.folder)
    given = [{name: feed[name] for name in feed if name not in user_model.generated} for feed in user_model.feeds]
    items = auditor.audit(files, rebuilt, shared, auditor.secrets(given))
    return receipt.disclose(shared, items), items


def without_dead_parts(case: Case, runner: Runner) -> Case:
    """Return the case without the nodes and weights that no output needs.

    Inputs stay even if nothing reads them, since the user's program feeds them.
    """
    model = graph.copy_of(case.model)
    graph.prune(model, keep_inputs=case.feeds[0])
    return cut.declare_edges(case.edited(model), _recorder(runner).fetch)


def run_original(case: Case, runner: Runner, names: Names) -> Outcome:
    """Run and time the user's model. Raise UsageError if it does not run."""
    outcome = _timed_run(case, runner)
    if outcome.fault:
        said = names.quote(outcome.fault.text)
        raise UsageError(f"the model does not run on {runner.side} ({said}); name a side that runs it with --reference")
    return outcome


def with_our_values(original: Case, before: Outcome, user_model: UserModel, runner: Runner, options: Options) -> Case:
    """Return the model with synthetic values. Raise NotShareable if it needs real ones that are not allowed."""
    generated = [user_model.file.inputs[name] for name in user_model.generated]
    experiment = SizeProbe(original, _recorder(runner))
    run = partial(_run, runner=runner)
    case, obstacle = anonymize.with_our_values(original, before, generated, experiment, run, options.seed)
    needed = policy.with_real_values(case)
    if needed and not options.allow_real_values:
        cause = user_model.names.quote(obstacle)
        places = " and ".join(users_place(slot, user_model.names) for slot in needed[:PLACES_NAMED])
        raise NotShareable(
            f"the model does not work with other values in {places} ({cause}); --allow-real-values publishes those"
        )
    return case


def compare_work(before: Outcome, public: Case, user_model: UserModel, runner: Runner) -> Work:
    """Run the anonymized model, and compare its time and the shapes of its outputs with those of the user's model."""
    after = _timed_run(public, runner)
    if after.fault:
        raise NotShareable(f"the rebuilt model does not run ({last_words(after.fault.text)})")
    outputs = [user_model.names.restore(name) for name in user_model.case.outputs]
    changed = {}
    for old_run, new_run in zip(before.runs, after.runs):
        for name, old, new in zip(outputs, old_run, new_run):
            if old.shape != new.shape:
                changed[name] = ChangedOutput(name, list(old.shape), list(new.shape))
    return Work(before.last_run_seconds, after.last_run_seconds, list(changed.values()))


def failure_survives(original: Case, public: Case, comparator: Comparator, runner: Runner) -> bool | None:
    """Return whether the anonymized model fails as the user's model does, or None if that does not fail.

    What step functions and random operators make of rounding is no failure.
    """
    comparator = number_types.for_nodes(comparator, original)

    def failure(case: Case) -> Failure | None:
        trial = comparator.trial(case)
        if not trial.mismatch:
            return trial.failure
        random = step_functions.random_nodes(case, comparator.recorder)
        if random:
            case = cut.without(case, random, comparator.fetch) or case
        return comparator.trial(step_functions.steadied(case, comparator.fetch)).failure

    before = failure(original)
    if before is None:
        return None
    with _loadable(public, runner) as loadable:
        after = failure(loadable)
    return after is not None and after.same_as(before, upstream=True)


def _recorder(runner: Runner) -> Recorder:
    return Recorder([runner], runner.pool.folder, SECONDS_FOR_A_RUN)


def _run(case: Case, runner: Runner) -> Outcome:
    with _loadable(case, runner) as loadable:
        return runner.run(loadable, SECONDS_FOR_A_RUN)


def _timed_run(case: Case, runner: Runner) -> Outcome:
    """Run the case and time it. A session's first run is slow, so the first feed is run once more for the time."""
    outcome = _run(replace(case, feeds=(*case.feeds, case.feeds[0])), runner)
    return replace(outcome, runs=outcome.runs[: len(case.feeds)])


@contextlib.contextmanager
def _loadable(case: Case, runner: Runner) -> Iterator[Case]:
    """Yield the case with its large weights in a file, so that they reach a worker as the user's weights did."""
    with tempfile.TemporaryDirectory(dir=runner.pool.folder, ignore_cleanup_errors=True) as folder:
        model = graph.copy_of(case.model)
        save.move_weights_out(model, case.folder, Path(folder, "weights"))
        yield replace(case.edited(model), folder=Path(folder))
        runner.release()  # Windows deletes no file that a session still maps
