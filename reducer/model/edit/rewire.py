"""Take a node out from between its neighbours."""

import onnx_graphsurgeon as gs
from onnx import GraphProto

from .. import graph
from ..case import Case


def bypass(case: Case, node_name: str, operand: str) -> Case | None:
    """Let the readers of a node's first output read one of its operands instead, in whatever scope it lies."""
    model = graph.copy_of(case.model)
    scope, node = next((s, n) for s in graph.scopes(model) for n in s.node if n.name == node_name)
    result, outputs = node.output[0], graph.output_names(scope)
    if result in outputs and (operand in outputs or not any(operand in other.output for other in scope.node)):
        return None  # an output must be computed in its own scope, and be listed once
    survivors = _rewire(scope, result, operand)
    if node_name in survivors:
        return None  # another of its outputs is in use
    graph.retain(scope.node, [other.name in survivors for other in scope.node])
    for other in scope.node:
        graph.redirect(other, {result: operand})
    if result in outputs and isinstance(scope, GraphProto):
        scope.output[outputs.index(result)].name = operand
    elif result in outputs:
        scope.output[outputs.index(result)] = operand  # type: ignore[call-overload]
    graph.prune(model)
    return case.edited(model)


def _rewire(scope: graph.Scope, old: str, new: str) -> set[str]:
    """The nodes that are still needed afterwards.

    graphsurgeon gets the wiring alone, since importing a whole model loses or corrupts several kinds of field.
    """
    variables: dict[str, gs.Variable] = {}

    def named(names: list[str]) -> list[gs.Variable]:
        return [variables.setdefault(name, gs.Variable(name)) for name in names if name]

    nodes = [
        gs.Node(n.op_type, n.name, inputs=named(graph.reads(n)), outputs=named(list(n.output))) for n in scope.node
    ]
    outputs = named([new if name == old else name for name in graph.output_names(scope)])
    for reader in list(variables[old].outputs):
        reader.inputs = [variables[new] if value.name == old else value for value in reader.inputs]
    inputs = [value for value in variables.values() if not value.inputs]
    return {node.name for node in gs.Graph(nodes, inputs, outputs).cleanup().nodes}
