"""Open the sizes that an export has frozen: numbers inside a model that only fit one size of an open input.

The model runs at the size of the export, and with one axis at another size. Node by node, a number that stays the
same while the axis that it stands for has changed is made to follow that axis. Nothing else is blamed, so a model
whose rows rightly depend on each other is left alone.
"""

import math
from dataclasses import replace
from itertools import islice

import numpy as np
from onnx import NodeProto, ValueInfoProto

from .. import thresholds
from ..cure.rewrites.builder import Builder
from ..cure.rewrites.place import Place
from ..model import graph, tensors
from ..model.case import Case, Feed
from ..oracle.comparator import Comparator
from ..standalone.compare import Tolerance, difference
from .declarations import without_declared_shapes
from .export_size import Axes, constant_sizes, find_feeds_that_run, is_batch, open_axes, pick, size_along
from .flaws import Flaw, Repair, label
from .follow import RULES, Factor, Operands, Rules, changed_axes, open_resize

MOST_EXPORT_SIZES = 6
ROWS_CHECKED = 4


def open_frozen_sizes(case: Case, error: str, comparator: Comparator) -> Repair | None:
    """Return a repair for a model that has this error on the one feed of this case.

    A model of constant shapes may run at several sizes with the same number of elements, and compute nonsense at all
    but one. At the true size its Reshapes keep each axis whole. So an axis may stay frozen only if its size is sure.
    """
    case = case.edited(without_declared_shapes(case.model))
    for exported in islice(find_feeds_that_run(case, error, comparator), MOST_EXPORT_SIZES):
        repair, still_frozen = _open_each_axis(case, exported, comparator)
        if repair is None:
            continue
        others = find_feeds_that_run(case, error, comparator) if still_frozen else ()
        if all(size_along(other, axes) == size_along(exported, axes) for other in others for axes in still_frozen):
            return repair if _runs(case.edited(repair.model), comparator) else None
    return None


def _open_each_axis(case: Case, exported: Feed, comparator: Comparator) -> tuple[Repair | None, list[Axes]]:
    """Open the axes in which the case's feed differs from the export, and then those that happen to be the same.

    Return the repair, and the axes that it leaves frozen.
    """
    feed, repairs, still_frozen = case.feeds[0], list[Repair](), list[Axes]()
    groups = open_axes(case)
    for axes in sorted(groups, key=lambda axes: size_along(feed, axes) == size_along(exported, axes)):
        frozen, size = size_along(exported, axes), size_along(feed, axes)
        if size == frozen and not repairs:
            break
        other = pick(feed, axes, range(2 * size)) if size == frozen else feed
        for rest in (one for one in groups if one != axes):
            other = pick(other, rest, range(size_along(exported, rest)))
        probe = replace(case.edited(repairs[-1].model) if repairs else case, feeds=(other,), lineage=object())
        if repair := _open_axis(probe, axes, frozen, comparator, is_proven=bool(repairs)):
            repairs.append(repair)
        elif not _runs(probe, comparator):
            still_frozen.append(axes)
    if len(repairs) < 2:
        return next(iter(repairs), None), still_frozen
    nodes = list(dict.fromkeys(name for repair in repairs for name in repair.nodes))
    name = next(name for name in feed if feed[name].shape != exported[name].shape)
    old, new = (str(list(one[name].shape)) for one in (exported, feed))
    return Repair(Flaw.FROZEN_SIZE, repairs[-1].model, nodes, f"the shape of '{name}'", old, new), still_frozen


def _runs(case: Case, comparator: Comparator) -> bool:
    assert comparator.reference
    return not comparator.reference.run(case, comparator.timeout).fault


def _open_axis(case: Case, axes: Axes, frozen: int, comparator: Comparator, is_proven: bool) -> Repair | None:
    """Return a repair with which the model runs on this case's feed, which differs from the export in these axes.

    A Resize to a fixed height or width may well be meant, so it is opened only if the model cannot run otherwise.
    """
    for rules in (RULES, {**RULES, "Resize": open_resize}):
        repair = _open(case, axes, frozen, rules, comparator, is_proven)
        if repair is None or not _runs(case.edited(repair.model), comparator):
            continue
        has_rows = frozen == 1 and is_batch(axes)
        if not has_rows or _measure_mixing(case, repair, axes, comparator) < thresholds.MOST_ERROR_BETWEEN_ROWS:
            return repair
    return None


def unmix_rows(case: Case, comparator: Comparator) -> tuple[Repair, float] | None:
    """For a model that runs on the batch of this case: return a repair if its rows mix, with the error of that."""
    axes = next((one for one in open_axes(case) if is_batch(one)), None)
    if (
        axes is None
        or size_along(case.feeds[0], axes) < 2
        or not any(_may_join_rows(node, case) for node in case.nodes)
    ):
        return None
    before = _measure_mixing(case, None, axes, comparator)
    if math.isinf(before) or before <= (comparator.tolerance.share or thresholds.FLOAT32_TOLERANCE):
        return None
    repair = _open(case.edited(without_declared_shapes(case.model)), axes, 1, RULES, comparator)
    if repair and _measure_mixing(case, repair, axes, comparator) < before / thresholds.LEAST_FALL:
        return repair, before
    return None


def _may_join_rows(node: NodeProto, case: Case) -> bool:
    """Return whether a node may silently turn a batch into one row, since its shape can hold a constant 1."""
    return 1 in constant_sizes(node, case) and node.input[0] in case.varying


def _measure_mixing(case: Case, repair: Repair | None, axes: Axes, comparator: Comparator) -> float:
    """Return how far rows of the batch are from what the user's model gives for them alone."""
    assert comparator.reference
    feed, count = case.feeds[0], size_along(case.feeds[0], axes)
    rows = range(count)[-ROWS_CHECKED:]
    alone = list(comparator.reference.run_each(case, [pick(feed, axes, [row]) for row in rows], comparator.timeout))
    [together] = comparator.reference.run_each(
        case.edited(repair.model) if repair else case, [feed], comparator.timeout
    )
    names = {_first_dim(value) for value in case.model.graph.input if value.name in axes} - {None}
    errors = []
    for row, outputs in zip(rows, alone):
        if outputs is None or together is None:
            return math.inf
        for value, one, batch in zip(case.model.graph.output, outputs, together):
            has_lost_rows = _first_dim(value) in names and one.shape == batch.shape
            errors += [1.0] if has_lost_rows else _compare_row(one, batch, row, count)
    return max(errors, default=math.inf)


def _first_dim(value: ValueInfoProto) -> int | str | None:
    return next(iter(tensors.declared_dims(value) or ()), None)


def _compare_row(alone: np.ndarray, batch: np.ndarray, row: int, count: int) -> list[float]:
    """Return the error of one row in an output, or nothing if the output has no axis for the rows."""
    for axis in range(alone.ndim if alone.ndim == batch.ndim else 0):
        if batch.shape[axis] == count * alone.shape[axis] > 0 and (axis == 0 or alone.shape[axis] == 1):
            part = np.split(batch, count, axis)[row]
            if alone.dtype.kind != "f" and alone.shape == part.shape:
                return [float(np.mean(alone != part))]
            return [difference(alone, part, Tolerance()).share] if alone.shape == part.shape else []
    return []


def _open(
    case: Case, axes: Axes, frozen: int, rules: Rules, comparator: Comparator, is_proven: bool = False
) -> Repair | None:
    """Return the model in which each node that has frozen this size follows its operand instead."""
    exported = replace(case, feeds=(pick(case.feeds[0], axes, range(frozen)),), lineage=object())
    current, opened = replace(case, lineage=object()), list[str]()
    has_rows, is_only_axis = frozen == 1 and is_batch(axes), len(open_axes(case)) == 1
    joined: dict[tuple[int, int], Factor] = {}
    for node in case.nodes:
        if not _may_be_frozen(node, case):
            continue
        old, new = (_fetch_operands(one, node, comparator) for one in (exported, current))
        if new is None or old is None or comparator.should_stop():
            return None
        changed = [(at, changed_axes(a, b)) for at, (a, b) in enumerate(zip(old, new))]
        data, axis = next(((at, found[0]) for at, found in changed if found), (0, None))
        if axis is None:
            continue
        operands = Operands(old, new, data, axis, has_rows, is_only_axis, is_proven or bool(opened), joined)
        if nodes := rules[node.op_type](Builder(Place(node, {}, case.model)), operands):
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
        Flaw.FROZEN_SIZE,
        repaired,
        opened,
        f"axis {axis} of '{name}'",
        str(frozen),
        str(size_along(case.feeds[0], axes)),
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
