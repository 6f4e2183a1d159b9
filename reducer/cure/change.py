"""A change is something done to a side or a model. Changes add up.

A node is known by its first output, since a file need not name its nodes. Each edit keeps what the model computes.

`widen` and `narrow` compute some nodes in another float type, between Casts. The model's inputs, outputs and weights
keep their types.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper

from ..model import graph, tensors, versions
from ..model.case import Case
from ..model.edits import TYPE_ATTRIBUTES
from ..model.graph import key_of, onnx_versions
from ..oracle.comparator import Comparator
from ..runtime.providers import ON_CPU_KEY, Setting
from ..runtime.sides import Side
from . import rewrites

ON_CPU = "_on_cpu"
USABLE_PATTERN = re.compile(r"[\w./:-]+")

Types = Mapping[str, int]  # the element type of each value that may get another


@dataclass(frozen=True)
class Change:
    """A change holds settings to add or remove, and the nodes to rewrite, retype, move to the CPU or pin."""

    added: tuple[Setting, ...] = ()
    removed: tuple[str, ...] = ()  # keys of settings
    rewritten: tuple[tuple[str, str], ...] = ()  # a node, and the name of a rewrite
    in_float32: tuple[str, ...] = ()
    others_in: tuple[int, ...] = ()  # a type of 16 bits, for all other nodes
    on_cpu: tuple[str, ...] = ()
    opset: tuple[int, ...] = ()  # the one to convert the whole model to
    # The names of nodes to replace by their values on the reference. That cures nothing, but shows what else is wrong.
    pinned: tuple[str, ...] = ()

    def __add__(self, later: "Change") -> "Change":
        parts = zip(astuple(self), astuple(later))
        return Change(*(tuple(dict.fromkeys([*ours, *theirs])) for ours, theirs in parts))

    def __bool__(self) -> bool:
        return any(astuple(self))

    @property
    def settings(self) -> "Change":
        """The change of settings alone, which needs no edit of the model."""
        return Change(self.added, self.removed)

    @property
    def spares_optimizers(self) -> bool:
        """Whether the change sets the optimization level or disables an optimizer."""
        return any(key in ("opt", "disable") for key, _ in self.added)

    def on_side(self, side: Side) -> Side:
        """Return the side with this change's settings."""
        return side.without(self.removed).with_settings(self.added)

    def with_names(self, rename: Callable[[str], str]) -> "Change":
        return replace(
            self,
            rewritten=tuple((rename(node), rewrite) for node, rewrite in self.rewritten),
            in_float32=tuple(map(rename, self.in_float32)),
            on_cpu=tuple(map(rename, self.on_cpu)),
        )

    def on_model(self, source: ModelProto, folder: Path, types: Mapping[str, int]) -> tuple[ModelProto, "Change"]:
        """Return the edited model, and the settings that it needs. Raise CannotRewrite if a rewrite does not apply."""
        model, settings = graph.copy_of(source), self.settings
        if self.rewritten:
            rewrites.apply(model, dict(self.rewritten))
        if self.on_cpu:
            settings += Change(added=(_move_to_cpu(model, set(self.on_cpu)),))
        for element_type in self.others_in:
            narrow(model, element_type, set(self.in_float32), types)
        if self.in_float32:
            widen(model, set(self.in_float32), types, folder)
        if self.opset:
            converted = versions.convert(model, self.opset[-1])
            if converted is None:
                raise rewrites.CannotRewrite
            return converted, settings
        return model, settings

    def apply(self, comparator: Comparator, case: Case) -> tuple[Comparator, Case]:
        """Return the comparator and the case with this change made. Raise CannotRewrite if that is not possible."""
        if self == self.settings:
            return comparator.on(self.on_side(comparator.target.side)), case
        types = value_types(comparator, case) if self.in_float32 else {}
        model, settings = self.on_model(case.model, case.folder, types)
        return comparator.on(settings.on_side(comparator.target.side)), case.edited(model)


def value_types(comparator: Comparator, case: Case) -> dict[str, int]:
    """Return the element type of each value in the main graph, except for float32 sizes, which must stay exact."""
    main = case.model.graph
    types = {value.name: value.type.tensor_type.elem_type for value in main.input}
    types |= {tensor.name: tensor.data_type for tensor in main.initializer} | comparator.recorder.types(case)
    return {name: found for name, found in types.items() if found != TensorProto.FLOAT or name not in case.from_shapes}


def _move_to_cpu(model: ModelProto, nodes: Collection[str]) -> Setting:
    """Return the setting that places these nodes on the CPU.

    The setting matches substrings, so a node whose name is contained in another's gets a tag added to its name.
    """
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


def widen(model: ModelProto, nodes: Collection[str], types: Types, folder: Path) -> None:
    """Compute these nodes in float32.

    Between two of the nodes a value stays in float32, so a square that would overflow can still reach its Sqrt.
    """
    chosen = [node for node in model.graph.node if key_of(node) in nodes]
    for node in chosen:
        _widen_attributes(node, folder)
    half = {name for name, found in types.items() if found in tensors.HALF_TYPES}
    operands = {key_of(node): half.intersection([*node.input, *node.output]) for node in chosen}
    compute_in(TensorProto.FLOAT, model, operands, types)


def narrow(model: ModelProto, element_type: int, but: Collection[str], types: Types) -> None:
    """Compute all float32 nodes except those in `but` in this type, as far as ONNX defines them for it."""
    opset = versions.opset_of(model)
    floats = {name for name, found in types.items() if found == TensorProto.FLOAT}
    nodes = [node for node in model.graph.node if key_of(node) not in but and not graph.has_bodies(node)]
    operands = {key_of(node): _of_one_type(node, opset, element_type, floats) for node in nodes}
    compute_in(element_type, model, {key: names for key, names in operands.items() if names}, types)


def _of_one_type(node: NodeProto, opset: int, element_type: int, floats: Collection[str]) -> set[str]:
    """Return the operands and results that have the first result's type, if that type follows from an operand's.

    So Resize keeps its scales in float32, and a Cast or a Constant stays as it is.
    """
    schema = next((one for one in onnx_versions(node.domain, node.op_type) if one.since_version <= opset), None)
    if schema is None or key_of(node) not in floats:
        return set()
    result = schema.outputs[0]

    def of_result_type(names: Sequence[str], formals: Sequence[Any]) -> set[str]:
        last = len(formals) - 1  # a variadic parameter stands for all further names
        return {name for at, name in enumerate(names) if name and formals[min(at, last)].type_str == result.type_str}

    inputs = of_result_type(node.input, schema.inputs)
    outputs = of_result_type(node.output, schema.outputs)
    is_defined = f"tensor({tensors.type_name(element_type)})" in result.types
    # A scale and a bias may have a type of their own, as in BatchNormalization, which engines want to be the same.
    own_types = {name for name in node.input if name in floats} - inputs if "Normalization" in node.op_type else set()
    return inputs | own_types | outputs if is_defined and inputs and all(name in floats for name in inputs) else set()


def compute_in(element_type: int, model: ModelProto, operands: Mapping[str, Collection[str]], types: Types) -> None:
    """Compute some nodes in this type, with Casts around them.

    `operands` has, for each of these nodes, the inputs and outputs whose type is to change.
    """
    suffix = "_float32" if element_type == TensorProto.FLOAT else f"_{tensors.type_name(element_type)}"
    taken = {name for node in model.graph.node for name in node.output}
    while any(name + suffix in taken for names in operands.values() for name in names):
        suffix += "_"
    still_read = set(graph.output_names(model.graph))
    for node in model.graph.node:
        still_read.update(name for name in graph.reads(node) if name not in operands.get(key_of(node), ()))
    edited: list[NodeProto] = []
    converted: set[str] = set()
    gone: set[str] = set()
    for node in model.graph.node:
        changing = operands.get(key_of(node), ())
        missing = [name for name in dict.fromkeys(node.input) if name in changing and name not in converted]
        results = [name for name in node.output if name in changing]
        node.input[:] = [name + suffix if name in changing else name for name in node.input]
        node.output[:] = [name + suffix if name in changing else name for name in node.output]
        edited += [*(_cast(name, name + suffix, element_type) for name in missing), node]
        edited += [_cast(name + suffix, name, types[name]) for name in results if name in still_read]
        converted.update(missing, results)
        gone.update(name for name in results if name not in still_read)
    graph.assign(model.graph.node, edited)
    graph.retain(model.graph.value_info, [value.name not in gone for value in model.graph.value_info])


def _cast(source: str, result: str, element_type: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], f"{result}_cast", to=element_type)


def _widen_attributes(node: NodeProto, folder: Path) -> None:
    for given in node.attribute:
        if given.name in TYPE_ATTRIBUTES and given.i in tensors.HALF_TYPES:
            given.i = TensorProto.FLOAT
        elif given.type == AttributeProto.TENSOR and given.t.data_type in tensors.HALF_TYPES:
            given.t.CopyFrom(tensors.to_tensor(given.t.name, tensors.to_array(given.t, folder), TensorProto.FLOAT))
