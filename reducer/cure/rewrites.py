"""A rewrite computes the same mathematics with other nodes. This cure works on any engine, and from any language.

A rewrite is a function in the table at the end. It gets one node, and gives the nodes that take its place, or None
where it does not apply. It relies only on sizes that the model declares, so it holds for all inputs.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx.inliner
from onnx import AttributeProto, ModelProto, NodeProto, TypeProto, defs, helper, numpy_helper

from ..model import graph, tensors
from ..model.graph import key_of
from ..model.names import rename_all

POOLS = ("AveragePool", "MaxPool")
# The first opset in which each of these holds.
PADS_ARE_AN_OPERAND = 11
ALLOWS_ZERO = 14
AXES_ARE_AN_OPERAND = 18


class CannotRewrite(Exception):
    """A rewrite does not apply to the node that it was chosen for, or that node is missing."""


@dataclass(frozen=True)
class Place:
    """A place is a node to rewrite, with the types that its model declares."""

    node: NodeProto
    types: Mapping[str, TypeProto]
    model: ModelProto

    @property
    def opset(self) -> int:
        return next(opset.version for opset in self.model.opset_import if opset.domain in ("", "ai.onnx"))

    @property
    def schema(self) -> Any:
        is_standard = self.node.domain in ("", "ai.onnx") and defs.has(self.node.op_type, self.opset)
        return defs.get_schema(self.node.op_type, self.opset) if is_standard else None

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value of one of the node's attributes."""
        given = graph.attribute(self.node, name)
        return helper.get_attribute_value(given) if given else default

    def dims(self, operand: int) -> list[int | None] | None:
        """Return an operand's sizes, with None for each open one. Return None if its rank is open too."""
        declared = self.types.get(self.node.input[operand], TypeProto()).tensor_type
        sizes = [dim.dim_value if tensors.is_fixed(dim) else None for dim in declared.shape.dim]
        return sizes if declared.HasField("shape") else None

    def value(self, word: str) -> str:
        """Return a name for a new value."""
        return f"{key_of(self.node)}_{word}"

    def new(self, op_type: str, inputs: list[str], output: str, **attributes: Any) -> NodeProto:
        """Return a new node, which is named after its output."""
        return helper.make_node(op_type, inputs, [output], f"{output}_{op_type}", **attributes)

    def copy(self, **attributes: Any) -> NodeProto:
        """Return a copy of the node with these attributes. An attribute that is None is removed."""
        node = NodeProto.FromString(self.node.SerializeToString())
        graph.retain(node.attribute, [given.name not in attributes for given in node.attribute])
        node.attribute.extend(helper.make_attribute(*pair) for pair in attributes.items() if pair[1] is not None)
        return node


Nodes = list[NodeProto] | None


def apply(model: ModelProto, chosen: Mapping[str, str]) -> None:
    """Rewrite nodes in place, at any depth of the main graph, or raise CannotRewrite.

    `chosen` maps each of these nodes to the name of its rewrite.
    """
    types, left = graph.inferred_types(model), set(chosen)
    for scope in reversed(list(graph.nested(model.graph))):  # a body first, since its node is copied with its graph
        if left.isdisjoint(map(key_of, scope.node)):
            continue
        edited = []
        for node in scope.node:
            rewrite = REWRITES.get(chosen.get(key_of(node), ""))
            nodes = rewrite(Place(node, types, model)) if rewrite else [node]
            if nodes is None:
                raise CannotRewrite
            edited += nodes
        graph.assign(scope.node, edited)
    if not left <= {name for node in graph.all_nodes(model) for name in node.output}:
        raise CannotRewrite


def with_defaults(place: Place) -> Nodes:
    """Write out the node's default attributes, since an engine may take another default than ONNX's."""
    attributes = place.schema.attributes.values() if place.schema else ()
    defaults = [one.default_value for one in attributes if one.default_value.type != AttributeProto.UNDEFINED]
    missing = {one.name: helper.get_attribute_value(one) for one in defaults if place.get(one.name) is None}
    return [place.copy(**missing)] if missing else None


def with_pads(place: Place) -> Nodes:
    """Replace `auto_pad` by explicit `pads`."""
    mode = place.get("auto_pad", b"NOTSET").decode()
    if mode == "NOTSET" or place.node.op_type not in ("Conv", "ConvTranspose", *POOLS) or place.get("output_shape"):
        return None
    kernel: list[Any] = place.get("kernel_shape") or (place.dims(1) or [None] * 3)[2:]
    if None in kernel:
        return None
    ones, sizes = [1] * len(kernel), (place.dims(0) or [None] * (len(kernel) + 2))[2:]
    spans = [(width - 1) * step + 1 for width, step in zip(kernel, place.get("dilations", ones))]
    totals = []
    strides, output_padding = place.get("strides", ones), place.get("output_padding", [0] * 9)
    for span, stride, size, extra in zip(spans, strides, sizes, output_padding):
        if mode == "VALID":
            totals.append(0)
        elif place.node.op_type == "ConvTranspose":
            totals.append(span + extra - stride)
        elif stride == 1 or size is not None:
            totals.append(max(span - ((size or 0) % stride or stride), 0))
    if len(totals) < len(kernel) or min(totals) < 0:
        return None
    less, more = [total // 2 for total in totals], [total - total // 2 for total in totals]
    return [place.copy(auto_pad=None, pads=[*less, *more] if mode == "SAME_UPPER" else [*more, *less])]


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


def as_two_pools(place: Place) -> Nodes:
    """Split a pool whose windows tile the input into two pools, since kernels limit the size of a window."""
    kernel = place.get("kernel_shape", [])
    is_plain = not any(place.get("pads", [])) and set(place.get("dilations", [])) <= {1} and not place.get("ceil_mode")
    if place.node.op_type not in POOLS or len(place.node.output) > 1 or not is_plain:
        return None
    if place.get("strides") != kernel or place.get("auto_pad", b"NOTSET") not in (b"NOTSET", b"VALID"):
        return None
    inner = [max(n for n in range(1, math.isqrt(width) + 1) if width % n == 0) for width in kernel]
    outer = [width // part for width, part in zip(kernel, inner)]
    first = place.new(
        place.node.op_type, [place.node.input[0]], place.value("pooled"), kernel_shape=inner, strides=inner
    )
    second = place.copy(kernel_shape=outer, strides=outer)
    second.input[0] = first.output[0]
    return [first, second] if max(inner) > 1 else None


def as_conv(place: Place) -> Nodes:
    """Turn an AveragePool into a Conv of equal weights, as long as every window has the same number of terms."""
    if place.node.op_type != "AveragePool" or place.get("ceil_mode"):
        return None
    is_padded = any(place.get("pads", [])) or place.get("auto_pad", b"NOTSET").startswith(b"SAME")
    channels = (place.dims(0) or [None, None])[1]
    if channels is None or (is_padded and not place.get("count_include_pad")):
        return None
    kernel, element_type = place.get("kernel_shape"), place.types[place.node.input[0]].tensor_type.elem_type
    weights = tensors.to_tensor("", np.full((channels, 1, *kernel), 1 / math.prod(kernel)), element_type)
    conv = place.copy(ceil_mode=None, count_include_pad=None, group=channels)
    conv.op_type = "Conv"
    conv.input.append(place.value("weights"))
    return [place.new("Constant", [], conv.input[1], value=weights), conv]


def padded_first(place: Place) -> Nodes:
    """Pad the input of an average that counts its padding. With ceil_mode, engines disagree on what else it counts."""
    kernel = place.get("kernel_shape", [])
    if place.node.op_type != "AveragePool" or not (place.get("ceil_mode") and place.get("count_include_pad")):
        return None
    pads, strides = place.get("pads", [0] * 2 * len(kernel)), place.get("strides", [1] * len(kernel))
    before, after = pads[: len(kernel)], pads[len(kernel) :]
    sizes = (place.dims(0) or [None] * (len(kernel) + 2))[2:]
    if place.get("auto_pad", b"NOTSET") != b"NOTSET" or set(place.get("dilations", [])) - {1}:
        return None
    # A pool drops a last window that starts in its own padding, but not one that starts in the Pad's.
    if place.opset < PADS_ARE_AN_OPERAND or any(map(_may_start_in_padding, sizes, kernel, strides, before, after)):
        return None
    amounts = numpy_helper.from_array(np.array([0, 0, *before, 0, 0, *after], np.int64))
    listed = place.new("Constant", [], place.value("pads"), value=amounts)
    pool = place.copy(pads=None, count_include_pad=None)
    padding = place.new("Pad", [place.node.input[0], listed.output[0]], place.value("padded"))
    # The Max keeps an optimizer from folding the Pad back into the pool.
    apart = place.new("Max", [padding.output[0]] * 2, place.value("apart"))
    pool.input[0] = apart.output[0]
    return [listed, padding, apart, pool]


def _may_start_in_padding(size: int | None, width: int, stride: int, before: int, after: int) -> bool:
    """Return whether, along one axis and with ceil_mode, a pool's last window can start in the padding at the end."""
    if size is None or not after:
        return bool(after) and after + stride > width
    return math.ceil((before + size + after - width) / stride) * stride >= before + size


def centred_first(place: Place) -> Nodes:
    """Subtract the mean before a layer norm. The result is the same, and a kernel loses digits far from zero."""
    if place.node.op_type != "LayerNormalization" or len(place.node.output) > 1:
        return None
    axis, rank = place.get("axis", -1), len(place.dims(0) or ())
    if axis >= 0 and not rank:
        return None
    x, mean, node = place.node.input[0], place.value("mean"), place.copy()
    node.input[0] = place.value("centred")
    axes = list(range(axis if axis < 0 else axis - rank, 0))
    return [*_reduction(place, "ReduceMean", x, axes, mean), place.new("Sub", [x, mean], node.input[0]), node]


def largest_first(place: Place) -> Nodes:
    """Subtract the largest exponent before a ReduceLogSumExp and add it afterwards, so the sum cannot overflow."""
    if place.node.op_type != "ReduceLogSumExp":
        return None
    x, kept, largest, node = place.node.input[0], place.copy(keepdims=1), place.copy(), place.copy()
    for reduction, word in ((kept, "peak"), (largest, "largest")):
        reduction.op_type = "ReduceMax"
        reduction.name = place.value(f"{word}_Max")
        reduction.output[0] = place.value(word)
    node.input[0], node.output[0] = place.value("shifted"), place.value("rest")
    shift = place.new("Sub", [x, kept.output[0]], node.input[0])
    return [kept, largest, shift, node, place.new("Add", [node.output[0], largest.output[0]], key_of(place.node))]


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


def _reduction(place: Place, op_type: str, source: str, axes: list[int], result: str) -> list[NodeProto]:
    if place.opset < AXES_ARE_AN_OPERAND:
        return [place.new(op_type, [source], result, axes=axes)]
    listed = place.new("Constant", [], f"{result}_axes", value=numpy_helper.from_array(np.array(axes, np.int64)))
    return [listed, place.new(op_type, [source, listed.output[0]], result)]


# The smallest edits come first. Each name ends the sentence "These nodes are ...".
REWRITES: dict[str, Callable[[Place], Nodes]] = {
    "given their default attributes": with_defaults,
    "given their pads in numbers": with_pads,
    "kept from fusing by a Reshape": apart_by_reshape,
    "kept from fusing by a Max": apart_by_max,
    "split into two pools": as_two_pools,
    "turned into a Conv": as_conv,
    "given their padding by a Pad": padded_first,
    "given a centred input": centred_first,
    "computed with the largest term taken out": largest_first,
    "replaced by ONNX's definition of their operator": by_definition,
}
