"""Ask ONNX's checker about a whole model."""

import contextlib
from typing import NamedTuple

import onnx
from onnx import ModelProto, helper

from ..errors import InvalidGraph
from ..model import graph, tensors
from ..model.edit import normalize


class Complaint(NamedTuple):
    reason: str
    nodes: list[str]  # those that it names

    @property
    def is_about_unknown_operator(self) -> bool:
        """ONNX Runtime keeps some operators of its own in ONNX's domain, so that is no fault."""
        return self.reason.startswith("No Op registered")


def complaint(model: ModelProto) -> Complaint | None:
    """Of what no runtime could accept. The order of nodes, and a missing shape at an edge, do not count."""
    try:
        onnx.checker.check_model(_without_weights(model), full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError) as error:
        return naming_nodes(str(error), model)
    return None


def naming_nodes(message: str, model: ModelProto) -> Complaint:
    reason = " ".join(message.split())
    words = {word.strip("()'\",:;[]") for word in reason.replace(":'", ": '").split()}
    named = [node.name for node in graph.all_nodes(model) if node.name and node.name in words]
    return Complaint(
        reason,
        named
        or [node.name or name for node in graph.all_nodes(model) for name in node.output if name and name in words],
    )


def _without_weights(model: ModelProto) -> ModelProto:
    """External weights become inputs, since the checker would look for their files in the current folder."""
    checked = graph.copy_of(model)
    normalize.gather_constants(checked)
    declared = {value.name for value in checked.graph.input}
    for scope in graph.graphs(checked):
        for tensor in filter(tensors.is_external, scope.initializer):
            if tensor.name not in declared:
                checked.graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
        graph.retain(scope.initializer, [not tensors.is_external(tensor) for tensor in scope.initializer])
    for body in graph.scopes(checked):
        with contextlib.suppress(InvalidGraph):
            normalize.sort_nodes(body)
    inferred = onnx.shape_inference.infer_shapes(checked).graph.output
    for value, found in zip(checked.graph.output, inferred):
        if value.type.HasField("tensor_type") and not value.type.tensor_type.HasField("shape"):
            value.type.tensor_type.shape.CopyFrom(found.type.tensor_type.shape)
    return checked
