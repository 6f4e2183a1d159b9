"""Make nodes read other values, and take a node out from between its neighbours."""

from collections.abc import Mapping

import onnx_graphsurgeon as gs
from onnx import GraphProto, NodeProto, ValueInfoProto

from .. import graph
from ..case import Case


def redirect(node: NodeProto, new_names: Mapping[str, str]) -> None:
    """Make the node, and its bodies, read other values."""
    node.input[:] = [new_names.get(name, name) for name in node.input]
    for body in graph.bodies(node):
        for inner in body.node:
            redirect(inner, new_names)


def bypass(case: Case, node_name: str, operand: str) -> Case | None:
    """Let the readers of a node's first output read one of its operands instead, in whatever scope it lies."""
    model = graph.copy_of(case.model)
    located = graph.find_node(model, node_name)
    assert located
    scope, node = located
    result, outputs = node.output[0], graph.output_names(scope)
    if result in outputs and (operand in outputs or not any(operand in other.output for other in scope.node)):
        return None  # an output must be computed in its own scope, and be listed once
    wiring = _wiring(scope)
    _replace_value(wiring, result, operand)
    if any(survivor.name == node_name for survivor in wiring.cleanup().nodes):
        return None  # another of its outputs is in use
    _apply(wiring, scope)
    graph.prune(model)
    return case.edited(model)


def _wiring(scope: graph.Scope) -> gs.Graph:
    """graphsurgeon gets the wiring alone, since importing a whole model loses or corrupts several kinds of field."""
    variables: dict[str, gs.Variable] = {}

    def named(names: list[str]) -> list[gs.Variable]:
        return [variables.setdefault(name, gs.Variable(name)) for name in names if name]

    nodes = [
        gs.Node(node.op_type, node.name, inputs=named(graph.reads(node)), outputs=named(list(node.output)))
        for node in scope.node
    ]
    outputs = named(graph.output_names(scope))
    return gs.Graph(nodes, [value for value in variables.values() if not value.inputs], outputs)


def _replace_value(wiring: gs.Graph, old_name: str, new_name: str) -> None:
    values = wiring.tensors()
    old, new = values[old_name], values[new_name]
    for reader in list(old.outputs):
        reader.inputs = [new if value is old else value for value in reader.inputs]
    wiring.outputs = [new if value is old else value for value in wiring.outputs]


def _apply(wiring: gs.Graph, scope: graph.Scope) -> None:
    reads = {node.name: [value.name for value in node.inputs] for node in wiring.nodes}
    graph.retain(scope.node, [node.name in reads for node in scope.node])
    for node in scope.node:
        redirect(node, dict(zip(graph.reads(node), reads[node.name])))
    if isinstance(scope, GraphProto):
        for declared, value in zip(scope.output, wiring.outputs):
            if declared.name != value.name:  # a broadcast may have given the result another shape
                declared.name = value.name
                _forget_shape(declared)
    else:
        scope.output[:] = [value.name for value in wiring.outputs]


def _forget_shape(declared: ValueInfoProto) -> None:
    if declared.type.HasField("tensor_type"):
        declared.type.tensor_type.ClearField("shape")
