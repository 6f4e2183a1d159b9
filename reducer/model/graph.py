"""Walk and prune ONNX graphs, their bodies and their functions, and look up the schemas of operators.

A scope is the main graph, a function, or a body of a node such as If or Loop.
"""

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from onnx import (
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    TypeProto,
    ValueInfoProto,
    defs,
    helper,
    shape_inference,
)

Scope = GraphProto | FunctionProto
SHAPE_READERS = ("Shape", "Size")

# The integer operands that give a size or an axis, by their names in the operators' schemas.
SIZE_OPERANDS = {
    *("shape", "sizes", "size", "output_shape", "image_shape", "block_shape", "split", "repeats", "pads", "depth"),
    *("starts", "ends", "steps", "K", "k", "M", "start", "limit", "delta", "total_sequence_length"),
    *("dft_length", "frame_step", "frame_length", "num_mel_bins", "max_output_boxes_per_class"),
}
AXIS_OPERANDS = {"axes", "axis", "position"}


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    """Yield the graphs in the node's attributes, such as the branches of an If."""
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def has_bodies(node: NodeProto) -> bool:
    return next(bodies(node), None) is not None


def nested(scope: Scope) -> Iterator[Scope]:
    """Yield the scope and every body below it."""
    yield scope
    for node in scope.node:
        for body in bodies(node):
            yield from nested(body)


def roots(model: ModelProto) -> list[Scope]:
    """Return the scopes that lie in no other scope: the main graph and the functions."""
    return [model.graph, *model.functions]


def opset_owners(model: ModelProto) -> list[ModelProto | FunctionProto]:
    """Return the functions and the model, which all import opsets. The model is last, so that its versions win."""
    return [*model.functions, model]


def scopes(model: ModelProto) -> Iterator[Scope]:
    for root in roots(model):
        yield from nested(root)


def graphs(model: ModelProto) -> Iterator[GraphProto]:
    return (scope for scope in scopes(model) if isinstance(scope, GraphProto))


def initializers(model: ModelProto) -> Iterator[TensorProto]:
    return (tensor for scope in graphs(model) for tensor in scope.initializer)


def all_nodes(model: ModelProto) -> Iterator[NodeProto]:
    return (node for scope in scopes(model) for node in scope.node)


def find_node(model: ModelProto, name: str) -> tuple[Scope, NodeProto] | None:
    return next(((scope, node) for scope in scopes(model) for node in scope.node if node.name == name), None)


def declarations(scope: Scope) -> list[ValueInfoProto]:
    """Return the entries that declare a type in this scope: its value_info, and a graph's inputs and outputs."""
    return [*scope.value_info, *scope.input, *scope.output] if isinstance(scope, GraphProto) else [*scope.value_info]


def inferred_types(model: ModelProto) -> dict[str, TypeProto]:
    """Return the types of the values in the main graph and its bodies, as far as ONNX can tell without a run."""
    found: dict[str, TypeProto] = {}
    for scope in nested(shape_inference.infer_shapes(model).graph):
        assert isinstance(scope, GraphProto)
        found |= {value.name: value.type for value in declarations(scope)}
        found |= {one.name: helper.make_tensor_type_proto(one.data_type, one.dims) for one in scope.initializer}
    return found


def trusted_types(model: ModelProto) -> dict[str, TypeProto]:
    """Return the values' types, with only those sizes that follow from the inputs. Declared ones may be stale."""
    loose = copy_of(model)
    for scope in nested(loose.graph):
        assert isinstance(scope, GraphProto)
        for value in (*scope.value_info, *scope.output):
            for dim in value.type.tensor_type.shape.dim:
                dim.Clear()
    return inferred_types(loose)


def has_rank(declared: TypeProto | None) -> bool:
    return declared is not None and declared.tensor_type.HasField("shape")


def stored_tensors(model: ModelProto) -> Iterator[TensorProto]:
    """Yield every tensor in the model: the initializers and the tensors in attributes."""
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


def key_of(node: NodeProto) -> str:
    """Return the node's first output, which identifies a node that may have no name."""
    return next(filter(None, node.output), "")


def reads(node: NodeProto) -> list[str]:
    """Return the node's operands, then the outer values that its bodies capture."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        own = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
        own.update(name for inner in body.node for name in inner.output)
        used = [name for inner in body.node for name in reads(inner)] + output_names(body)
        names += [name for name in used if name not in own]
    return names


def computed_from(model: ModelProto, sources: Iterable[str]) -> set[str]:
    """Return the sources, and the values in all scopes that depend on their content and not only on their shape."""
    functions = {function.name: function for function in model.functions}
    found = set(sources)

    def follow(scope: Scope) -> None:
        for node in scope.node:
            depends = node.op_type not in SHAPE_READERS and not found.isdisjoint(reads(node))
            for body in bodies(node):
                if depends:
                    found.update(value.name for value in body.input)
                follow(body)
            if function := functions.get(node.op_type):
                parameters = {parameter for parameter, argument in zip(function.input, node.input) if argument in found}
                if not parameters <= found:
                    found.update(parameters)
                    follow(function)
            if depends:
                found.update(filter(None, node.output))

    follow(model.graph)
    return found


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
    for scope in reversed(list(scopes(model))):  # a body first, since what it captures stays alive outside
        _prune_scope(scope)
    read = {*keep_inputs, *output_names(model.graph), *(name for node in model.graph.node for name in reads(node))}
    retain(model.graph.input, [value.name in read for value in model.graph.input])
    prune_functions(model)
    drop_unread_attributes(model)


def _prune_scope(scope: Scope) -> None:
    live = set(output_names(scope))
    for node in reversed(scope.node):
        if not live.isdisjoint(node.output):
            live.update(reads(node), filter(None, node.output))
    retain(scope.node, [not live.isdisjoint(node.output) for node in scope.node])
    retain(scope.value_info, [value.name in live for value in scope.value_info])
    if isinstance(scope, GraphProto):
        retain(scope.initializer, [tensor.name in live for tensor in scope.initializer])


def prune_functions(model: ModelProto) -> None:
    """Remove the functions that the main graph never calls, directly or indirectly."""
    unused = {(function.domain, function.name): function for function in model.functions}
    waiting: list[Scope] = [model.graph]
    while waiting and unused:
        calls = {(node.domain, node.op_type) for scope in nested(waiting.pop()) for node in scope.node}
        waiting += [unused.pop(call) for call in calls & unused.keys()]
    retain(model.functions, [(function.domain, function.name) not in unused for function in model.functions])


def drop_unread_attributes(model: ModelProto) -> None:
    """Take the attributes that no function's body reads out of the functions and their calls.

    Attributes are matched by name alone, so the names must be the neutral ones.
    """
    functions = {function.name for function in model.functions}
    if not functions:
        return
    calls = [node for node in all_nodes(model) if node.op_type in functions]
    dropped = True
    while dropped:  # a call may only hand an attribute on to a function that does not read it either
        read = {given.ref_attr_name for node in all_nodes(model) for given in node.attribute}
        dropped = any(given.name not in read for call in calls for given in call.attribute)
        for call in calls:
            retain(call.attribute, [given.name in read for given in call.attribute])
        for function in model.functions:
            retain(function.attribute, [name in read for name in function.attribute])
            retain(function.attribute_proto, [default.name in read for default in function.attribute_proto])


@dataclass(frozen=True)
class Schema:
    """A schema is what ONNX or ONNX Runtime says about an operator. All of it is public."""

    inputs: Sequence[str]
    attributes: Mapping[str, str]  # name to description

    def operand(self, position: int) -> str:
        """Return the name of the operand at this position. The last name also covers all later positions."""
        return self.inputs[min(position, len(self.inputs) - 1)] if self.inputs else ""


def operator_key(node: NodeProto) -> str:
    return f"{node.domain}:{node.op_type}"


@cache
def onnx_versions(domain: str, op_type: str) -> tuple[defs.OpSchema, ...]:
    """Return every version of a standard operator, the newest first."""
    found = [defs.get_schema(op_type, domain)] if defs.has(op_type, domain) else []
    while found and defs.has(op_type, found[-1].since_version - 1, domain):
        found.append(defs.get_schema(op_type, found[-1].since_version - 1, domain))
    return tuple(found)


@cache
def onnx_schema(domain: str, op_type: str, opset: int) -> Schema | None:
    """Return a standard operator's schema, with the operands of this opset and the attributes of all versions."""
    versions = onnx_versions(domain, op_type)
    if not versions:
        return None
    current = next((version for version in versions if version.since_version <= opset), versions[-1])
    attributes: dict[str, str] = {}
    for version in versions:
        for name, described in version.attributes.items():
            attributes[name] = f"{attributes.get(name, '')} {described.description}"
    return Schema([operand.name for operand in current.inputs], attributes)


def gives_size(op_type: str, operand: str) -> bool:
    """Return whether what this operand holds is a size, a bound, an axis or a scale."""
    if operand in ("K", "k"):  # the keys of an attention operator have the same name
        return op_type in ("TopK", "Trilu")
    is_named = operand in SIZE_OPERANDS or operand in AXIS_OPERANDS
    return is_named or op_type == "ConstantOfShape" or is_scale(op_type, operand)


def is_scale(op_type: str, operand: str) -> bool:
    """Return whether this operand gives a size even if it is a float."""
    scales = (("Resize", "scales"), ("Upsample", "scales"), ("OneHot", "depth"))
    return op_type == "Range" or (op_type, operand) in scales
