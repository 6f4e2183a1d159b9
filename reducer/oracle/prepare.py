"""Load the user's model, and settle what to feed it: their samples, or generated ones that it accepts.

The functions at the end refuse trouble that is no failure of the model, and say how long a side may take before that
counts as a hang.
"""

import contextlib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
from onnx import ModelProto

from ..errors import SideCannotStart, Unloadable, UsageError
from ..model import generate, graph, inputs, state, tensors
from ..model import load as model_file
from ..model.case import Case, Feed
from ..model.decoder import Decoder
from ..model.graph import operator_key
from ..model.inputs import NamedSample
from ..model.language import Language
from ..model.load import ModelFile
from ..model.names import Names
from ..options import Options, TorchModel
from ..runtime import side_settings
from ..runtime.defaults import Plan
from ..runtime.pool import Pool
from ..runtime.runner import LARGE_MODEL_BYTES, Fault, Outcome, Runner
from ..runtime.runners import runner_for
from ..runtime.sides import Side
from ..standalone.state import next_state, with_state
from .metric import Metric
from .metric_options import parse_metric

TRIES_FOR_FINITE = 3

HANG_AFTER_WITHOUT_REFERENCE = 600


@dataclass(frozen=True)
class UserModel:
    """A user model is the user's file with its inputs and its metric. All of it is private."""

    file: ModelFile
    feeds: list[Feed]  # by the user's names
    generated: list[str]  # the inputs that we made up
    sample_names: list[str]
    case: Case  # the model and its feeds under neutral names
    metric: Metric  # for that case

    @property
    def names(self) -> Names:
        return self.file.names

    def with_file(self, other: ModelFile) -> "UserModel":
        """Return this user model with another file, which has the same inputs and outputs."""
        file = replace(other, state=self.file.state)
        case = replace(file.case(self.feeds), runtime_schemas=self.case.runtime_schemas)
        return replace(self, file=file, case=case, metric=replace(self.metric, users_name=file.names.restore))

    def with_feeds(self, feeds: list[Feed]) -> "UserModel":
        case = replace(self.file.case(feeds), runtime_schemas=self.case.runtime_schemas)
        return replace(self, feeds=feeds, case=case, metric=replace(self.metric, feeds=feeds))


def load_user_model(options: Options, plan: Plan, pool: Pool, mended: ModelProto | None = None) -> UserModel:
    """Load the user's model with all its samples. With --generate, each sample is the first step of a text.

    A `mended` model takes the place of the one in the user's file.
    """
    file = load_model_file(options, pool, mended)
    user_model = make_user_model(file, list(read_samples(file, options)), options, plan, pool)
    for name, mask in user_model.metric.masks.items():
        if not any(mask.marks(feed).any() for feed in user_model.feeds):
            raise UsageError(f"the mask '{mask.input}' leaves nothing of '{name}'; check --mask and --padding")
    if options.generate:
        return user_model
    if file.state and len(user_model.feeds) < 2:
        raise UsageError("--state acts from the second sample on; give at least two with --inputs")
    return record_state(user_model, plan, pool, options.timeout)


def load_model_file(options: Options, pool: Pool, mended: ModelProto | None = None) -> ModelFile:
    file = model_file.load(options.model, mended)
    if not file.loads_from_path or Case(file.neutral, ()).external_bytes > LARGE_MODEL_BYTES:
        # The target has begun to load the file, but cannot load it, or must not yet hold it in memory.
        pool.stop_workers(only_role="target")
    named = state.parse(options.state, file.as_written.graph)
    return replace(file, state=state.likely(file.as_written.graph) | named if options.generate else named)


def read_samples(file: ModelFile, options: Options) -> Iterator[NamedSample]:
    """Yield the user's samples, each read when it is needed. A prompt is completed to the first feed of its text."""
    known = input_ports(file)
    samples = inputs.named_samples(options.inputs, known | dropped_ports(file, options))
    samples = (one._replace(arrays={name: one.arrays[name] for name in known if name in one.arrays}) for one in samples)
    if not options.generate and not options.prompt:
        return state.without_repeated_start(samples, file.state)
    decoder = _as_decoder(file, options)
    if options.prompt:
        given = samples if options.inputs else iter([NamedSample("", {})])
        samples = decoder.with_prompts(given, options.prompt, is_continued=bool(options.generate))
    return (sample._replace(arrays=dict(decoder.feed(decoder.first_step(sample.arrays)))) for sample in samples)


def dropped_ports(file: ModelFile, options: Options) -> dict[str, inputs.Port]:
    """Return the inputs that the user has given besides the model's own, for a PyTorch original alone.

    The tracing exporter drops an input that it has not seen used. Where an input is missing too, a name is misspelt.
    """
    known = input_ports(file)
    required = [name for name, port in known.items() if port.required]
    if not isinstance(options.original, TorchModel) or not required:
        return {}
    given = {}
    with contextlib.suppress(UsageError):  # reading them with the model's own ports gives the better message
        given = inputs.undeclared_ports(options.inputs, required[0])
    return {name: port for name, port in given.items() if name not in known} if given.keys() >= set(required) else {}


def _as_decoder(file: ModelFile, options: Options) -> Decoder:
    main = file.as_written.graph
    language = Language([path for path in (options.model, options.original) if isinstance(path, Path)])
    return Decoder(input_ports(file), inputs.ports(main.output), file.state or state.likely(main), language)


def make_user_model(
    file: ModelFile, samples: Sequence[NamedSample], options: Options, plan: Plan, pool: Pool
) -> UserModel:
    """Make a user model of a file and its samples. Inputs that are missing are generated."""
    recorders = [runner_for(side, "reference", pool) for side in plan.recording]
    with_outputs = [side for side in plan.targets[:1] if side.gives_outputs]
    targets = [runner_for(side_settings.for_any_model(side), "target", pool) for side in with_outputs]
    feeds, generated = _make_feeds(file, samples, options, [*recorders, *targets])
    case = file.case(feeds)
    if unknown := {operator_key(node) for node in graph.all_nodes(case.model) if not case.schema(node)}:
        case = replace(case, runtime_schemas=recorders[-1].schemas(unknown))
    fed = {name: port for name, port in input_ports(file).items() if name in feeds[0]}
    metric = parse_metric(options, file, fed, _as_decoder(file, options) if options.generate else None)
    metric = replace(metric, feeds=feeds, users_name=file.names.restore)
    return UserModel(file, feeds, generated, [sample.name for sample in samples], case, metric)


def record_state(user_model: UserModel, plan: Plan, pool: Pool, timeout: float | None) -> UserModel:
    """Put the reference's states into the feeds, so that a cut through the loop leaves every value as it was."""
    file = user_model.file
    if not file.state:
        return user_model
    runs = runner_for(plan.recording[-1], "reference", pool).run(user_model.case, reference_timeout(timeout)).runs
    positions, feeds = file.as_written_case([]).state_positions, list(user_model.feeds)
    for run in range(1, len(feeds)):
        if run <= len(runs):
            feeds[run] = with_state(feeds[run], next_state(feeds[run - 1], runs[run - 1], positions))
        else:  # the reference has failed before this run
            feeds[run] = {**feeds[run - 1], **feeds[run]}
    return user_model.with_feeds(feeds)


def input_ports(file: ModelFile) -> dict[str, inputs.Port]:
    """Return the model's inputs by name. Raise UsageError if a required one is not a plain tensor."""
    main = file.as_written.graph
    known = inputs.ports((v for v in main.input if v.name in file.inputs), {t.name for t in main.initializer})
    for port in known.values():
        if port.required and not port.element_type:
            raise UsageError(f"the input '{port.name}' is not a plain tensor; export the model with tensor inputs")
    return known


def _make_feeds(
    file: ModelFile, named: Sequence[inputs.NamedSample], options: Options, runners: Sequence[Runner]
) -> tuple[list[Feed], list[str]]:
    """Return the feeds by the user's names, and the names of the inputs that we generated."""
    needed = {name: port for name, port in input_ports(file).items() if port.required}
    named = _with_defaults(named, file)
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
    feeds = _generate_accepted_feeds(file, samples or [{}], missing, shapes, runners, options)
    return feeds, [port.name for port in missing]


def _with_defaults(samples: Sequence[NamedSample], file: ModelFile) -> list[NamedSample]:
    """Return the samples with the same names in each: an input that only some override gets its default in the rest."""
    given = {name for sample in samples for name in sample.arrays}
    overridden = [tensor for tensor in file.as_written.graph.initializer if tensor.name in given]
    defaults = {tensor.name: tensors.to_array(tensor, file.folder) for tensor in overridden}
    return [
        sample._replace(arrays=sample.arrays | {name: defaults[name] for name in defaults.keys() - sample.arrays})
        for sample in samples
    ]


def _generate_accepted_feeds(
    file: ModelFile,
    samples: Sequence[Feed],
    missing: Sequence[inputs.Port],
    shapes: Mapping[str, Sequence[int]],
    runners: Sequence[Runner],
    options: Options,
) -> list[Feed]:
    """Return feeds with the first generated inputs that the model runs on, if possible with finite outputs."""
    complaint = None
    for runner in runners:
        ran: list[list[Feed]] = []
        for guess in generate.guesses(missing, shapes, options.seed, options.shares_shapes):
            feeds: list[Feed] = [{**sample, **guess} for sample in samples]
            outcome = runner.run(file.case(feeds[:1]), reference_timeout(options.timeout))
            if outcome.fault and outcome.fault.out_of_resources and not (ran or complaint):
                refuse_if_not_a_failure(outcome.fault, runner, options.timeout, file.names)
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
            said = file.names.quote(complaint)
            raise UsageError(f"the model accepts none of the generated inputs ({said}); give --inputs or --shape")
    guess = next(generate.guesses(missing, shapes, options.seed))  # no side loads the model, so any feed will do
    return [{**sample, **guess} for sample in samples]


def reference_timeout(given: float | None) -> float:
    """Return the seconds that the reference's first run may take.

    There is no earlier run to scale that from, and the reference may be far slower than the target.
    """
    return 10 * (given or HANG_AFTER_WITHOUT_REFERENCE)


def target_timeout(side: Side, expected: Outcome | None) -> float:
    """Return the seconds that the target may take, scaled from the reference's time if there is one."""
    patience = side.facts.patience
    if expected is None:
        return max(patience.seconds, HANG_AFTER_WITHOUT_REFERENCE)
    return patience.seconds + patience.times_reference * expected.seconds


def refuse_if_not_a_failure(fault: Fault, runner: Runner, timeout: float | None, names: Names) -> None:
    """Raise if the fault says nothing about the model, as when memory has run out."""
    if fault.out_of_resources:
        raise UsageError(
            f"the {runner.role} ran out of memory or disk, or was killed ({names.quote(fault.text)}); "
            "free some, or use smaller inputs"
        )
    if fault.kind == "unknown" and runner.side.engine.has_sessions:
        raise UsageError(f"'{runner.side}' cannot be tried on this model: {fault.text}")
    if fault.kind == "unknown":
        raise UsageError("the --check command exits 125 on the model, or fails without matching --match; check both")
    if fault.stage != "run" or fault.kind == "check":
        runner.prove_alive(timeout)


def refuse_if_unloadable(fault: Fault, side: Side, names: Names) -> None:
    """Raise UsageError with advice if the fault is one of the engine's known reasons not to load a model."""
    for pattern, fix in side.engine.unloadable.items():
        if re.search(pattern, fault.text, re.IGNORECASE):
            raise Unloadable(f"{side.engine.label} cannot load the model ({names.quote(fault.text)}); {fix}")


def prove_placement(side: Side, actual: Outcome) -> None:
    """Raise SideCannotStart if the target's provider took none of the model's nodes."""
    if actual.providers and side.provider not in actual.providers:
        raise SideCannotStart(
            f"the target '{side}' took none of the model's nodes, which ran on {', '.join(actual.providers)}; "
            "choose another --target"
        )


def refuse_other_shapes(feeds: list[Feed], side: Side) -> None:
    """Raise UsageError if the samples differ in shape, on a side that replays its first run."""
    if side.replays_graph and any(
        array.shape != feeds[0].get(name, array).shape for feed in feeds for name, array in feed.items()
    ):
        raise UsageError(
            f"with {side.facts.graph_switch}, each run replays the first, but your samples differ in shape; "
            "give samples of one shape, or leave that option out"
        )
