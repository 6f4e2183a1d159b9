"""Make one node follow an axis whose size it has frozen.

Each rule sees the node's operands at the size of the export and at another size of one input axis.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from onnx import helper

from ..cure.rewrites.builder import BOOL, INT64, Builder, Tensor
from ..cure.rewrites.place import Nodes, Place
from ..model import tensors

RECURRENT = ("LSTM", "GRU", "RNN")
MEAN_TAKES_AXES_OPERAND = 18  # from this opset on
STATES = (5, 6)  # the operands of those that hold a first state


class Factor(NamedTuple):
    """A factor is the part of an axis that changes. In an axis of batch times heads, it is the batch."""

    old: int
    new: int
    before: int  # the product of the sizes in front of it
    value: str  # this value has the factor as a whole axis
    axis: int


class Operands(NamedTuple):
    """These are a node's operands at the size of the export and at the other size, and an axis that differs."""

    old: Sequence[np.ndarray | None]
    new: Sequence[np.ndarray | None]
    data: int  # the position of the operand that has this axis
    axis: int
    is_batch: bool
    is_only_axis: bool  # the inputs have no other open axis, which a 0 or a -1 would silently get wrong
    is_proven: bool  # another node has frozen a size, so this one is no longer given the benefit of the doubt
    joined: dict[tuple[int, int], Factor]  # the axes that earlier Reshapes have made, by their two sizes


def changed_axes(old: np.ndarray | None, new: np.ndarray | None) -> list[int]:
    if old is None or new is None or old.ndim != new.ndim:
        return []
    return [axis for axis in range(old.ndim) if old.shape[axis] != new.shape[axis]]


def _open_reshape(builder: Builder, operands: Operands) -> Nodes:
    """Let the entries of a Reshape's shape that stand for the changed axes follow them."""
    if len(operands.old) < 2 or operands.data:
        return None
    (old, old_shape), (new, new_shape) = operands.old, operands.new
    assert old is not None and new is not None and old_shape is not None and new_shape is not None
    result, now = _reshaped(old.shape, old_shape), _reshaped(new.shape, new_shape)
    factors = [_factor_of(builder, operands, axis) for axis in changed_axes(old, new)]
    entries = {_find_entry(factor, result or [], operands.is_batch): factor for factor in factors}
    following = {entry: factor for entry, factor in entries.items() if entry is not None}
    if not result or len(following) < len(factors):
        return None
    wanted = list(result)
    for entry, factor in following.items():
        wanted[entry] = result[entry] // factor.old * factor.new
    if now and now != wanted and not (np.array_equal(old_shape, new_shape) and _is_wrong(now, following, operands)):
        return None
    for entry, factor in following.items():
        inside = max(factor.before // math.prod(result[:entry]), 1)
        operands.joined[result[entry], wanted[entry]] = factor._replace(before=inside)
    if now == wanted:
        return None
    values: dict[int, Tensor | int] = {}
    for entry, factor in following.items():
        is_copy = entry < old.ndim and (result[entry], wanted[entry]) == (old.shape[entry], new.shape[entry])
        if new_shape[entry] in (-1, wanted[entry]) or (is_copy and not new_shape[entry]):
            continue
        if operands.is_only_axis and is_copy and not builder.place.get("allowzero"):
            values[entry] = 0
        elif operands.is_only_axis and -1 not in new_shape and not values:
            values[entry] = -1
        else:
            # The entry may already follow another axis, or be a 0, which stands for the input's size.
            shape = Tensor(builder, builder.place.node.input[1], INT64)
            own = shape.take(entry) if new_shape[entry] else _size_of(builder, 0, entry)
            values[entry] = own * Tensor(builder, factor.value, 0).shape().take(factor.axis) / factor.old
    return _with_entries(builder, operands, 1, values) if values else None


def _factor_of(builder: Builder, operands: Operands, axis: int) -> Factor:
    """Return the factor that changes in one axis of the first operand, with its place among all the axes."""
    old, new = operands.old[0], operands.new[0]
    assert old is not None and new is not None
    sizes = old.shape[axis], new.shape[axis]
    factor = operands.joined.get(sizes, Factor(*sizes, 1, builder.place.node.input[0], axis))
    return factor._replace(before=factor.before * math.prod(old.shape[:axis]))


def _find_entry(factor: Factor, result: Sequence[int], is_batch: bool) -> int | None:
    """Return the entry of a Reshape's result that holds this factor whole. Return None if it is split."""
    starts = [math.prod(result[:at]) for at in range(len(result) + 1)]
    holding = [
        at
        for at in range(len(result))
        if factor.before % starts[at] == 0 and starts[at + 1] % (factor.before * factor.old) == 0
    ]
    exact = [at for at in holding if result[at] == factor.old]
    if exact or factor.old > 1:
        return next(iter(exact or holding), None)
    # A size of 1 fits on both sides of a border. A batch goes with the heads behind it, or with the steps before it.
    if not is_batch or not holding:
        return None
    return holding[0] if holding[-1] == len(result) - 1 else holding[-1]


def _is_wrong(now: Sequence[int], following: Mapping[int, Factor], operands: Operands) -> bool:
    """Return whether a Reshape that still runs, since its -1 has taken the change, has frozen a size.

    Alone, it has only if it joins the changed axis with a later one. Cutting that axis into windows may be meant.
    """
    old, shape = operands.old
    assert old is not None and shape is not None
    result, (entry, factor) = _reshaped(old.shape, shape) or [], next(iter(following.items()))
    grown = [at for at, size in enumerate(result) if size != now[at]]
    joins = len(grown) == 1 and grown[0] > entry and result[entry] == factor.old != result[grown[0]]
    return joins or (operands.is_proven and factor.old > 1)


def _reshaped(shape: Sequence[int], wanted: np.ndarray) -> list[int] | None:
    """Return the shape that a Reshape gives, or None if it fails."""
    sizes = [shape[at] if size == 0 and at < len(shape) else int(size) for at, size in enumerate(wanted)]
    known = math.prod(size for size in sizes if size != -1)
    sizes = [math.prod(shape) // max(known, 1) if size == -1 else size for size in sizes]
    return sizes if math.prod(sizes) == math.prod(shape) else None


def open_resize(builder: Builder, operands: Operands) -> Nodes:
    """Let a size of a Resize keep its proportion to the input's."""
    if len(operands.new) < 4 or operands.data or builder.place.get("axes"):
        return None
    data, old, new, axis = operands.old[0], operands.old[3], operands.new[3], operands.axis
    if data is None or old is None or new is None or old[axis] != new[axis]:
        return None
    size = _size_of(builder, 0, axis) * int(old[axis]) / data.shape[axis]
    return _with_entries(builder, operands, 3, {axis: size})


def _open_batch_of_resize(builder: Builder, operands: Operands) -> Nodes:
    return open_resize(builder, operands) if operands.is_batch and not operands.axis else None


def _with_entries(builder: Builder, operands: Operands, position: int, values: Mapping[int, Tensor | int]) -> Nodes:
    """Return the node with entries of a shape operand replaced. Other readers of that operand keep it as it is."""
    node, shape = builder.place.copy(), operands.new[position]
    assert shape is not None
    if builder.place.constant(position) is not None and all(isinstance(one, int) for one in values.values()):
        edited = builder.constant(np.array([values.get(at, size) for at, size in enumerate(shape)]), INT64)
    else:
        edited = Tensor(builder, node.input[position], INT64)
        for entry, value in values.items():
            edited = builder.constant(np.arange(len(shape)) == entry, BOOL).choose(value, edited)
    node.input[position] = edited.name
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


def _scatter_to_each_row(builder: Builder, operands: Operands) -> Nodes:
    """Repeat for each row the indices that an assignment to a slice has got for one row."""
    node, (data, indices, updates) = builder.place.copy(), operands.new
    assert data is not None and indices is not None and updates is not None
    is_for_one_row = indices.ndim > 1 and len(indices) == 1 and not indices[..., 0].any()
    if not operands.is_batch or not is_for_one_row or not len(data) == len(updates) > 1:
        return None
    rows = builder.op("Range", 0, _size_of(builder, 0, 0), 1).with_trailing_axes(1, indices.ndim - 1)
    node.input[1] = (rows * (np.arange(indices.shape[-1]) == 0) + Tensor(builder, node.input[1], INT64)).name
    return [*builder.nodes, node]


def _keep_mean(builder: Builder, operands: Operands) -> Nodes:
    """Scale a sum that is divided by the number of terms that it had in the export, so that it stays a mean."""
    node, model, old = builder.place.copy(), builder.place.model, operands.old[0]
    given = operands.old[1] if builder.place.has(1) else builder.place.get("axes")
    assert old is not None
    axes = range(old.ndim) if given is None else [int(axis) % old.ndim for axis in given]
    count = math.prod(old.shape[axis] for axis in axes)
    readers = [other for other in model.graph.node if node.output[0] in other.input]
    divisors = [tensors.find_constant(model, other.input[1]) for other in readers if other.op_type == "Div"]
    is_mean = len(readers) == len(divisors) == 1 and divisors[0] is not None and np.all(divisors[0] == count)
    if not is_mean or operands.axis not in axes or old.dtype.kind != "f":
        return None
    node.op_type, node.output[0] = "ReduceMean", builder.place.value("mean")
    if builder.place.opset < MEAN_TAKES_AXES_OPERAND and builder.place.has(1):
        node = Place(node, {}, model).copy(axes=list(axes), noop_with_empty_axes=None)
        del node.input[1:]
    builder.nodes.append(node)
    return builder.finish(Tensor(builder, node.output[0], helper.np_dtype_to_tensor_dtype(old.dtype)) * count)


def _size_of(builder: Builder, position: int, axis: int) -> Tensor:
    return builder.operand(position).shape().take(axis)


Rules = Mapping[str, Callable[[Builder, Operands], Nodes]]
RULES: Rules = {
    "Reshape": _open_reshape,
    "Resize": _open_batch_of_resize,
    "ReduceSum": _keep_mean,
    "ScatterND": _scatter_to_each_row,
    **dict.fromkeys(("Concat", *RECURRENT), _expand_constants),
}
