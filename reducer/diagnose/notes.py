"""Write notes on what the first runs show besides a cause: inputs, settings and where the nodes ran."""

from ..model import graph, inputs, state
from ..model.inputs import Sample
from ..model.tensors import is_all_nan
from ..options import Options
from ..oracle.metric import Metric
from ..oracle.prepare import UserModel
from ..report import measures, wording
from ..rounding.number_types import in_low_precision
from ..runtime import providers
from ..runtime.providers import ONNX_RUNTIME, Setting
from ..runtime.runner import Outcome
from ..runtime.sides import Side
from ..standalone.processes import command_line
from ..standalone.settings import runtime_variables
from .observed import match_observed
from .whole_model import WholeModel, run_as_written

INPUTS_NAMED = 6
STATES_NAMED = 2


def if_healthy(whole: WholeModel) -> list[str]:
    """Return the notes for a model with nothing to reduce."""
    user_model, notes = whole.user_model, [*on_placement(whole.side, whole.trial.actual), *_on_inputs(whole)]
    if whole.side.gives_outputs:
        notes += _not_tried(whole.side, bool(user_model.generated), in_low_precision(whole.comparator, user_model.case))
        notes += on_other_build(whole.side) + on_state(user_model) + _on_nan(whole)
    return notes


def on_other_build(side: Side) -> list[str]:
    """Return a note that names the browser's other implementation of WebGPU, which has bugs of its own."""
    if side.provider != providers.WEB or side.is_on_cpu:
        return []
    tried, other = ("native", "jsep") if side.option("build") == "native" else ("jsep", "native")
    return [f"This is about the WebGPU build {tried}. Not tried: the other one (add build={other} to the target)."]


def on_placement(side: Side, actual: Outcome | None) -> list[str]:
    """Return a note on how many nodes ran on each provider."""
    if not side.engine.optimizes or side.is_on_cpu or actual is None:
        return []
    counts, total = actual.node_counts, sum(actual.node_counts.values())
    if not counts:
        return [] if actual.fault else [f"This release does not tell which nodes {side.facts.label} has taken."]
    own = counts.get(side.provider, 0)
    if own == total:
        return [f"All nodes ran on {side.facts.label}."]
    others = [
        f"{count:,} on {providers.provider(name).label}" for name, count in counts.items() if name != side.provider
    ]
    unit = "nodes" if actual.placement else "nodes or fused partitions"
    return [f"{own:,} of {total:,} {unit} ran on {side.facts.label}, and {', '.join(others)}."]


def on_state(user_model: UserModel) -> list[str]:
    """Return a note that suggests --generate or --state, if an output looks like a state."""
    main = user_model.file.as_written.graph
    specs = [] if user_model.file.state else state.as_specs(state.likely(main), main)
    if not specs:
        return []
    flags = command_line([word for spec in specs[:STATES_NAMED] for word in ("--state", spec)])
    more = f", and so for {len(specs) - STATES_NAMED} more" if len(specs) > STATES_NAMED else ""
    note = f"Not tried: feeding each side its own state, which can drift. An output looks like one: {flags}{more}."
    is_decoder = "input_ids" in user_model.file.inputs
    return [f"{note} --generate 32 compares the texts that the sides write." if is_decoder else note]


def on_metric(metric: Metric) -> list[str]:
    """Return a note for each function of the user's that cannot fail, and one for texts that cannot end."""
    idle = [function.name for function in metric.functions if function.reads_nothing]
    notes = [f"Your function '{name}' never reads the outputs, so it only shows that the model runs." for name in idle]
    if metric.decoder and not metric.decoder.language.end_tokens:
        notes.append("No end token is known, so each text has its full length. generation_config.json would name it.")
    return notes


def on_skipped_files(options: Options) -> list[str]:
    skipped = [str(path) for path in inputs.skipped_files([*options.inputs], "input") if path.suffix != ".onnx"]
    return [f"These files are no samples, and were not read: {wording.some(skipped, 3)}."] if skipped else []


def if_failing(whole: WholeModel, observed: list[Sample]) -> list[str]:
    """Return the notes for a model that fails."""
    notes = [*on_placement(whole.side, whole.trial.actual), *_on_inputs(whole)]
    if whole.unvaried:
        notes.append("Your inputs pass. The failure came with a variation of them, fed later to the same session.")
    if fault := whole.reference_fault:
        notes.append(f"The reference cannot run the model either: {whole.user_model.names.quote(fault.text)}")
    if observed:
        notes.append(f"Your program's outputs match {match_observed(whole, whole.trial, observed).in_words}.")
    if variables := whole.side.provider_variables():
        notes.append(f"Set in the environment: {', '.join(variables)}; {_effect_of(variables, whole)}.")
    return notes


def output_errors(whole: WholeModel) -> dict[str, float]:
    """Return the worst relative error of each output, under the user's name for it."""
    errors, names = whole.errors(), graph.output_names(whole.user_model.file.as_written.graph)
    pairs = zip(names, whole.case.outputs) if errors else ()
    return {name: max(sample[neutral] for sample in errors) for name, neutral in pairs}


def checked_on(whole: WholeModel) -> str:
    """Return the words for the inputs that the model ran on."""
    user_model = whole.user_model
    if not user_model.sample_names:
        return "generated inputs"
    if user_model.metric.decoder:
        return f"the {wording.count(len(user_model.feeds), 'step')} of --generate"
    samples = f"your {wording.count(len(user_model.feeds), 'sample')}"
    return f"{samples}, with some inputs generated" if user_model.generated else samples


def tried(whole: WholeModel) -> list[str]:
    """Return the lines that say which runs the verdict rests on."""
    actual = whole.trial.actual
    if not whole.side.gives_outputs or actual is None:
        return []
    tolerance = measures.describe_tolerance(whole.comparator.metric, whole.comparator.tolerance)
    lines = [f"Your file ran on {checked_on(whole)}, in one session. {tolerance}"]
    if more := max(len(actual.runs) - len(whole.case.feeds), 0):
        lines.append(f"That session went on for {wording.count(more, 'run')}, in case a failure needs an earlier one.")
    if experiments := whole.comparator.target.sessions - 1:
        lines.append(f"The experiments behind the verdict took {wording.count(experiments, 'more session')}.")
    return lines


def passes_with(whole: WholeModel, settings: list[Setting]) -> bool:
    """Whether the user's own file is right on the target with these settings too."""
    if whole.unvaried:
        return False  # their inputs pass anyway
    runner = whole.comparator.target.on(whole.side.with_settings(settings))
    actual = run_as_written(runner, whole.user_model.file, whole.user_model.feeds, whole.comparator.timeout)
    runner.release()
    return whole.comparator.judge(whole.user_model.case, whole.trial.expected, actual).passed


def _not_tried(side: Side, generated: bool, half: bool) -> list[str]:
    untried = []
    if generated:
        untried.append("your real inputs (give --inputs)")
    if not half:
        untried.append("fp16")
    is_runtime = side.engine is ONNX_RUNTIME
    if is_runtime and side.feeding.get("io") != "binding":
        untried.append("I/O binding (add io=binding to the target)")
    if side.threads == 1 and not side.engine.takes_one_file:
        untried.append("several threads (add threads=4)")
    variables = ", ".join(f"{name}={value}" for name, value in runtime_variables().items())
    return [
        f"Not tried: {', '.join([*untried, 'the C API (see --check)' if is_runtime else 'other inputs'])}.",
        f"Set in the environment: {variables}." if variables else "No ORT_* variable is set.",
    ]


def _on_inputs(whole: WholeModel) -> list[str]:
    user_model = whole.user_model
    shapes = [f"{name}{list(user_model.feeds[0][name].shape)}" for name in user_model.generated]
    if len(shapes) > INPUTS_NAMED:
        shapes[INPUTS_NAMED:] = ["..."]
    notes = [f"The inputs were generated: {', '.join(shapes)}."] if shapes else []
    count = len(user_model.sample_names)
    if count < 2 or user_model.metric.decoder or whole.unvaried or not whole.relative_error:
        return notes
    if whole.trial.failure:
        worst = min(whole.trial.failure.run, count - 1)  # the run after the last sample repeats it
    else:
        relative_errors = [max(sample.values()) for sample in whole.errors()]
        worst = relative_errors.index(max(relative_errors))
    return [*notes, f"Of your {count} samples, the worst is {user_model.sample_names[worst]}."]


def _effect_of(variables: list[str], whole: WholeModel) -> str:
    if not whole.side.reads_variables:
        return f"{whole.side.facts.label} ignores them, since provider options are given"
    passes = passes_with(whole, [(f"env.{name}", "") for name in variables])
    return f"the failure {'goes away' if passes else 'stays'} without them"


def _on_nan(whole: WholeModel) -> list[str]:
    names, expected = graph.output_names(whole.user_model.file.as_written.graph), whole.trial.expected
    runs = expected.runs[: len(whole.user_model.feeds)] if expected else []
    unseen = list(dict.fromkeys(name for run in runs for name, array in zip(names, run) if is_all_nan(array)))
    unseen = [name for name in unseen if name not in whole.comparator.metric.ignored]
    if not unseen:
        return []
    return [f"These outputs are all NaN on the reference, and show nothing: {wording.some(unseen, 3)}."]
