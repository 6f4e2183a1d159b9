"""Define the case: a model, its weights, and the feeds of one session.

A case also records where its values come from. A `Recipe` says how synthetic values are drawn (`values/recipes.py`
draws them), and `FedShapes` finds the sizes that follow from the user's inputs.
"""

import contextlib
import hashlib
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, checker, helper, shape_inference

from . import graph, tensors
from .graph import Schema, gives_size, onnx_schema, operator_key

Feed = Mapping[str, np.ndarray]

FED = "ortreduce: computed from an input"
COUNTED = "ortreduce: computed from a fed size"
FED_AXIS = "ortreduce: fed axis "
# For these operators, the size of the result depends on the values in a data operand.
SIZED_BY_DATA = {
    *("NonZero", "Unique", "Compress", "NonMaxSuppression", "ImageDecoder", "StringSplit", "StringNormalizer"),
    *("Tokenizer", "RemovePadding", "BeamSearch", "WhisperBeamSearch", "GreedySearch", "Sampling"),
}
REPEATS_A_SHAPE = "total_sequence_length"  # an operand of attention that only says what the cache's shape says too


class Forest(NamedTuple):
    """A forest holds all that a synthetic tree ensemble has in common with the user's ensemble."""

    leaf_lists: str  # how the operator's lists of leaves begin: "class", "target" or "leaf"
    trees: int
    branches: int  # in all trees together
    features: int
    targets: int
    entries_per_leaf: int
    modes: tuple[str | int, ...]
    tracks_missing: bool


@dataclass(frozen=True)
class Recipe:
    """A recipe says how the synthetic values of one slot are drawn."""

    # "whole", "noise" (in sixteenths), "fine", "count", "category", "trues", "forest" or one of TEXTS. Two more
    # repeat the numbers in `listed`: "listed" numbers are of our choosing, and a "public" number is the user's own.
    pattern: str
    low: float = -math.inf
    high: float = math.inf
    offset: float = 0.0  # for "trues", the number of true elements
    spread: float = 1.0  # for text, the least length
    planted: tuple[float, ...] = ()  # numbers that are put in at random positions
    plant_every: int = 0  # plant a number in one of every N elements; 0 plants each number once
    distinct: str = ""  # no ties among "all" elements, among "rows", or along the axis with this number
    order: int = 0  # 1 rises along the last axis, -1 falls
    repeats: bool = True
    varied: bool = False  # no whole number twice, while there are enough of them
    listed: tuple[float, ...] = ()
    forest: Forest | None = None
    forest_list: str = ""  # which of the forest's parallel lists this is
    seed: int = 0
    salts: tuple[str, ...] = ()  # one for each run, so that two slots with one recipe differ
    statistics: tuple[str, ...] = ()  # what the recipe took from the user's values, for the receipt
    # Positions count through all runs.
    kept: tuple[int, ...] = ()  # the positions that still hold the user's values
    sizes: tuple[int, ...] = ()  # the kept positions that a run has shown to determine a shape
    rank: int = 0  # lower is plainer


@dataclass(frozen=True, eq=False)
class Case:
    """A case is a model, its weights, and the feeds of one session.

    It is never changed once made. Its names are neutral ones, unique across all scopes; see `names.py`.
    """

    model: ModelProto
    feeds: tuple[Feed, ...]
    folder: Path = Path()  # what the locations of external weights are relative to
    recipes: Mapping[str, Recipe] = field(default_factory=dict)  # by slot; a slot without one is not synthetic
    runtime_schemas: Mapping[str, Schema] = field(default_factory=dict)
    # The user's inputs, and the inputs and constants that cuts have made of values computed from them.
    fed: frozenset[str] = frozenset()
    # The dimensions that follow from what the user fed, in the inputs and constants that cuts have made. Each is a
    # name, a run and an axis. See `FedShapes`.
    fed_sizes: frozenset[tuple[str, int, int]] = frozenset()
    # The inputs and constants that cuts have made of values computed from such a dimension.
    counted: frozenset[str] = frozenset()
    # Cases of one lineage compute the same value under the same name, so they share one recording.
    lineage: object = field(default_factory=object)
    # From the second run on, each of these inputs gets that output of the side's last run, whatever the feed holds.
    state: Mapping[str, str] = field(default_factory=dict)

    def edited(self, model: ModelProto, feeds: Iterable[Feed] | None = None, same_values: bool = False) -> "Case":
        """Return this case with another model. The feeds keep only the inputs that the new model takes.

        Pass `same_values` if every name still holds the same value, so that the two cases share one recording.
        """
        taken = [value.name for value in model.graph.input]
        fitted = tuple({name: feed[name] for name in taken if name in feed} for feed in feeds or self.feeds)
        given = graph.output_names(model.graph) if self.state and len(fitted) > 1 else []
        state = {name: output for name, output in self.state.items() if name in taken and output in given}
        return replace(self, model=model, feeds=fitted, state=state, lineage=self.lineage if same_values else object())

    @property
    def state_positions(self) -> dict[str, int]:
        """This is the state with each output given by its position, since an engine knows outputs by their order."""
        return {name: self.outputs.index(output) for name, output in self.state.items()}

    def schema(self, node: NodeProto) -> Schema | None:
        """Return the schema of the node's operator, or None for a function or a custom operator."""
        standard = onnx_schema(node.domain, node.op_type, self.opsets.get(node.domain, 1))
        return standard or self.runtime_schemas.get(operator_key(node))

    def ancestors(self, names: Iterable[str], known: Iterable[str] = ()) -> set[int]:
        """Return the indices of the nodes that compute these values from the `known` values."""
        found: set[int] = set()
        waiting, stops = list(names), set(known)
        while waiting:
            name = waiting.pop()
            if name not in stops and name in self.producers and self.producers[name] not in found:
                found.add(self.producers[name])
                waiting += self.reads[self.producers[name]]
        return found

    @cached_property
    def opsets(self) -> dict[str, int]:
        return {opset.domain: opset.version for opset in self.model.opset_import}

    @cached_property
    def nodes(self) -> list[NodeProto]:
        return list(self.model.graph.node)

    @cached_property
    def outputs(self) -> list[str]:
        return graph.output_names(self.model.graph)

    @cached_property
    def reads(self) -> list[list[str]]:
        """These are the names that each node reads, including the names that its bodies capture."""
        return [graph.reads(node) for node in self.nodes]

    @cached_property
    def producers(self) -> dict[str, int]:
        """This maps each computed value to the index of the node that computes it."""
        return {name: index for index, node in enumerate(self.nodes) for name in node.output if name}

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        """This maps each value to the indices of the nodes that read it."""
        found: dict[str, list[int]] = {}
        for index, names in enumerate(self.reads):
            for name in names:
                found.setdefault(name, []).append(index)
        return found

    @cached_property
    def varying(self) -> set[str]:
        """These are the values that depend on an input. The runtime folds the others into constants."""
        found = set(self.feeds[0])
        for node, names in zip(self.nodes, self.reads):
            if not found.isdisjoint(names):
                found.update(filter(None, node.output))
        return found

    @cached_property
    def from_feeds(self) -> set[str]:
        """These are the values that depend on what the user fed, and not merely on its shape."""
        return graph.computed_from(self.model, self.fed)

    @cached_property
    def fed_shapes(self) -> "FedShapes":
        return FedShapes(self)

    @cached_property
    def from_shapes(self) -> set[str]:
        """These are the values that vary with the inputs' shapes alone. They are exact on any side."""
        return self.varying - graph.computed_from(self.model, self.feeds[0])

    @cached_property
    def order(self) -> list[int]:
        """This lists the node indices, each as near to its first reader as it can be, to keep patterns together.

        A file may list the Transposes of all weights first, far from their MatMuls. This is the order in which a walk
        back from the outputs, along the deepest operand first, finishes the nodes.
        """
        depths: list[int] = []
        parents = [[self.producers[name] for name in names if name in self.producers] for names in self.reads]
        for before in parents:
            depths.append(1 + max((depths[parent] for parent in before), default=0))
        placed: dict[int, None] = {}
        unread = [index for index, node in enumerate(self.nodes) if self.readers.keys().isdisjoint(node.output)]
        stack = unread[::-1]
        while stack:
            missing = [parent for parent in parents[stack[-1]] if parent not in placed]
            if missing:
                stack += sorted(missing, key=depths.__getitem__)
            else:
                placed[stack.pop()] = None
        return list(placed)

    @cached_property
    def node_count(self) -> int:
        """This is the number of nodes at every depth, without Constant nodes, which are really weights."""
        return len([node for node in graph.all_nodes(self.model) if node.op_type != "Constant"])

    @cached_property
    def weight_files(self) -> dict[str, int]:
        """This maps each external file to the number of bytes of weights in it."""
        found: dict[str, int] = {}
        for tensor in filter(tensors.is_external, graph.initializers(self.model)):
            extent = tensors.extent(tensor)
            found[extent.location] = found.get(extent.location, 0) + extent.length
        return found

    @property
    def external_bytes(self) -> int:
        return sum(self.weight_files.values())

    @cached_property
    def serialized(self) -> bytes:
        return self.model.SerializeToString()

    @cached_property
    def fingerprint(self) -> bytes:
        """This hash is equal for two cases that would give the same runs."""
        digest = hashlib.sha256(self.serialized + repr((self.state, len(self.feeds))).encode())
        for feed in self.feeds:
            for array in feed.values():
                digest.update(str(array.shape).encode())
                digest.update(array.ravel().view("u1").data)
        return digest.digest()


class FedShapes:
    """This finds the values whose shapes depend on what was fed, and the values computed from those shapes.

    Examples are the length of a Range, and the number of boxes that a detector keeps.

    Such a size is the user's data, unlike one that follows from the model and the inputs' shapes. In doubt, a size
    counts as fed. That is safe, since it only means that the search must choose the size anew.
    """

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


def write_marks(model: ModelProto, case: Case) -> None:
    """Mark, in a copy of the case's model, the inputs and constants that follow from the user's inputs.

    The marks are doc strings. They are saved in a private checkpoint, so that a resumed search hides these values too.
    """
    for value in _operands(model):
        marks = [mark for mark, names in ((FED, case.fed), (COUNTED, case.counted)) if value.name in names]
        marks += sorted({f"{FED_AXIS}{axis}" for name, _, axis in case.fed_sizes if name == value.name})
        if marks:
            value.doc_string = "\n".join(marks)


def read_marks(case: Case) -> Case:
    """Return the case with the marks that its model holds."""
    marks = {value.name: value.doc_string for value in _operands(case.model) if value.doc_string}
    axes = [(name, int(axis)) for name in marks for axis in re.findall(rf"{FED_AXIS}(\d\d?)", marks[name])]
    return replace(
        case,
        fed=case.fed | {name for name in marks if FED in marks[name]},
        counted=frozenset(name for name in marks if COUNTED in marks[name]),
        fed_sizes=frozenset((name, run, axis) for name, axis in axes for run in range(len(case.feeds))),
    )


def _operands(model: ModelProto) -> Iterator[ValueInfoProto | TensorProto]:
    yield from model.graph.input
    yield from graph.initializers(model)
