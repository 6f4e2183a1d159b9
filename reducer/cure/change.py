"""A change: something done to a side or a model. Changes add up.

A node is known by its first output, since a file need not name its nodes. Each edit keeps what the model computes.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from onnx import ModelProto, TensorProto

from ..model import graph
from ..model.case import Case
from ..model.graph import key_of
from ..oracle.run import Run
from ..runtime.providers import ON_CPU_KEY, Setting
from ..runtime.sides import Side
from . import mixed_precision, rewrites

ON_CPU = "_on_cpu"
USABLE_PATTERN = re.compile(r"[\w./:-]+")


@dataclass(frozen=True)
class Change:
    added: tuple[Setting, ...] = ()
    removed: tuple[str, ...] = ()  # keys of settings
    rewritten: tuple[tuple[str, str], ...] = ()  # a node, and the name of a rewrite
    in_float32: tuple[str, ...] = ()
    others_in: tuple[int, ...] = ()  # a type of 16 bits, for all other nodes
    on_cpu: tuple[str, ...] = ()
    # Their results are recorded on the reference. That cures nothing, but shows what else is wrong. By nodes' names.
    pinned: tuple[str, ...] = ()

    def __add__(self, later: "Change") -> "Change":
        parts = zip(astuple(self), astuple(later))
        return Change(*(tuple(dict.fromkeys([*ours, *theirs])) for ours, theirs in parts))

    def __bool__(self) -> bool:
        return any(astuple(self))

    @property
    def settings(self) -> "Change":
        """The part of it that needs no other model."""
        return Change(self.added, self.removed)

    @property
    def spares_optimizers(self) -> bool:
        return any(key in ("opt", "disable") for key, _ in self.added)

    def on_side(self, side: Side) -> Side:
        return side.without(self.removed).with_settings(self.added)

    def renamed(self, rename: Callable[[str], str]) -> "Change":
        return replace(
            self,
            rewritten=tuple((rename(node), rewrite) for node, rewrite in self.rewritten),
            in_float32=tuple(map(rename, self.in_float32)),
            on_cpu=tuple(map(rename, self.on_cpu)),
        )

    def on_model(self, source: ModelProto, folder: Path, types: Mapping[str, int]) -> tuple[ModelProto, "Change"]:
        """The edited model, and the settings that it needs. Raises CannotRewrite."""
        model, settings = graph.copy_of(source), self.settings
        if self.rewritten:
            rewrites.apply(model, dict(self.rewritten))
        if self.on_cpu:
            settings += Change(added=(_move_to_cpu(model, set(self.on_cpu)),))
        for element_type in self.others_in:
            mixed_precision.narrow(model, element_type, set(self.in_float32), types)
        if self.in_float32:
            mixed_precision.widen(model, set(self.in_float32), types, folder)
        return model, settings

    def applied(self, run: Run, case: Case) -> tuple[Run, Case]:
        """To the run's target, and to a case. Raises CannotRewrite."""
        if self == self.settings:
            return run.on(self.on_side(run.target.side)), case
        model, settings = self.on_model(case.model, case.folder, value_types(run, case) if self.in_float32 else {})
        return run.on(settings.on_side(run.target.side)), case.edited(model)


def value_types(run: Run, case: Case) -> dict[str, int]:
    """The element type of each value in the main graph, but for sizes in float32, which must stay exact."""
    main = case.model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in main.input}
    types |= {tensor.name: tensor.data_type for tensor in main.initializer} | run.recorder.types(case)
    return {name: found for name, found in types.items() if found != TensorProto.FLOAT or name not in case.from_shapes}


def _move_to_cpu(model: ModelProto, nodes: Collection[str]) -> Setting:
    """The setting that places these nodes. It matches parts of names, so a name that is part of another gets a tag."""
    names = [node.name for node in graph.all_nodes(model)]
    patterns = []
    for node in model.graph.node:
        if key_of(node) not in nodes:
            continue
        if USABLE_PATTERN.fullmatch(node.name) and len([name for name in names if node.name in name]) == 1:
            patterns.append(node.name)
        else:
            node.name = (node.name or key_of(node)) + ON_CPU
            patterns.append(ON_CPU)
    return ON_CPU_KEY, f"cpu({','.join(dict.fromkeys(patterns))})"
