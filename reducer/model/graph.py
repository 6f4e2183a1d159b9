"""Walk ONNX graphs, their bodies and their functions."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto

Scope = GraphProto | FunctionProto


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def has_bodies(node: NodeProto) -> bool:
    return next(bodies(node), None) is not None


def nested(scope: Scope) -> Iterator[Scope]:
    """The scope and every body below it."""
    yield scope
    for node in scope.node:
        for body in bodies(node):
            yield from nested(body)


def roots(model: ModelProto) -> list[Scope]:
    return [model.graph, *model.functions]


def opset_owners(model: ModelProto) -> list[ModelProto | FunctionProto]:
    """The model comes last, so that its versions win."""
    return [*model.functions, model]


def scopes(model: ModelProto) -> Iterator[Scope]:
    for root in roots(model):
        yield from nested(root)


def graphs(model: ModelProto) -> Iterator[GraphProto]:
    return (scope for scope in scopes(model) if isinstance(scope, GraphProto))


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for scope in scopes(model) for node in scope.node)


def find_node(model: ModelProto, name: str) -> tuple[Scope, NodeProto] | None:
    return next(((scope, node) for scope in scopes(model) for node in scope.node if node.name == name), None)


def declarations(scope: Scope) -> list[ValueInfoProto]:
    return [*scope.value_info, *scope.input, *scope.output] if isinstance(scope, GraphProto) else [*scope.value_info]


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    for scope in scopes(model):
        if isinstance(scope, GraphProto):
            yield from scope.initializer
        for node in scope.node:
            for attribute in node.attribute:
                if attribute.HasField("t"):
                    yield attribute.t
                yield from attribute.tensors


def output_names(scope: Scope) -> list[str]:
    return [value if isinstance(value, str) else value.name for value in scope.output]


def reads(node: NodeProto) -> list[str]:
    """The node's operands, then the outer values that its bodies capture."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)] + output_names(body)
        names += [name for name in used if name not in own]
    return names


def redirect(node: NodeProto, new_names: Mapping[str, str]) -> None:
    """Make the node, and its bodies, read other values."""
    node.input[:] = [new_names.get(name, name) for name in node.input]
    for body in bodies(node):
        for inner in body.node:
            redirect(inner, new_names)


def attribute(node: NodeProto, name: str) -> Any:
    return next((found for found in node.attribute if found.name == name), None)


def assign(field: Any, items: Iterable[Any]) -> None:
    """Replace the content of a repeated message field; the items may come from that field."""
    items = list(items)
    del field[:]
    field.extend(items)


def retain(field: Any, wanted: Iterable[bool]) -> None:
    """Delete entries of a repeated field in place, so that references to the others stay live."""
    for index, keep in reversed(list(enumerate(wanted))):
        if not keep:
            del field[index]


def copy_of(model: ModelProto) -> ModelProto:
    copy = ModelProto()
    copy.CopyFrom(model)
    return copy


def prune(model: ModelProto, keep_inputs: Collection[str] = ()) -> None:
    """Drop the nodes, weights, inputs, annotations, functions and function attributes that no output needs."""
    for root in roots(model):
        for scope in reversed(list(nested(root))):
            live = _prune_scope(scope)
        if root is model.graph:
            live.update(keep_inputs)
            retain(model.graph.input, [value.name in live for value in model.graph.input])
    prune_functions(model)
    drop_unread_attributes(model)


def _prune_scope(scope: Scope) -> set[str]:
    live, needed = set(output_names(scope)), []
    for node in reversed(scope.node):
        needed.append(not live.isdisjoint(node.output))
        if needed[-1]:
            live.update(reads(node), filter(None, node.output))
    retain(scope.node, reversed(needed))
    retain(scope.value_info, [value.name in live for value in scope.value_info])
    if isinstance(scope, GraphProto):
        retain(scope.initializer, [tensor.name in live for tensor in scope.initializer])
    return live


def prune_functions(model: ModelProto) -> None:
    unused = {(function.domain, function.name): function for function in model.functions}
    waiting: list[Scope] = [model.graph]
    while waiting and unused:
        calls = {(node.domain, node.op_type) for scope in nested(waiting.pop()) for node in scope.node}
        waiting += [unused.pop(call) for call in calls & unused.keys()]
    retain(model.functions, [(function.domain, function.name) not in unused for function in model.functions])


def drop_unread_attributes(model: ModelProto) -> None:
    """Take the attributes that no function's body reads out of the functions and their calls.

    It goes by name alone, so the names must be the neutral ones.
    """
    functions = {function.name for function in model.functions}
    calls = [node for node in all_nodes(model) if node.op_type in functions] if functions else []
    dropped = bool(functions)
    while dropped:  # a call may only hand an attribute on to a function that does not read it either
        read = {given.ref_attr_name for node in all_nodes(model) for given in node.attribute}
        dropped = any(given.name not in read for call in calls for given in call.attribute)
        for call in calls:
            retain(call.attribute, [given.name in read for given in call.attribute])
        for function in model.functions:
            retain(function.attribute, [name in read for name in function.attribute])
            retain(function.attribute_proto, [default.name in read for default in function.attribute_proto])
