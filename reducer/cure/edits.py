"""The edits that cures make. Each changes a model in place, whatever its names are, and keeps what it computes.

A node is known by its first output, since a file need not name its nodes.
"""

import re
from collections.abc import Collection
from pathlib import Path
from typing import Any

import onnx.inliner
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper

from ..model import graph, tensors
from ..model.edit.retype import TYPE_ATTRIBUTES
from ..model.schemas import onnx_versions
from ..runtime.providers import ON_CPU_KEY, Setting

WIDE = "_float32"
ON_CPU = "_on_cpu"
USABLE_PATTERN = re.compile(r"[\w./:-]+")


def key_of(node: NodeProto) -> str:
    return next(filter(None, node.output), "")


def widen(model: ModelProto, nodes: Collection[str], half_types: dict[str, int], folder: Path) -> None:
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


def move_to_cpu(model: ModelProto, nodes: Collection[str]) -> Setting:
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


def has_definition(node: NodeProto) -> bool:
    """Whether ONNX defines the operator in terms of others."""
    versions = onnx_versions(node.domain, node.op_type)
    if not versions or node.domain:
        return False
    newest: Any = versions[0]  # onnx's type hints lack these two
    return newest.has_function or newest.has_context_dependent_function


def expand(model: ModelProto, operators: Collection[str]) -> None:
    """Put ONNX's definition in the place of every node of these operators. Raises RuntimeError where it cannot."""
    selected = [("", operator) for operator in operators]
    typed = onnx.shape_inference.infer_shapes(model)  # a definition may depend on its operands' types
    expanded = onnx.inliner.inline_selected_functions(typed, selected, inline_schema_functions=True)
    graph.assign(expanded.graph.value_info, model.graph.value_info)
    graph.assign(expanded.graph.output, model.graph.output)
    model.CopyFrom(expanded)


def _cast(source: str, result: str, element_type: int) -> NodeProto:
    return helper.make_node("Cast", [source], [result], f"{result}_cast", to=element_type)


def _widen_attributes(node: NodeProto, folder: Path) -> None:
    for given in node.attribute:
        if given.name in TYPE_ATTRIBUTES and given.i in tensors.HALF_TYPES:
            given.i = TensorProto.FLOAT
        elif given.type == AttributeProto.TENSOR and given.t.data_type in tensors.HALF_TYPES:
            given.t.CopyFrom(tensors.to_tensor(given.t.name, tensors.to_array(given.t, folder), TensorProto.FLOAT))
