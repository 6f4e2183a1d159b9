"""Give a model neutral names, unique across all its scopes, and translate them back.

A model gets them as it is loaded. Cuts then need no care for shadowing, an error's text can be compared by dropping the
words with digits, and the runtime never has a private name to quote.

The end of this file finds the PyTorch module that each node came from, as the exporter notes it. That is private too.
"""

import ast
import contextlib
import re
from collections import ChainMap
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from onnx import FunctionProto, GraphProto, ModelProto, NodeProto, TypeProto

from ..errors import InvalidGraph, last_words
from . import graph

FUNCTION_DOMAIN = "local"
NEUTRAL_NAME = re.compile(r"(?<![A-Za-z0-9])[vndfa]\d+(?![A-Za-z0-9])")

SCOPES_KEY = "pkg.torch.onnx.name_scopes"


@dataclass
class Names:
    """This holds the user's name for each neutral name."""

    originals: dict[str, str] = field(default_factory=dict)
    unnamed: dict[str, str] = field(default_factory=dict)  # a node without a name is known by its first output
    modules: dict[str, str] = field(default_factory=dict)  # each node's PyTorch module, by the user's node name

    def fresh(self, prefix: str, original: str) -> str:
        """Return a new neutral name, and remember the user's name for it."""
        neutral = f"{prefix}{len(self.originals)}"
        self.originals[neutral] = original
        return neutral

    def restore(self, text: str) -> str:
        """Replace each neutral name in the text with the user's name."""
        return NEUTRAL_NAME.sub(lambda m: self.originals.get(m[0]) or self.unnamed.get(m[0], m[0]), text)

    def kind_of(self, node: NodeProto) -> str:
        """Return the node's operator, and its PyTorch module where that is known."""
        module = self.modules.get(self.restore(node.name))
        return f"{self.restore(node.op_type)} in {module}" if module else self.restore(node.op_type)

    def quote(self, message: str) -> str:
        """Return the end of a message from the runtime, on one line and in the user's names."""
        return last_words(self.restore(message))


def neutralize(model: ModelProto) -> Names:
    """Give the model neutral names in place, drop its unused opsets, and return the user's names."""
    renamer = _Renamer(model)
    renamer.rename_graph(model.graph, ChainMap(), {})
    for function in model.functions:
        renamer.rename_function(function)
    for owner in graph.opset_owners(model):
        opsets = {_domain(opset.domain): opset.version for opset in owner.opset_import}
        used = {node.domain for node in graph.all_nodes(model)} | {""}
        del owner.opset_import[:]
        for domain, version in {**opsets, FUNCTION_DOMAIN: opsets.get(FUNCTION_DOMAIN, 1)}.items():
            if domain in used:
                owner.opset_import.add(domain=domain, version=version)
    return renamer.names


def restore_tensor_names(model: ModelProto, names: Names) -> dict[str, str]:
    """Put the user's names back on nodes and values, for a file that only the user sees. Return the new names."""
    given: dict[str, str] = {"": ""}
    taken: set[tuple[str, str]] = set()

    def restore(name: str) -> str:
        if name not in given:
            kind, wanted = name[0], names.restore(name)  # a node and a value may share a name, but two values may not
            given[name] = f"{wanted}_{name}" if (kind, wanted) in taken else wanted
            taken.add((kind, wanted))
        return given[name]

    rename_all(model.graph, restore)
    return given


def rename_all(main: GraphProto, new_name: Callable[[str], str]) -> None:
    """Rename every node and value, in all bodies. `new_name` is also called with the empty name."""
    for scope in graph.nested(main):
        assert isinstance(scope, GraphProto)
        for value in graph.declarations(scope):
            value.name = new_name(value.name)
        for tensor in scope.initializer:
            tensor.name = new_name(tensor.name)
        for node in scope.node:
            node.name = new_name(node.name)
            node.input[:] = [new_name(name) for name in node.input]
            node.output[:] = [new_name(name) for name in node.output]


def _domain(domain: str) -> str:
    return "" if domain == "ai.onnx" else domain


class _Function(NamedTuple):
    name: str
    attributes: dict[str, str]  # the neutral name of each attribute


class _Renamer:
    def __init__(self, model: ModelProto) -> None:
        self.names = Names()
        self.dims: dict[str, str] = {}
        self.functions: dict[tuple[str, str, str], _Function] = {}
        for function in model.functions:
            declared = [*function.attribute, *(default.name for default in function.attribute_proto)]
            attributes = {name: self.names.fresh("a", name) for name in declared}
            key = (function.domain, function.name, function.overload)
            self.functions[key] = _Function(self.names.fresh("f", function.name), attributes)

    def rename_function(self, function: FunctionProto) -> None:
        function.name, attributes = self.functions[function.domain, function.name, function.overload]
        function.domain = FUNCTION_DOMAIN
        function.ClearField("overload")
        function.attribute[:] = [attributes[name] for name in function.attribute]
        for default in function.attribute_proto:
            default.name = attributes[default.name]
        values: ChainMap[str, str] = ChainMap()
        function.input[:] = [self._define(name, values) for name in function.input]
        self._rename_nodes(function, values, attributes)
        function.output[:] = [self._look_up(name, values) for name in function.output]

    def rename_graph(self, scope: GraphProto, outer: ChainMap[str, str], attributes: Mapping[str, str]) -> None:
        values = outer.new_child()
        for value in scope.input:
            value.name = self._define(value.name, values)
        for tensor in scope.initializer:
            tensor.name = self._define(tensor.name, values)
        self._rename_nodes(scope, values, attributes)
        for value in scope.output:
            value.name = self._look_up(value.name, values)
        for value in (*scope.input, *scope.output):
            self._rename_dims(value.type)
        scope.name = "graph"

    def _rename_nodes(self, scope: graph.Scope, values: ChainMap[str, str], attributes: Mapping[str, str]) -> None:
        for node in scope.node:  # outputs first, since a file need not list its nodes in order
            named, node.name = node.name, self.names.fresh("n", node.name)
            if not named:
                self.names.unnamed[node.name] = next(filter(None, node.output), node.op_type)
            if any(name in values.maps[0] for name in node.output):
                raise InvalidGraph(f"the model defines the value '{node.output[0]}' twice; export it again")
            node.output[:] = [self._define(name, values) for name in node.output]
        for node in scope.node:
            node.input[:] = [self._look_up(name, values) for name in node.input]
            self._rename_call(node, attributes)
            for body in graph.bodies(node):
                self.rename_graph(body, values, attributes)
        graph.retain(scope.value_info, [value.name in values.maps[0] for value in scope.value_info])
        for value in scope.value_info:
            value.name = values[value.name]
            self._rename_dims(value.type)

    def _rename_call(self, node: NodeProto, attributes: Mapping[str, str]) -> None:
        if called := self.functions.get((node.domain, node.op_type, node.overload)):
            node.op_type, node.domain = called.name, FUNCTION_DOMAIN
            node.ClearField("overload")
            graph.retain(node.attribute, [given.name in called.attributes for given in node.attribute])
        elif node.domain == "ai.onnx":
            node.domain = ""
        for given in node.attribute:
            if called:
                given.name = called.attributes[given.name]
            if given.ref_attr_name:
                given.ref_attr_name = attributes.get(given.ref_attr_name, "a")

    def _rename_dims(self, declared: TypeProto) -> None:
        for dim in declared.tensor_type.shape.dim:
            if dim.dim_param:
                if dim.dim_param not in self.dims:
                    self.dims[dim.dim_param] = self.names.fresh("d", dim.dim_param)
                dim.dim_param = self.dims[dim.dim_param]

    def _define(self, name: str, values: ChainMap[str, str]) -> str:
        if name and name not in values.maps[0]:
            values[name] = self.names.fresh("v", name)
        return name and values[name]

    def _look_up(self, name: str, values: ChainMap[str, str]) -> str:
        try:
            return name and values[name]
        except KeyError:
            raise InvalidGraph(f"the model reads '{name}', which nothing in it defines; export it again") from None


def dynamo_scopes(node: NodeProto) -> list[str] | None:
    """Return the qualified names of the modules around the node, the outermost first, or None if it has no note."""
    for entry in node.metadata_props:
        if entry.key == SCOPES_KEY:
            with contextlib.suppress(ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
                return [str(name) for name in ast.literal_eval(entry.value)[:-1]]  # the last is the operation's own
    return None


def modules_by_node(model: ModelProto) -> dict[str, str]:
    """Return the innermost module of each node from the dynamo exporter, whose node names do not tell the module."""
    scopes = {node.name: dynamo_scopes(node) for node in graph.all_nodes(model) if node.metadata_props}
    return {name: found[-1] for name, found in scopes.items() if name and found and found[-1]}
