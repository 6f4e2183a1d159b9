"""The `compare` command runs every sample on both sides and reports the differences. It searches for nothing."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ..control import Control
from ..diagnose import generation, notes
from ..diagnose.cost import measure_whole
from ..diagnose.experiment import ModelSession, Truth, other_feeds, truth_for
from ..diagnose.generation import Written
from ..errors import SideCannotStart, UsageError, last_words
from ..explain.costs import Costs
from ..explain.findings import Compared, SampleResult
from ..explain.texts import Texts, find_partings
from ..export.truth import TorchTruth
from ..job import Job
from ..model import graph
from ..model.inputs import NamedSample
from ..model.tensors import is_all_nan
from ..options import Options, TorchModel
from ..oracle import prepare
from ..oracle.comparator import Comparator
from ..oracle.cost import MOST_FEEDS, Subject
from ..oracle.metric import Measures, Ruling, Score
from ..oracle.prepare import UserModel, load_model_file, make_user_model
from ..report import compared, wording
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
    first = list(itertools.islice(prepare.read_samples(model, options), 1))
    user_model = make_user_model(model, first, options, plan, pool)
    for side in plan.targets:
        try:
            found = _compare(user_model, side, options, plan, pool, control)
            break
        except SideCannotStart:
            if side not in plan.optional:
                raise
    return result_of(_verdict_of(found), compared.summary(found), findings=compared.as_json(found))


def _verdict_of(found: Compared) -> Verdict:
    if found.costs and found.costs.fails:
        return Verdict.BEYOND_BAR
    if found.is_open:
        return Verdict.CANNOT_TELL
    if not all(sample.ok for sample in found.samples):
        return Verdict.BEYOND_BAR
    return Verdict.CANNOT_TELL if found.costs and found.costs.whole.is_open else Verdict.WITHIN_BAR


def _compare(user_model: UserModel, side: Side, options: Options, plan: Plan, pool: Pool, control: Control) -> Compared:
    """Run the samples on the reference and on one target, a few at a time, and judge each."""
    job = Job.of(options, plan, pool, control)
    comparator = replace(job.make_comparator(user_model, side), excuses=None)
    reference, comparator = truth_for(job, user_model, comparator)
    target = ModelSession(comparator.target.on(side), user_model.file)
    sides = _Sides(reference, target, comparator, user_model, job)
    run = _compare_texts if options.generate else _compare_outputs
    samples = _samples(user_model, options)
    if isinstance(reference, TorchTruth) and not side.replays_graph:
        more = other_feeds(job, reference, user_model)
        samples = itertools.chain(
            samples, (NamedSample(f"generated {wording.shapes(feed)}", dict(feed)) for feed in more)
        )
    results = list(run(sides, samples))
    partings = [parting for result in results for parting in result.partings]
    decoder = user_model.metric.decoder
    measures = Measures(comparator.metric, comparator.tolerance, sum((sample.score for sample in results), Score()))
    results = _as_a_whole(results, measures.ruling)
    _refuse_to_pass_unseen(results, side)
    costs = _measure(sides) if options.ratio and not any(sample.fault for sample in results) else None
    are_pooled = comparator.metric.decides and not comparator.metric.judges_text
    command = _reduce_command(results, side, replace(options, slower=None, memory=None), are_pooled)
    if costs and costs.fails:
        command = command_line(options.words_to_reduce(str(side.own_settings())))
    return Compared(
        _name_of_truth(job),
        str(side.own_settings()),
        measures,
        results,
        command,
        [
            *plan.notes,
            *reference.notes,
            *notes.on_placement(side, target.opened),
            *notes.on_skipped_files(options),
            *notes.on_other_build(side),
            *notes.on_state(user_model),
            *notes.on_metric(user_model.metric),
        ],
        Texts(partings, decoder.language) if decoder else None,
        costs,
    )


def _measure(sides: "_Sides") -> Costs:
    """Measure the first samples on both sides. An original runs on the target, as its conversion does."""
    truth, user_model, options = sides.truth, sides.user_model, sides.job.options
    assert isinstance(truth, ModelSession)
    sides.job.control.show("measure")
    feeds = [sample.arrays for sample in itertools.islice(_samples(user_model, options), MOST_FEEDS)]
    feeds = [{**feeds[0], **feed} for feed in feeds]  # later samples leave out their state
    for session in (truth, sides.target):
        session.runner.release()
    runner = sides.comparator.target if truth.link else truth.runner
    reference = truth.model.as_written_case([truth.link.feed(feed) if truth.link else feed for feed in feeds])
    target = Subject(sides.target.runner, user_model.file.as_written_case(feeds), user_model.file.loadable_path)
    return measure_whole(options, Subject(runner, reference, truth.model.loadable_path), target, sides.timeouts[1])


class _Sides(NamedTuple):
    """This holds the open sessions of one comparison, and what judges their outputs."""

    truth: Truth
    target: ModelSession
    comparator: Comparator
    user_model: UserModel
    job: Job

    @property
    def side(self) -> Side:
        return self.target.runner.side

    @property
    def timeouts(self) -> tuple[float, float]:
        """The seconds that a run may take on the truth, and on the target."""
        given = self.job.options.timeout
        return prepare.reference_timeout(given), given or prepare.target_timeout(self.side, None)


def _compare_outputs(sides: _Sides, samples: Iterator[NamedSample]) -> Iterator[SampleResult]:
    """Run the samples on both sides, as many at a time as the target has threads, and judge each."""
    user_model, (of_truth, of_target) = sides.user_model, sides.timeouts
    count = 0
    while batch := list(itertools.islice(samples, sides.side.threads)):
        sides.job.control.show(f"sample {count + 1}")
        count += len(batch)
        feeds = [sample.arrays for sample in batch]
        prepare.refuse_other_shapes([user_model.feeds[0], *feeds], sides.side)
        pending = sides.job.pool.beside.submit(sides.truth.run, feeds, of_truth)
        actual = sides.target.run(feeds, of_target)
        if sides.target.runner.is_in_doubt(actual) and not user_model.file.state:
            actual = sides.target.run(feeds, of_target)
        expected = pending.result()
        _refuse_if_not_comparable(expected, actual, sides)
        if expected.fault:
            said, name = last_words(expected.fault.text), batch[0].name
            raise UsageError(f"the reference cannot run {name} ({said}); leave that out, or choose another --reference")
        yield from _judge_batch(batch, expected, actual, sides.comparator, user_model)
        if actual.fault and user_model.file.state:
            break  # the target's state is lost


def _compare_texts(sides: _Sides, prompts: Iterator[NamedSample]) -> Iterator[SampleResult]:
    """Let both sides write a text from each prompt, at the same time, and judge the tokens."""
    decoder, most_tokens = sides.comparator.metric.decoder, sides.job.options.generate
    assert decoder and most_tokens
    of_truth, of_target = sides.timeouts
    needs_all_feeds = sides.side.engine.builds_for_feeds  # so it cannot choose its own tokens
    for name, prompt, is_whole_file in prompts:
        sides.job.control.show(f"generate {name}")
        if not generation.begins_anew(prompt, decoder):
            sides.truth.forget_state()
            sides.target.forget_state()
        write = partial(generation.write_text, decoder=decoder, prompt=prompt, most_tokens=most_tokens)
        pending = sides.job.pool.beside.submit(write, sides.truth, timeout=of_truth, keeps_cache=needs_all_feeds)
        own = None if needs_all_feeds else write(sides.target, timeout=of_target)
        true = pending.result()
        _refuse_if_not_comparable(true.outcome, own.outcome if own else Outcome(), sides)
        generation.refuse_if_no_text(true, decoder, name)
        prepare.refuse_other_shapes(list(true.feeds), sides.side)
        actual = generation.up_to_parting(own, true, decoder) if own else None
        if actual is None or not _is_enough(actual, true, sides):
            actual = generation.follow_text(sides.target, decoder, true, of_target)
            _refuse_if_not_comparable(true.outcome, actual, sides)
        score = _score_steps(actual, true, sides)
        picks = score.figures[decoder.logits].picks if score.figures else ()
        partings = find_partings(name, true.tokens, picks, own.tokens if own else ())
        is_right = (
            not actual.fault and sides.comparator.metric.ruling(score, sides.comparator.tolerance) is not Ruling.WRONG
        )
        errors = {output: figures.relative_error for output, figures in score.figures.items()}
        yield SampleResult(name, is_right, errors, actual.fault, is_whole_file, score, partings=partings)


def _is_enough(actual: Outcome, true: Written, sides: _Sides) -> bool:
    """Return whether the steps up to the parting decide. After a near tie, a later token could still be wrong."""
    if actual.fault or len(actual.runs) == len(true.feeds):
        return True
    metric = sides.comparator.metric
    ruling = metric.ruling(_score_steps(actual, true, sides), sides.comparator.tolerance)
    return metric.judges_text and len(true.tokens) == 1 and ruling is Ruling.WRONG


def _score_steps(actual: Outcome, true: Written, sides: _Sides) -> Score:
    comparator = sides.comparator.with_metric(feeds=true.feeds)
    return sum(comparator.scores(sides.user_model.case, true.outcome, actual), Score())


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
    if not options.inputs and not options.prompt:
        yield NamedSample("generated inputs", dict(generated))
    for number, sample in enumerate(prepare.read_samples(user_model.file, options)):
        # A generated state is only the start of a sequence.
        added = {name: array for name, array in generated.items() if not (number and name in user_model.file.state)}
        yield sample._replace(arrays={**added, **sample.arrays})


def _refuse_if_not_comparable(expected: Outcome, actual: Outcome, sides: _Sides) -> None:
    """Raise UsageError if a side has failed for a reason other than the model, or has not used its provider."""
    reference, names = sides.comparator.reference, sides.user_model.names
    assert reference
    for outcome, runner in ((expected, reference), (actual, sides.target.runner)):
        if outcome.fault and (outcome.fault.stage != "run" or outcome.fault.tells_nothing):
            prepare.refuse_if_not_a_failure(outcome.fault, runner, sides.comparator.timeout, names)
            prepare.refuse_if_unloadable(outcome.fault, runner.side, names)
    if not expected.fault:
        prepare.prove_placement(sides.side, actual)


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
        is_right = metric.ruling(score, comparator.tolerance) is not Ruling.WRONG
        seconds = expected.last_run_seconds, actual.last_run_seconds
        yield SampleResult(sample.name, is_right, errors, None, sample.is_whole_file, score, all_nan, seconds=seconds)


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
