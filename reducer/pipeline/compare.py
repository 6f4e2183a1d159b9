"""The `compare` command: run every sample on both sides, and search for nothing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..control import Control
from ..errors import SideCannotStart, UsageError, last_words
from ..explain.findings import Compared, SampleResult
from ..explain.measures import Measures
from ..model import graph
from ..model.io import inputs
from ..model.io.inputs import NamedSample
from ..model.tensors import is_all_nan
from ..options import Options, TorchModel
from ..oracle import refusals
from ..oracle.metric import Ruling, Score
from ..oracle.run import Run
from ..oracle.subject import Subject, input_ports, load_model, with_samples
from ..report import compared
from ..result import Result, Verdict, result_of
from ..runtime.defaults import Plan
from ..runtime.outcome import Outcome
from ..runtime.pool import Pool
from ..runtime.sides import Side
from ..standalone.shell import command_line
from . import notes
from .job import Job
from .truth import OpenModel, truth_for


def command(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    if plan.reference is None:
        raise UsageError("compare needs a reference; name one with --reference, or leave that out")
    if not plan.targets[0].engine.has_sessions:
        raise UsageError("compare needs outputs; have the --check command write them into {outputs}")
    control.show("load")
    model = load_model(options, pool)
    known = input_ports(model)
    first = list(itertools.islice(inputs.named_samples(options.inputs, known), 1))
    subject = with_samples(model, first, options, plan, pool)
    for side in plan.targets:
        try:
            found = _compare(subject, side, options, plan, pool, control)
            break
        except SideCannotStart:
            if side not in plan.optional:
                raise
    ending = Verdict.WITHIN_BAR if all(sample.ok for sample in found.samples) else Verdict.BEYOND_BAR
    ending = Verdict.CANNOT_TELL if found.is_open else ending
    return result_of(ending, compared.summary(found), findings=compared.as_json(found))


def _compare(subject: Subject, side: Side, options: Options, plan: Plan, pool: Pool, control: Control) -> Compared:
    job = Job.of(options, plan, pool, control)
    run = replace(job.run_on(subject, side), excuses=None)
    reference, run = truth_for(job, subject, run)
    target = OpenModel(run.target.on(side), subject.original)
    results: list[SampleResult] = []
    samples = _samples(subject, options)
    while batch := list(itertools.islice(samples, side.threads)):
        control.show(f"sample {len(results) + 1}")
        feeds = [sample.arrays for sample in batch]
        refusals.refuse_other_shapes([subject.feeds[0], *feeds], side)
        patience = refusals.reference_timeout(options.timeout)
        pending = pool.beside.submit(reference.run, feeds, patience)
        actual = target.run(feeds, options.timeout or refusals.target_timeout(side, None))
        if target.runner.is_in_doubt(actual) and not subject.original.state:
            actual = target.run(feeds, options.timeout or refusals.target_timeout(side, None))
        expected = pending.result()
        _refuse_if_not_comparable(batch[0].name, expected, actual, run.on(side), subject)
        results += _judged(batch, expected, actual, run, subject)
        if actual.fault and subject.original.state:
            break  # the target's state is lost
    measures = Measures(run.metric, run.tolerance, sum((sample.score for sample in results), Score()))
    results = _as_a_whole(results, measures.ruling)
    _refuse_to_pass_unseen(results, side)
    return Compared(
        _name_of_truth(job),
        str(side.own_settings()),
        measures,
        results,
        _command(results, side, options, run.metric.decides),
        [
            *plan.notes,
            *reference.notes,
            *notes.on_placement(side, actual),
            *notes.on_skipped_files(options),
            *notes.on_state(subject),
        ],
    )


def _name_of_truth(job: Job) -> str:
    assert job.plan.reference
    original = job.options.original
    if isinstance(original, TorchModel):
        return f"PyTorch with {original}" if original.path else "PyTorch"
    return str(job.plan.reference.own_settings()) + (f" with {original}" if original else "")


def _samples(subject: Subject, options: Options) -> Iterator[NamedSample]:
    generated = {name: subject.feeds[0][name] for name in subject.generated}
    if not options.inputs:
        yield NamedSample("generated inputs", dict(generated))
    for sample in inputs.named_samples(options.inputs, input_ports(subject.original)):
        yield sample._replace(arrays={**generated, **sample.arrays})


def _refuse_if_not_comparable(name: str, expected: Outcome, actual: Outcome, run: Run, subject: Subject) -> None:
    assert run.reference
    for outcome, runner in ((expected, run.reference), (actual, run.target)):
        if outcome.fault and (outcome.fault.stage != "run" or outcome.fault.tells_nothing):
            refusals.refuse_if_not_a_failure(outcome.fault, runner, run.timeout, subject.names)
            refusals.refuse_if_unloadable(outcome.fault, runner.side, subject.names)
    if expected.fault:
        said = last_words(expected.fault.text)
        raise UsageError(f"the reference cannot run {name} ({said}); leave that out, or choose another --reference")
    refusals.prove_placement(run.target.side, actual)


def _judged(
    batch: Sequence[NamedSample], expected: Outcome, actual: Outcome, run: Run, subject: Subject
) -> Iterator[SampleResult]:
    metric = replace(run.metric, feeds=[sample.arrays for sample in batch])
    outputs = graph.output_names(subject.original.as_written.graph)
    for index, sample in enumerate(batch):
        if actual.fault:
            yield SampleResult(sample.name, False, {}, actual.fault, sample.is_whole_file)
            continue
        if not actual.runs[index]:  # it was only built
            yield SampleResult(sample.name, True, {}, None, sample.is_whole_file)
            continue
        score = metric.score(subject.case.outputs, index, expected.runs[index], actual.runs[index], run.tolerance)
        errors = {name: figures.share for name, figures in score.figures.items()}
        all_nan = [name for name, array in zip(outputs, expected.runs[index]) if name in errors and is_all_nan(array)]
        is_right = metric.ruling(score, run.tolerance) is Ruling.RIGHT
        yield SampleResult(sample.name, is_right, errors, None, sample.is_whole_file, score, all_nan)


def _as_a_whole(results: list[SampleResult], ruling: Ruling) -> list[SampleResult]:
    """Labels are counted over all samples, so no single one has failed while they pass together."""
    if ruling is Ruling.RIGHT:
        return [replace(sample, ok=sample.fault is None) for sample in results]
    worst = max(results, key=lambda sample: sample.gravity)
    return [replace(sample, ok=False) if sample is worst else sample for sample in results]


def _refuse_to_pass_unseen(results: Sequence[SampleResult], side: Side) -> None:
    """A failure is one whatever else is open, but a pass needs numbers."""
    if not all(sample.ok for sample in results):
        return
    if not side.gives_outputs:
        raise UsageError(
            "the model builds, but with build_only=1 it never ran, so nothing was compared; leave that out"
        )
    for sample in results:
        if sample.all_nan:
            raise UsageError(
                f"on {sample.name}, '{sample.all_nan[0]}' is all NaN on both sides, so it was not compared; "
                "check those inputs, or leave it out with --outputs"
            )


def _command(results: Sequence[SampleResult], side: Side, options: Options, are_pooled: bool) -> str:
    """A sample that depends on others, as through a state or a share of labels, needs them all."""
    worst = max(results, key=lambda sample: sample.gravity)
    if worst.ok:
        return ""
    if worst.is_whole_file and not options.state and not are_pooled:
        options = replace(options, inputs=[worst.name])
    return command_line(options.words_to_reduce(str(side.own_settings())))
