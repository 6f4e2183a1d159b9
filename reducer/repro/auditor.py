"""Audit the files that are to be shared: list what they disclose, and refuse them if they hold anything private."""

import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from ..errors import NotShareable
from ..model import graph
from ..model.case import Case, Feed
from ..model.load import ModelFile
from ..model.names import Names
from ..options import Options
from ..privacy import rebuild, receipt
from ..privacy.audit import Allowed, Secrets, audit
from ..privacy.rebuild import Rebuilt
from ..privacy.receipt import Item
from ..privacy.text import own_to, public_message, public_side
from ..report import own_words, wording
from ..runtime import machine
from ..runtime.sides import Side
from ..standalone.gauges import processor_name
from ..values import policy
from ..values.slots import Slot

HITS_NAMED = 3


@dataclass(frozen=True)
class Auditor:
    """An Auditor knows what is private in one run of a command."""

    file: ModelFile
    sides: Sequence[Side]
    options: Options
    work_folder: Path

    def public_message(self, message: str, repro: Case) -> str:
        """Return what may be shared of an engine's message about a repro."""
        return public_message(message, own_to(repro), self._private_texts(), self.options.forbid)

    def secrets(self, feeds: Sequence[Feed], activations: Sequence[np.ndarray] = ()) -> Secrets:
        """Return all that the audit must look for: the user's model, these values, and private texts."""
        file = self.file
        texts = [*self._private_texts(), file.path.name, file.path.stem]
        return Secrets(file.as_written, file.folder, feeds, activations, texts, self.options.forbid)

    def audit(
        self,
        files: Mapping[str, bytes],
        rebuilt: Rebuilt,
        shared: Case,
        secrets: Secrets,
        results: Sequence[np.ndarray] = (),
        message: str = "",
    ) -> list[Item]:
        """Return the receipt for these files. Raise NotShareable if they hold anything else of the user's.

        `shared` is the case as it was read back from the files. They may print the repro's `results` and the engine's
        `message`.
        """
        items = [*receipt.items(shared), *receipt.coincidences(shared, secrets.holds)]
        hits = []
        if not self.options.allow_real_values:
            real = [item for item in items if item.reason == policy.REAL]
            hits += [f"values of an original tensor, or of no recipe, in {item.where}" for item in real]
        allowed = replace(_allowed(items, results, self._public_texts(shared)), message=message)
        hits += audit(files, secrets, allowed, shared.folder)
        if hits:
            raise NotShareable(f"the audit found {wording.some(hits, HITS_NAMED)}")
        return [replace(item, yours=users_name(item.where, rebuilt, self.file.names)) for item in items]

    def _private_texts(self) -> list[str]:
        """Return the paths, commands and settings that must not be shared."""
        model = self.file.path.resolve()
        texts = [str(path) for path in (self.work_folder, model, model.parent, self.file.folder)]
        for side in self.sides:
            texts += [value for _, value in public_side(side).withheld]
            texts += [side.python, side.option("browser"), side.check.command if side.check else ""]
        return [text for text in texts if text]

    def _public_texts(self, shared: Case) -> list[str]:
        """Return the texts that the shared files may hold even if the user's model holds them too."""
        texts = [f"{key} {schema}" for key, schema in shared.runtime_schemas.items()]
        for side in self.sides:
            here = machine.describe(side.facts, {}, {})
            texts += [side.provider, side.facts.label, side.facts.full_name, side.engine.label]
            texts += [here.system, here.os, here.cpu, *here.libraries, *here.libraries.values()]
        texts.append(processor_name())
        texts.append(f"{self.options.out.name}.data")  # a large model points at it
        if self.options.allow_custom_ops:
            custom_nodes = [node for node in graph.all_nodes(shared.model) if not shared.schema(node)]
            texts += rebuild.custom_operators(shared)
            texts += [attribute.name for node in custom_nodes for attribute in node.attribute]
        return texts


def prepare_in_background(secrets: Secrets) -> None:
    """Fill the audit's caches while the caller waits for workers.

    Our own words are not among them: they are parsed from source, and Python 3.11 cannot parse in two threads at once.
    """
    threading.Thread(target=lambda: (secrets.words, secrets.pool), daemon=True).start()


def users_name(shared_name: str, rebuilt: Rebuilt, names: Names) -> str:
    """Return the user's name for a name, or an OWNER.ATTRIBUTE, in the shared files."""
    sources = (rebuilt.sources.get(part, part).removeprefix("dimension ") for part in shared_name.split("."))
    return names.restore(".".join(sources))


def users_place(slot: Slot, names: Names) -> str:
    """Describe a slot, and the node that reads it, by the user's names."""
    if not slot.uses:
        return f"'{names.restore(slot.key)}'"
    use = slot.uses[0]
    name = use.operand if slot.place == "attribute" else names.restore(slot.key)
    return f"'{name}' of the {use.node.op_type} node '{names.restore(use.node.name)}'"


def _allowed(items: Sequence[Item], results: Sequence[np.ndarray], public_texts: Sequence[str]) -> Allowed:
    """Return the numbers and texts that the audit lets pass: those on the receipt, and those that are given."""
    numbers: dict[str, np.ndarray] = {}
    printed, texts = list(results), list(public_texts)
    for item in items:
        if item.reason == receipt.SHAPE:
            printed.append(item.values)
        elif item.reason == receipt.STATISTIC:
            continue
        elif item.values.dtype.kind == "U":
            texts += item.texts
        else:
            numbers[item.where] = np.append(numbers.get(item.where, ()), item.values)
    return Allowed(numbers, printed, texts, own_words.by_suffix())
