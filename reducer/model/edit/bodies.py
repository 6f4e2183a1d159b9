"""Lift the bodies of If, Loop and Scan, and of functions, into the main graph."""

from collections.abc import Iterator, Mapping
from dataclasses import replace

import numpy as np
import onnx.inliner
from onnx import GraphProto, NodeProto, TensorProto

from .. import graph, tensors
from ..case import Case
from . import cut, normalize
from .cut import Fetch, Value

MAX_ITERATIONS = 4096  # to run, for the sake of a later iteration's arguments


def opened(case: Case, index: int, fetch: Fetch) -> Iterator[Case]:
    """For each branch or telling iteration of a node: the case with that body in the node's place.

    The body's values keep their names. What came after the node is gone.
    """
    node = case.nodes[index]
    operands = _operands(case, node, fetch)
    if node.op_type == "If":
        condition = operands.get(node.input[0])
        branches = ["then_branch", "else_branch"]
        if condition is not None and not condition.arrays[0].all():
            branches.reverse()  # the one that is taken comes first
        for branch in branches:
            yield _splice(case, graph.attribute(node, branch).g, {})
    elif node.op_type in ("Loop", "Scan") and all(name in operands for name in node.input if name):
        body = graph.attribute(node, "body").g
        iterations = _loop_arguments if node.op_type == "Loop" else _scan_arguments
        for arguments in iterations(case, index, operands, fetch):
            yield _splice(case, body, {value.name: argument for value, argument in zip(body.input, arguments)})


def inline(case: Case, function_names: list[str]) -> Case:
    selected = [(f.domain, f.name) for f in case.model.functions if f.name in function_names]
    model = onnx.inliner.inline_selected_functions(case.model, selected)
    normalize.gather_constants(model)
    graph.prune(model)
    return case.edited(model)


def _operands(case: Case, node: NodeProto, fetch: Fetch) -> dict[str, Value]:
    found = dict(fetch(case, [name for name in node.input if name in case.producers]))
    for tensor in case.model.graph.initializer:
        if tensor.name in node.input:
            found[tensor.name] = Value(tensor.data_type, [tensors.to_array(tensor, case.folder)] * len(case.feeds))
    for value in case.model.graph.input:
        if value.name in node.input and value.name in case.feeds[0]:
            found[value.name] = Value(value.type.tensor_type.elem_type, [feed[value.name] for feed in case.feeds])
    return found


def _scalar(case: Case, number: int, element_type: int) -> Value:
    return Value(element_type, [tensors.convert(np.array(number), element_type)] * len(case.feeds))


def _later_iterations(trips: int) -> list[int]:
    """The second and third, the middle one and the last. With no trip count, `trips` is 0."""
    if not trips:
        return [1, 2]
    return [done for done in sorted({1, 2, trips // 2, trips - 1}) if 1 <= done < min(trips, MAX_ITERATIONS)]


def _loop_arguments(case: Case, index: int, operands: Mapping[str, Value], fetch: Fetch) -> Iterator[list[Value]]:
    """The arguments of the first iteration, then those of a few later ones."""
    node, going = case.nodes[index], _scalar(case, 1, TensorProto.BOOL)
    yield [_scalar(case, 0, TensorProto.INT64), going, *(operands[name] for name in node.input[2:])]
    trips = int(operands[node.input[0]].arrays[0].flat[0]) if node.input[0] else 0
    carried = node.output[: len(node.input) - 2]
    for done in _later_iterations(trips):
        model = graph.copy_of(case.model)
        model.graph.node[index].input[0] = f"{node.name}_trips"
        model.graph.initializer.append(tensors.to_tensor(f"{node.name}_trips", np.array(done), TensorProto.INT64))
        state = fetch(case.edited(model), carried)
        if all(name in state for name in carried):
            yield [_scalar(case, done, TensorProto.INT64), going, *(state[name] for name in carried)]


def _scan_arguments(case: Case, index: int, operands: Mapping[str, Value], fetch: Fetch) -> Iterator[list[Value]]:
    """The first slice with the first state, then the last slice with the last state."""
    node = case.nodes[index]
    count, given_axes = graph.attribute(node, "num_scan_inputs").i, graph.attribute(node, "scan_input_axes")
    axes = given_axes.ints if given_axes else [0] * count
    state_count = len(node.input) - count
    scanned = [operands[name] for name in node.input[state_count:]]
    if not all(array.size for value in scanned for array in value.arrays):
        return

    def slices(position: int) -> list[Value]:
        return [
            Value(value.element_type, [np.asarray(array.take(position, axis)) for array in value.arrays])
            for value, axis in zip(scanned, axes)
        ]

    yield [*(operands[name] for name in node.input[:state_count]), *slices(0)]
    final_states = node.output[:state_count]
    final = fetch(case, final_states)
    if all(name in final for name in final_states):
        yield [*(final[name] for name in final_states), *slices(-1)]


def _splice(case: Case, body: GraphProto, arguments: Mapping[str, Value]) -> Case:
    model = graph.copy_of(case.model)
    model.graph.node.extend(body.node)
    model.graph.initializer.extend(body.initializer)
    made = {name for node in body.node for name in node.output}
    graph.assign(model.graph.output, {value.name: value for value in body.output if value.name in made}.values())
    fed = cut.with_operands(case, model, arguments)
    graph.prune(model)
    return replace(fed.edited(model), lineage=object())
