"""Edit models.

There are three kinds of edit. The first kind normalizes a model, as ONNX Runtime does when it loads one, since ONNX has
several ways to say the same thing. The second kind changes the element type of a case. The third kind makes nodes read
other values, or removes a node from between its neighbours.
"""

import heapq
import string
from collections.abc import Collection, Mapping

import numpy as np
import onnx_graphsurgeon as gs
from onnx import (
    AttributeProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from ..errors import InvalidGraph, UsageError
from . import graph, tensors
from .case import Case

MAX_TENSOR_BYTES = 64 << 30
LITERAL_TYPES = {"float": TensorProto.FLOAT, "int": TensorProto.INT64, "string": TensorProto.STRING}

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def refuse_if_huge(name: str, element_type: int, dims: list[int]) -> None:
    """Raise UsageError if a tensor is too large, or has an unknown type or a negative size."""
    if element_type not in helper.get_all_tensor_dtypes() or min(dims, default=0) < 0:
        raise UsageError(f"the tensor '{name}' has a type or shape that this onnx does not know; upgrade onnx")
    if tensors.byte_size(element_type, dims) > MAX_TENSOR_BYTES:
        raise UsageError(f"the tensor '{name}' has shape {dims}, past the limit of {MAX_TENSOR_BYTES >> 30} GiB")


def gather_constants(model: ModelProto) -> None:
    """Turn Constant nodes and sparse weights into plain initializers. A function has none, so it keeps its nodes."""
    for scope in graph.scopes(model):
        for node in filter(_is_constant, scope.node):
            value = _constant_value(node.attribute[0])
            if isinstance(scope, GraphProto):
                value.name = node.output[0]
                scope.initializer.append(value)
            else:
                value.ClearField("name")
                graph.assign(node.attribute, [helper.make_attribute("value", value)])
        if isinstance(scope, GraphProto):
            graph.assign(scope.node, [node for node in scope.node if not _is_constant(node)])
            scope.initializer.extend(map(_dense, scope.sparse_initializer))
            del scope.sparse_initializer[:], scope.quantization_annotation[:]


def drop_weight_inputs(model: ModelProto) -> None:
    """Remove the weights from the inputs of an old model, and raise its IR version to 4.

    Before IR version 4 every weight had to be listed as an input, and was a constant all the same.
    """
    if model.ir_version < 4:
        model.ir_version = 4
        for scope in graph.graphs(model):
            weights = {tensor.name for tensor in scope.initializer}
            graph.retain(scope.input, [value.name not in weights for value in scope.input])


def sort_nodes(scope: graph.Scope) -> None:
    """Put producers before their readers, and move nothing that need not move."""
    nodes = list(scope.node)
    producers = {name: index for index, node in enumerate(nodes) for name in node.output}
    parents = [{producers[name] for name in graph.reads(node) if name in producers} for node in nodes]
    if all(parent < index for index, before in enumerate(parents) for parent in before):
        return
    children: list[list[int]] = [[] for _ in nodes]
    for index, before in enumerate(parents):
        for parent in before:
            children[parent].append(index)
    ready, order = [index for index, before in enumerate(parents) if not before], []
    while ready:
        index = heapq.heappop(ready)
        order.append(index)
        for child in children[index]:
            parents[child].remove(index)
            if not parents[child]:
                heapq.heappush(ready, child)
    if len(order) < len(nodes):
        raise InvalidGraph("the model's graph has a cycle; export it again")
    graph.assign(scope.node, [nodes[index] for index in order])


def respell_equation(equation: bytes) -> bytes:
    """Replace the letters of an Einsum equation, since they can spell a word.

    Their order is kept, since it sets the order of an implicit output.
    """
    letters = bytes(sorted(set(equation) & set(string.ascii_letters.encode())))
    alphabet = string.ascii_lowercase if len(letters) <= 26 else string.ascii_uppercase + string.ascii_lowercase
    return equation.translate(bytes.maketrans(letters, alphabet[: len(letters)].encode()))


def _is_constant(node: NodeProto) -> bool:
    plain = node.op_type == "Constant" and node.domain in ("", "ai.onnx")
    return plain and len(node.attribute) == len(node.output) == 1 and not node.attribute[0].ref_attr_name


def _constant_value(attribute: AttributeProto) -> TensorProto:
    if attribute.HasField("sparse_tensor"):
        return _dense(attribute.sparse_tensor)
    if attribute.HasField("t"):
        return attribute.t
    element_type = LITERAL_TYPES[attribute.name.removeprefix("value_").removesuffix("s")]
    return tensors.to_tensor("", np.array(helper.get_attribute_value(attribute)), element_type)


def _dense(sparse: SparseTensorProto) -> TensorProto:
    refuse_if_huge(sparse.values.name, sparse.values.data_type, list(sparse.dims))
    values, indices = numpy_helper.to_array(sparse.values), numpy_helper.to_array(sparse.indices)
    dense = np.zeros(tuple(sparse.dims), values.dtype)
    dense.flat[indices if indices.ndim == 1 else np.ravel_multi_index(tuple(indices.T), dense.shape)] = values
    return numpy_helper.from_array(dense, sparse.values.name)


def element_types(case: Case, but: Collection[str] = ()) -> set[int]:
    """Return the types that the model states for casts, declared values and weights, except the names in `but`."""
    found = {tensor.data_type for tensor in graph.stored_tensors(case.model) if tensor.name not in but}
    declared = graph.declarations(case.model.graph)
    found |= {value.type.tensor_type.elem_type for value in declared if value.name not in but}
    return found | {a.i for node in graph.all_nodes(case.model) for a in node.attribute if a.name in TYPE_ATTRIBUTES}


def retype(case: Case, old: Collection[int], new: int) -> Case:
    """Return the case with the `old` element types changed to the `new` type."""
    model = graph.copy_of(case.model)
    changed = {value.name for value in model.graph.input if value.type.tensor_type.elem_type in old}
    for scope in graph.scopes(model):
        for value in graph.declarations(scope):
            if value.type.tensor_type.elem_type in old:
                value.type.tensor_type.elem_type = new
    for node in graph.all_nodes(model):
        for attribute in node.attribute:
            if attribute.name in TYPE_ATTRIBUTES and attribute.i in old:
                attribute.i = new
    for tensor in graph.stored_tensors(model):
        if tensor.data_type in old and not tensors.is_external(tensor):
            tensor.CopyFrom(tensors.to_tensor(tensor.name, tensors.to_array(tensor, case.folder), new))
    for body in graph.graphs(model):  # large weights stay where they are, behind a Cast
        large = [tensor for tensor in body.initializer if tensor.data_type in old]
        casts = [helper.make_node("Cast", [f"{t.name}_stored"], [t.name], f"{t.name}_cast", to=new) for t in large]
        for tensor in large:
            tensor.name += "_stored"
        for cast in casts:
            body.node.insert(0, cast)
    feeds = [{n: tensors.convert(a, new) if n in changed else a for n, a in feed.items()} for feed in case.feeds]
    return case.edited(model, feeds)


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
    _apply_wiring(wiring, scope)
    graph.prune(model)
    return case.edited(model)


def _wiring(scope: graph.Scope) -> gs.Graph:
    """Return the connections between the scope's nodes as a graphsurgeon graph.

    graphsurgeon gets the wiring alone, since importing a whole model loses or corrupts several kinds of field.
    """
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


def _apply_wiring(wiring: gs.Graph, scope: graph.Scope) -> None:
    """Change the scope so that it matches the wiring."""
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
