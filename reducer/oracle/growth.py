"""Tell beforehand that a candidate would compute a huge tensor, as Range(1, 150000006) does from two numbers."""

import contextlib
import math

from onnx import TensorProto, checker, helper, shape_inference

from ..model import graph, tensors
from ..model.case import Case
from ..model.edit.cut import Fetch

# Their results' sizes follow from their operands' values.
GROWING = {
    *("Range", "Expand", "Tile", "ConstantOfShape", "Resize", "Upsample", "Pad", "OneHot", "MaxUnpool", "Col2Im"),
    *("AffineGrid", "CenterCropPad", "DFT", "MelWeightMatrix", "BlackmanWindow", "HammingWindow", "HannWindow"),
}
MOST_SIZES = 16  # in such an operand
GROWTH, ALWAYS_AFFORDABLE = 4, 1 << 20


class Growth:
    def __init__(self, start: Case, fetch: Fetch) -> None:
        self._fetch = fetch
        self._limit = max(GROWTH * self._largest(start, math.inf), ALWAYS_AFFORDABLE)

    def is_affordable(self, case: Case) -> bool:
        return self._largest(case, self._limit) <= self._limit

    def _largest(self, case: Case, limit: float) -> int:
        """In elements. Each computed operand is recorded only once all before it is known to be within the limit."""
        growing = [node for node in case.nodes if node.op_type in GROWING]
        if not growing:
            return 0
        known = {
            name: tensors.to_tensor(name, array, _type_of(case, name))
            for name, array in case.feeds[0].items()
            if array.size <= MOST_SIZES
        }
        largest, open_values = _inferred(case, known)
        for node in growing:
            if largest > limit or node.output[0] not in open_values:
                continue
            operands = self._fetch(case, [name for name in node.input if name in case.producers])
            small = {name: value for name, value in operands.items() if value.arrays[0].size <= MOST_SIZES}
            known |= {
                name: tensors.to_tensor(name, value.arrays[0], value.element_type) for name, value in small.items()
            }
            largest, open_values = _inferred(case, known)
        return largest


def _inferred(case: Case, known: dict[str, TensorProto]) -> tuple[int, set[str]]:
    """With these values as constants: the size of the largest computed tensor, and those of unknown size."""
    model = graph.copy_of(case.model)
    graph.retain(model.graph.node, [not known.keys() >= set(node.output) for node in model.graph.node])
    graph.retain(model.graph.input, [value.name not in known for value in model.graph.input])
    for value in model.graph.input:
        if value.name in case.feeds[0]:
            value.CopyFrom(
                helper.make_tensor_value_info(
                    value.name, value.type.tensor_type.elem_type, case.feeds[0][value.name].shape
                )
            )
    model.graph.initializer.extend(known.values())
    del model.graph.output[:], model.graph.value_info[:]
    sizes = {}
    with contextlib.suppress(shape_inference.InferenceError, checker.ValidationError):
        for value in shape_inference.infer_shapes(model, data_prop=True).graph.value_info:
            shape = value.type.tensor_type.shape
            if value.type.tensor_type.HasField("shape") and all(map(tensors.is_fixed, shape.dim)):
                sizes[value.name] = math.prod(dim.dim_value for dim in shape.dim)
    return max(sizes.values(), default=0), case.producers.keys() - sizes.keys() - known.keys()


def _type_of(case: Case, name: str) -> int:
    return next(value.type.tensor_type.elem_type for value in case.model.graph.input if value.name == name)
