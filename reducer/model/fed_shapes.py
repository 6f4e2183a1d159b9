"""Find the sizes that follow from what the user fed, such as the length of a Range or the number of boxes that stay.

Such a size is the user's data, unlike one that follows from the model and the inputs' shapes. In doubt, a size counts
as fed. That is safe, since it only means that the search must choose the size anew.
"""

import contextlib
from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

from onnx import NodeProto, checker, helper, shape_inference

from . import graph, tensors
from .schemas import gives_size

if TYPE_CHECKING:
    from .case import Case

# What their data operands hold sets the size of their results.
SIZED_BY_DATA = {
    *("NonZero", "Unique", "Compress", "NonMaxSuppression", "ImageDecoder", "StringSplit", "StringNormalizer"),
    *("Tokenizer", "RemovePadding", "BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling"),
}
REPEATS_A_SHAPE = "total_sequence_length"  # an operand of attention that only says what the cache's shape says too


class FedShapes:
    """The values of a case whose shapes depend on what was fed, and the values that are computed from those shapes."""

    def __init__(self, case: "Case") -> None:
        self._case = case
        self._functions = {function.name: function for function in case.model.functions}
        self._shaped = {name for name, _, _ in case.fed_sizes}
        self._known_dims: Mapping[str, tensors.Dims] = {}
        self.counted = set(case.counted)
        if self._shaped or self.counted or any(map(self._makes_size, graph.all_nodes(case.model))):
            self._known_dims = _dims_without_data(case)
            self._follow(case.model.graph)

    def axes(self, name: str, rank: int) -> list[int]:
        """Return the axes of this value whose sizes may be the user's data."""
        if name not in self._shaped:
            return []
        dims = self._known_dims.get(name, ())
        return [axis for axis in range(rank) if len(dims) != rank or not isinstance(dims[axis], int)]

    def _follow(self, scope: graph.Scope) -> None:
        for node in scope.node:
            self._follow_inside(node)
            read = [*node.input, *(name for inner in self._inner_scopes(node) for name in graph.output_names(inner))]
            has_fed_shape = not self._shaped.isdisjoint(read)
            if node.op_type in graph.SHAPE_READERS:
                self.counted.update(node.output if has_fed_shape else ())
                continue
            if not self.counted.isdisjoint(read):
                self.counted.update(filter(None, node.output))
            if has_fed_shape or self._makes_size(node):
                self._mark_shaped(node.output)

    def _follow_inside(self, node: NodeProto) -> None:
        if function := self._functions.get(node.op_type):
            for marked in (self._shaped, self.counted):
                marked.update([parameter for parameter, given in zip(function.input, node.input) if given in marked])
            self._follow(function)
        for body in graph.bodies(node):
            self._follow(body)
            # A later round of a loop gets what the one before it has made.
            handed_in, parameters = [*node.input, *graph.output_names(body)], [value.name for value in body.input]
            before = len(self._shaped) + len(self.counted)
            if not self._shaped.isdisjoint(handed_in) or self._makes_size(node):
                self._mark_shaped(parameters)
            if not self.counted.isdisjoint(handed_in):
                self.counted.update(parameters)
            if len(self._shaped) + len(self.counted) > before:
                self._follow(body)

    def _inner_scopes(self, node: NodeProto) -> list[graph.Scope]:
        return [self._functions[node.op_type]] if node.op_type in self._functions else list(graph.bodies(node))

    def _mark_shaped(self, names: Iterable[str]) -> None:
        for name in filter(None, names):
            dims = self._known_dims.get(name)
            if dims is None or not all(isinstance(dim, int) for dim in dims):
                self._shaped.add(name)

    def _makes_size(self, node: NodeProto) -> bool:
        """Return whether the node turns something that was fed into a size."""
        fed = [at for at, name in enumerate(node.input) if name in self._case.from_feeds or name in self.counted]
        if not fed or node.op_type in self._functions:
            return False
        schema = self._case.schema(node)
        if schema is None or node.op_type in SIZED_BY_DATA:  # a custom operator may be a tokenizer
            return True
        if node.op_type == "Loop" and node.input[1]:  # its body decides when it ends
            return True
        operands = {schema.operand(at) for at in fed} - {REPEATS_A_SHAPE}
        return any(gives_size(node.op_type, operand) for operand in operands)


def _dims_without_data(case: "Case") -> dict[str, tensors.Dims]:
    """Return the shapes that ONNX infers from the model and the inputs' shapes, with nothing that was fed."""
    model, fed_axes = graph.copy_of(case.model), {(name, axis) for name, _, axis in case.fed_sizes}
    private = case.fed | case.counted | {name for name, _ in fed_axes}
    types = {value.name: value.type.tensor_type.elem_type for value in model.graph.input}
    given = {name: (types[name], array.shape) for name, array in case.feeds[0].items()}
    for scope in graph.graphs(model):
        given |= {one.name: (one.data_type, tuple(one.dims)) for one in scope.initializer if one.name in private}
        graph.retain(scope.initializer, [tensor.name not in private for tensor in scope.initializer])
        del scope.value_info[:]  # an exporter may have taken a declared size from the user's example
        for value in (*scope.input, *scope.output):
            tensors.loosen(value)
    graph.retain(model.graph.input, [value.name not in given for value in model.graph.input])
    for name, (element_type, shape) in given.items():
        open_shape = [None if (name, axis) in fed_axes else size for axis, size in enumerate(shape)]
        model.graph.input.append(helper.make_tensor_value_info(name, element_type, open_shape))
    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError):
        model = shape_inference.infer_shapes(model, data_prop=True)
    declared = (value for scope in graph.graphs(model) for value in graph.declarations(scope))
    return {value.name: dims for value in declared if (dims := tensors.declared_dims(value)) is not None}
