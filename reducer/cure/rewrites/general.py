"""Rewrite a node of any operator: by what ONNX itself says about it, in another type, or so that it does not fuse."""

import onnx.inliner
from onnx import AttributeProto, helper

from ...model import versions
from ...model.graph import key_of
from ...model.names import rename_all
from .builder import ALLOWS_ZERO, BOOL, FLOAT, INT64, Builder, Tensor
from .place import Nodes, Place


def with_defaults(place: Place) -> Nodes:
    """Write out the node's default attributes, since an engine may take another default than ONNX's."""
    attributes = place.schema.attributes.values() if place.schema else ()
    defaults = [one.default_value for one in attributes if one.default_value.type != AttributeProto.UNDEFINED]
    missing = {one.name: helper.get_attribute_value(one) for one in defaults if place.get(one.name) is None}
    return [place.copy(**missing)] if missing else None


def apart_by_reshape(place: Place) -> Nodes:
    """Follow the node by a Flatten and a Reshape, which change nothing but keep a fusion from forming.

    An optimizer would remove an Identity, or a Reshape alone.
    """
    node, result, made = place.copy(), key_of(place.node), place.value("apart")
    node.output[list(node.output).index(result)] = made
    shape, flat = place.value("shape"), place.value("flat")
    for_empty = {"allowzero": 1} if place.opset >= ALLOWS_ZERO else {}
    steps = [place.new("Shape", [made], shape), place.new("Flatten", [made], flat, axis=0)]
    return [node, *steps, place.new("Reshape", [flat, shape], result, **for_empty)]


def apart_by_max(place: Place) -> Nodes:
    """Follow the node by Max(x, x), which keeps a fusion from forming on an engine that sees through a Reshape."""
    node, result, made = place.copy(), key_of(place.node), place.value("apart")
    node.output[list(node.output).index(result)] = made
    return [node, place.new("Max", [made, made], result)]


def by_definition(place: Place) -> Nodes:
    """Replace the node by ONNX's definition of it in other operators, which may depend on the operands' types."""
    node, schema = place.node, place.schema
    operands = list(dict.fromkeys(filter(None, node.input)))
    if not schema or not (schema.has_function or schema.has_context_dependent_function):
        return None
    if not place.types.keys() >= set(operands):
        return None
    inputs = [helper.make_value_info(name, place.types[name]) for name in operands]
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    alone = helper.make_model(
        helper.make_graph([node], "alone", inputs, outputs), opset_imports=place.model.opset_import
    )
    try:
        inlined = onnx.inliner.inline_selected_functions(alone, [("", node.op_type)], inline_schema_functions=True)
    except (RuntimeError, ValueError):
        return None
    outer = {"", *node.input, *node.output}
    rename_all(inlined.graph, lambda name: name if name in outer else place.value(name))
    return list(inlined.graph.node) if node.op_type not in [made.op_type for made in inlined.graph.node] else None


def booleans_as_floats(place: Place) -> Nodes:
    """Run a node on floats in the place of its booleans. An operator that takes both only moves or compares them."""
    node, builder = place.copy(), Builder(place)
    booleans = {name for name, found in place.types.items() if found.tensor_type.elem_type == BOOL}
    changing = versions.operands_of_type(node, place.opset, FLOAT, booleans)
    if not changing or len(node.output) != 1 or node.op_type == "Cast":
        return None
    node.input[:] = [Tensor(builder, name, BOOL).to(FLOAT).name if name in changing else name for name in node.input]
    builder.nodes.append(node)
    if node.output[0] not in changing:
        return builder.nodes
    node.output[0] = place.value("float")
    return builder.finish(Tensor(builder, node.output[0], FLOAT).to(BOOL))


def unsqueeze_by_reshape(place: Place) -> Nodes:
    """Turn an Unsqueeze whose axes are computed into a Reshape, whose rank an engine knows beforehand."""
    dims, axes_dims = place.dims(0), place.dims(1)
    if place.node.op_type != "Unsqueeze" or dims is None or not axes_dims or not axes_dims[0]:
        return None
    builder, rank = Builder(place), len(dims) + axes_dims[0]
    x, axes = builder.operand(0), builder.operand(1).to(FLOAT).modulo(builder.constant(rank))
    is_old = 1 - axes.unsqueeze(1).equals(list(range(rank))).to(FLOAT).sum(0)
    # A new axis looks up the 1 in front of the old sizes.
    positions = is_old.apply("CumSum", builder.constant(0, INT64)) * is_old
    return builder.finish(x.reshape(builder.op("Concat", [1], x.shape(), axis=0).take(positions)))
