"""Which inputs and outputs of two models belong together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

from ..errors import UsageError
from ..model import graph, tensors
from ..model.case import Feed
from ..model.io.inputs import Port, ports
from ..model.io.load import Original
from ..oracle.refusals import reference_timeout
from ..oracle.run import Run
from ..oracle.subject import Subject, input_ports
from . import likeness

NEARLY_THE_SAME = 0.5  # a distance
Item = TypeVar("Item")


@dataclass(frozen=True)
class Link:
    """For each input and output of the converted model, in its order, the original's."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    positions: Sequence[int]  # of those outputs in the original
    notes: Sequence[str] = ()

    def feed(self, given: Feed) -> Feed:
        """For the original, with the very values that the converted model gets."""
        linked = {name: array for name, array in given.items() if name in self.inputs}
        return {
            self.inputs[name].name: tensors.convert(a, self.inputs[name].element_type) for name, a in linked.items()
        }

    def in_converted_order(self, outputs: Sequence[Item]) -> list[Item]:
        return [outputs[position] for position in self.positions]

    def state_of_original(self, state: Mapping[str, str]) -> dict[str, str]:
        return {self.inputs[name].name: self.outputs[output].name for name, output in state.items()}


def link(original: Original, converted: Subject, run: Run) -> Link:
    """By name, or else by order, unless the outputs' values tell otherwise. Raises UsageError if nothing fits."""
    theirs, ours = input_ports(original), input_ports(converted.original)
    inputs = _paired("inputs", *([port for port in known.values() if port.required] for known in (theirs, ours)))
    for name in converted.feeds[0].keys() - inputs.keys():  # they have a default
        if name not in theirs:
            raise UsageError(f"'{name}' is fed, but the original has no such input; leave it out of the samples")
        inputs[name] = theirs[name]
    outputs = [list(ports(model.as_written.graph.output).values()) for model in (original, converted.original)]
    order = graph.output_names(original.as_written.graph)

    def linking(paired: Mapping[str, Port]) -> Link:
        return Link(inputs, paired, [order.index(port.name) for port in paired.values()])

    by_order = linking(_paired("outputs", *outputs))
    by_values = linking(_by_values(by_order, original, converted, run))
    pairs = ", ".join(f"{name} with {port.name}" for name, port in by_values.outputs.items() if name != port.name)
    note = f"The outputs have new names and another order, so they were paired by their values: {pairs}."
    return by_order if by_values == by_order else replace(by_values, notes=[note])


def _paired(kind: str, original: Sequence[Port], converted: Sequence[Port]) -> dict[str, Port]:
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
    ours, theirs = ("; ".join(map(str, found)) or "none" for found in (converted, original))
    raise UsageError(f"the {kind} of the two models do not correspond. The model's: {ours}. The original's: {theirs}")


def _by_values(by_order: Link, original: Original, converted: Subject, run: Run) -> dict[str, Port]:
    """Renamed outputs that are nearly the same on the first sample belong together. The rest keep their order."""
    paired = dict(by_order.outputs)
    renamed = [name for name, port in paired.items() if name != port.name]
    if len(renamed) < 2 or run.reference is None:
        return paired
    feed, timeout = converted.feeds[0], reference_timeout(run.timeout)
    theirs = run.reference.run(original.as_written_case([by_order.feed(feed)]), timeout)
    ours = run.reference.run(converted.original.as_written_case([feed]), timeout)
    if theirs.fault or ours.fault:
        return paired
    wanted, got = dict(zip(paired, by_order.in_converted_order(theirs.runs[0]))), dict(zip(paired, ours.runs[0]))
    gaps = {(name, other): likeness.distance(wanted[other], got[name]) for name in renamed for other in renamed}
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
