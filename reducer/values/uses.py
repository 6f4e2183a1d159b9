"""Tell the values that give a model its form from those that it learned or was fed."""

import re
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import AttributeProto, NodeProto, TensorProto, defs

from ..model import graph
from ..model.case import Case

# Integer operands, by their names in the operators' schemas.
SIZE_OPERANDS = {
    *("shape", "sizes", "size", "output_shape", "image_shape", "block_shape", "split", "repeats", "pads", "depth"),
    *("starts", "ends", "steps", "K", "k", "M", "start", "limit", "delta", "total_sequence_length"),
    *("dft_length", "frame_step", "frame_length", "num_mel_bins", "max_output_boxes_per_class"),
}
AXIS_OPERANDS = {"axes", "axis", "position"}
SHAPE_ARITHMETIC = {
    *("Concat", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "Expand", "Identity", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Floor", "Ceil", "Min", "Max", "Where", "Equal", "ReduceProd"),
}
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
MAX_ENTRIES = 64
ML_DOMAIN = "ai.onnx.ml"
# Lists of whole numbers are a model's form, but for these, which hold its vocabulary or its trees.
COUNTS_IN_ML = {"vectors_per_class", "inputdimensions"}
LEARNED_INTEGERS = {"pool_int64s", "value_int", "value_ints", "default_int64", "replaced_value_int64"}
COMMON_TERMS = {"notset", "same_upper", "same_lower", "valid", "affine", "scaledtanh", "", " ", ","}


class Use(NamedTuple):
    node: NodeProto
    operand: str  # its name in the operator's schema


class Structure:
    """How each value of a case is used, in all scopes."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.uses: defaultdict[str, list[Use]] = defaultdict(list)
        self.referrers: defaultdict[str, list[tuple[NodeProto, str]]] = defaultdict(list)
        self.from_shapes: set[str] = set()
        self.parameters = {function.name: function.input for function in case.model.functions}
        nodes = list(graph.all_nodes(case.model))
        for node in nodes:
            self._note(node)
        outputs = {name for scope in graph.scopes(case.model) for name in graph.output_names(scope)}
        self.only_sizing: set[str] = set()
        for node in reversed(nodes):
            inner_arithmetic = node.op_type in SHAPE_ARITHMETIC and outputs.isdisjoint(node.output)
            if inner_arithmetic and all(map(self._feeds_a_size, self.uses_of(node.output[0]))):
                self.only_sizing.add(node.name)

    def uses_of(self, name: str) -> Iterator[Use]:
        for use in self.uses[name]:
            yield from self.uses_of(use.operand) if use.node.op_type in self.parameters else [use]

    def gives_form(self, name: str, element_type: int, size: int, fed: bool) -> bool:
        """Whether all that the tensor does is give shapes, axes, pads or resize scales."""
        whole, uses = element_type in INDEX_TYPES, list(self.uses_of(name))

        def structural(use: Use) -> bool:
            if _is_scale(use) or (whole and _is_size(use)):
                return True
            computes_size = use.node.name in self.only_sizing and not fed
            return computes_size and (whole or use.node.output[0] in self.from_shapes)

        return bool(uses) and size <= MAX_ENTRIES and all(map(structural, uses))

    def is_form(self, node: NodeProto | None, name: str, attribute: AttributeProto) -> bool:
        """Whether an attribute picks a variant of its operator, as opposed to holding data."""
        if node is None or node.op_type in self.parameters:
            return all(self.is_form(*referrer, attribute) for referrer in self.referrers[name])
        if attribute.type in (AttributeProto.INT, AttributeProto.INTS):
            listed = attribute.type == AttributeProto.INTS and (node.domain == ML_DOMAIN or not self.case.schema(node))
            return name in COUNTS_IN_ML or not (listed or name in LEARNED_INTEGERS)
        if attribute.type in (AttributeProto.STRING, AttributeProto.STRINGS):
            texts = set(attribute.strings) if attribute.type == AttributeProto.STRINGS else {attribute.s}
            return all(self._is_term(node, name, text.decode(errors="replace")) for text in texts)
        return False

    def _is_term(self, node: NodeProto, name: str, text: str) -> bool:
        """Whether the operator's own documentation lists this word."""
        schema = self.case.schema(node)
        if schema is None:
            return False
        if node.op_type == "Einsum":  # the rebuild respells it
            return re.fullmatch(r"[A-Za-z,.\s>-]*", text) is not None
        activations = {text, text.title().replace("relu", "Relu")} if name.startswith("activation") else set()
        if text.lower() in COMMON_TERMS or any(map(defs.has, activations)):
            return True
        described = schema.attributes.get(name, "")
        if node.domain != ML_DOMAIN and defs.has(node.op_type) and not name.endswith("s"):  # lists hold data
            described += defs.get_schema(node.op_type).doc or ""
        return text.lower() in re.findall(r"\w+", described.lower())

    def _note(self, node: NodeProto) -> None:
        schema, parameters = self.case.schema(node), self.parameters.get(node.op_type, ())
        for position, name in enumerate(node.input):
            operand = schema.operand(position) if schema else parameters[position] if position < len(parameters) else ""
            self.uses[name].append(Use(node, operand))
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                self.referrers[attribute.ref_attr_name].append((node, attribute.name))
        arithmetic = node.op_type in SHAPE_ARITHMETIC and not self.from_shapes.isdisjoint(node.input)
        if arithmetic or node.op_type in ("Shape", "Size"):
            self.from_shapes.update(node.output)

    def _feeds_a_size(self, use: Use) -> bool:
        return _is_size(use) or _is_scale(use) or use.node.name in self.only_sizing


def _is_size(use: Use) -> bool:
    if use.operand in ("K", "k"):  # an attention's keys go by the same name
        return use.node.op_type in ("TopK", "Trilu")
    return use.operand in SIZE_OPERANDS or use.operand in AXIS_OPERANDS or use.node.op_type == "ConstantOfShape"


def _is_scale(use: Use) -> bool:
    return (use.node.op_type, use.operand) in (("Resize", "scales"), ("Upsample", "scales"), ("OneHot", "depth"))
