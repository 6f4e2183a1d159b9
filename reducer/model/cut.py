"""Cut nodes out of a case, and feed the cut edges with the values that they had.

The second half of the file lifts the bodies of If, Loop, Scan and functions into the main graph.
"""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
import onnx.inliner
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, shape_inference
from onnx.utils import Extractor

from . import edits, graph, tensors
from .case import Case

MAX_ITERATIONS = 4096  # the most that are run to get the arguments of a later iteration


@dataclass(frozen=True)
class Value:
    """A value is what one tensor held in each run of a case."""

    element_type: int
    arrays: Sequence[np.ndarray]
    inferred: tensors.Dims = ()  # what the runtime knew of its shape beforehand
    slow_seconds: float = 0  # how long it took to record, if that makes it worth not computing again

    @property
    def steady(self) -> bool:
        """This is true if the tensor held the same array in every run."""
        return all(np.array_equal(self.arrays[0], other) for other in self.arrays[1:])

    def as_input(self, name: str, symbolic: bool = False) -> ValueInfoProto:
        """Declare an input for this value. With `symbolic`, it has the open shape that the runtime inferred."""
        dims: tensors.Dims | None = tensors.common_dims(self.arrays)
        if symbolic and dims is not None:
            dims = self.inferred if len(self.inferred) == len(dims) else [None] * len(dims)
        return helper.make_tensor_value_info(name, self.element_type, dims)

    def as_output(self, name: str) -> ValueInfoProto:
        """Declare an output with this value's type and rank, and with open sizes."""
        declared = self.as_input(name)
        tensors.loosen(declared)
        return declared


class Edge(NamedTuple):
    """An edge is one node's use of one value."""

    reader: int  # a node's index
    value: str


class Style(NamedTuple):
    """A style says how a cut's edges look to the runtime. Some bugs need one style and some another."""

    symbolic: bool = False  # inputs have the open shapes that the runtime saw in the whole model
    flipped: bool = False  # what would be an input is a constant, and the other way round
    expose_shared: bool = True


MAX_RANK = 8
PINNED = "_pinned"  # ends the name of the input that stands in for a computed value
# Returns the recorded values for these names. It leaves out sequences, and values that come after a failing node.
Fetch = Callable[[Case, Iterable[str]], Mapping[str, Value]]

_extractors: WeakKeyDictionary[Case, Extractor] = WeakKeyDictionary()


def boundary(case: Case, kept: Collection[int]) -> list[str]:
    """Return the values that the kept nodes read from the others."""
    names = (name for index in sorted(kept) for name in case.reads[index])
    return list(dict.fromkeys(n for n in names if n in case.producers and case.producers[n] not in kept))


def results(case: Case, kept: Collection[int], expose_shared: bool = True) -> list[str]:
    """Return the values that must be outputs of a cut. Without an output, the runtime would drop a node as dead.

    A value that a removed node also read stays visible by default: hiding it could allow a fusion that the user's model
    does not have.
    """
    outputs, found = set(case.outputs), []
    for index in sorted(kept):
        made = [name for name in case.nodes[index].output if name]
        used = [name for name in made if name in case.readers or name in outputs]
        for name in used or made:
            inside = [reader in kept for reader in case.readers.get(name, ())]
            if name in outputs or not any(inside) or (expose_shared and not all(inside)):
                found.append(name)
    return found


def extract(
    case: Case,
    outputs: Sequence[str],
    values: Mapping[str, Value],
    constants: Collection[str] = (),
    symbolic: bool = False,
) -> Case:
    """Return the subgraph that computes `outputs` from `values`.

    The values become inputs or, if they are named in `constants`, initializers.
    """
    declared = {value.name: value for value in case.model.graph.output}
    model = _extractor(case).extract_model(list(values), list(outputs))
    _undo_preparation(model, case)
    used = {name for node in model.graph.node for name in graph.reads(node)} | set(outputs)
    graph.assign(model.graph.input, [value for value in case.model.graph.input if value.name in used])
    graph.assign(model.graph.output, [declared.get(name) or ValueInfoProto(name=name) for name in outputs])
    edges = set(values) | set(outputs) | {value.name for value in model.graph.input}
    graph.assign(
        model.graph.value_info, [v for v in model.graph.value_info if v.HasField("type") and v.name not in edges]
    )
    fed = {name: value for name, value in values.items() if name in used}
    return with_operands(case, model, fed, constants, symbolic)


def with_operands(
    case: Case, model: ModelProto, values: Mapping[str, Value], constants: Collection[str] = (), symbolic: bool = False
) -> Case:
    """Make a case of `model`, an edit of the case's model, by adding these values as inputs or constants."""
    feeds = [dict(feed) for feed in case.feeds]
    for name, value in values.items():
        if name in constants and value.steady:
            model.graph.initializer.append(tensors.to_tensor(name, value.arrays[0], value.element_type))
            continue
        model.graph.input.append(value.as_input(name, symbolic))
        for feed, array in zip(feeds, value.arrays):
            feed[name] = array
    return with_marks(case.edited(model, feeds, same_values=True), case, values)


def with_marks(cut: Case, whole: Case, values: Mapping[str, Value]) -> Case:
    """Return the cut with marks on those given values, and those sizes, that follow from what the user fed."""
    fed, counted, sizes = set(cut.fed), set(cut.counted), set(cut.fed_sizes)
    for name, value in values.items():
        source = name.removesuffix(PINNED)
        if source in whole.from_feeds:
            fed.add(name)
        if source in whole.fed_shapes.counted:
            counted.add(name)
        for run, array in enumerate(value.arrays):
            sizes.update((name, run, axis) for axis in whole.fed_shapes.axes(source, array.ndim))
    return replace(cut, fed=frozenset(fed), counted=frozenset(counted), fed_sizes=frozenset(sizes))


def as_constants(case: Case, values: Mapping[str, Value]) -> set[str]:
    """Return the values that the runtime would have known beforehand: what follows from weights alone, and shapes."""
    shapes = {name for name in values if name in case.from_shapes and values[name].arrays[0].size <= MAX_RANK}
    # A test of how many boxes were found is not known beforehand. As a constant, it would have its If folded away.
    conditions = {name for name in shapes if values[name].element_type == TensorProto.BOOL}
    unknown = {name for name in conditions if name in case.fed_shapes.counted}
    return (shapes - unknown) | (values.keys() - case.varying)


def keep(case: Case, nodes: Iterable[int], fetch: Fetch, style: Style) -> Case:
    """Return the case with only these nodes, and the producers of those values that cannot be recorded."""
    kept = set(nodes)
    while True:
        needed = boundary(case, kept)
        values = fetch(case, needed)
        if len(values) == len(needed):
            break
        kept |= {case.producers[name] for name in needed if name not in values}
    constants = values.keys() - case.varying if style.symbolic else as_constants(case, values)
    if style.flipped:
        constants = set(values) - constants
    return extract(case, results(case, kept, style.expose_shared), values, constants, style.symbolic)


def without(case: Case, node_names: Collection[str], fetch: Fetch) -> Case | None:
    """Return the case with these nodes pinned, so that both sides get the same values in their place.

    Return None if nothing is left, or if no node could be removed.
    """
    kept = [index for index, node in enumerate(case.nodes) if node.name not in node_names]
    rest = keep(case, kept, fetch, Style()) if kept else None
    return rest if rest and rest.outputs and len(rest.nodes) < len(case.nodes) else None


def pin(case: Case, edges: Iterable[Edge], values: Mapping[str, Value], symbolic: bool = False) -> Case:
    """Feed each edge with the recorded value, and make the computed one an output.

    A difference between two sides then stays in the subgraph where it arises.
    """
    model, pinned = graph.copy_of(case.model), {}
    for reader, name in edges:
        edits.redirect(model.graph.node[reader], {name: name + PINNED})
        pinned[name] = values[name]
    outputs = set(case.outputs)
    model.graph.output.extend(value.as_output(name) for name, value in pinned.items() if name not in outputs)
    fresh = {name + PINNED: value for name, value in pinned.items() if name + PINNED not in case.readers}
    result = with_operands(case, model, fresh, {name + PINNED for name in as_constants(case, pinned)}, symbolic)
    # OpenVINO crashes on a size that is declared as 0, where it runs the same empty tensor behind an open one.
    dims = (dim for value in model.graph.input if value.name in fresh for dim in value.type.tensor_type.shape.dim)
    for dim in dims:
        if not dim.dim_value:
            dim.ClearField("dim_value")
    return result


def expose(case: Case, names: Iterable[str]) -> Case:
    """Return the whole case with more outputs."""
    model, outputs = graph.copy_of(case.model), set(case.outputs)
    model.graph.output.extend(ValueInfoProto(name=name) for name in dict.fromkeys(names) if name not in outputs)
    return case.edited(model, same_values=True)


def declare_edges(case: Case, fetch: Fetch) -> Case:
    """Give every input and output a type and a rank. ONNX Runtime does without them, but ONNX's checker does not."""

    def lacking(value: ValueInfoProto) -> bool:
        return value.type.WhichOneof("value") in (None, "tensor_type") and not value.type.tensor_type.HasField("shape")

    model = graph.copy_of(case.model)
    for value in model.graph.input:
        if lacking(value) and value.name in case.feeds[0]:
            value.CopyFrom(Value(value.type.tensor_type.elem_type, [case.feeds[0][value.name]]).as_output(value.name))
    recorded = fetch(case, [value.name for value in model.graph.output if lacking(value)])
    for position, value in enumerate(model.graph.output):
        if not lacking(value):
            continue
        if found := recorded.get(value.name):
            value.CopyFrom(Value(found.element_type, found.arrays[:1]).as_output(value.name))
            continue
        # The output is a sequence, or no side can compute it.
        value.CopyFrom(shape_inference.infer_shapes(case.model).graph.output[position])
        if lacking(value):  # ONNX cannot tell either. Any rank will do, since a runtime treats it as a hint
            element_type = value.type.tensor_type.elem_type or TensorProto.FLOAT
            value.CopyFrom(helper.make_tensor_value_info(value.name, element_type, [None]))
    return case.edited(model, same_values=True)


def with_typed_outputs(case: Case) -> Case:
    """Return the case with a type for each output, found by inference alone, which needs no run.

    What a plugin computes is assumed to be float32.
    """
    if all(value.HasField("type") for value in case.model.graph.output):
        return case
    model, inferred = graph.copy_of(case.model), shape_inference.infer_shapes(case.model)
    for value, found in zip(model.graph.output, inferred.graph.output):
        if not value.HasField("type"):
            value.type.tensor_type.elem_type = found.type.tensor_type.elem_type or TensorProto.FLOAT
    return case.edited(model, same_values=True)


def _extractor(case: Case) -> Extractor:
    """Return ONNX's Extractor for a prepared copy of the model.

    Extractor sees only a node's listed inputs, and cuts only at declared values. So the copy lists captured values as
    inputs, and declares every value.
    """
    if case not in _extractors:
        model = graph.copy_of(case.model)
        for node, names in zip(model.graph.node, case.reads):
            if graph.has_bodies(node):
                node.input.extend(names)
        declared = {value.name for value in model.graph.value_info}
        model.graph.value_info.extend(ValueInfoProto(name=name) for name in case.producers if name not in declared)
        _extractors[case] = Extractor(model)
    return _extractors[case]


def _undo_preparation(model: ModelProto, case: Case) -> None:
    for node in model.graph.node:
        source = case.nodes[case.producers[next(filter(None, node.output))]]
        del node.input[len(source.input) :]
    model.graph.name = "graph"
    graph.assign(model.functions, case.model.functions)
    graph.prune_functions(model)


def open_bodies(case: Case, index: int, fetch: Fetch) -> Iterator[Case]:
    """Yield the case with a body in the node's place, once for each branch or for a few iterations.

    The body's values keep their names. The nodes that came after this node are removed.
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


def inline_functions(case: Case, function_names: list[str]) -> Case:
    selected = [(f.domain, f.name) for f in case.model.functions if f.name in function_names]
    model = onnx.inliner.inline_selected_functions(case.model, selected)
    edits.gather_constants(model)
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
    """Return the indices of the second, third, middle and last iterations. With no trip count, `trips` is 0."""
    if not trips:
        return [1, 2]
    return [done for done in sorted({1, 2, trips // 2, trips - 1}) if 1 <= done < min(trips, MAX_ITERATIONS)]


def _loop_arguments(case: Case, index: int, operands: Mapping[str, Value], fetch: Fetch) -> Iterator[list[Value]]:
    """Yield the arguments of the first iteration, then those of a few later ones."""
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
    """Yield the first slice with the first state, then the last slice with the last state."""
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
    """Return a case whose main graph computes the body's outputs from these arguments."""
    model = graph.copy_of(case.model)
    model.graph.node.extend(body.node)
    model.graph.initializer.extend(body.initializer)
    made = {name for node in body.node for name in node.output}
    graph.assign(model.graph.output, {value.name: value for value in body.output if value.name in made}.values())
    fed = with_operands(case, model, arguments)
    graph.prune(model)
    return replace(fed.edited(model), lineage=object())
