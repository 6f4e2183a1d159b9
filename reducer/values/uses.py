"""Who reads each value, and a guess at which values are sizes.

The guess only chooses what is tried first. What may stay is for `policy.py` to say, from what the tries have shown.
"""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from onnx import NodeProto, TensorProto

from ..model import graph
from ..model.case import Case
from ..model.schemas import Schema, gives_size, is_scale

SHAPE_ARITHMETIC = {
    *("Concat", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "Expand", "Identity", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Floor", "Ceil", "Min", "Max", "Where", "Equal", "ReduceProd"),
}
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
MAX_ENTRIES = 64
ML_DOMAIN = "ai.onnx.ml"
# Whole-number attributes mostly give a form. The lists of ai.onnx.ml hold a vocabulary or trees, but for the first.
COUNTS_IN_ML = {"vectors_per_class", "inputdimensions"}
LEARNED_INTEGERS = {"pool_int64s", "ngram_indexes", "default_int64", "replaced_value_int64"}


class Use(NamedTuple):
    node: NodeProto
    operand: str  # the name of the operand or attribute in the operator's schema
    schema: Schema | None
    is_attribute: bool = False


class Structure:
    """How each value of a case is used, in all scopes, and through calls."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.uses: defaultdict[str, list[Use]] = defaultdict(list)
        self.referrers: defaultdict[str, list[tuple[NodeProto, str]]] = defaultdict(list)
        self.parameters = {function.name: function.input for function in case.model.functions}
        nodes = list(graph.all_nodes(case.model))
        for node in nodes:
            self._note(node)
        outputs = {name for scope in graph.scopes(case.model) for name in graph.output_names(scope)}
        self.only_sizing: set[str] = set()
        data = outputs | case.from_feeds  # a table in which the user's input picks a size is no size itself
        for node in reversed(nodes):
            inner_arithmetic = node.op_type in SHAPE_ARITHMETIC and data.isdisjoint(node.output)
            if inner_arithmetic and all(map(self._feeds_a_size, self.uses_of(node.output[0]))):
                self.only_sizing.add(node.name)

    def uses_of(self, name: str) -> Iterator[Use]:
        for use in self.uses[name]:
            if use.node.op_type in self.parameters:  # a call, whose operand is the function's parameter
                yield from self.uses_of(use.operand)
            else:
                yield use

    def uses_of_attribute(self, node: NodeProto | None, name: str) -> Iterator[Use]:
        """`node` is None for a function's default. A Constant's attribute is used where its result is."""
        if node is None or node.op_type in self.parameters:
            for referrer in self.referrers[name]:
                yield from self.uses_of_attribute(*referrer)
        elif node.op_type == "Constant":
            yield from self.uses_of(node.output[0])
        else:
            yield Use(node, name, self.case.schema(node), is_attribute=True)

    def looks_like_size(self, uses: list[Use], element_type: int, shape: tuple[int, ...]) -> bool:
        """Whether all that the value seems to do is give shapes, axes, pads or resize scales."""
        whole = element_type in INDEX_TYPES

        def takes_size(use: Use) -> bool:
            if is_scale(use.node.op_type, use.operand):
                return True
            if use.is_attribute:
                return whole and _gives_form(use, is_list=bool(shape))
            if whole and use_gives_size(use):
                return True
            return use.node.name in self.only_sizing

        return bool(uses) and math.prod(shape) <= MAX_ENTRIES and all(map(takes_size, uses))

    def _note(self, node: NodeProto) -> None:
        schema, parameters = self.case.schema(node), dict(enumerate(self.parameters.get(node.op_type, ())))
        for position, name in enumerate(node.input):
            operand = schema.operand(position) if schema else parameters.get(position, "")
            self.uses[name].append(Use(node, operand, schema))
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                self.referrers[attribute.ref_attr_name].append((node, attribute.name))

    def _feeds_a_size(self, use: Use) -> bool:
        return use_gives_size(use) or use.node.name in self.only_sizing


def _gives_form(use: Use, is_list: bool) -> bool:
    if use.operand in COUNTS_IN_ML:
        return True
    holds_data = is_list and (use.node.domain == ML_DOMAIN or use.schema is None or use.operand == "value")
    return not holds_data and use.operand not in LEARNED_INTEGERS


def use_gives_size(use: Use) -> bool:
    return gives_size(use.node.op_type, use.operand)
