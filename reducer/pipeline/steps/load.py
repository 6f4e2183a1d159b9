"""Load the user's model, and settle what to feed it."""

from dataclasses import dataclass, replace

from ...model import graph
from ...model.case import Case, Feed
from ...model.io import load as model_file
from ...model.io.load import Original
from ...model.names import Names
from ...model.schemas import operator_key
from ...options import Options
from ...oracle import feeds as feeding
from ...runtime import caches
from ...runtime.defaults import Plan
from ...runtime.pool import Pool
from ...runtime.runner import LARGE_MODEL_BYTES
from ...runtime.runners import runner_for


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
    original = model_file.load(options.model)
    if not original.loads_from_path or Case(original.neutral, ()).external_bytes > LARGE_MODEL_BYTES:
        # The target has started on a file that it cannot, or must not yet, hold.
        pool.stop_workers(keep_role="reference")
    recorders = [runner_for(side, "reference", pool) for side in plan.recording]
    with_outputs = [side for side in plan.targets[:1] if side.gives_outputs]
    targets = [runner_for(caches.for_any_model(side), "target", pool) for side in with_outputs]
    feeds, generated, sample_names = feeding.choose(original, options, [*recorders, *targets])
    case = original.case(feeds)
    if unknown := {operator_key(node) for node in graph.all_nodes(case.model) if not case.schema(node)}:
        case = replace(case, runtime_schemas=recorders[-1].schemas(unknown))
    return Subject(original, feeds, generated, sample_names, case)
