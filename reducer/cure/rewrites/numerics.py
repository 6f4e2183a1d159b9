"""Rewrite operators so that they neither overflow nor lose digits."""

import numpy as np
from onnx import NodeProto, numpy_helper

from ...model import tensors
from .builder import FLOAT, Builder, Tensor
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
    builder, largest = Builder(place), tensors.limits(place.element_type(0) or FLOAT).most

    def finite_peak(**attributes: int) -> Tensor:
        """Return the largest exponent. For a row that is masked it is finite, since -inf less -inf would be NaN."""
        peak = place.copy(**attributes)
        peak.op_type, peak.name = "ReduceMax", place.value(f"peak{len(builder.nodes)}_Max")
        peak.output[0] = place.value(f"peak{len(builder.nodes)}")
        builder.nodes.append(peak)
        return Tensor(builder, peak.output[0], place.element_type(0) or FLOAT).clip(-largest, largest)

    rest, shifted = place.copy(), builder.operand(0) - finite_peak(keepdims=1)
    rest.input[0], rest.output[0] = shifted.name, place.value("rest")
    builder.nodes.append(rest)
    return builder.finish(finite_peak() + Tensor(builder, rest.output[0], 0))


def softplus_from_zero(place: Place) -> Nodes:
    """Compute Softplus from how far its input is from zero. ONNX's own definition overflows from 89 on."""
    if place.node.op_type != "Softplus" or not place.element_type(0):
        return None
    builder = Builder(place)
    x = builder.operand(0)
    return builder.finish(x.apply("Relu") + ((-x.apply("Abs")).apply("Exp") + 1).apply("Log"))


def _reduction(place: Place, op_type: str, source: str, axes: list[int], result: str) -> list[NodeProto]:
    if place.opset < AXES_ARE_AN_OPERAND:
        return [place.new(op_type, [source], result, axes=axes)]
    listed = place.new("Constant", [], f"{result}_axes", value=numpy_helper.from_array(np.array(axes, np.int64)))
    return [listed, place.new(op_type, [source, listed.output[0]], result)]


def prelu_by_relus(place: Place) -> Nodes:
    """Compute PRelu from two Relus, which need no branch for each element."""
    if place.node.op_type != "PRelu" or not tensors.is_float(place.element_type(0)):
        return None
    builder = Builder(place)
    x = builder.operand(0)
    return builder.finish(x.apply("Relu") - (-x).apply("Relu") * builder.operand(1))
