"""Build the model to share from nothing, out of the few fields that running it needs.

Scrubbing a copy would keep whatever we did not think of, such as unknown protobuf fields. Values are not copied
either: each comes from the policy, which draws it again from its recipe.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TypeProto, ValueInfoProto, helper

from ..errors import NotShareable
from ..model import edits, graph, save, tensors
from ..model.case import Case, Recipe
from ..model.graph import operator_key
from ..model.names import FUNCTION_DOMAIN
from ..values import policy, slots


@dataclass(frozen=True)
class Rebuilt:
    """This holds the case to share, and where its names came from."""

    case: Case
    sources: Mapping[str, str]  # maps each new name to the name in the search; this is private


def custom_operators(case: Case) -> list[str]:
    """Return the sorted names of the case's operators that are neither functions nor known to the runtime."""
    functions = {function.name for function in case.model.functions}
    nodes = graph.all_nodes(case.model)
    return sorted({operator_key(node) for node in nodes if node.op_type not in functions and not case.schema(node)})


def refuse_custom_operators(case: Case, allowed: bool) -> None:
    if (custom := custom_operators(case)) and not allowed:
        raise NotShareable(
            f"it needs the custom operator {', '.join(custom)}, whose name cannot be hidden; "
            "pass --allow-custom-ops to publish that name"
        )


def rebuild(case: Case, allow_real_values: bool, allow_custom_ops: bool) -> Rebuilt:
    """Build a new case with fresh names and only the values that may be shared, or raise NotShareable."""
    refuse_custom_operators(case, allow_custom_ops)
    builder = _Builder(case, allow_real_values)
    main = builder.graph(case.model.graph, top=True)
    functions = [builder.function(function) for function in case.model.functions]
    model = helper.make_model(main, functions=functions, ir_version=case.model.ir_version, opset_imports=[])
    model.producer_name = save.MARKER
    used = {node.domain for node in graph.all_nodes(model)} | {""}
    opsets = {o.domain: o.version for owner in graph.opset_owners(case.model) for o in owner.opset_import}
    for owner in graph.opset_owners(model):
        owner.opset_import.extend(
            helper.make_opsetid(domain, opsets[domain]) for domain in sorted(used & opsets.keys())
        )
    inputs = {builder.name(name): builder.values(name, builder.name(name)) for name in case.feeds[0]}
    feeds = tuple({name: arrays[run] for name, arrays in inputs.items()} for run in range(len(case.feeds)))
    new_names = builder.new_names
    rebuilt = Case(
        model,
        feeds,
        recipes=builder.recipes,
        runtime_schemas=case.runtime_schemas,
        fed=frozenset(new_names[name] for name in case.fed & new_names.keys()),
        fed_sizes=frozenset((new_names[name], run, axis) for name, run, axis in case.fed_sizes if name in new_names),
        counted=frozenset(new_names[name] for name in case.counted & new_names.keys()),
        state={builder.name(name): builder.name(output) for name, output in case.state.items()},
    )
    return Rebuilt(rebuilt, {new: old for old, new in builder.new_names.items()})


class _Builder:
    def __init__(self, case: Case, allow_real_values: bool) -> None:
        self.case = case
        self.allow_real_values = allow_real_values
        self.slots = {slot.key: slot for slot in slots.slots(case)}
        self.functions = {function.name for function in case.model.functions}
        self.new_names: dict[str, str] = {}
        self.recipes: dict[str, Recipe] = {}  # by the slots' new keys
        self.counts: Counter[str] = Counter()

    def values(self, key: str, new_key: str) -> list[np.ndarray]:
        slot = self.slots[key]
        if slot.recipe:
            self.recipes[new_key] = slot.recipe
        return policy.shareable(slot, self.allow_real_values)

    def name(self, old: str, prefix: str = "t") -> str:
        if old and old not in self.new_names:
            self.new_names[old] = f"{prefix}{self.counts[prefix]}"
            self.counts[prefix] += 1
        return old and self.new_names[old]

    def graph(self, source: GraphProto, top: bool = False) -> GraphProto:
        inputs = [self.declaration(value, "x" if top else "t") for value in source.input]
        built = helper.make_graph([], self.name(f"graph {self.counts['g']}", "g"), inputs, [])
        for tensor in source.initializer:
            name = self.name(tensor.name, "w")
            built.initializer.append(tensors.to_tensor(name, self.values(tensor.name, name)[0], tensor.data_type))
        built.output.extend(self.declaration(value, "y" if top else "t") for value in source.output)
        built.node.extend(map(self.node, source.node))
        built.value_info.extend(self.declaration(value) for value in source.value_info if value.name in self.new_names)
        return built

    def function(self, source: FunctionProto) -> FunctionProto:
        return helper.make_function(
            FUNCTION_DOMAIN,
            self.name(source.name, "f"),
            [self.name(name) for name in source.input],
            [self.name(name) for name in source.output],
            [self.node(node) for node in source.node],
            opset_imports=[],
            attributes=[self.name(name, "a") for name in source.attribute],
            attribute_protos=[self.attribute(a, self.name(a.name, "a"), source.name) for a in source.attribute_proto],
        )

    def node(self, source: NodeProto) -> NodeProto:
        is_call, schema = source.op_type in self.functions, self.case.schema(source)
        op_type = self.name(source.op_type, "f") if is_call else source.op_type
        inputs, outputs = ([self.name(name) for name in names] for names in (source.input, source.output))
        built = helper.make_node(op_type, inputs, outputs, self.name(source.name, "n"), domain=source.domain or None)
        for attribute in source.attribute:
            if schema is None or attribute.name in schema.attributes:
                name = self.name(attribute.name, "a") if is_call else attribute.name
                built.attribute.append(self.attribute(attribute, name, source.name))
        return built

    def attribute(self, source: AttributeProto, name: str, owner: str) -> AttributeProto:
        if source.ref_attr_name:
            return AttributeProto(name=name, type=source.type, ref_attr_name=self.name(source.ref_attr_name, "a"))
        key = f"{owner}.{source.name}"
        if key in self.slots:
            built = slots.refilled(source, self.values(key, f"{self.name(owner)}.{name}")[0])
            built.name = name
            if built.HasField("s") and any(use.node.op_type == "Einsum" for use in self.slots[key].uses):
                built.s = edits.respell_equation(built.s)
            return built
        if source.type == AttributeProto.GRAPH:
            return helper.make_attribute(name, self.graph(source.g))
        if source.type == AttributeProto.TYPE_PROTO:
            return helper.make_attribute(name, self.type(source.tp))
        kind = AttributeProto.AttributeType.Name(source.type)
        raise NotShareable(f"it needs an attribute of type {kind}, whose values cannot be replaced")

    def declaration(self, source: ValueInfoProto, prefix: str = "t") -> ValueInfoProto:
        built = ValueInfoProto(name=self.name(source.name, prefix))
        if source.type.WhichOneof("value"):
            built.type.CopyFrom(self.type(source.type))
        if source.name not in self.slots:  # an exporter may have taken a computed value's size from the user's example
            dims = tensors.innermost(built.type).shape.dim
            for axis in self.case.fed_shapes.axes(source.name, len(dims)):
                dims[axis].ClearField("dim_value")
        return built

    def type(self, source: TypeProto) -> TypeProto:
        kind = source.WhichOneof("value")
        if kind == "sequence_type":
            return helper.make_sequence_type_proto(self.type(source.sequence_type.elem_type))
        if kind == "optional_type":
            return helper.make_optional_type_proto(self.type(source.optional_type.elem_type))
        if kind == "map_type":
            return helper.make_map_type_proto(source.map_type.key_type, self.type(source.map_type.value_type))
        if kind != "tensor_type":
            raise NotShareable("it needs a sparse or opaque value, which cannot be rebuilt")
        dims = tensors.declared_dims(ValueInfoProto(type=source))
        neutral = dims and [self.name(f"dimension {dim}", "d") if isinstance(dim, str) else dim for dim in dims]
        return helper.make_tensor_type_proto(source.tensor_type.elem_type, neutral)
