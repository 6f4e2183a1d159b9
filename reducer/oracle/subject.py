"""Load the user's model, and settle what to feed it: their samples, or generated ones that it accepts."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import UsageError
from ..model import graph, tensors
from ..model.case import Case, Feed
from ..model.io import generate, inputs, state
from ..model.io import load as model_file
from ..model.io.inputs import NamedSample
from ..model.io.load import Original
from ..model.names import Names
from ..model.schemas import operator_key
from ..options import Options
from ..runtime import caches
from ..runtime.choose_runner import runner_for
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.runner import LARGE_MODEL_BYTES, Runner
from . import metric_flags
from .metric import Metric
from .refusals import reference_timeout, refuse_if_not_a_failure

TRIES_FOR_FINITE = 3


@dataclass(frozen=True)
class Subject:
    """The user's model with its inputs. All of it is private."""

    original: Original
    feeds: list[Feed]  # by the user's names
    generated: list[str]  # the inputs that we made up
    sample_names: list[str]
    case: Case  # the same under neutral names
    metric: Metric  # for that case

    @property
    def names(self) -> Names:
        return self.original.names

    def with_model(self, path: Path) -> "Subject":
        """Another model with the same inputs and outputs."""
        original = replace(model_file.load(path), state=self.original.state)
        case = replace(original.case(self.feeds), runtime_schemas=self.case.runtime_schemas)
        return replace(
            self, original=original, case=case, metric=replace(self.metric, users_name=original.names.restore)
        )


def load(options: Options, plan: Plan, pool: Pool) -> Subject:
    original = load_model(options, pool)
    samples = list(inputs.named_samples(options.inputs, input_ports(original)))
    if original.state and len(samples) < 2:
        raise UsageError("--state acts from the second sample on; give at least two with --inputs")
    subject = with_samples(original, samples, options, plan, pool)
    return _with_recorded_state(subject, runner_for(plan.recording[-1], "reference", pool), options.timeout)


def load_model(options: Options, pool: Pool) -> Original:
    original = model_file.load(options.model)
    if not original.loads_from_path or Case(original.neutral, ()).external_bytes > LARGE_MODEL_BYTES:
        # The target has started on a file that it cannot, or must not yet, hold.
        pool.stop_workers(only_role="target")
    return replace(original, state=state.parse(options.state, original.as_written.graph))


def with_samples(
    original: Original, samples: Sequence[NamedSample], options: Options, plan: Plan, pool: Pool
) -> Subject:
    recorders = [runner_for(side, "reference", pool) for side in plan.recording]
    with_outputs = [side for side in plan.targets[:1] if side.gives_outputs]
    targets = [runner_for(caches.for_any_model(side), "target", pool) for side in with_outputs]
    feeds, generated = _feeds(original, samples, options, [*recorders, *targets])
    case = original.case(feeds)
    if unknown := {operator_key(node) for node in graph.all_nodes(case.model) if not case.schema(node)}:
        case = replace(case, runtime_schemas=recorders[-1].schemas(unknown))
    fed = {name: port for name, port in input_ports(original).items() if name in feeds[0]}
    metric = metric_flags.parse(options, inputs.ports(original.as_written.graph.output), fed)
    metric = replace(metric, feeds=feeds, users_name=original.names.restore)
    return Subject(original, feeds, generated, [sample.name for sample in samples], case, metric)


def _with_recorded_state(subject: Subject, runner: Runner, timeout: float | None) -> Subject:
    """Put the reference's states into the feeds, so that a cut through the loop leaves every value as it was."""
    original = subject.original
    if not original.state:
        return subject
    positions, feeds = original.as_written_case([]).state_positions, list(subject.feeds)
    runs = runner.run(subject.case, reference_timeout(timeout)).runs
    for run, outputs in enumerate(runs[: len(feeds) - 1], 1):
        feeds[run] = {**feeds[run], **{name: outputs[position] for name, position in positions.items()}}
    case = replace(original.case(feeds), runtime_schemas=subject.case.runtime_schemas)
    return replace(subject, feeds=feeds, case=case, metric=replace(subject.metric, feeds=feeds))


def input_ports(original: Original) -> dict[str, inputs.Port]:
    main = original.as_written.graph
    known = inputs.ports((v for v in main.input if v.name in original.inputs), {t.name for t in main.initializer})
    for port in known.values():
        if port.required and not port.element_type:
            raise UsageError(f"the input '{port.name}' is not a plain tensor; export the model with tensor inputs")
    return known


def _feeds(
    original: Original, named: Sequence[inputs.NamedSample], options: Options, runners: Sequence[Runner]
) -> tuple[list[Feed], list[str]]:
    """The feeds by the user's names, and the inputs in them that we made up."""
    needed = {name: port for name, port in input_ports(original).items() if port.required}
    named = _with_defaults(named, original)
    samples = [sample.arrays for sample in named]
    shapes = generate.parse_shapes(options.shapes, needed)
    missing = [port for name, port in needed.items() if not samples or name not in samples[0]]
    if samples and (unsized := [port for port in missing if port.name not in shapes]):
        raise UsageError(f"the inputs lack '{unsized[0].name}'; add it to --inputs, or have it generated with --shape")
    for sample in named:
        if not sample.arrays.keys() <= samples[0].keys():
            raise UsageError(f"{sample.name} has an input that the first sample lacks; give the same names in each")
    if not missing:
        return list(samples or [{}]), []
    feeds = _accepted(original, samples or [{}], missing, shapes, runners, options)
    return feeds, [port.name for port in missing]


def _with_defaults(samples: Sequence[NamedSample], original: Original) -> list[NamedSample]:
    """An input that some samples override gets its default in the others, so that all have the same names."""
    given = {name for sample in samples for name in sample.arrays}
    overridden = [tensor for tensor in original.as_written.graph.initializer if tensor.name in given]
    defaults = {tensor.name: tensors.to_array(tensor, original.folder) for tensor in overridden}
    return [
        sample._replace(arrays=sample.arrays | {name: defaults[name] for name in defaults.keys() - sample.arrays})
        for sample in samples
    ]


def _accepted(
    original: Original,
    samples: Sequence[Feed],
    missing: Sequence[inputs.Port],
    shapes: Mapping[str, Sequence[int]],
    runners: Sequence[Runner],
    options: Options,
) -> list[Feed]:
    """The first guess that runs, and if possible gives finite outputs."""
    complaint = None
    for runner in runners:
        ran: list[list[Feed]] = []
        for guess in generate.guesses(missing, shapes, options.seed, options.shares_shapes):
            feeds: list[Feed] = [{**sample, **guess} for sample in samples]
            outcome = runner.run(original.case(feeds[:1]), reference_timeout(options.timeout))
            if outcome.fault and outcome.fault.out_of_resources and not (ran or complaint):
                refuse_if_not_a_failure(outcome.fault, runner, options.timeout, original.names)
            if outcome.fault and outcome.fault.stage != "run":
                break
            if outcome.fault and outcome.fault.kind == "error":
                complaint = complaint or outcome.fault.text
                continue
            if all(np.isfinite(array).all() for run in outcome.runs for array in run if array.dtype.kind == "f"):
                return feeds
            ran.append(feeds)
            if len(ran) == TRIES_FOR_FINITE:
                break
        if ran:
            return ran[0]
        if complaint:
            said = original.names.quote(complaint)
            raise UsageError(f"the model accepts none of the generated inputs ({said}); give --inputs or --shape")
    guess = next(generate.guesses(missing, shapes, options.seed))  # no side loads the model, so any feed will do
    return [{**sample, **guess} for sample in samples]
