"""A seeded residual network with private-looking names, and small models hidden inside it."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

SECRET = "acme_nightjar"


class Builder:
    def __init__(self, seed: int = 0) -> None:
        self.random = np.random.default_rng([seed, 90_417])
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[onnx.TensorProto] = []

    def op(self, op_type: str, *operands: Any, out: str = "", **attributes: Any) -> str:
        name = f"/{SECRET}/{op_type}_{len(self.nodes)}"
        inputs = [operand if isinstance(operand, str) else self.weight(operand) for operand in operands]
        self.nodes.append(helper.make_node(op_type, inputs, [out or f"{name}_output"], name, **attributes))
        return self.nodes[-1].output[0]

    def weight(self, values: Any) -> str:
        self.weights.append(numpy_helper.from_array(np.asarray(values), f"{SECRET}.weight_{len(self.weights)}"))
        return self.weights[-1].name

    def normal(self, *shape: int, scale: float = 1) -> np.ndarray:
        return self.random.standard_normal(shape, np.float32) * np.float32(scale)

    def block(self, x: str, width: int) -> str:
        hidden = self.op("Add", self.op("MatMul", x, self.normal(width, width, scale=width**-0.5)), self.normal(width))
        return self.op("Add", self.op("Mul", x, np.float32(0.9)), self.op("Tanh", hidden))

    def splice(self, x: str, width: int, part: onnx.ModelProto, gain: float = 1) -> str:
        """Compute the part's inputs from `x`, and stir each element of its outputs back into `x`."""
        prefix = f"/{SECRET}/part_{len(self.nodes)}/"
        part = onnx.compose.add_prefix(_with_node_names(part), prefix, rename_functions=False)
        row = self.op("Gather", x, np.array(0))
        for value in part.graph.input:
            shape = [dim.dim_value for dim in value.type.tensor_type.shape.dim]
            mixed = self.op("MatMul", row, self.normal(width, math.prod(shape), scale=0.4 * width**-0.5))
            self.op("Reshape", mixed, np.array(shape, np.int64), out=value.name)
        self.nodes += part.graph.node
        self.weights += part.graph.initializer
        for value in part.graph.output:
            flat = self.op("Reshape", self.op("Cast", value.name, to=TensorProto.FLOAT), np.array([-1]))
            places = self.op("Cast", self.op("Range", np.array(0), self.op("Size", flat), np.array(1)), to=1)
            bounded = self.op("Clip", flat, np.float32(-500), np.float32(500))
            digest = self.op("Sin", self.op("ReduceSum", self.op("Mul", bounded, self.op("Cos", places))))
            x = self.op("Add", x, self.op("Mul", digest, np.float32(gain)))
        return x


def hide(
    parts: Sequence[onnx.ModelProto] = (), blocks: int = 24, width: int = 32, rows: int = 3, seed: int = 0
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A network of five nodes a block, with the parts spread along it, and inputs for it."""
    builder, x = Builder(seed), f"{SECRET}_features"
    places = {blocks * (2 * index + 2) // (2 * len(parts) + 1): part for index, part in enumerate(parts)}
    for index in range(blocks):
        x = builder.block(builder.splice(x, width, places[index]) if index in places else x, width)
    ends = (f"{SECRET}_features", x)
    first, last = ([helper.make_tensor_value_info(name, TensorProto.FLOAT, [f"{SECRET}_rows", width])] for name in ends)
    graph = helper.make_graph(builder.nodes, f"{SECRET}_net", first, last, builder.weights)
    opsets = {"": 17} | {opset.domain: opset.version for part in parts for opset in part.opset_import}
    model = helper.make_model(
        graph,
        ir_version=max([8, *(part.ir_version for part in parts)]),
        opset_imports=[helper.make_opsetid(*pair) for pair in opsets.items()],
        functions=[function for part in parts for function in part.functions],
        doc_string=f"{SECRET}: for internal use",
    )
    return model, {ends[0]: builder.normal(rows, width)}


def _with_node_names(part: onnx.ModelProto) -> onnx.ModelProto:
    named = onnx.ModelProto.FromString(part.SerializeToString())
    for node in named.graph.node:
        node.name = node.name or f"{node.op_type}_{node.output[0]}"
    return named
