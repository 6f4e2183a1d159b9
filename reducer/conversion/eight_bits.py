"""Store a restored weight in 8 bits. It is computed with in float32, which is mostly all that its node needed."""

import math
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.io.save import MAX_INLINE_BYTES

LARGE_WEIGHT = 1024  # elements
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


def stored(case: Case, names: Collection[str], known: dict[str, list[TensorProto]]) -> Case:
    """With a Cast and two Muls, which need no particular opset, and which a runtime folds as it loads the model.

    `known` keeps each weight's parts for the next call.
    """
    if not names:
        return case
    model, chosen = graph.copy_of(case.model), set(names)
    later_nodes = list(case.model.graph.node)
    del model.graph.node[:]
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in chosen]:
        codes, rows, columns = parts = [f"{tensor.name}_{part}" for part in ("codes", "rows", "columns")]
        if tensor.name not in known:
            known[tensor.name] = list(map(numpy_helper.from_array, _parts(tensor, case.folder), parts))
        model.graph.initializer.extend(known[tensor.name])
        model.graph.node.extend(
            [
                helper.make_node("Cast", [codes], [f"{codes}_wide"], f"{codes}_Cast", to=TensorProto.FLOAT),
                helper.make_node("Mul", [f"{codes}_wide", rows], [f"{rows}_applied"], f"{rows}_Mul"),
                helper.make_node("Mul", [f"{rows}_applied", columns], [tensor.name], f"{columns}_Mul"),
            ]
        )
    graph.retain(model.graph.initializer, [tensor.name not in chosen for tensor in model.graph.initializer])
    model.graph.node.extend(later_nodes)
    return case.edited(model)


def _parts(tensor: TensorProto, folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """A scale for each channel in and each channel out, since a layer with a huge feature has tiny weights for it."""
    weight = tensors.to_array(tensor, folder)
    # One outlier must not set the scale of both its row and its column, so each takes the root of it at first.
    rows = _largest_along(weight / np.sqrt(_largest_along(weight, 1)), 0)
    columns = _largest_along(weight / rows, 1) / LARGEST_CODE
    with np.errstate(invalid="ignore"):
        return np.rint(weight / columns / rows).astype(np.int8), rows, columns


def _largest_along(weight: np.ndarray, axis: int) -> np.ndarray:
    largest = np.abs(weight).max(axis=tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
    return np.where(largest > np.finfo(np.float32).tiny * 1e3, largest, 1).astype(np.float32)
