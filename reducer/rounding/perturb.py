"""A case that rounds differently in every run: each inexact value gets fresh noise of the size of its rounding."""

import zlib

import numpy as np
from onnx import NodeProto, TensorProto, helper

from ..model import graph
from ..model.case import Case
from ..oracle import discontinuities
from ..values import slots

# Relative noise. Inputs get the small one even in float16: both sides have the same inputs, and 1e-3 hides real bugs.
NOISE: dict[int, float] = {
    TensorProto.FLOAT: 1e-6,
    TensorProto.DOUBLE: 1e-6,
    TensorProto.FLOAT16: 1e-3,
    TensorProto.BFLOAT16: 8e-3,
}
INT8_NOISE = 1e-2
EXACT = {
    *("Identity", "Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Concat", "Split", "Slice", "Gather"),
    *("Expand", "Tile", "Pad", "Where", "Neg", "Abs", "Relu", "Clip", "Min", "Max", "MaxPool", "ConstantOfShape"),
    *discontinuities.ROUNDING,
}


def shaken(wide: Case, case: Case, types: dict[str, int], half_side: bool) -> Case:
    """`wide` is the case in float32, and `types` are those of the case's own computed values."""
    noise = _relative_noise(case, types, half_side)
    model = graph.copy_of(wide.model)
    renamed = {name: f"{name}_shaken" for name in noise}
    nodes = [node for name in case.feeds[0] if name in noise for node in _scaled(name, noise[name])]
    for node in model.graph.node:
        fusible = node.op_type == "QuantizeLinear" and (
            node.input[0] in case.producers or node.output[0] in case.readers
        )
        graph.redirect(node, renamed)
        nodes += _dithered(node) if fusible else [node]
        nodes += [extra for name in node.output if name in noise for extra in _scaled(name, noise[name])]
    graph.assign(model.graph.node, nodes)
    return wide.edited(model)


def _relative_noise(case: Case, types: dict[str, int], half_side: bool) -> dict[str, float]:
    noise = {
        name: NOISE[TensorProto.FLOAT16 if half_side else types[name]]
        for name in case.readers
        if types.get(name) in NOISE and case.nodes[case.producers[name]].op_type not in EXACT
    }
    for slot in slots.slots(case):
        if slot.place == "input" and slot.element_type in NOISE and not slot.looks_like_size:
            with np.errstate(invalid="ignore"):
                whole = all(not (array % 1 > 0).any() for array in slot.arrays)
            exact = any(
                discontinuities.is_step(use.node) and not discontinuities.quantizes(use.node) for use in slot.uses
            )
            if half_side or not (whole or exact):
                noise[slot.key] = NOISE[TensorProto.FLOAT16 if half_side else TensorProto.FLOAT]
    operands = (node.input[0] for node in case.nodes if discontinuities.may_quantize_operand(case, node))
    return noise | {name: INT8_NOISE for name in operands if name in case.varying}


def _uniform(like: str, name: str, middle: float, reach: float) -> NodeProto:
    seed = float(zlib.crc32(name.encode()) % 1_000_003)
    return helper.make_node("RandomUniformLike", [like], [name], low=middle - reach, high=middle + reach, seed=seed)


def _scaled(name: str, size: float) -> list[NodeProto]:
    noise = f"{name}_noise"
    return [_uniform(name, noise, 1.0, size), helper.make_node("Mul", [name, noise], [f"{name}_shaken"])]


def _dithered(quantizer: NodeProto) -> list[NodeProto]:
    """A fused integer kernel may land one step away anywhere, so move the quantizer's input by up to half a step."""
    value, scale = quantizer.input[:2]
    noise, step, offset, moved = (f"{quantizer.output[0]}_{part}" for part in ("noise", "step", "offset", "moved"))
    quantizer.input[0] = moved
    return [
        _uniform(value, noise, 0.0, 0.5),
        helper.make_node("ReduceMin", [scale], [step], keepdims=0),
        helper.make_node("Mul", [noise, step], [offset]),
        helper.make_node("Add", [value, offset], [moved]),
        quantizer,
    ]
