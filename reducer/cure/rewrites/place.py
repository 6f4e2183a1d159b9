"""Define Place, which is what a rewrite knows about the node that it replaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from onnx import ModelProto, NodeProto, TypeProto, defs, helper

from ...model import graph, tensors
from ...model.graph import key_of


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
