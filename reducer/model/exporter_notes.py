"""Which of the user's PyTorch modules a node came from, as the exporters note it. All of this is private."""

import ast
import contextlib

from onnx import ModelProto, NodeProto

from . import graph

SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def dynamo_scopes(node: NodeProto) -> list[str] | None:
    """The qualified names of the modules around it, the outermost first. None if the node has no such note."""
    for entry in node.metadata_props:
        if entry.key == SCOPES_KEY:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return [str(name) for name in ast.literal_eval(entry.value)[:-1]]  # the last is the operation's own
    return None


def modules_by_node(model: ModelProto) -> dict[str, str]:
    """The innermost module of each node from the dynamo exporter, whose names say nothing."""
    scopes = {node.name: dynamo_scopes(node) for node in graph.all_nodes(model) if node.metadata_props}
    return {name: found[-1] for name, found in scopes.items() if name and found and found[-1]}
