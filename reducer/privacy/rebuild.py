"""Build the model to share from nothing, out of the few fields that running it needs.

Scrubbing a copy would keep whatever we did not think of, such as unknown protobuf fields.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from ..errors import NotShareable
from ..model import graph, normalize, save, tensors
from ..model.case import Case
from ..model.names import FUNCTION_DOMAIN
from ..model.schemas import operator_key
from ..values import slots


@dataclass(frozen=True)
class Rebuilt:
    case: Case
    sources: Mapping[str, str]  # for each new name, the one that it had in the search; private


def custom_operators(case: Case) -> list[str]:
    functions = {function.name for function in case.model.functions}
    nodes = graph.all_nodes(case.model)
    return sorted({operator_key(node) for node in nodes if node.op_type not in functions and not case.schema(node)})


def rebuild(case: Case, allow_real_values: bool, allow_custom_ops: bool) -> Rebuilt:
    if not allow_real_values and any(slot.real_values for slot in slots.slots(case)):
        raise NotShareable("the case still holds original values")
    if (custom := custom_operators(case)) and not allow_custom_ops:
        raise NotShareable(
            f"it needs the custom operator {', '.join(custom)}, whose name cannot be hidden; "
            "pass --allow-custom-ops to publish that name"
        )
    builder = _Builder(case)
    main = builder.graph(case.model.graph, top=True)
    functions = [builder.function(function) for function in case.model.functions]
    model = helper.make_model(main, functions=functions, ir_version=case.model.ir_version, opset_imports=[])
    model.producer_name = save.MARKER
    used = {node.domain for node in graph.all_nodes(model)} | {""}
    opsets = {o.domain: o.version for owner in graph.opset_owners(case.model) for o in owner.opset_import}
    for owner in graph.opset_owners(model):
        owner.opset_import.extend(helper.make_opsetid(*pair) for pair in sorted(opsets.items()) if pair[0] in used)
    new = builder.new_names
    feeds = tuple({new[name]: array for name, array in feed.items()} for feed in case.feeds)
    keys = {key: ".".join(new.get(part, part) for part in key.split(".")) for key in case.recipes}
    recipes = {keys[slot.key]: slot.recipe for slot in slots.slots(case) if slot.recipe}
    rebuilt = Case(model, feeds, recipes=recipes, runtime_schemas=case.runtime_schemas)
    return Rebuilt(rebuilt, {name: old for old, name in new.items()})


class _Builder:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.new_names: dict[str, str] = {}
        self.counts: Counter[str] = Counter()

    def name(self, old: str, prefix: str = "t") -> str:
        if old and old not in self.new_names:
            self.new_names[old] = f"{prefix}{self.counts[prefix]}"
            self.counts[prefix] += 1
        return old and self.new_names[old]

    def graph(self, source: GraphProto, top: bool = False) -> GraphProto:
        inputs = [self.declaration(value, "x" if top else "t") for value in source.input]
        built = helper.make_graph([], self.name(f"graph {self.counts['g']}", "g"), inputs, [])
        for tensor in source.initializer:
            built.initializer.append(self.tensor(tensor, self.name(tensor.name, "w")))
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
            attribute_protos=[self.attribute(a, self.name(a.name, "a")) for a in source.attribute_proto],
        )

    def node(self, source: NodeProto) -> NodeProto:
        is_call = any(function.name == source.op_type for function in self.case.model.functions)
        op_type, schema = self.name(source.op_type, "f") if is_call else source.op_type, self.case.schema(source)
        inputs, outputs = ([self.name(name) for name in names] for names in (source.input, source.output))
        built = helper.make_node(
            op_type, inputs, outputs, self.name(source.name or outputs[0], "n"), domain=source.domain or None
        )
        for attribute in source.attribute:
            if schema is None or attribute.name in schema.attributes:
                built.attribute.append(
                    self.attribute(attribute, self.name(attribute.name, "a") if is_call else attribute.name)
                )
                if source.op_type == "Einsum" and attribute.HasField("s"):
                    built.attribute[-1].s = normalize.respell_equation(attribute.s)
        return built

    def attribute(self, source: AttributeProto, name: str) -> AttributeProto:
        if source.ref_attr_name:
            return AttributeProto(name=name, type=source.type, ref_attr_name=self.name(source.ref_attr_name, "a"))
        if source.type in slots.LITERAL_TYPES:
            return helper.make_attribute(name, helper.get_attribute_value(source), attr_type=source.type)
        if source.type == AttributeProto.TENSOR:
            return helper.make_attribute(name, self.tensor(source.t, ""))
        if source.type == AttributeProto.GRAPH:
            return helper.make_attribute(name, self.graph(source.g))
        if source.type == AttributeProto.TYPE_PROTO:
            return helper.make_attribute(name, self.type(source.tp))
        kind = AttributeProto.AttributeType.Name(source.type)
        raise NotShareable(f"it needs an attribute of type {kind}, whose values cannot be replaced")

    def tensor(self, source: TensorProto, name: str) -> TensorProto:
        return tensors.to_tensor(name, tensors.to_array(source, self.case.folder), source.data_type)

    def declaration(self, source: ValueInfoProto, prefix: str = "t") -> ValueInfoProto:
        built = ValueInfoProto(name=self.name(source.name, prefix))
        if source.type.WhichOneof("value"):
            built.type.CopyFrom(self.type(source.type))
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
