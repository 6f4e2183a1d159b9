"""Define Place, which is what a rewrite knows about the node that it replaces."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TypeProto, helper

from ...model import graph, tensors, versions
from ...model.graph import key_of


@dataclass(frozen=True)
class Place:
    """A place is a node to rewrite, with the types and sizes that follow from its model's inputs."""

    node: NodeProto
    types: Mapping[str, TypeProto]
    model: ModelProto

    @property
    def opset(self) -> int:
        return versions.opset_of(self.model)

    @property
    def schema(self) -> Any:
        return versions.schema_of(self.node, self.opset)

    def has(self, operand: int) -> bool:
        return operand < len(self.node.input) and bool(self.node.input[operand])

    def element_type(self, operand: int) -> int:
        return self.types.get(self.node.input[operand], TypeProto()).tensor_type.elem_type

    def constant(self, operand: int) -> np.ndarray | None:
        """Return the values of an operand that is a small constant, or else None."""
        return tensors.find_constant(self.model, self.node.input[operand])

    def text(self, name: str, default: str) -> str:
        return self.get(name, default.encode()).decode()

    def get(self, name: str, default: Any = None) -> Any:
        """Return the value of one of the node's attributes."""
        given = graph.attribute(self.node, name)
        return helper.get_attribute_value(given) if given else default

    def dims(self, operand: int) -> list[int | None] | None:
        """Return an operand's sizes, with None for each open one. Return None if its rank is open too."""
        declared = self.types.get(self.node.input[operand] if self.has(operand) else "", TypeProto()).tensor_type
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
