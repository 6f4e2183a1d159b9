"""Store a restored weight in 8 bits. It is computed with in float32, which is mostly all that its node needed."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.edit import normalize
from ..model.io.save import MAX_INLINE_BYTES
from .restore import LARGE_WEIGHT

LARGEST_CODE = 127


def candidates(weights: Sequence[TensorProto]) -> list[str]:
    """The smallest first, and no more than one file can hold."""
    found, total = [], 0
    for tensor in sorted(weights, key=lambda tensor: math.prod(tensor.dims)):
        size = math.prod(tensor.dims)
        if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1 and size >= LARGE_WEIGHT:
            total += size
            found += [tensor.name] if total <= MAX_INLINE_BYTES else []
    return found


def stored(case: Case, names: Collection[str]) -> Case:
    """With a Cast and two Muls, which need no particular opset, and which a runtime folds as it loads the model."""
    model, chosen = graph.copy_of(case.model), set(names)
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in chosen]:
        parts = dict(
            zip((f"{tensor.name}_{part}" for part in ("codes", "rows", "columns")), _parts(tensor, case.folder))
        )
        codes, rows, columns = parts
        model.graph.initializer.extend(numpy_helper.from_array(array, name) for name, array in parts.items())
        model.graph.node.extend(
            [
                helper.make_node("Cast", [codes], [f"{codes}_wide"], f"{codes}_Cast", to=TensorProto.FLOAT),
                helper.make_node("Mul", [f"{codes}_wide", rows], [f"{rows}_applied"], f"{rows}_Mul"),
                helper.make_node("Mul", [f"{rows}_applied", columns], [tensor.name], f"{columns}_Mul"),
            ]
        )
    graph.retain(model.graph.initializer, [tensor.name not in chosen for tensor in model.graph.initializer])
    normalize.sort_nodes(model.graph)
    return case.edited(model)


def _parts(tensor: TensorProto, folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A scale for each channel in and each channel out, since a layer with a huge feature has tiny weights for it."""
    weight = tensors.to_array(tensor, folder)
    columns = _largest_along(weight, 1)
    rows = _largest_along(weight / columns, 0) / LARGEST_CODE
    with np.errstate(invalid="ignore"):
        return np.rint(weight / columns / rows).astype(np.int8), rows, columns


def _largest_along(weight: np.ndarray, axis: int) -> np.ndarray:
    largest = np.abs(weight).max(axis=tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
    return np.where(largest > np.finfo(np.float32).tiny * 1e3, largest, 1).astype(np.float32)
