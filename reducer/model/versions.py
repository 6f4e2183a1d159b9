"""Say what an opset allows of a node, and bring a model into another opset with the meaning that it had."""

import contextlib
from collections.abc import Collection, Sequence
from typing import Any

import onnx.inliner
from onnx import ModelProto, NodeProto, checker, defs, helper, shape_inference, version_converter

from . import graph, tensors

REFUSALS = (
    RuntimeError,
    ValueError,
    version_converter.ConvertError,
    shape_inference.InferenceError,
    checker.ValidationError,
)

# In these opsets an operator's meaning has changed in a way that its schema does not show.
NEW_MEANINGS = {
    **dict.fromkeys(("Softmax", "LogSoftmax", "Hardmax"), (13,)),
    **dict.fromkeys(("DFT", "GridSample"), (20,)),
    "GroupNormalization": (21,),
    "Resize": (11,),
    "RoiAlign": (16,),
    "Split": (18,),
}


def opset_of(model: ModelProto) -> int:
    return next((one.version for one in model.opset_import if one.domain in ("", "ai.onnx")), 0)


def schema_of(node: NodeProto, opset: int) -> defs.OpSchema | None:
    """Return the version of a standard operator that this opset has, or None."""
    is_standard = node.domain in ("", "ai.onnx") and defs.has(node.op_type, opset)
    return defs.get_schema(node.op_type, opset) if is_standard else None


def state_opset(model: ModelProto, opset: int) -> None:
    """Set the number of the model's standard opset, in place. No node changes."""
    for one in model.opset_import:
        one.version = opset if one.domain in ("", "ai.onnx") else one.version


def fits(node: NodeProto, opset: int) -> bool:
    """Return whether an opset has a node's operator, operands and attributes. A node that no opset has fits all."""
    schema = schema_of(node, opset)
    if schema is None:
        return schema_of(node, defs.onnx_opset_version()) is None
    given = {one.name for one in node.attribute}
    required = {name for name, one in schema.attributes.items() if one.required}
    return schema.min_input <= len(node.input) <= schema.max_input and required <= given <= schema.attributes.keys()


def operands_of_type(node: NodeProto, opset: int, element_type: int, own: Collection[str]) -> set[str]:
    """Return those operands among `own` that ONNX also allows in this type, and the results that follow their type."""
    schema = schema_of(node, opset)
    if schema is None:
        return set()

    def with_formals(names: Sequence[str], formals: Sequence[Any]) -> list[tuple[str, Any]]:
        return [(name, formals[min(at, len(formals) - 1)]) for at, name in enumerate(names) if name in own]

    allowed = f"tensor({tensors.type_name(element_type)})"
    inputs = {name: one.type_str for name, one in with_formals(node.input, schema.inputs) if allowed in one.types}
    return {
        *inputs,
        *(name for name, one in with_formals(node.output, schema.outputs) if one.type_str in inputs.values()),
    }


def convert(model: ModelProto, opset: int) -> ModelProto | None:
    """Return the model in this opset, or None if that is not possible.

    An operator that the opset lacks is replaced by ONNX's definition of it.
    """
    own = opset_of(model)
    if max(own, opset) > defs.onnx_opset_version():  # we cannot know what its operators mean
        return None
    lacking = {node.op_type for node in graph.all_nodes(model) if schema_of(node, own) and not schema_of(node, opset)}
    with contextlib.suppress(*REFUSALS):
        plain = _inline(model, lacking) if lacking or model.functions else graph.copy_of(model)
        if not all(_is_the_same(node, own, opset) for node in graph.all_nodes(plain)):
            converted = version_converter.convert_version(plain, opset)
            # The converter keeps neither references to weight files nor metadata, so only its nodes are taken.
            known = {tensor.name for tensor in plain.graph.initializer}
            plain.graph.initializer.extend(one for one in converted.graph.initializer if one.name not in known)
            graph.assign(plain.graph.node, converted.graph.node)
        state_opset(plain, opset)
        return plain
    return None


def _inline(model: ModelProto, operators: Collection[str]) -> ModelProto:
    """Replace the model's own functions, and these operators, by their bodies. Some bodies depend on the types."""
    typed = shape_inference.infer_shapes(onnx.inliner.inline_local_functions(model))
    weights = typed.graph.initializer
    typed.graph.value_info.extend(helper.make_tensor_value_info(one.name, one.data_type, one.dims) for one in weights)
    inlined = onnx.inliner.inline_selected_functions(
        typed, [("", name) for name in operators], inline_schema_functions=True
    )
    graph.assign(inlined.graph.value_info, model.graph.value_info)
    return inlined


def _is_the_same(node: NodeProto, own: int, other: int) -> bool:
    """Return whether a node can keep its form in the other opset.

    Most new versions only add types, or attributes that the node does not use. ONNX's converter refuses many of those.
    """
    ours, theirs = schema_of(node, own), schema_of(node, other)
    if ours is None or theirs is None:
        return ours is None
    shared = ours.attributes.keys() & theirs.attributes.keys()
    has_same_defaults = all(
        ours.attributes[name].default_value == theirs.attributes[name].default_value for name in shared
    )
    operands = [[one.name for one in schema.inputs[: len(node.input)]] for schema in (ours, theirs)]
    has_attributes = all(given.name in theirs.attributes for given in node.attribute)
    only_adds = ours.attributes.keys() <= theirs.attributes.keys() or theirs.attributes.keys() <= ours.attributes.keys()
    changes_meaning = any(
        min(own, other) < version <= max(own, other) for version in NEW_MEANINGS.get(node.op_type, ())
    )
    return has_same_defaults and has_attributes and only_adds and operands[0] == operands[1] and not changes_meaning
