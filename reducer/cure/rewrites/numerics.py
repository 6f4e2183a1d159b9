"""Rewrite operators so that they neither overflow nor lose digits."""

import numpy as np
from onnx import NodeProto, numpy_helper

from ...model.graph import key_of
from .place import Nodes, Place

AXES_ARE_AN_OPERAND = 18  # from this opset on


def centred_first(place: Place) -> Nodes:
    """Subtract the mean before a layer norm. The result is the same, and a kernel loses digits far from zero."""
    if place.node.op_type != "LayerNormalization" or len(place.node.output) > 1:
        return None
    axis, rank = place.get("axis", -1), len(place.dims(0) or ())
    if axis >= 0 and not rank:
        return None
    x, mean, node = place.node.input[0], place.value("mean"), place.copy()
    node.input[0] = place.value("centred")
    axes = list(range(axis if axis < 0 else axis - rank, 0))
    return [*_reduction(place, "ReduceMean", x, axes, mean), place.new("Sub", [x, mean], node.input[0]), node]


def largest_first(place: Place) -> Nodes:
    """Subtract the largest exponent before a ReduceLogSumExp and add it afterwards, so the sum cannot overflow."""
    if place.node.op_type != "ReduceLogSumExp":
        return None
    x, kept, largest, node = place.node.input[0], place.copy(keepdims=1), place.copy(), place.copy()
    for reduction, word in ((kept, "peak"), (largest, "largest")):
        reduction.op_type = "ReduceMax"
        reduction.name = place.value(f"{word}_Max")
        reduction.output[0] = place.value(word)
    node.input[0], node.output[0] = place.value("shifted"), place.value("rest")
    shift = place.new("Sub", [x, kept.output[0]], node.input[0])
    return [kept, largest, shift, node, place.new("Add", [node.output[0], largest.output[0]], key_of(place.node))]


def _reduction(place: Place, op_type: str, source: str, axes: list[int], result: str) -> list[NodeProto]:
    if place.opset < AXES_ARE_AN_OPERAND:
        return [place.new(op_type, [source], result, axes=axes)]
    listed = place.new("Constant", [], f"{result}_axes", value=numpy_helper.from_array(np.array(axes, np.int64)))
    return [listed, place.new(op_type, [source, listed.output[0]], result)]
