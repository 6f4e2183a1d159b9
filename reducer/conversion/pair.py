"""Pair a converted model with its original: link their inputs and outputs, and put both into one form."""

import contextlib
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
from onnx import ModelProto, parser, version_converter

from ..errors import UsageError
from ..model import edits, graph, save, tensors
from ..model.case import Case, Feed
from ..model.inputs import Port, ports
from ..model.load import ModelFile, inline_attributes, load
from ..model.names import rename_all
from ..oracle.comparator import Comparator
from ..oracle.prepare import UserModel, input_ports, reference_timeout

NEARLY_THE_SAME = 0.5  # tensors within this `distance` are taken for the same output
SAMPLE = 1024  # elements of a tensor that a distance is measured on
PORTS_NAMED = 4
POSITIONS = "position_ids"
# These nodes count the positions of the new tokens from the mask, as a decoder without that input does.
COUNT_POSITIONS = """positions () => () {
    positions_one = Constant <value = int64[1] {1}> ()
    positions_axis = Constant <value = int64 {1}> ()
    positions_mask = Cast <to = 7> (attention_mask)
    positions_all = CumSum <exclusive = 1> (positions_mask, positions_axis)
    positions_of_tokens = Shape (input_ids)
    positions_of_mask = Shape (attention_mask)
    positions_new = Gather (positions_of_tokens, positions_one)
    positions_end = Gather (positions_of_mask, positions_one)
    positions_start = Sub (positions_end, positions_new)
    position_ids = Slice (positions_all, positions_start, positions_end, positions_one)
}"""
Item = TypeVar("Item")


@dataclass(frozen=True)
class Link:
    """A link gives the original's port for each input and output of the converted model, in the latter's order."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    positions: Sequence[int]  # of those outputs in the original
    notes: Sequence[str] = ()

    def feed(self, given: Feed) -> Feed:
        """Return the feed for the original, with the very values that the converted model gets."""
        linked = {name: array for name, array in given.items() if name in self.inputs}
        return {
            self.inputs[name].name: tensors.convert(a, self.inputs[name].element_type) for name, a in linked.items()
        }

    def in_converted_order(self, outputs: Sequence[Item]) -> list[Item]:
        return [outputs[position] for position in self.positions]

    def state_of_original(self, state: Mapping[str, str]) -> dict[str, str]:
        return {self.inputs[name].name: self.outputs[output].name for name, output in state.items()}


def load_original(path: Path, converted: ModelFile) -> ModelFile:
    """Load an original, and let it take `position_ids` only if its conversion does.

    Exporters differ in that, since a decoder can count the positions from its mask.
    """
    original = load(path)
    theirs, ours = input_ports(original), input_ports(converted)
    if (POSITIONS in theirs) == (POSITIONS in ours) or not {
        "input_ids",
        "attention_mask",
    } <= theirs.keys() & ours.keys():
        return original
    model = graph.copy_of(original.as_written)
    if POSITIONS in ours:
        rename_all(model.graph, lambda name: f"own_{name}" if name == POSITIONS else name)
        model.graph.input.extend(value for value in converted.as_written.graph.input if value.name == POSITIONS)
    else:
        graph.retain(model.graph.input, [value.name != POSITIONS for value in model.graph.input])
        graph.assign(model.graph.node, [*parser.parse_graph(COUNT_POSITIONS).node, *model.graph.node])
    return original.edited(model)


def link_ports(original: ModelFile, converted: UserModel, comparator: Comparator) -> Link:
    """Link the ports by name, or else by order, unless the outputs' values tell otherwise.

    Raise UsageError if the two models do not correspond.
    """
    theirs, ours = input_ports(original), input_ports(converted.file)
    inputs = _pair_ports("inputs", *([port for port in known.values() if port.required] for known in (theirs, ours)))
    for name in converted.feeds[0].keys() - inputs.keys():  # these inputs have a default
        if name not in theirs:
            raise UsageError(f"'{name}' is fed, but the original has no such input; leave it out of the samples")
        inputs[name] = theirs[name]
    outputs = [list(ports(model.as_written.graph.output).values()) for model in (original, converted.file)]
    order = graph.output_names(original.as_written.graph)

    def linking(paired: Mapping[str, Port]) -> Link:
        return Link(inputs, paired, [order.index(port.name) for port in paired.values()])

    by_order = linking(_pair_ports("outputs", *outputs))
    by_values = linking(_pair_by_values(by_order, original, converted, comparator))
    pairs = ", ".join(f"{name} with {port.name}" for name, port in by_values.outputs.items() if name != port.name)
    note = f"The outputs have new names and another order, so they were paired by their values: {pairs}."
    return by_order if by_values == by_order else replace(by_values, notes=[note])


def _pair_ports(kind: str, original: Sequence[Port], converted: Sequence[Port]) -> dict[str, Port]:
    by_name = {port.name: port for port in original}
    renamed = [port for port in original if port.name not in {other.name for other in converted}]
    pairs = {}
    for port in converted:
        choices = [by_name[port.name]] if port.name in by_name else renamed
        if found := next((other for other in choices if _correspond(other, port)), None):
            pairs[port.name] = found
            renamed = [other for other in renamed if other is not found]
    if len(pairs) == len(original) == len(converted):
        return pairs
    unpaired = [port for port in converted if port.name not in pairs], [p for p in original if p not in pairs.values()]
    ours, theirs = ("; ".join(map(str, found[:PORTS_NAMED])) or "none" for found in unpaired)
    raise UsageError(
        f"the {kind} of the two models do not correspond. Left over in the model: {ours}. In the original: {theirs}"
    )


def _pair_by_values(
    by_order: Link, original: ModelFile, converted: UserModel, comparator: Comparator
) -> dict[str, Port]:
    """Pair the renamed outputs that are nearly the same on the first sample. The rest keep their order."""
    paired = dict(by_order.outputs)
    renamed = [name for name, port in paired.items() if name != port.name]
    if len(renamed) < 2 or comparator.reference is None:
        return paired
    feed, timeout = converted.feeds[0], reference_timeout(comparator.timeout)
    theirs = comparator.reference.run(original.as_written_case([by_order.feed(feed)]), timeout)
    ours = comparator.reference.run(converted.file.as_written_case([feed]), timeout)
    if theirs.fault or ours.fault:
        return paired
    wanted, got = dict(zip(paired, by_order.in_converted_order(theirs.runs[0]))), dict(zip(paired, ours.runs[0]))
    gaps = {(name, other): distance(wanted[other], got[name]) for name in renamed for other in renamed}
    near: dict[str, str] = {}
    for name, other in sorted(gaps, key=lambda pair: (gaps[pair], pair[0] != pair[1])):
        if gaps[name, other] < NEARLY_THE_SAME and name not in near and other not in near.values():
            near[name] = other
    near |= dict(zip([one for one in renamed if one not in near], [one for one in renamed if one not in near.values()]))
    return {name: by_order.outputs[near.get(name, name)] for name in paired}


def _correspond(first: Port, second: Port) -> bool:
    types = (first.element_type, second.element_type)
    is_same_kind = all(map(tensors.is_float, types)) or all(map(tensors.is_integer, types))
    return (types[0] == types[1] or is_same_kind) and first.may_have_shape_of(second)


@dataclass(frozen=True)
class Pair:
    """A pair holds the original and the converted model, in a form in which nodes of one can be put into the other.

    Nothing made of them is ever shared, so they keep the user's names. The original's names get a suffix.
    """

    original: Case  # with its outputs in the order of the converted model's
    converted: Case
    inputs: dict[str, str]  # the converted model's name for each input of the original
    suffix: str

    def for_matching(self, run: int) -> "Pair":
        """Return the pair on one sample, in which each float input that holds one value gets random values.

        With a state of zeros, a product could not be told from its sum with that state, and with weights of one, from
        its weighted form.
        """
        random, feed = np.random.default_rng(0), dict(self.converted.feeds[run])
        for name, array in feed.items():
            if array.dtype.kind == "f" and (not array.any() or (array.size > 1 and (array == 1).all())):
                feed[name] = random.uniform(0.25, 0.75, array.shape).astype(np.float16).astype(array.dtype)
        return self.fed_like(run, [feed])

    def fed_like(self, run: int, feeds: Sequence[Feed]) -> "Pair":
        """Return the pair with these feeds, which have other values for the inputs of sample `run`."""
        original, converted = self.original, self.converted
        types = {name: array.dtype for name, array in original.feeds[run].items()}
        theirs = [{name: feed[self.inputs[name]].astype(types[name]) for name in types} for feed in feeds]
        return replace(
            self, original=original.edited(original.model, theirs), converted=converted.edited(converted.model, feeds)
        )

    def users_name(self, name: str) -> str:
        return name.removesuffix(self.suffix)


def make_pair(original: ModelFile, converted: ModelFile, link: Link, feeds: Sequence[Feed]) -> Pair:
    folder = _common_folder(original, converted)
    ours, theirs = _plain(converted, folder), _plain(original, folder)
    theirs = _in_opset_of(ours, theirs)
    graph.assign(theirs.graph.output, link.in_converted_order(list(theirs.graph.output)))
    suffix = "_original"
    while any(name.endswith(suffix) for node in graph.all_nodes(ours) for name in (*node.input, *node.output)):
        suffix += "_"  # the model is an earlier --fix
    rename_all(theirs.graph, lambda name: name + suffix if name else name)
    _rename_functions(theirs, suffix)
    their_feeds = tuple({name + suffix: array for name, array in link.feed(feed).items()} for feed in feeds)
    state = {name + suffix: output + suffix for name, output in link.state_of_original(converted.state).items()}
    return Pair(
        Case(theirs, their_feeds, folder, state=state),
        Case(ours, tuple(feeds), folder, state=converted.state),
        {port.name + suffix: name for name, port in link.inputs.items()},
        suffix,
    )


def _rename_functions(model: ModelProto, suffix: str) -> None:
    """Add the suffix to the names of the model's functions, since the conversion may have changed their bodies."""
    defined = {(function.domain, function.name) for function in model.functions}
    for node in graph.all_nodes(model):
        if (node.domain, node.op_type) in defined:
            node.op_type += suffix
    for function in model.functions:
        function.name += suffix


def _common_folder(original: ModelFile, converted: ModelFile) -> Path:
    """Return a folder that holds the weights of both models, since a session finds all its weights below one."""
    folders = [model.folder for model in (original, converted) if Case(model.neutral, ()).weight_files]
    try:
        return Path(os.path.commonpath(folders or [converted.folder]))
    except ValueError:
        raise UsageError("the model and its --original lie on different drives; put them on one") from None


def _plain(source: ModelFile, folder: Path) -> ModelProto:
    """Return a sorted copy of the user's model, whose external weights are located relative to `folder`."""
    model = graph.copy_of(source.as_written)
    edits.gather_constants(model)
    inline_attributes(model, source.folder)
    edits.drop_weight_inputs(model)
    for scope in graph.scopes(model):
        edits.sort_nodes(scope)
    save.locate_weights(model, source.folder, folder)
    return model


def _in_opset_of(converted: ModelProto, original: ModelProto) -> ModelProto:
    """Return the original in the converted model's opset, since converters often raise the opset.

    Where ONNX cannot convert it, it stays as it is, and most nodes still mean the same.
    """
    wanted, own = (Case(model, ()).opsets.get("") for model in (converted, original))
    if wanted and wanted != own and not original.functions:
        with contextlib.suppress(RuntimeError, version_converter.ConvertError):
            raised = version_converter.convert_version(original, wanted)
            edits.gather_constants(raised)
            return raised
    return original


def distance(wanted: np.ndarray, got: np.ndarray) -> float:
    """Return the norm of the difference, relative to the norm of `wanted`. Unrelated tensors are about 1.4 apart."""
    if wanted.shape != got.shape:
        return np.inf
    if wanted.dtype.kind not in "fiub" or got.dtype.kind not in "fiub":
        return 0.0 if np.array_equal(wanted, got) else np.inf
    first, second = sample_elements(wanted), sample_elements(got)
    gap = float(np.linalg.norm(first - second))
    return gap / (float(np.linalg.norm(first)) or gap) if gap else 0.0


def sample_elements(array: np.ndarray) -> np.ndarray:
    """Return evenly spaced elements of the array, as finite float64 numbers."""
    stride = 2 * (array.size // (2 * SAMPLE)) + 1  # an odd stride visits every column
    largest = float(np.finfo(np.float32).max)
    return np.nan_to_num(array.flat[::stride].astype(np.float64), posinf=largest, neginf=-largest)
