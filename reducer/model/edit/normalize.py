"""Rewrite a model's several ways of saying one thing into one, as ONNX Runtime does when it loads it."""

import heapq
import string

import numpy as np
from onnx import AttributeProto, GraphProto, ModelProto, NodeProto, SparseTensorProto, TensorProto, helper, numpy_helper

from ...errors import InvalidGraph, UsageError
from .. import graph, tensors

MAX_TENSOR_BYTES = 64 << 30
LITERAL_TYPES = {"float": TensorProto.FLOAT, "int": TensorProto.INT64, "string": TensorProto.STRING}


def refuse_if_huge(name: str, element_type: int, dims: list[int]) -> None:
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
    """Before IR version 4 every weight had to be listed as an input, and was a constant all the same."""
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
    """An Einsum's letters can spell a word. Their order is kept, since it sets the order of an implicit output."""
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
