"""Hand the audit what it must look for, and stop on a hit."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..errors import NotShareable
from ..model import graph
from ..model.case import Case
from ..privacy import clean, disclosure, rebuild
from ..privacy.audit import Allowed, Secrets, audit
from ..runtime import machine
from ..values import slots
from .job import Job


def private_texts(job: Job) -> list[str]:
    """Paths, commands and settings of this run."""
    sides = [side for side in (job.plan.reference, *job.plan.targets) if side]
    withheld = [value for side in sides for _, value in clean.public_side(side).withheld]
    places = [job.pool.folder, job.original.path.resolve(), job.original.path.resolve().parent, job.original.folder]
    texts = [*map(str, places), *withheld, *(side.python for side in sides), job.options.check or ""]
    return [text for text in texts if text]


def secrets(job: Job, activations: Sequence[np.ndarray] = ()) -> Secrets:
    original = job.original
    texts = [*private_texts(job), original.path.name, original.path.stem]
    return Secrets(original.as_written, original.folder, job.feeds, activations, texts, job.options.forbid)


def refuse_leaks(
    job: Job,
    files: Mapping[str, bytes],
    private: Secrets,
    shared: Case,
    results: Sequence[np.ndarray] = (),
    folder: Path = Path(),
) -> None:
    options = job.options
    values = [array for slot in slots.slots(shared) for array in disclosure.unchanged(slot)]
    values += disclosure.real_values(shared) if options.allow_real_values else []
    public = [f"{key} {schema}" for key, schema in shared.runtime_schemas.items()]
    public += [str(item) for array in values if array.dtype.kind == "U" for item in array.flat]
    public += [fact for side in job.plan.targets for fact in (side.provider, *machine.describe(side.provider).values())]
    public += [job.outputs.public(".onnx.data").name]  # a large model points at it
    if options.allow_custom_ops:
        public += rebuild.custom_operators(shared)
        public += [a.name for node in graph.all_nodes(shared.model) if not shared.schema(node) for a in node.attribute]
    if hits := audit(files, private, Allowed(values, results, public), folder):
        more = f", and {len(hits) - 3} more" * (len(hits) > 3)
        raise NotShareable(f"the audit found {'; '.join(hits[:3])}{more}")
