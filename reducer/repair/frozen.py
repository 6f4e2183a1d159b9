"""Open the sizes that an export has frozen: numbers inside a model that only fit one size of an open input.

The model runs at the size of the export, and at the user's size. Node by node, a number that stays the same while the
axis that it stands for has changed is replaced by that axis's size. Nothing else is blamed, so a model whose rows
rightly depend on each other is left alone.
"""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto

from .. import thresholds
from ..cure.rewrites.builder import BOOL, INT64, Builder, Tensor
from ..cure.rewrites.place import Nodes, Place
from ..model import graph, tensors
from ..model.case import Case, Feed
from ..oracle.comparator import Comparator
from ..standalone.compare import Tolerance, difference
from .declarations import without_declared_shapes
from .flaws import Flaw, Repair, label

MOST_SIZES_TRIED = 12
ROWS_CHECKED = 4
RECURRENT = ("LSTM", "GRU", "RNN")
STATES = (5, 6)  # the operands of those that hold a first state
Axes = Mapping[str, int]  # for each input, the axis that has one open size


class Operands(NamedTuple):
    """These are a node's operands at the size of the export and at the user's size, and the axis that differs."""

    old: Sequence[np.ndarray | None]
    new: Sequence[np.ndarray | None]
    data: int  # the position of the operand that has this axis
    axis: int
    is_batch: bool


def open_frozen_sizes(case: Case, comparator: Comparator) -> Iterator[Repair]:
    """Yield repairs for a model that fails on the one feed of this case."""
    case = case.edited(without_declared_shapes(case.model))
    for axes in _open_axes(case):
        frozen = _find_size_that_runs(case, axes, comparator)
        repair = _open(case, axes, frozen, comparator) if frozen else None
        if repair is None:
            continue
        has_rows = frozen == 1 and not any(axes.values())
        if not has_rows or _measure_mixing(case, repair, axes, comparator) < thresholds.MOST_ERROR_BETWEEN_ROWS:
            yield repair


def unmix_rows(case: Case, comparator: Comparator) -> tuple[Repair, float] | None:
    """For a model that runs on the batch of this case: return a repair if its rows mix, with the error of that."""
    axes = next((one for one in _open_axes(case) if not any(one.values())), None)
    if axes is None or _size(case.feeds[0], axes) < 2 or not any(_may_join_rows(node, case) for node in case.nodes):
        return None
    before = _measure_mixing(case, None, axes, comparator)
    if math.isinf(before) or before <= (comparator.tolerance.share or thresholds.FLOAT32_TOLERANCE):
        return None
    repair = _open(case.edited(without_declared_shapes(case.model)), axes, 1, comparator)
    if repair and _measure_mixing(case, repair, axes, comparator) < before / thresholds.LEAST_FALL:
        return repair, before
    return None


def _may_join_rows(node: NodeProto, case: Case) -> bool:
    """Return whether a node may silently turn a batch into one row, since its shape can hold a constant 1."""
    position = {"Reshape": 1, "Resize": 3}.get(node.op_type, len(node.input))
    if position >= len(node.input) or node.input[0] not in case.varying:
        return False
    shape = node.input[position]
    maker = case.nodes[case.producers[shape]] if shape in case.producers else None
    pieces = maker.input if maker and maker.op_type == "Concat" else [shape]
    values = [tensors.find_constant(case.model, piece) for piece in pieces]
    return any(one is not None and 1 in one for one in values)


def _open_axes(case: Case) -> list[Axes]:
    """Return the open axes of the inputs, grouped by their name and their size in the feed, the first axes first."""
    groups: dict[object, dict[str, int]] = {}
    for value in case.model.graph.input:
        for axis, dim in enumerate(tensors.declared_dims(value) or () if value.name in case.feeds[0] else ()):
            if not isinstance(dim, int) and (size := case.feeds[0][value.name].shape[axis]):
                groups.setdefault((size, dim if axis and dim else axis), {}).setdefault(value.name, axis)
    return sorted(groups.values(), key=lambda axes: max(axes.values()))


def _size(feed: Feed, axes: Axes) -> int:
    return next(feed[name].shape[axis] for name, axis in axes.items())


def _pick(feed: Feed, axes: Axes, positions: Sequence[int]) -> Feed:
    return {**feed, **{name: feed[name].take(positions, axis, mode="wrap") for name, axis in axes.items()}}


def _find_size_that_runs(case: Case, axes: Axes, comparator: Comparator) -> int | None:
    """Return the size that the export had along these axes. It is 1, or else a number in one of the model's shapes."""
    assert comparator.reference
    shapes = (tensors.find_constant(case.model, node.input[-1]) for node in case.nodes if node.op_type == "Reshape")
    numbers = Counter(int(size) for shape in shapes if shape is not None for size in shape.flat if size > 1)
    feed, tried = case.feeds[0], [1, *(size for size, _ in numbers.most_common(MOST_SIZES_TRIED))]
    sizes = [size for size in tried if size != _size(feed, axes)]
    runs = comparator.reference.run_each(case, (_pick(feed, axes, range(size)) for size in sizes), comparator.timeout)
    return next((size for size, outputs in zip(sizes, runs) if outputs is not None), None)


def _measure_mixing(case: Case, repair: Repair | None, axes: Axes, comparator: Comparator) -> float:
    """Return how far rows of the batch are from what the user's model gives for them alone."""
    assert comparator.reference
    feed, count = case.feeds[0], _size(case.feeds[0], axes)
    rows = range(count)[-ROWS_CHECKED:]
    alone = list(comparator.reference.run_each(case, [_pick(feed, axes, [row]) for row in rows], comparator.timeout))
    [together] = comparator.reference.run_each(
        case.edited(repair.model) if repair else case, [feed], comparator.timeout
    )
    errors = []
    for row, outputs in zip(rows, alone):
        if outputs is None or together is None:
            return math.inf
        for one, batch in zip(outputs, together):
            errors += _compare_row(one, batch, row, count)
    return max(errors, default=math.inf)


def _compare_row(alone: np.ndarray, batch: np.ndarray, row: int, count: int) -> list[float]:
    """Return the error of one row in an output, or nothing if the output has no axis for the rows."""
    for axis in range(alone.ndim if alone.ndim == batch.ndim else 0):
        if batch.shape[axis] == count * alone.shape[axis] > 0 and (axis == 0 or alone.shape[axis] == 1):
            part = np.split(batch, count, axis)[row]
            if alone.dtype.kind != "f" and alone.shape == part.shape:
                return [float(np.mean(alone != part))]
            return [difference(alone, part, Tolerance()).share] if alone.shape == part.shape else []
    return []


def _open(case: Case, axes: Axes, frozen: int, comparator: Comparator) -> Repair | None:
    """Return the model in which each node that has frozen this size follows its operand instead."""
    exported = replace(case, feeds=(_pick(case.feeds[0], axes, range(frozen)),), lineage=object())
    current, opened = replace(case, lineage=object()), []
    for node in case.nodes:
        if not _may_be_frozen(node, case):
            continue
        old, new = (_fetch_operands(one, node, comparator) for one in (exported, current))
        if new is None or old is None or comparator.should_stop():
            return None
        changed = [(at, _changed_axes(a, b)) for at, (a, b) in enumerate(zip(old, new))]
        data, axis = next(((at, found[0]) for at, found in changed if len(found) == 1), (0, None))
        if axis is None:
            continue
        operands = Operands(old, new, data, axis, is_batch=frozen == 1 and not any(axes.values()))
        if nodes := RULES[node.op_type](Builder(Place(node, {}, case.model)), operands):
            model = graph.copy_of(current.model)
            graph.assign(
                model.graph.node, [one for own in model.graph.node for one in (nodes if own == node else [own])]
            )
            current = current.edited(model, same_values=True)  # nothing behind this node has been recorded yet
            opened.append(label(node))
    if not opened:
        return None
    name, axis = next(iter(axes.items()))
    repaired = without_declared_shapes(current.model)
    return Repair(
        Flaw.FROZEN_SIZE, repaired, opened, f"axis {axis} of '{name}'", str(frozen), str(_size(case.feeds[0], axes))
    )


def _may_be_frozen(node: NodeProto, case: Case) -> bool:
    has_constant = any(name and name not in case.varying for name in node.input)
    has_data = any(name in case.varying and name not in case.from_shapes for name in node.input)
    return node.op_type in RULES and has_data and (has_constant or node.op_type != "Concat")


def _fetch_operands(case: Case, node: NodeProto, comparator: Comparator) -> list[np.ndarray | None] | None:
    """Return a node's operands, with None for one that is left out. Return None if the model fails before it."""
    known = {name: value.arrays[0] for name, value in comparator.fetch(case, node.input).items()} | dict(case.feeds[0])
    known |= {
        one.name: tensors.to_array(one, case.folder) for one in case.model.graph.initializer if one.name in node.input
    }
    return [known.get(name) for name in node.input] if known.keys() >= set(node.input) - {""} else None


def _changed_axes(old: np.ndarray | None, new: np.ndarray | None) -> list[int]:
    if old is None or new is None or old.ndim != new.ndim:
        return []
    return [axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]]


def _open_reshape(builder: Builder, operands: Operands) -> Nodes:
    """Let the entry of a Reshape's shape that stands for the changed axis follow it."""
    if len(operands.old) < 2 or operands.data:
        return None
    (old, old_shape), (new, new_shape), axis = operands.old, operands.new, operands.axis
    assert old is not None and new is not None and old_shape is not None and new_shape is not None
    result, size = _reshaped(old.shape, old_shape), old.shape[axis]
    before = math.prod(old.shape[:axis])
    aligned = [at for at in range(len(result or ())) if result and math.prod(result[:at]) == before]
    if not result or not aligned:
        return None
    exact = [at for at in aligned if result[at] == size]
    if now := _reshaped(new.shape, new_shape):
        # It runs, since another entry has taken the change. That is wrong only if this joins the axis with others.
        grown = [at for at in range(len(result)) if result[at] != now[at]]
        if not exact or len(grown) != 1 or grown[0] <= exact[0] or result[grown[0]] == size:
            return None
    if exact:
        entry = exact[0]
    elif operands.is_batch:  # the batch is joined with the heads behind it, or with the steps before it
        entry = aligned[0] - 1 if 0 < aligned[0] == len(result) - 1 else aligned[0]
    else:
        return None
    if entry == axis and result[entry] == size and not builder.place.get("allowzero"):
        return _with_entry(builder, operands, 1, entry, 0)
    if -1 not in new_shape:
        return _with_entry(builder, operands, 1, entry, -1)
    return _with_entry(builder, operands, 1, entry, _size_of(builder, 0, axis) * (result[entry] // size))


def _reshaped(shape: Sequence[int], wanted: np.ndarray) -> list[int] | None:
    """Return the shape that a Reshape gives, or None if it fails."""
    sizes = [shape[at] if size == 0 and at < len(shape) else int(size) for at, size in enumerate(wanted)]
    known = math.prod(size for size in sizes if size != -1)
    sizes = [math.prod(shape) // max(known, 1) if size == -1 else size for size in sizes]
    return sizes if math.prod(sizes) == math.prod(shape) else None


def _open_resize(builder: Builder, operands: Operands) -> Nodes:
    """Let the batch in a Resize's sizes follow its input. A fixed height or width may well be meant."""
    sizes = operands.new[3] if len(operands.new) > 3 else None
    if sizes is None or operands.data or operands.axis or builder.place.get("axes") or not operands.is_batch:
        return None
    return _with_entry(builder, operands, 3, 0, _size_of(builder, 0, 0)) if sizes[0] == 1 else None


def _with_entry(builder: Builder, operands: Operands, position: int, entry: int, value: Tensor | int) -> Nodes:
    """Return the node with one entry of a shape operand replaced. Other readers of that operand keep it as it is."""
    node, shape = builder.place.copy(), operands.new[position]
    assert shape is not None
    is_entry = np.arange(len(shape)) == entry
    if isinstance(value, int) and builder.place.constant(position) is not None:
        node.input[position] = builder.constant(np.where(is_entry, value, shape), INT64).name
    else:
        node.input[position] = (
            builder.constant(is_entry, BOOL).choose(value, Tensor(builder, node.input[position], INT64)).name
        )
    return [*builder.nodes, node]


def _expand_constants(builder: Builder, operands: Operands) -> Nodes:
    """Repeat for the whole batch the operands that still have one row, such as a class token or a first state."""
    node, axis, data = builder.place.copy(), operands.axis, operands.new[operands.data]
    assert data is not None
    if node.op_type == "Concat" and builder.place.get("axis") % data.ndim == axis:
        return None
    for at, array in enumerate(operands.new):
        is_per_row = node.op_type == "Concat" or at in STATES
        if is_per_row and array is not None and array.ndim == data.ndim and array.shape[axis] == 1 < data.shape[axis]:
            ones = builder.constant(np.ones(data.ndim), INT64)
            shape = builder.constant(np.arange(data.ndim) == axis, BOOL).choose(
                _size_of(builder, operands.data, axis), ones
            )
            node.input[at] = builder.operand(at).apply("Expand", shape).name
    return [*builder.nodes, node] if builder.nodes else None


def _size_of(builder: Builder, position: int, axis: int) -> Tensor:
    return builder.operand(position).shape().take(axis)


RULES = {"Reshape": _open_reshape, "Resize": _open_resize, **dict.fromkeys(("Concat", *RECURRENT), _expand_constants)}
