"""Turn a model into one list of steps that can each run alone.

The list covers every call, both branches of an If, and the first round of a loop.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, helper, numpy_helper

from ...model import graph


class Setting(NamedTuple):
    """A setting is an attribute as a step receives it."""

    key: str  # the key of the slot that the attribute comes from
    attribute: AttributeProto


class Step(NamedTuple):
    """A step is one node, with names that are unique in the whole flattened model."""

    node: NodeProto  # gives the operator; its own names and attributes do not count
    inputs: Sequence[str]
    outputs: Sequence[str]
    settings: Mapping[str, Setting]


@dataclass
class Flat:
    """This holds a flattened model."""

    steps: list[Step] = field(default_factory=list)
    stored: dict[str, str] = field(default_factory=dict)  # for each value that is an initializer, its slot's key
    controls: set[str] = field(default_factory=set)  # conditions and trip counts
    looping: set[str] = field(default_factory=set)  # counters and results of loops, which one round does not tell


class _Call(NamedTuple):
    """This says what names mean inside one call of a function."""

    prefix: str
    arguments: Mapping[str, str]
    settings: Mapping[str, Setting]

    def flat(self, name: str) -> str:
        return name and self.arguments.get(name, self.prefix + name)


def flatten(model: ModelProto) -> Flat:
    flattener = _Flattener({function.name: function for function in model.functions})
    flattener.scope(model.graph, _Call("", {}, {}))
    return flattener.flat


class _Flattener:
    def __init__(self, functions: Mapping[str, FunctionProto]) -> None:
        self.functions = functions
        self.flat = Flat()

    def scope(self, scope: graph.Scope, call: _Call) -> list[str]:
        """Add the scope's steps, and return its outputs."""
        if isinstance(scope, GraphProto):
            self.flat.stored.update({call.flat(tensor.name): tensor.name for tensor in scope.initializer})
        for node in scope.node:
            inputs, outputs = [call.flat(n) for n in node.input], [call.flat(n) for n in node.output]
            step = Step(node, inputs, outputs, _settings(node, call))
            if node.op_type in self.functions:
                self._function(step, call)
            elif node.op_type == "If":
                self._branches(step, call)
            elif node.op_type == "Loop":
                self._loop(step, call)
            elif node.op_type == "Scan":
                self._scan(step, call)
            else:
                for body in graph.bodies(node):
                    self.scope(body, call)
                self.flat.steps.append(step)
        return [call.flat(name) for name in graph.output_names(scope)]

    def _function(self, step: Step, outer: _Call) -> None:
        function = self.functions[step.node.op_type]
        defaults = {a.name: Setting(f"{function.name}.{a.name}", a) for a in function.attribute_proto}
        arguments = dict.fromkeys(function.input, "") | dict(zip(function.input, step.inputs))
        call = _Call(f"{outer.prefix}{step.node.name}/", arguments, {**defaults, **step.settings})
        self._copy(self.scope(function, call), step.outputs)

    def _branches(self, step: Step, call: _Call) -> None:
        self.flat.controls.update(step.inputs)
        for body in graph.bodies(step.node):
            self._copy(self.scope(body, call), step.outputs)

    def _loop(self, step: Step, call: _Call) -> None:
        body = graph.attribute(step.node, "body").g
        counter, going, *states = (call.flat(value.name) for value in body.input)
        self.flat.controls.update(step.inputs[:2])
        self._in_first_round(counter, np.array(0, np.int64))
        self._in_first_round(going, np.array(True))
        self._copy(step.inputs[2:], states)
        self._copy(self.scope(body, call)[1 : 1 + len(states)], step.outputs)
        self.flat.looping.update(step.outputs)

    def _scan(self, step: Step, call: _Call) -> None:
        body, counter = graph.attribute(step.node, "body").g, call.flat(f"{step.node.name}_counter")
        parameters, scanned = [call.flat(value.name) for value in body.input], step.settings["num_scan_inputs"]
        states = len(parameters) - scanned.attribute.i
        axes = step.settings.get("scan_input_axes")
        self._in_first_round(counter, np.array(0, np.int64))
        self._copy(step.inputs[:states], parameters)
        for position, (whole, part) in enumerate(zip(step.inputs[states:], parameters[states:])):
            self._add("Gather", [whole, counter], part, axis=axes.attribute.ints[position] if axes else 0)
        self._copy(self.scope(body, call)[:states], step.outputs)
        self.flat.looping.update(step.outputs)

    def _in_first_round(self, name: str, value: np.ndarray) -> None:
        self._add("Constant", [], name, value=numpy_helper.from_array(value))
        self.flat.looping.add(name)

    def _copy(self, sources: Sequence[str], copies: Sequence[str]) -> None:
        for source, copy in zip(sources, copies):
            if copy:
                self._add("Identity", [source], copy)

    def _add(self, op_type: str, inputs: Sequence[str], output: str, **attributes: object) -> None:
        settings = {name: Setting("", helper.make_attribute(name, value)) for name, value in attributes.items()}
        self.flat.steps.append(Step(NodeProto(op_type=op_type), inputs, [output], settings))


def _settings(node: NodeProto, call: _Call) -> dict[str, Setting]:
    settings = {}
    for given in node.attribute:
        if not given.ref_attr_name:
            settings[given.name] = Setting(f"{node.name}.{given.name}", given)
        elif given.ref_attr_name in call.settings:
            settings[given.name] = call.settings[given.ref_attr_name]
    return settings
