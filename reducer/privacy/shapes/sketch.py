"""Sketches of tensors: a type, a shape, and the values if they are few. Runs of a model and of one node give them."""

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto, ValueInfoProto, helper

from ...model import graph, tensors
from ...model.case import Case
from ...oracle.recording import Recorder
from ...values.recipes import Shape

FEW_VALUES = 4096


class Sketch(NamedTuple):
    element_type: int
    shape: Shape
    values: np.ndarray | None = None  # None stands for zeros

    def filled(self) -> np.ndarray:
        if self.values is not None:
            return self.values
        if self.element_type == TensorProto.STRING:
            return np.full(self.shape, "")
        return tensors.portable(np.zeros(self.shape, tensors.numpy_type(self.element_type)))


def sketch(element_type: int, array: np.ndarray) -> Sketch:
    return Sketch(element_type, array.shape, array if array.size <= FEW_VALUES else None)


def shapes(case: Case, names: Sequence[str], recorder: Recorder) -> dict[str, Shape] | None:
    """The shapes of these computed tensors in the case's first run; None if it fails."""
    nodes = [helper.make_node("Shape", [name], [f"{name}_shape"]) for name in names]
    found = _first_run(case, nodes, [node.output[0] for node in nodes], recorder)
    return None if found is None else {name: tuple(shape.tolist()) for name, shape in zip(names, found)}


def survey(case: Case, recorder: Recorder) -> dict[str, Sketch]:
    """Every tensor that the main graph computes in the case's first run; none if that fails."""
    types = recorder.types(case)
    found = shapes(case, list(types), recorder) or {}
    small = [name for name, shape in found.items() if math.prod(shape) <= FEW_VALUES]
    values = dict(zip(small, _first_run(case, [], small, recorder) or ()))
    return {name: Sketch(types[name], shape, values.get(name)) for name, shape in found.items()}


def _first_run(
    case: Case, more_nodes: Sequence[NodeProto], outputs: Sequence[str], recorder: Recorder
) -> list[np.ndarray] | None:
    if not outputs:
        return None
    model = graph.copy_of(case.model)
    model.graph.node.extend(more_nodes)
    graph.assign(model.graph.output, [ValueInfoProto(name=name) for name in outputs])
    runs = recorder.run(case.edited(model, case.feeds[:1])).runs
    return runs[0] if runs else None


class NodeRunner:
    """Runs single nodes of a case. Layers repeat, so most answers are already known."""

    def __init__(self, case: Case, recorder: Recorder) -> None:
        self._case = case
        self._recorder = recorder
        versions = {o.domain: o.version for owner in graph.opset_owners(case.model) for o in owner.opset_import}
        self._opsets = [helper.make_opsetid(*pair) for pair in versions.items()]
        self._known: dict[bytes, list[Sketch] | None] = {}

    def run(self, node: NodeProto, operands: Mapping[str, Sketch]) -> list[Sketch] | None:
        """The node's named outputs; None if it fails, or makes anything but tensors."""
        digest = hashlib.sha256(node.SerializeToString())
        for operand in operands.values():
            digest.update(repr((operand.element_type, operand.shape)).encode())
            digest.update(b"" if operand.values is None else operand.values.tobytes())
        key = digest.digest()
        if key not in self._known:
            self._known[key] = self._run(node, operands)
        return self._known[key]

    def _run(self, node: NodeProto, operands: Mapping[str, Sketch]) -> list[Sketch] | None:
        inputs = [helper.make_tensor_value_info(name, one.element_type, one.shape) for name, one in operands.items()]
        outputs = [ValueInfoProto(name=name) for name in node.output if name]
        alone = helper.make_graph([node], "graph", inputs, outputs)
        model = helper.make_model(alone, ir_version=self._case.model.ir_version, opset_imports=self._opsets)
        feed = {name: operand.filled() for name, operand in operands.items()}
        outcome = self._recorder.run(replace(self._case, model=model, feeds=(feed,)))
        types = [tensors.parse_type(text) for _, text, _ in outcome.declared]
        if not outcome.runs or not all(types):
            return None
        return [sketch(element_type, array) for element_type, array in zip(types, outcome.runs[0])]
