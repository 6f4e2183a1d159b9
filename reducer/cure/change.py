"""A change: something done to a side or a model. Changes add up.

A node is known by its first output, since a file need not name its nodes. Each edit keeps what the model computes.
"""

import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import astuple, dataclass, replace
from pathlib import Path

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.edit.retype import TYPE_ATTRIBUTES
from ..model.graph import key_of
from ..oracle.run import Run
from ..runtime.providers import ON_CPU_KEY, Setting
from ..runtime.sides import Side
from . import rewrites

WIDE = "_float32"
ON_CPU = "_on_cpu"
USABLE_PATTERN = re.compile(r"[\w./:-]+")


@dataclass(frozen=True)
class Change:
    added: tuple[Setting, ...] = ()
    removed: tuple[str, ...] = ()  # keys of settings
    rewritten: tuple[tuple[str, str], ...] = ()  # a node, and the name of a rewrite
    in_float32: tuple[str, ...] = ()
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

    def on_model(self, source: ModelProto, folder: Path, half_types: Mapping[str, int]) -> tuple[ModelProto, "Change"]:
        """The edited model, and the settings that it needs. Raises CannotRewrite."""
        model, settings = graph.copy_of(source), self.settings
        if self.rewritten:
            rewrites.apply(model, dict(self.rewritten))
        if self.on_cpu:
            settings += Change(added=(_move_to_cpu(model, set(self.on_cpu)),))
        if self.in_float32:
            _widen(model, set(self.in_float32), half_types, folder)
        return model, settings

    def applied(self, run: Run, case: Case) -> tuple[Run, Case]:
        """To the run's target, and to a case. Raises CannotRewrite."""
        if self == self.settings:
            return run.on(self.on_side(run.target.side)), case
        model, settings = self.on_model(case.model, case.folder, half_types(run, case) if self.in_float32 else {})
        return run.on(settings.on_side(run.target.side)), case.edited(model)


def half_types(run: Run, case: Case) -> dict[str, int]:
    """The element type of each value in the main graph that is held in 16 bits."""
    main = case.model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in main.input}
    types |= {tensor.name: tensor.data_type for tensor in main.initializer} | run.recorder.types(case)
    return {name: found for name, found in types.items() if found in tensors.HALF_TYPES}


def _widen(model: ModelProto, nodes: Collection[str], half_types: Mapping[str, int], folder: Path) -> None:
    """Compute these nodes in float32. `half_types` has the element type of each value that is held in 16 bits.

    Between two of the nodes a value stays in float32, so a square that would overflow can still reach its Sqrt.
    """
    others = [node for node in model.graph.node if key_of(node) not in nodes]
    still_read = {*graph.output_names(model.graph), *(name for node in others for name in graph.reads(node))}
    wide = {name for node in model.graph.node if key_of(node) in nodes for name in node.output}
    edited: list[NodeProto] = []
    gone: set[str] = set()
    for node in model.graph.node:
        if key_of(node) not in nodes:
            edited.append(node)
            continue
        for name in dict.fromkeys(node.input):
            if name in half_types and name not in wide:
                edited.append(_cast(name, name + WIDE, TensorProto.FLOAT))
                wide.add(name)
        narrowed = [name for name in node.output if name in half_types]
        node.input[:] = [name + WIDE if name in half_types else name for name in node.input]
        node.output[:] = [name + WIDE if name in half_types else name for name in node.output]
        _widen_attributes(node, folder)
        edited.append(node)
        edited += [_cast(name + WIDE, name, half_types[name]) for name in narrowed if name in still_read]
        gone.update(name for name in narrowed if name not in still_read)
    graph.assign(model.graph.node, edited)
    graph.retain(model.graph.value_info, [value.name not in gone for value in model.graph.value_info])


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


def _cast(source: str, result: str, element_type: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], f"{result}_cast", to=element_type)


def _widen_attributes(node: NodeProto, folder: Path) -> None:
    for given in node.attribute:
        if given.name in TYPE_ATTRIBUTES and given.i in tensors.HALF_TYPES:
            given.i = TensorProto.FLOAT
        elif given.type == AttributeProto.TENSOR and given.t.data_type in tensors.HALF_TYPES:
            given.t.CopyFrom(tensors.to_tensor(given.t.name, tensors.to_array(given.t, folder), TensorProto.FLOAT))
