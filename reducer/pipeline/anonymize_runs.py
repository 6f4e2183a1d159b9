"""The steps of `anonymize` that run a whole model."""

import contextlib
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path

from ..errors import NotShareable, UsageError, last_words
from ..explain.findings import ChangedOutput, Work
from ..model import graph
from ..model.case import Case
from ..model.edit import cut
from ..model.io import save
from ..model.names import Names
from ..options import Options
from ..oracle.failure import Failure
from ..oracle.recording import Recorder
from ..oracle.run import Run
from ..oracle.subject import Subject
from ..privacy import anonymize
from ..privacy.shapes.experiment import Experiment
from ..rounding import number_types, step_functions
from ..runtime.outcome import Outcome
from ..runtime.runner import Runner
from ..values import policy
from .audit import users_place

SECONDS_FOR_A_RUN = 600
PLACES_NAMED = 6


def without_dead_parts(case: Case, runner: Runner) -> Case:
    """Inputs stay even if nothing reads them, since the user's program feeds them."""
    model = graph.copy_of(case.model)
    graph.prune(model, keep_inputs=case.feeds[0])
    return cut.declare_edges(case.edited(model), _recorder(runner).fetch)


def run_original(case: Case, runner: Runner, names: Names) -> Outcome:
    outcome = _timed_run(case, runner)
    if outcome.fault:
        said = names.quote(outcome.fault.text)
        raise UsageError(f"the model does not run on {runner.side} ({said}); name a side that runs it with --reference")
    return outcome


def with_our_values(original: Case, before: Outcome, subject: Subject, runner: Runner, options: Options) -> Case:
    generated = [subject.original.inputs[name] for name in subject.generated]
    experiment = Experiment(original, _recorder(runner))
    run = partial(_run, runner=runner)
    case, obstacle = anonymize.with_our_values(original, before, generated, experiment, run, options.seed)
    needed = policy.with_real_values(case)
    if needed and not options.allow_real_values:
        cause = subject.names.quote(obstacle)
        places = " and ".join(users_place(slot, subject.names) for slot in needed[:PLACES_NAMED])
        raise NotShareable(
            f"the model does not work with other values in {places} ({cause}); --allow-real-values publishes those"
        )
    return case


def compare_work(before: Outcome, public: Case, subject: Subject, runner: Runner) -> Work:
    after = _timed_run(public, runner)
    if after.fault:
        raise NotShareable(f"the rebuilt model does not run ({last_words(after.fault.text)})")
    outputs = [subject.names.restore(name) for name in subject.case.outputs]
    changed = {}
    for old_run, new_run in zip(before.runs, after.runs):
        for name, old, new in zip(outputs, old_run, new_run):
            if old.shape != new.shape:
                changed[name] = ChangedOutput(name, list(old.shape), list(new.shape))
    return Work(before.last_run_seconds, after.last_run_seconds, list(changed.values()))


def failure_survives(original: Case, public: Case, run: Run, runner: Runner) -> bool | None:
    """None if the original does not fail. What step functions and random operators make of rounding is no failure."""
    run = number_types.for_nodes(run, original)

    def failure(case: Case) -> Failure | None:
        trial = run.trial(case)
        if not trial.mismatch:
            return trial.failure
        random = step_functions.random_nodes(case, run.recorder)
        if random:
            case = cut.without(case, random, run.fetch) or case
        return run.trial(step_functions.steadied(case, run.fetch)).failure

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
    """A session's first run is slow, so the first feed is run once more for the time."""
    outcome = _run(replace(case, feeds=(*case.feeds, case.feeds[0])), runner)
    return replace(outcome, runs=outcome.runs[: len(case.feeds)])


@contextlib.contextmanager
def _loadable(case: Case, runner: Runner) -> Iterator[Case]:
    """Large weights reach a worker as a file, as the original's did."""
    with tempfile.TemporaryDirectory(dir=runner.pool.folder, ignore_cleanup_errors=True) as folder:
        model = graph.copy_of(case.model)
        save.move_weights_out(model, case.folder, Path(folder, "weights"))
        yield replace(case.edited(model), folder=Path(folder))
        runner.release()  # Windows deletes no file that a session still maps
