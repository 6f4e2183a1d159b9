"""Store a restored weight in 8 bits. Its node still computes in float32, which is mostly all that it needed."""

import errno
import math
import os
import shutil
import tempfile
from collections.abc import Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from ..model import graph, save, tensors
from ..model.case import Case

LARGE_WEIGHT = 1024  # elements
LARGEST_CODE = 127
BYTES_LEFT_FREE = 4 << 30  # on the disk, for what a command cannot do without


def weights_fit_for_8_bits(weights: Sequence[TensorProto]) -> list[str]:
    """Return the weights that could be stored in 8 bits, the smallest first, and no more than one file can hold."""
    found, total = [], 0
    for tensor in sorted(weights, key=lambda tensor: math.prod(tensor.dims)):
        size = math.prod(tensor.dims)
        if tensor.data_type == TensorProto.FLOAT and len(tensor.dims) > 1 and size >= LARGE_WEIGHT:
            total += size
            if total <= save.MAX_INLINE_BYTES:
                found.append(tensor.name)
    return found


def store_in_8_bits(case: Case, names: Collection[str], known: dict[str, list[TensorProto]]) -> Case:
    """Return the case with these weights stored in 8 bits.

    Each is computed by a Cast and two Muls, which need no particular opset, and which a runtime folds as it loads the
    model. `known` keeps each weight's codes and scales for the next call.
    """
    if not names:
        return case
    model, chosen = graph.copy_of(case.model), set(names)
    later_nodes = list(case.model.graph.node)
    del model.graph.node[:]
    for tensor in [tensor for tensor in model.graph.initializer if tensor.name in chosen]:
        codes, rows, columns = parts = [f"{tensor.name}_{part}" for part in ("codes", "rows", "columns")]
        if tensor.name not in known:
            known[tensor.name] = list(map(numpy_helper.from_array, _quantize(tensor, case.folder), parts))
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


class RoundedWeights:
    """This keeps, in files, the float32 values that weights have once they are stored in 8 bits.

    A model that points at these files gives the same results as one from `store_in_8_bits`. It is far quicker to try,
    since a runtime without optimizations would compute the weights anew in each run.
    """

    def __init__(self) -> None:
        self._files: dict[str, Path] = {}

    def put_into(self, case: Case, names: Collection[str], work_folder: Path) -> Case | None:
        """Return the case with these weights rounded, or None if the work folder is full or on another drive."""
        model, work_folder = graph.copy_of(case.model), work_folder.resolve()
        try:
            folder = Path(os.path.commonpath([case.folder.resolve(), work_folder]))  # a session has only one
            save.locate_weights(model, case.folder.resolve(), folder)
            for tensor in (tensor for tensor in model.graph.initializer if tensor.name in names):
                path = self._write(tensor, folder, work_folder)
                tensor.CopyFrom(TensorProto(name=tensor.name, data_type=tensor.data_type, dims=tensor.dims))
                tensors.point_at(tensor, path.relative_to(folder).as_posix(), 0, path.stat().st_size)
        except (ValueError, OSError):
            return None
        return replace(case.edited(model), folder=folder)

    def _write(self, tensor: TensorProto, folder: Path, work_folder: Path) -> Path:
        if tensor.name not in self._files:
            if shutil.disk_usage(work_folder).free < BYTES_LEFT_FREE + tensors.byte_size(tensor.data_type, tensor.dims):
                raise OSError(errno.ENOSPC, "no room for a weight")
            codes, rows, columns = _quantize(tensor, folder)
            with tempfile.NamedTemporaryFile(dir=work_folder, delete=False) as file:
                file.write(np.ascontiguousarray(codes * rows * columns).data)
            self._files[tensor.name] = Path(file.name)
        return self._files[tensor.name]


def _quantize(tensor: TensorProto, folder: Path) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Split a weight into 8-bit codes, a scale for each row and a scale for each column.

    Both scales are needed, since a layer with a huge feature has tiny weights for it.
    """
    weight = tensors.to_array(tensor, folder)
    # One outlier must not set the scale of both its row and its column, so each takes the root of it at first.
    rows = _largest_along(weight / np.sqrt(_largest_along(weight, 1)), 0)
    columns = _largest_along(weight / rows, 1) / LARGEST_CODE
    with np.errstate(invalid="ignore"):
        return np.rint(weight / columns / rows).astype(np.int8), rows, columns


def _largest_along(weight: np.ndarray, axis: int) -> np.ndarray:
    largest = np.abs(weight).max(axis=tuple(other for other in range(weight.ndim) if other != axis), keepdims=True)
    return np.where(largest > np.finfo(np.float32).tiny * 1e3, largest, 1).astype(np.float32)
