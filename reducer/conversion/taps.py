"""The places in a converted model where a tensor of the original can be read or written.

A converter carries one tensor through several values. In MatMul -> m -> QuantizeLinear -> q -> DequantizeLinear -> d,
the tensor is written at m, and the nodes behind read it at d. Between QLinear operators it exists only as integers.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from ..model import tensors
from ..model.case import Case
from .pair import Pair


class Grid(NamedTuple):
    """A tensor's quantization."""

    operands: tuple[str, ...]  # the names of the scale and the zero point
    scale: float
    zero: int
    scale_type: int
    whole_type: int

    def quantized(self, array: np.ndarray) -> np.ndarray:
        with np.errstate(all="ignore"):
            return np.clip(np.rint(array / self.scale) + self.zero, *tensors.limits(self.whole_type))


@dataclass(frozen=True)
class Tap:
    written: str
    element_type: int  # of `written`
    read: str
    read_type: int
    carried: tuple[str, ...] = ()  # all the values that follow from `written` by Casts and quantizers alone
    grid: Grid | None = None
    axes: tuple[int, ...] = ()  # what transposes the original's tensor into this one

    @property
    def is_whole(self) -> bool:
        return self.grid is not None and not tensors.is_float(self.element_type)

    def as_original(self, array: np.ndarray) -> np.ndarray:
        """What the readers make of an array that was written here."""
        if self.grid:
            whole = array if self.is_whole else self.grid.quantized(array)
            array = (whole.astype(np.float32) - self.grid.zero) * np.float32(self.grid.scale)
        return array.transpose(np.argsort(self.axes)) if self.axes else array

    def as_written(self, array: np.ndarray) -> np.ndarray:
        array = array.transpose(self.axes) if self.axes else array
        return tensors.convert(self.grid.quantized(array) if self.grid and self.is_whole else array, self.element_type)


def taps(pair: Pair, types: Mapping[str, int]) -> list[Tap]:
    """`types` has each input and computed value that depends on the inputs, in the order of the graph."""
    case = pair.converted
    in_original = {(node.op_type, pair.users_name(name)) for node in pair.original.nodes for name in node.output}
    carriers = [
        node for node in case.nodes if _carries(node, types) and (node.op_type, node.output[0]) not in in_original
    ]
    sources = {node.output[0]: node.input[0] for node in carriers}
    carried: dict[str, list[str]] = {name: [] for name in types if name not in sources}
    for name in sources:
        root = name
        while root in sources:
            root = sources[root]
        carried[root].append(name)
    weights = {tensor.name: tensor for tensor in case.model.graph.initializer}
    return [_tap(case, root, later, types, weights) for root, later in carried.items()]


def _carries(node: NodeProto, types: Mapping[str, int]) -> bool:
    if node.op_type not in ("Cast", "QuantizeLinear", "DequantizeLinear"):
        return False
    if node.input[0] not in types or node.output[0] not in types or any(name in types for name in node.input[1:]):
        return False
    return node.op_type != "Cast" or all(tensors.is_float(types[name]) for name in (node.input[0], node.output[0]))


def _tap(
    case: Case, root: str, carried: list[str], types: Mapping[str, int], weights: Mapping[str, TensorProto]
) -> Tap:
    read, grid = root, None
    if not tensors.is_float(types[root]):
        grid = _grid(case, root, types[root], weights)
    for node in (case.nodes[case.producers[name]] for name in carried if tensors.is_float(types[root])):
        if node.op_type == "DequantizeLinear" and (grid := _grid(case, node.input[0], types[node.input[0]], weights)):
            read = node.output[0]
            break
    return Tap(root, types[root], read, types[read], tuple(carried), grid)


def _grid(case: Case, name: str, whole_type: int, weights: Mapping[str, TensorProto]) -> Grid | None:
    """Every operator that reads a quantized tensor has its scale and its zero point as the next operands."""
    if not tensors.is_integer(whole_type):
        return None
    for node in (case.nodes[index] for index in case.readers.get(name, ())):
        if not node.op_type.startswith(("DequantizeLinear", "QLinear", "QGemm")):
            continue
        start = list(node.input).index(name) + 1
        operands = tuple(filter(None, node.input[start : start + 2]))
        arrays = [tensors.to_array(weights[operand], case.folder) for operand in operands if operand in weights]
        if operands and len(arrays) == len(operands) and all(array.size == 1 for array in arrays):
            scale, zero = float(arrays[0].flat[0]), int(arrays[1].flat[0]) if len(arrays) > 1 else 0
            return Grid(operands, scale, zero, weights[operands[0]].data_type, whole_type)
    return None
