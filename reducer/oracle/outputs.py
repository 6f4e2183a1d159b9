"""Tell what each output of the user's model holds, from its name, the nodes that compute it, and its values.

A measure such as `top1` has to know how an output becomes labels. Each way to do that is a *reading*. Where we cannot
tell which reading the user means, we keep all that are possible, and a metric decides only if they agree.
"""

import enum
import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from ..errors import UsageError
from ..model import graph, tensors

NAME_OF_SCORES = re.compile(r"logit|score|prob", re.IGNORECASE)
NAME_OF_EMBEDDING = re.compile(r"embed|hidden|feature|pool", re.IGNORECASE)
NAME_OF_CACHE = re.compile(r"present|past_key", re.IGNORECASE)
SUM_OF_PROBABILITIES = (0.98, 1.02)  # float16 does not add up to exactly 1

# The classes can be followed through these operators. Those of the first set also keep the meaning of the values.
KEEP_VALUES = {"Identity", "Cast", "QuantizeLinear", "DequantizeLinear", "Transpose", "Slice", "Resize", "Upsample"}
KEEP_AXES = {*KEEP_VALUES, "Add", "Sub", "Mul", "Div", "Neg", "Tanh", "Relu", "Clip", "Log", "Sigmoid"}
RESHAPES = {"Reshape", "Squeeze", "Unsqueeze", "Flatten"}
SOFTMAXES = {"Softmax", "LogSoftmax"}


class Kind(enum.Enum):
    """A kind says what an output holds."""

    UNKNOWN = enum.auto()
    CLASSES = enum.auto()  # scores of classes, of which the largest wins
    INDEPENDENT = enum.auto()  # scores that are each compared with a threshold
    EMBEDDING = enum.auto()
    STATE = enum.auto()
    NEXT_TOKEN = enum.auto()  # a decoder's logits, with --generate


class Reading(NamedTuple):
    """A reading is one way to turn an output into labels. Each row gives one label."""

    axis: int | None  # the rows lie along it; None if each element is a row
    threshold: float | None = None  # None if a row's label is the position of its largest element


@dataclass(frozen=True)
class Output:
    """This holds what is known about an output before it has any values."""

    kind: Kind = Kind.UNKNOWN
    axis: int | None = None  # where the classes are, if that is known
    threshold: float | None = None
    has_one_score: bool = False  # its last layer gives one number for each item
    is_named_as_scores: bool = False
    open_axes: frozenset[int] = frozenset()  # these are batches or lengths, since the classes have a fixed number

    def with_flags(self, axis: int | None, threshold: float | None) -> "Output":
        """Return the output as the user's --class-axis and --threshold describe it."""
        if threshold is not None:
            return replace(self, kind=Kind.INDEPENDENT, axis=self.axis if axis is None else axis, threshold=threshold)
        return self if axis is None else Output(Kind.CLASSES, axis)

    def readings(self, truth: np.ndarray) -> list[Reading]:
        """Return each reading that is possible, given these true values of a float output."""
        if self.kind in (Kind.EMBEDDING, Kind.STATE):
            return []
        axes = [] if self.has_one_score else self._class_axes(truth)
        if self.kind is Kind.INDEPENDENT:
            is_known = axes and (self.axis is not None or truth.ndim == 2)
            return [Reading(axes[0] if is_known and truth.shape[axes[0]] > 1 else None, self.threshold)]
        wide = [axis for axis in axes if truth.shape[axis] > 1 or axis in self.open_axes]
        found = [Reading(axis) for axis in wide]
        is_surely_classes = self.kind is not Kind.UNKNOWN or (wide and are_probabilities(truth, wide[0]))
        if wide and len(wide) == len(axes) and (truth.ndim > 1 or is_surely_classes):
            return found
        # One score for each item may be compared with a threshold, or with the other items' scores.
        best_item = [Reading(axis) for axis in range(truth.ndim) if truth.shape[axis] > 1][-1:]
        thresholds = [0.0, 0.5] if are_within_0_and_1(truth) else [0.0]
        return [*(found or (best_item if truth.ndim <= 2 else [])), *(Reading(None, one) for one in thresholds)]

    def _class_axes(self, truth: np.ndarray) -> list[int]:
        """Return the axes that may hold the classes. Models put them last, or right after the batch."""
        if self.axis is not None and truth.ndim:
            if not -truth.ndim <= self.axis < truth.ndim:
                raise UsageError(f"--class-axis {self.axis} is no axis of an output of the shape {list(truth.shape)}")
            return [self.axis % truth.ndim]
        if truth.ndim < 3:
            return [truth.ndim - 1] if truth.ndim else []
        is_one_step = truth.ndim == 3 and truth.shape[1] == 1
        axes = [truth.ndim - 1] if is_one_step else [truth.ndim - 1, 1]
        axes = [axis for axis in axes if axis not in self.open_axes] or axes
        return [axis for axis in axes if are_probabilities(truth, axis)] or axes


def are_within_0_and_1(values: np.ndarray) -> bool:
    return bool(values.min(initial=0) >= 0 and values.max(initial=0) <= 1)


def are_probabilities(values: np.ndarray, axis: int) -> bool:
    """Return whether each row along this axis adds up to 1. A row of zeros has been masked, and says nothing."""
    if not are_within_0_and_1(values):
        return False
    sums, (least, most) = values.sum(axis, dtype=float), SUM_OF_PROBABILITIES
    return bool(sums.any() and ((sums == 0) | ((least < sums) & (sums < most))).all())


def describe_outputs(main: GraphProto, states: Collection[str], opset: int) -> dict[str, Output]:
    """Return what each output of this graph holds, by name. `states` are the outputs that come back as inputs."""
    producers = {name: node for node in _with_branches(main) for name in node.output}
    weights = {tensor.name: tensor for tensor in main.initializer}
    described = {}
    for value in main.output:
        found = _from_last_nodes(list(_last_nodes(value.name, producers)), producers, weights, opset)
        is_scores = bool(NAME_OF_SCORES.search(value.name))
        if value.name in states or (NAME_OF_CACHE.match(value.name) and not is_scores):
            found = Output(Kind.STATE)
        elif found.kind is Kind.UNKNOWN and not is_scores and NAME_OF_EMBEDDING.search(value.name):
            found = Output(Kind.EMBEDDING)
        dims = enumerate(tensors.declared_dims(value) or ())
        open_axes = frozenset(axis for axis, dim in dims if not isinstance(dim, int))
        described[value.name] = replace(found, is_named_as_scores=is_scores, open_axes=open_axes)
    return described


def _with_branches(main: GraphProto) -> Iterator[NodeProto]:
    """Yield the graph's nodes. An If also gives those of its first branch, as a merged decoder's logits need."""
    for node in main.node:
        yield node
        if node.op_type == "If":
            branch = next(iter(graph.bodies(node)))
            for inner, outer in zip(branch.output, node.output):
                yield NodeProto(op_type="Identity", input=[inner.name], output=[outer])
            yield from _with_branches(branch)


def _last_nodes(name: str, producers: Mapping[str, NodeProto]) -> Iterator[NodeProto]:
    """Yield the nodes that compute this value, the last one first, up to one that does more than pass values on."""
    seen = set()
    while name in producers and name not in seen:  # a branch's output may have the name of its If's output
        seen.add(name)
        node = producers[name]
        yield node
        if node.op_type not in KEEP_AXES | RESHAPES:
            return
        operands = node.input if node.op_type in ("Add", "Mul") else node.input[:1]
        name = next((one for one in operands if not _is_weight(one, producers)), "")


def _is_weight(name: str, producers: Mapping[str, NodeProto]) -> bool:
    node = producers.get(name)
    if node and node.op_type in ("Cast", "DequantizeLinear"):
        node = producers.get(node.input[0])
    return node is None or node.op_type == "Constant"


def _from_last_nodes(
    nodes: list[NodeProto], producers: Mapping[str, NodeProto], weights: Mapping[str, TensorProto], opset: int
) -> Output:
    """Return what these last nodes, the very last one first, tell about their output."""
    if not nodes:
        return Output()
    source, operators = nodes[-1], {node.op_type for node in nodes}
    if source.op_type == "LpNormalization":
        return Output(Kind.EMBEDDING)
    axis = None if operators & RESHAPES else _axis_of_classes(source, opset)
    for node in reversed(nodes):
        if node.op_type == "Transpose" and axis is not None:
            order = list(perm.ints) if (perm := graph.attribute(node, "perm")) else []
            axis = order.index(axis % len(order)) if order else -1 - axis
    has_one_score = _count_classes(source, producers, weights) == 1
    if source.op_type in SOFTMAXES:
        return Output(Kind.CLASSES, axis)
    last_to_compute = next((node.op_type for node in nodes if node.op_type not in KEEP_VALUES | RESHAPES), "")
    if last_to_compute == "Sigmoid":
        return Output(Kind.INDEPENDENT, axis, 0.5, has_one_score)
    return Output(Kind.UNKNOWN, axis, has_one_score=has_one_score)


def _axis_of_classes(layer: NodeProto, opset: int) -> int | None:
    """Return the axis along which a model's last layer gives its scores, or None for any other node."""
    if layer.op_type in SOFTMAXES:
        given = graph.attribute(layer, "axis")
        if opset < 13:  # it then works on all axes from the given one on
            return -1 if given and given.i == -1 else None
        return given.i if given else -1
    if "Conv" in layer.op_type:
        return 1
    return -1 if "MatMul" in layer.op_type or "Gemm" in layer.op_type else None


def _count_classes(layer: NodeProto, producers: Mapping[str, NodeProto], weights: Mapping[str, TensorProto]) -> int:
    """Return how many scores a last layer gives for each item, by the shape of its weight. Return 0 if unknown."""
    name = layer.input[1] if len(layer.input) > 1 else ""
    if name in producers and producers[name].op_type in ("Cast", "DequantizeLinear"):
        name = producers[name].input[0]
    dims = list(weights[name].dims) if name in weights else []
    if len(dims) < 2:
        return 0
    transposed = graph.attribute(layer, "transB")
    if layer.op_type in ("Conv", "ConvInteger") or (layer.op_type == "Gemm" and transposed and transposed.i):
        return dims[0]
    return dims[1] if layer.op_type in ("MatMul", "MatMulInteger", "Gemm", "ConvTranspose") else 0
