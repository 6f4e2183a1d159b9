"""Prove on the reference that a rewrite computes what its node does, on more than the user's samples.

The node runs alone, before and after the rewrite, on probes: its recorded operands, then those at other sizes, empty,
large and infinite. A size is varied unless it follows from the fixed sizes of the model's inputs.
"""

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import NodeProto, TypeProto, helper

from .. import thresholds
from ..model import graph, tensors
from ..model.case import Case, Feed
from ..model.cut import Fetch
from ..oracle.comparator import Comparator
from ..runtime.runner import Runner
from ..standalone.compare import Tolerance, difference

LARGE_VALUES = (100.0, 10_000.0)  # the first makes an exponential overflow, and the second a square in float16
OTHER_SIZES = (1, 2, 3)  # these are added, so that an odd size and an even one are both met
MOST_SIZE_GROUPS = 4
LONG_AXIS = 2500  # float16 holds every whole number up to 2,048, and bfloat16 up to 256
MOST_ELEMENTS = 1 << 25


def node_alone(whole: Case, node: NodeProto, types: Mapping[str, TypeProto], fetch: Fetch) -> Case | None:
    """Return the case of one node, with its operands as the model knows them. Return None if they have no values."""
    weights = {tensor.name: tensor for tensor in whole.model.graph.initializer}
    computed = [name for name in dict.fromkeys(graph.reads(node)) if name not in weights]
    recorded = fetch(whole, computed)
    feed = {name: recorded[name].arrays[0] for name in recorded} | dict(whole.feeds[0])
    if not feed.keys() >= set(computed):
        return None
    inputs = []
    for name in computed:
        is_typed = name in types and types[name].tensor_type.HasField("shape")
        inputs.append(
            helper.make_value_info(name, types[name])
            if is_typed or name not in recorded
            else recorded[name].as_output(name)
        )
    outputs = [helper.make_empty_tensor_value_info(name) for name in node.output if name]
    own_weights = [weights[name] for name in dict.fromkeys(graph.reads(node)) if name in weights]
    main = helper.make_graph([node], "alone", inputs, outputs, own_weights)
    model = helper.make_model(main, ir_version=whole.model.ir_version, opset_imports=whole.model.opset_import)
    model.functions.extend(whole.model.functions)
    return Case(model, ({name: feed[name] for name in computed},), whole.folder, runtime_schemas=whole.runtime_schemas)


def are_equivalent(comparator: Comparator, alone: Case, rewritten: Case) -> bool:
    """Return whether the rewritten case gives the node's results on every probe that the node itself takes."""
    assert comparator.reference
    tolerance = max(comparator.tolerance.share, thresholds.FLOAT32_TOLERANCE)
    return _agrees_on(list(_probes(alone)), comparator, alone, comparator.reference, rewritten, tolerance)


def keeps_positions(comparator: Comparator, alone: Case, rewritten: Case) -> bool:
    """Return whether the target runs a rewrite rightly on a long axis, whose positions 16 bits cannot hold."""
    counts = any(node.op_type == "Range" for node in graph.all_nodes(rewritten.model))
    if not counts or not comparator.target.side.gives_outputs:
        return True
    feed, groups = alone.feeds[0], _open_axes(alone, _settings(alone))
    # Neighbours are made to differ, so that a wrong position shows.
    shuffled = np.random.default_rng(0).permutation(LONG_AXIS).tolist()
    probes = [_resized(feed, axes, shuffled) for axes in groups[-MOST_SIZE_GROUPS:] if _may_grow(feed, axes)]
    tolerance = max(comparator.tolerance.share, thresholds.BFLOAT16_TOLERANCE)
    return _agrees_on(probes, comparator, rewritten, comparator.target, rewritten, tolerance)


def _may_grow(feed: Feed, axes: Sequence[tuple[str, int]]) -> bool:
    """Return whether these axes hold positions, and the operands stay small if they are long."""
    shape, axis = feed[axes[0][0]].shape, axes[0][1]
    growth = (LONG_AXIS / max(shape[axis], 1)) ** len(axes)
    return (axis > 0 or len(shape) == 1) and 0 < math.prod(shape) * growth <= MOST_ELEMENTS


def _agrees_on(
    probes: Sequence[Feed], comparator: Comparator, truth: Case, runner: Runner, tried: Case, tolerance: float
) -> bool:
    """Return whether `tried` gives on this runner what `truth` gives on the reference, for each probe that it takes."""
    assert comparator.reference
    expected = comparator.reference.run_each(truth, probes, comparator.timeout)
    taken = [(probe, outputs) for probe, outputs in zip(probes, expected) if outputs is not None]
    actual = runner.run_each(tried, [probe for probe, _ in taken], comparator.timeout)
    return all(
        got is not None and all(_agree(*both, tolerance) for both in zip(wanted, got))
        for (_, wanted), got in zip(taken, actual)
    )


def _agree(wanted: np.ndarray, got: np.ndarray, tolerance: float) -> bool:
    """Return whether two results agree, up to this fraction of the largest one."""
    if wanted.shape != got.shape or wanted.dtype.kind != "f":
        return np.array_equal(wanted, got)
    is_finite = np.isfinite(wanted)
    if np.isnan(wanted).any():  # where the node itself gives a NaN, its infinities are by chance too
        got = np.where(is_finite, got, wanted)
    largest = float(np.abs(wanted).max(where=is_finite, initial=0))
    return not difference(wanted, got, Tolerance(atol=tolerance * largest)).kind


def _probes(alone: Case) -> Iterator[Feed]:
    feed, settings = alone.feeds[0], _settings(alone)
    data = {
        name: array for name, array in feed.items() if array.dtype.kind == "f" and array.size and name not in settings
    }
    yield feed
    for axes in _open_axes(alone, settings)[:MOST_SIZE_GROUPS]:
        size = feed[axes[0][0]].shape[axes[0][1]]
        for other in (0, 1, *(size + more for more in OTHER_SIZES)) if size else ():
            yield _resized(feed, axes, range(other))
    for peak in LARGE_VALUES:
        yield {**feed, **{name: _scaled(array, peak) for name, array in data.items()}}
    for name, array in data.items():
        one_large, masked_row = array.copy(), array.copy()
        one_large.flat[array.size // 2] = np.inf
        masked_row[(0,) * (array.ndim - 1)] = -np.inf
        yield from ({**feed, name: changed} for changed in (one_large, masked_row))


def _settings(alone: Case) -> set[str]:
    node = alone.nodes[0]
    schema = alone.schema(node)
    return {name for at, name in enumerate(node.input) if schema and _is_setting(node.op_type, schema.operand(at))}


def _is_setting(op_type: str, operand: str) -> bool:
    """Return whether an operand says where to look or how large the result is, and so must keep its values."""
    return operand in ("roi", "rois", "grid") or graph.gives_size(op_type, operand)


def _open_axes(alone: Case, settings: set[str]) -> list[list[tuple[str, int]]]:
    """Return the operands' open axes, in groups that must change together since they have the same size."""
    groups: dict[object, list[tuple[str, int]]] = {}
    for value in alone.model.graph.input:
        shape = alone.feeds[0][value.name].shape
        for axis, dim in enumerate(tensors.declared_dims(value) or ()):
            if not isinstance(dim, int) and axis < len(shape) and (value.name not in settings or len(shape) > 1):
                groups.setdefault((shape[axis], axis == 0), []).append((value.name, axis))
    return list(groups.values())


def _resized(feed: Feed, axes: Sequence[tuple[str, int]], positions: Sequence[int]) -> Feed:
    resized = dict(feed)
    for name, axis in axes:
        resized[name] = resized[name].take(positions, axis, mode="wrap")
    return resized


def _scaled(array: np.ndarray, peak: float) -> np.ndarray:
    largest = float(np.abs(array).max(where=np.isfinite(array), initial=0))
    return np.asarray(array.astype(float) * (peak / largest if largest else 1)).astype(array.dtype)
