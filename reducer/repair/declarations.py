"""Repair what a model says about itself: its versions, its nodes' attributes and types, and the shapes of its values.

Each function takes the model and the text of its error, and yields the repairs that may help.
"""

import re
from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper

from ..cure.change import compute_in
from ..model import edits, graph, tensors, versions
from ..model.case import Case, Feed
from ..model.graph import key_of, onnx_versions
from ..model.inputs import ports
from ..model.load import ModelFile
from ..oracle.validity import make_complaint
from .flaws import Flaw, Repair, label

MOST_SAMPLES = 4
NEWEST_IR = re.compile(r"max supported IR version: (\d+)")
NEWEST_OPSET = re.compile(r"domain ai\.onnx is till opset (\d+)")
NO_KERNEL = re.compile(r"Could not find an implementation for (\w+)")
# The types that hold every value of another, the smallest first. For float64 there is none, so it loses digits.
WIDER_TYPES: dict[int, tuple[int, ...]] = {
    **dict.fromkeys((TensorProto.DOUBLE, *tensors.HALF_TYPES), (TensorProto.FLOAT,)),
    **dict.fromkeys(
        (TensorProto.BOOL, TensorProto.INT8, TensorProto.UINT8, TensorProto.INT16, TensorProto.UINT16),
        (TensorProto.INT32, TensorProto.INT64, TensorProto.FLOAT),
    ),
    **dict.fromkeys((TensorProto.INT32, TensorProto.UINT32), (TensorProto.INT64, TensorProto.DOUBLE)),
}


def lower_versions(model: ModelProto, error: str) -> Iterator[Repair]:
    """Bring a model that is too new into the newest IR version or opset that the error names."""
    if newest := NEWEST_IR.search(error):
        lowered = graph.copy_of(model)
        lowered.ir_version = int(newest[1])
        yield Repair(Flaw.IR_VERSION, lowered, old=str(model.ir_version), new=newest[1])
    if (newest := NEWEST_OPSET.search(error)) and (converted := versions.convert(model, int(newest[1]))):
        own, other = versions.opset_of(model), int(newest[1])
        lacking = [n for n in graph.all_nodes(model) if versions.schema_of(n, own) and not versions.schema_of(n, other)]
        yield Repair(Flaw.OPSET, converted, list(map(label, lacking)), old=str(own), new=newest[1])


def state_later_opset(model: ModelProto, error: str) -> Iterator[Repair]:
    """Change only the opset's number, if all nodes are written for a later one.

    A node that needs a later attribute does not show that, since a tool may have put it into an older model. One that
    merely spells out a later default does, and so does a later operand or operator.
    """
    own = versions.opset_of(model)
    misfits = [node for node in model.graph.node if not versions.fits(node, own)]
    if not any(node.op_type in error for node in misfits):
        return
    opsets = range(own + 1, defs.onnx_opset_version() + 1)
    later = next((one for one in opsets if all(versions.fits(node, one) for node in model.graph.node)), None)
    if later and (showing := [node for node in misfits if not _needs_later_attribute(node, own, later)]):
        stated = graph.copy_of(model)
        versions.state_opset(stated, later)
        yield Repair(Flaw.OPSET_NUMBER, stated, list(map(label, showing)), old=str(own), new=str(later))


def _needs_later_attribute(node: NodeProto, own: int, later: int) -> bool:
    ours, theirs = versions.schema_of(node, own), versions.schema_of(node, later)
    if ours is None or theirs is None:
        return False
    added = [(one, theirs.attributes[one.name]) for one in node.attribute if one.name not in ours.attributes]
    return any(given != known.default_value for given, known in added)


def fit_attributes(model: ModelProto, error: str) -> Iterator[Repair]:
    """Repair nodes with an attribute that their opset lacks.

    If a later opset has it, the model moves there, so that it keeps its meaning. Otherwise nothing ever reads it.
    """
    opset, stray = versions.opset_of(model), {}
    for node in graph.all_nodes(model):
        schema = versions.schema_of(node, opset)
        if unknown := [one.name for one in node.attribute if schema and one.name not in schema.attributes]:
            stray[key_of(node)] = (node, unknown)
    named = next(((node, name) for node, names in stray.values() for name in names if name in error), None)
    if named is None:
        return
    first, name = named
    alike = [node for node, names in stray.values() if node.op_type == first.op_type and name in names]
    having = [one for one in onnx_versions("", first.op_type) if name in one.attributes]
    later = [one.since_version for one in having if one.since_version > opset]
    bare = graph.copy_of(model)
    for node in graph.all_nodes(bare):
        if key_of(node) in stray and (later or key_of(node) in map(key_of, alike)):
            graph.retain(node.attribute, [one.name not in stray[key_of(node)][1] for one in node.attribute])
    nodes = list(map(label, alike))
    if later and (raised := versions.convert(bare, min(later))):
        for node in graph.all_nodes(raised):
            written, names = stray.get(key_of(node), (node, []))
            graph.retain(node.attribute, [one.name not in names for one in node.attribute])
            node.attribute.extend([one for one in written.attribute if one.name in names])
        yield Repair(Flaw.LATER_ATTRIBUTE, raised, nodes, name, str(opset), str(min(later)))
    elif having and not later and (moved := _as_operands(model, alike, name)):
        yield Repair(Flaw.EARLIER_ATTRIBUTE, moved, nodes, name, str(opset))
    elif not having:
        yield Repair(Flaw.STRAY_ATTRIBUTE, bare, nodes, name)


def _as_operands(model: ModelProto, nodes: list[NodeProto], name: str) -> ModelProto | None:
    """Return the model in which an attribute of an earlier opset is the operand that it has become, as `axes` has."""
    schema = versions.schema_of(nodes[0], versions.opset_of(model))
    operands = [one.name for one in schema.inputs] if schema else []
    if name not in operands:
        return None
    moved, position, keys = graph.copy_of(model), operands.index(name), set(map(key_of, nodes))
    for node in (node for node in graph.all_nodes(moved) if key_of(node) in keys):
        given = graph.attribute(node, name)
        assert given
        node.input.extend([""] * (position + 1 - len(node.input)))
        if not node.input[position]:
            values = np.asarray(helper.get_attribute_value(given))
            node.input[position] = f"{key_of(node)}_{name}"
            element_type = TensorProto.FLOAT if values.dtype.kind == "f" else TensorProto.INT64
            moved.graph.initializer.append(tensors.to_tensor(node.input[position], values, element_type))
        graph.retain(node.attribute, [one.name != name for one in node.attribute])
    return moved


def cast_around(model: ModelProto, error: str) -> Iterator[Repair]:
    """Compute an operator in another type, wherever it has the type for which the runtime has no kernel."""
    operator = NO_KERNEL.search(error)
    nodes = [node for node in model.graph.node if operator and node.op_type == operator[1]]
    if not nodes:
        return
    types = {name: found.tensor_type.elem_type for name, found in graph.inferred_types(model).items()}
    named = make_complaint(error, model).nodes
    failing = [node for node in nodes if label(node) in named] or nodes
    for own in dict.fromkeys(types.get(name, 0) for node in failing for name in node.input):
        of_type = {name for name, found in types.items() if found == own}
        alike = [node for node in nodes if not of_type.isdisjoint(node.input)]
        for wider in WIDER_TYPES.get(own, ()):
            operands = {
                key_of(node): versions.operands_of_type(node, versions.opset_of(model), wider, of_type)
                for node in alike
            }
            if all(operands.values()):
                cast = graph.copy_of(model)
                compute_in(wider, cast, operands, types)
                old, new = map(tensors.type_name, (own, wider))
                yield Repair(Flaw.NO_KERNEL, cast, list(map(label, alike)), nodes[0].op_type, old, new)


def drop_stale_shapes(case: Case, error: str) -> Iterator[Repair]:
    """Remove the shapes that a model declares inside, if its samples contradict them or if it has an error."""
    stale = list(dict.fromkeys(name for feed in case.feeds[:MOST_SAMPLES] for name in _find_stale(case.model, feed)))
    repaired = without_declared_shapes(case.model)
    if stale or (error and repaired != case.model):
        nodes = [label(case.nodes[index]) for index in sorted(case.producers[n] for n in stale if n in case.producers)]
        yield Repair(Flaw.STALE_SHAPES, repaired, nodes[:1] or make_complaint(error, case.model).nodes[:1])


def _find_stale(model: ModelProto, feed: Feed) -> Iterator[str]:
    """Yield the values whose declared shape is not the one that follows from this feed."""
    if not model.graph.value_info:
        return
    sized = without_declared_shapes(model)
    for value in (value for value in sized.graph.input if value.name in feed):
        value.CopyFrom(
            helper.make_tensor_value_info(value.name, value.type.tensor_type.elem_type, feed[value.name].shape)
        )
    actual = graph.inferred_types(sized)
    for value in (value for value in model.graph.value_info if value.name in actual):
        declared, found = (
            ports([one])[value.name] for one in (value, helper.make_value_info(value.name, actual[value.name]))
        )
        if not declared.may_have_shape_of(found):
            yield value.name


def without_declared_shapes(model: ModelProto) -> ModelProto:
    """Return the model without `value_info`, and with only those sizes of its outputs that follow from its inputs."""
    bare = graph.copy_of(model)
    for scope in graph.scopes(bare):
        del scope.value_info[:]
    undeclared = graph.copy_of(bare)
    for value in undeclared.graph.output:
        tensors.innermost(value.type).ClearField("shape")
    inferred = graph.inferred_types(undeclared)
    for value in (value for value in bare.graph.output if value.type.HasField("tensor_type")):
        dims, true_dims = value.type.tensor_type.shape.dim, inferred[value.name].tensor_type.shape.dim
        if graph.has_rank(inferred[value.name]) and len(dims) != len(true_dims):
            graph.assign(dims, true_dims)
        for axis, dim in enumerate(dims):
            if tensors.is_fixed(dim) and axis < len(true_dims):
                dim.CopyFrom(true_dims[axis])
            elif tensors.is_fixed(dim):
                dim.Clear()
    return bare


def graft_from_original(model: ModelProto, original: ModelFile) -> Repair | None:
    """Compute the values that the model reads but never makes, with the original's nodes of the same names."""
    main = model.graph
    made = {*(value.name for value in main.input), *(one.name for one in main.initializer)}
    made.update(name for node in main.node for name in node.output)
    lacking = [
        name
        for name in (*(name for node in main.node for name in graph.reads(node)), *graph.output_names(main))
        if name not in made
    ]
    source = Case(original.as_written, ())
    nodes = [source.nodes[index] for index in sorted(source.ancestors(lacking, known=made))]
    needed = {*lacking, *(name for node in nodes for name in graph.reads(node))} - made
    mended, names = graph.copy_of(model), {node.name for node in main.node}
    for tensor in (tensor for tensor in source.model.graph.initializer if tensor.name in needed):
        mended.graph.initializer.append(tensor)
        tensors.inline(mended.graph.initializer[-1], original.folder)
    for node in nodes:
        mended.graph.node.append(node)
        mended.graph.node[-1].name += "_original" if node.name in names - {""} else ""
    if not lacking:
        return None
    edits.sort_nodes(mended.graph)
    readers = [label(node) for node in main.node if not set(lacking).isdisjoint(graph.reads(node))]
    return Repair(Flaw.DANGLING_INPUT, mended, readers, lacking[0])
