"""The `compare` command runs every sample on both sides and reports the differences. It searches for nothing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ..control import Control
from ..diagnose import notes
from ..diagnose.experiment import ModelSession, truth_for
from ..errors import SideCannotStart, UsageError, last_words
from ..explain.findings import Compared, SampleResult
from ..job import Job
from ..model import graph, inputs
from ..model.inputs import NamedSample
from ..model.tensors import is_all_nan
from ..options import Options, TorchModel
from ..oracle import prepare
from ..oracle.comparator import Comparator
from ..oracle.metric import Measures, Ruling, Score
from ..oracle.prepare import UserModel, input_ports, load_model_file, make_user_model
from ..report import compared
from ..result import Result, Verdict, result_of
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.runner import Outcome
from ..runtime.sides import Side
from ..standalone.processes import command_line


def command(options: Options, plan: Plan, pool: Pool, control: Control) -> Result:
    """Compare the reference with the first target that starts, on all samples."""
    if plan.reference is None:
        raise UsageError("compare needs a reference; name one with --reference, or leave that out")
    if not plan.targets[0].engine.has_sessions:
        raise UsageError("compare needs outputs; have the --check command write them into {outputs}")
    control.show("load")
    model = load_model_file(options, pool)
    known = input_ports(model)
    first = list(itertools.islice(inputs.named_samples(options.inputs, known), 1))
    user_model = make_user_model(model, first, options, plan, pool)
    for side in plan.targets:
        try:
            found = _compare(user_model, side, options, plan, pool, control)
            break
        except SideCannotStart:
            if side not in plan.optional:
                raise
    if found.is_open:
        ending = Verdict.CANNOT_TELL
    elif all(sample.ok for sample in found.samples):
        ending = Verdict.WITHIN_BAR
    else:
        ending = Verdict.BEYOND_BAR
    return result_of(ending, compared.summary(found), findings=compared.as_json(found))


def _compare(user_model: UserModel, side: Side, options: Options, plan: Plan, pool: Pool, control: Control) -> Compared:
    """Run the samples on the reference and on one target, a few at a time, and judge each."""
    job = Job.of(options, plan, pool, control)
    comparator = replace(job.make_comparator(user_model, side), excuses=None)
    reference, comparator = truth_for(job, user_model, comparator)
    target = ModelSession(comparator.target.on(side), user_model.file)
    results: list[SampleResult] = []
    samples = _samples(user_model, options)
    while batch := list(itertools.islice(samples, side.threads)):
        control.show(f"sample {len(results) + 1}")
        feeds = [sample.arrays for sample in batch]
        prepare.refuse_other_shapes([user_model.feeds[0], *feeds], side)
        patience = prepare.reference_timeout(options.timeout)
        pending = pool.beside.submit(reference.run, feeds, patience)
        actual = target.run(feeds, options.timeout or prepare.target_timeout(side, None))
        if target.runner.is_in_doubt(actual) and not user_model.file.state:
            actual = target.run(feeds, options.timeout or prepare.target_timeout(side, None))
        expected = pending.result()
        _refuse_if_not_comparable(batch[0].name, expected, actual, comparator.on(side), user_model)
        results += _judge_batch(batch, expected, actual, comparator, user_model)
        if actual.fault and user_model.file.state:
            break  # the target's state is lost
    measures = Measures(comparator.metric, comparator.tolerance, sum((sample.score for sample in results), Score()))
    results = _as_a_whole(results, measures.ruling)
    _refuse_to_pass_unseen(results, side)
    return Compared(
        _name_of_truth(job),
        str(side.own_settings()),
        measures,
        results,
        _reduce_command(results, side, options, comparator.metric.decides),
        [
            *plan.notes,
            *reference.notes,
            *notes.on_placement(side, actual),
            *notes.on_skipped_files(options),
            *notes.on_state(user_model),
        ],
    )


def _name_of_truth(job: Job) -> str:
    """Return the name of what the target is compared with: the reference, with the original if there is one."""
    assert job.plan.reference
    original = job.options.original
    if isinstance(original, TorchModel):
        return f"PyTorch with {original}" if original.path else "PyTorch"
    return str(job.plan.reference.own_settings()) + (f" with {original}" if original else "")


def _samples(user_model: UserModel, options: Options) -> Iterator[NamedSample]:
    """Yield the user's samples, each completed with the inputs that were generated."""
    generated = {name: user_model.feeds[0][name] for name in user_model.generated}
    if not options.inputs:
        yield NamedSample("generated inputs", dict(generated))
    for sample in inputs.named_samples(options.inputs, input_ports(user_model.file)):
        yield sample._replace(arrays={**generated, **sample.arrays})


def _refuse_if_not_comparable(
    name: str, expected: Outcome, actual: Outcome, comparator: Comparator, user_model: UserModel
) -> None:
    assert comparator.reference
    for outcome, runner in ((expected, comparator.reference), (actual, comparator.target)):
        if outcome.fault and (outcome.fault.stage != "run" or outcome.fault.tells_nothing):
            prepare.refuse_if_not_a_failure(outcome.fault, runner, comparator.timeout, user_model.names)
            prepare.refuse_if_unloadable(outcome.fault, runner.side, user_model.names)
    if expected.fault:
        said = last_words(expected.fault.text)
        raise UsageError(f"the reference cannot run {name} ({said}); leave that out, or choose another --reference")
    prepare.prove_placement(comparator.target.side, actual)


def _judge_batch(
    batch: Sequence[NamedSample], expected: Outcome, actual: Outcome, comparator: Comparator, user_model: UserModel
) -> Iterator[SampleResult]:
    """Yield the result of each sample in a batch."""
    metric = replace(comparator.metric, feeds=[sample.arrays for sample in batch])
    outputs = graph.output_names(user_model.file.as_written.graph)
    for index, sample in enumerate(batch):
        if actual.fault:
            yield SampleResult(sample.name, False, {}, actual.fault, sample.is_whole_file)
            continue
        if not actual.runs[index]:  # the model was only built
            yield SampleResult(sample.name, True, {}, None, sample.is_whole_file)
            continue
        score = metric.score(
            user_model.case.outputs, index, expected.runs[index], actual.runs[index], comparator.tolerance
        )
        errors = {name: figures.relative_error for name, figures in score.figures.items()}
        all_nan = [name for name, array in zip(outputs, expected.runs[index]) if name in errors and is_all_nan(array)]
        is_right = metric.ruling(score, comparator.tolerance) is Ruling.RIGHT
        yield SampleResult(sample.name, is_right, errors, None, sample.is_whole_file, score, all_nan)


def _as_a_whole(results: list[SampleResult], ruling: Ruling) -> list[SampleResult]:
    """Return the results, changed to agree with the ruling on all samples together.

    Labels are counted over all samples, so no single sample has failed while they pass together. If they do not pass,
    the worst sample counts as failed.
    """
    if ruling is Ruling.RIGHT:
        return [replace(sample, ok=sample.fault is None) for sample in results]
    worst = max(results, key=lambda sample: sample.severity)
    return [replace(sample, ok=False) if sample is worst else sample for sample in results]


def _refuse_to_pass_unseen(results: Sequence[SampleResult], side: Side) -> None:
    """Raise UsageError if all samples pass, but some output was never compared.

    A failure stands whatever else is unknown, but a pass needs numbers.
    """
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


def _reduce_command(results: Sequence[SampleResult], side: Side, options: Options, are_pooled: bool) -> str:
    """Return the command that reduces the worst sample, or "" if that passes.

    A sample that depends on others, as through a state or a fraction of all labels, needs them all.
    """
    worst = max(results, key=lambda sample: sample.severity)
    if worst.ok:
        return ""
    if worst.is_whole_file and not options.state and not are_pooled:
        options = replace(options, inputs=[worst.name])
    return command_line(options.words_to_reduce(str(side.own_settings())))
