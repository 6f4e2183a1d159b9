"""A case: a model, its weights, and the feeds of one session."""

import hashlib
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np
from onnx import ModelProto, NodeProto

from . import graph, tensors
from .fed_shapes import FedShapes
from .recipe import Recipe
from .schemas import Schema, onnx_schema, operator_key

Feed = Mapping[str, np.ndarray]


@dataclass(frozen=True, eq=False)
class Case:
    """Never changed once made. Its names are neutral ones, unique across all scopes; see `names.py`."""

    model: ModelProto
    feeds: tuple[Feed, ...]
    folder: Path = Path()  # what the locations of external weights are relative to
    recipes: Mapping[str, Recipe] = field(default_factory=dict)  # by slot; a slot without one is not synthetic
    runtime_schemas: Mapping[str, Schema] = field(default_factory=dict)
    # The user's inputs, and the inputs and constants that cuts have made of values computed from them.
    fed: frozenset[str] = frozenset()
    # Of the inputs and constants that cuts have made: the dimensions that follow from what the user fed, each as a
    # name, a run and an axis; and those that are computed from such a dimension. See `fed_shapes.py`.
    fed_sizes: frozenset[tuple[str, int, int]] = frozenset()
    counted: frozenset[str] = frozenset()
    # Cases of one lineage compute the same value under the same name, so they share one recording.
    lineage: object = field(default_factory=object)
    # From the second run on, each of these inputs gets that output of the side's last run, whatever the feed holds.
    state: Mapping[str, str] = field(default_factory=dict)

    def edited(self, model: ModelProto, feeds: Iterable[Feed] | None = None, same_values: bool = False) -> "Case":
        """This case with another model, and of the feeds what that model takes."""
        taken = [value.name for value in model.graph.input]
        fitted = tuple({name: feed[name] for name in taken if name in feed} for feed in feeds or self.feeds)
        given = graph.output_names(model.graph) if self.state and len(fitted) > 1 else []
        state = {name: output for name, output in self.state.items() if name in taken and output in given}
        return replace(self, model=model, feeds=fitted, state=state, lineage=self.lineage if same_values else object())

    @property
    def state_positions(self) -> dict[str, int]:
        """The state as an engine takes it, since that knows outputs by their order."""
        return {name: self.outputs.index(output) for name, output in self.state.items()}

    def schema(self, node: NodeProto) -> Schema | None:
        """None for a function or a custom operator."""
        standard = onnx_schema(node.domain, node.op_type, self.opsets.get(node.domain, 1))
        return standard or self.runtime_schemas.get(operator_key(node))

    def ancestors(self, names: Iterable[str], known: Iterable[str] = ()) -> set[int]:
        """The nodes that compute these values from the known ones."""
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
        return [graph.reads(node) for node in self.nodes]

    @cached_property
    def producers(self) -> dict[str, int]:
        return {name: index for index, node in enumerate(self.nodes) for name in node.output if name}

    @cached_property
    def readers(self) -> dict[str, list[int]]:
        found: dict[str, list[int]] = {}
        for index, names in enumerate(self.reads):
            for name in names:
                found.setdefault(name, []).append(index)
        return found

    @cached_property
    def varying(self) -> set[str]:
        """The values that depend on an input. The runtime folds the others into constants."""
        found = set(self.feeds[0])
        for node, names in zip(self.nodes, self.reads):
            if not found.isdisjoint(names):
                found.update(filter(None, node.output))
        return found

    @cached_property
    def from_feeds(self) -> set[str]:
        """The values that depend on what the user fed, and not merely on its shape."""
        return graph.computed_from(self.model, self.fed)

    @cached_property
    def fed_shapes(self) -> FedShapes:
        return FedShapes(self)

    @cached_property
    def from_shapes(self) -> set[str]:
        """The values that vary with the inputs' shapes alone. They are exact on any side."""
        return self.varying - graph.computed_from(self.model, self.feeds[0])

    @cached_property
    def order(self) -> list[int]:
        """The nodes, each as near to its first reader as it can be, so that a pattern's nodes lie together.

        A file may list the Transposes of all weights first, far from their MatMuls. This is the order in which a walk
        back from the outputs, along the deepest operand first, finishes the nodes.
        """
        depths: list[int] = []
        parents = [[self.producers[name] for name in names if name in self.producers] for names in self.reads]
        for before in parents:
            depths.append(1 + max((depths[parent] for parent in before), default=0))
        placed: dict[int, None] = {}
        stack = [
            index for index in reversed(range(len(parents))) if self.readers.keys().isdisjoint(self.nodes[index].output)
        ]
        while stack:
            missing = [parent for parent in parents[stack[-1]] if parent not in placed]
            if missing:
                stack += sorted(missing, key=depths.__getitem__)
            else:
                placed[stack.pop()] = None
        return list(placed)

    @cached_property
    def node_count(self) -> int:
        """Nodes at every depth. Constant nodes are weights in all but name."""
        return len([node for node in graph.all_nodes(self.model) if node.op_type != "Constant"])

    @cached_property
    def weight_files(self) -> dict[str, int]:
        """How many bytes of weights lie in each external file."""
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
        """Equal for two cases that would give the same runs."""
        digest = hashlib.sha256(self.serialized + repr((self.state, len(self.feeds))).encode())
        for feed in self.feeds:
            for array in feed.values():
                digest.update(str(array.shape).encode())
                digest.update(array.ravel().view("u1").data)
        return digest.digest()
