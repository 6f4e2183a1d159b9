"""Load the user's model, and settle what to feed it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from ..errors import UsageError
from ..model import graph
from ..model.case import Case, Feed
from ..model.io import inputs, state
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
from . import feeds as feeding
from .refusals import reference_timeout


@dataclass(frozen=True)
class Subject:
    """The user's model with its inputs. All of it is private."""

    original: Original
    feeds: list[Feed]  # by the user's names
    generated: list[str]  # the inputs that we made up
    sample_names: list[str]
    case: Case  # the same under neutral names

    @property
    def names(self) -> Names:
        return self.original.names


def load(options: Options, plan: Plan, pool: Pool) -> Subject:
    original = load_model(options, pool)
    samples = list(inputs.named_samples(options.inputs, feeding.input_ports(original)))
    if original.state and len(samples) < 2:
        raise UsageError("--state acts from the second sample on; give at least two with --inputs")
    subject = with_samples(original, samples, options, plan, pool)
    return _with_recorded_state(subject, runner_for(plan.recording[-1], "reference", pool), options.timeout)


def load_model(options: Options, pool: Pool) -> Original:
    original = model_file.load(options.model)
    if not original.loads_from_path or Case(original.neutral, ()).external_bytes > LARGE_MODEL_BYTES:
        # The target has started on a file that it cannot, or must not yet, hold.
        pool.stop_workers(keep_role="reference")
    return replace(original, state=state.parse(options.state, original.as_written.graph))


def with_samples(
    original: Original, samples: Sequence[NamedSample], options: Options, plan: Plan, pool: Pool
) -> Subject:
    recorders = [runner_for(side, "reference", pool) for side in plan.recording]
    with_outputs = [side for side in plan.targets[:1] if side.gives_outputs]
    targets = [runner_for(caches.for_any_model(side), "target", pool) for side in with_outputs]
    feeds, generated, sample_names = feeding.choose(original, samples, options, [*recorders, *targets])
    case = original.case(feeds)
    if unknown := {operator_key(node) for node in graph.all_nodes(case.model) if not case.schema(node)}:
        case = replace(case, runtime_schemas=recorders[-1].schemas(unknown))
    return Subject(original, feeds, generated, sample_names, case)


def _with_recorded_state(subject: Subject, runner: Runner, timeout: float | None) -> Subject:
    """Put the reference's states into the feeds, so that a cut through the loop leaves every value as it was."""
    original = subject.original
    if not original.state:
        return subject
    positions, feeds = original.as_written_case([]).state_positions, list(subject.feeds)
    runs = runner.run(subject.case, reference_timeout(timeout)).runs
    for run, outputs in enumerate(runs[: len(feeds) - 1], 1):
        feeds[run] = {**feeds[run], **{name: outputs[position] for name, position in positions.items()}}
    return replace(
        subject, feeds=feeds, case=replace(original.case(feeds), runtime_schemas=subject.case.runtime_schemas)
    )
