"""Make out the receipt, hand the audit what it must look for, and stop on a hit."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from ..errors import NotShareable
from ..model import graph
from ..model.case import Case
from ..privacy import clean, rebuild, receipt
from ..privacy.audit import Allowed, Secrets, audit
from ..privacy.rebuild import Rebuilt
from ..privacy.receipt import Item
from ..report import fixed_text, wording
from ..runtime import machine
from ..values import policy
from ..values.slots import Slot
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


def users_name(job: Job, rebuilt: Rebuilt, shared_name: str) -> str:
    """For a name, or an OWNER.ATTRIBUTE, in the shared files."""
    sources = (rebuilt.sources.get(part, part).removeprefix("dimension ") for part in shared_name.split("."))
    return job.original.names.restore(".".join(sources))


def users_place(job: Job, slot: Slot) -> str:
    """A slot of the search, and the node that reads it."""
    restore = job.original.names.restore
    if not slot.uses:
        return f"'{restore(slot.key)}'"
    node = slot.uses[0].node
    name = slot.uses[0].operand if slot.place == "attribute" else restore(slot.key)
    return f"'{name}' of the {node.op_type} node '{restore(node.name)}'"


def full_receipt(job: Job, rebuilt: Rebuilt, shared: Case, private: Secrets) -> list[Item]:
    items = [*receipt.items(shared), *receipt.coincidences(shared, private.holds)]
    return [replace(item, yours=users_name(job, rebuilt, item.where)) for item in items]


def refuse_leaks(
    job: Job,
    files: Mapping[str, bytes],
    private: Secrets,
    shared: Case,
    items: Sequence[Item],
    results: Sequence[np.ndarray] = (),
    folder: Path = Path(),
) -> None:
    real = [item for item in items if item.reason == policy.REAL and not job.options.allow_real_values]
    listed = [item for item in items if item.reason not in (receipt.SHAPE, receipt.STATISTIC)]
    numbers: dict[str, np.ndarray] = {}
    for item in listed:
        if item.values.dtype.kind != "U":
            numbers[item.where] = np.append(numbers.get(item.where, ()), item.values)
    words = [text for item in listed if item.values.dtype.kind == "U" for text in item.texts]
    sizes = [item.values for item in items if item.reason == receipt.SHAPE]
    allowed = Allowed(numbers, [*results, *sizes], [*words, *_public_texts(job, shared)], fixed_text.by_suffix())
    hits = [f"values of an original tensor, or of no recipe, in {item.where}" for item in real]
    hits += audit(files, private, allowed, folder)
    if hits:
        raise NotShareable(f"the audit found {wording.some(hits, 3)}")


def _public_texts(job: Job, shared: Case) -> list[str]:
    public = [f"{key} {schema}" for key, schema in shared.runtime_schemas.items()]
    public += [fact for side in job.plan.targets for fact in (side.provider, *machine.describe(side.provider).values())]
    public += [job.outputs.public(".onnx.data").name]  # a large model points at it
    if job.options.allow_custom_ops:
        public += rebuild.custom_operators(shared)
        public += [a.name for node in graph.all_nodes(shared.model) if not shared.schema(node) for a in node.attribute]
    return public
