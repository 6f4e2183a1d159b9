"""Which inputs and outputs of two models belong together."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ..errors import UsageError
from ..model import tensors
from ..model.case import Feed
from ..model.io.inputs import Port, ports
from ..model.io.load import Original
from ..oracle.subject import input_ports

Item = TypeVar("Item")


@dataclass(frozen=True)
class Link:
    """For each input and output of the converted model, in its order, the original's."""

    inputs: Mapping[str, Port]
    outputs: Mapping[str, Port]
    positions: Sequence[int]  # of those outputs in the original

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


def link(original: Original, converted: Original) -> Link:
    """By name, or else by order. Raises UsageError if neither fits."""
    inputs = [[port for port in input_ports(model).values() if port.required] for model in (original, converted)]
    outputs = [list(ports(model.as_written.graph.output).values()) for model in (original, converted)]
    linked_inputs, linked_outputs = _paired("inputs", *inputs), _paired("outputs", *outputs)
    order = [value.name for value in original.as_written.graph.output]
    return Link(linked_inputs, linked_outputs, [order.index(port.name) for port in linked_outputs.values()])


def _paired(kind: str, original: Sequence[Port], converted: Sequence[Port]) -> dict[str, Port]:
    by_name = {port.name: port for port in original}
    renamed = [port for port in original if port.name not in {other.name for other in converted}]
    if len(original) == len(converted):
        pairs = {port.name: by_name.get(port.name) or renamed.pop(0) for port in converted}
        if all(_correspond(pairs[port.name], port) for port in converted):
            return pairs
    ours, theirs = ("; ".join(map(str, found)) or "none" for found in (converted, original))
    raise UsageError(f"the {kind} of the two models do not correspond. The model's: {ours}. The original's: {theirs}")


def _correspond(first: Port, second: Port) -> bool:
    types = (first.element_type, second.element_type)
    is_same_kind = all(map(tensors.is_float, types)) or all(map(tensors.is_integer, types))
    return (types[0] == types[1] or is_same_kind) and first.may_have_shape_of(second)
