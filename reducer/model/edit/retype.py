"""The same case in another element type."""

from collections.abc import Collection

from onnx import helper

from .. import graph, tensors
from ..case import Case

TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def element_types(case: Case, but: Collection[str] = ()) -> set[int]:
    """Return the types that the model spells out: of casts, and of all inputs, outputs and weights `but` these."""
    found = {tensor.data_type for tensor in graph.stored_tensors(case.model) if tensor.name not in but}
    declared = graph.declarations(case.model.graph)
    found |= {value.type.tensor_type.elem_type for value in declared if value.name not in but}
    return found | {a.i for node in graph.all_nodes(case.model) for a in node.attribute if a.name in TYPE_ATTRIBUTES}


def retype(case: Case, old: Collection[int], new: int) -> Case:
    model = graph.copy_of(case.model)
    changed = {value.name for value in model.graph.input if value.type.tensor_type.elem_type in old}
    for scope in graph.scopes(model):
        for value in graph.declarations(scope):
            if value.type.tensor_type.elem_type in old:
                value.type.tensor_type.elem_type = new
    for node in graph.all_nodes(model):
        for attribute in node.attribute:
            if attribute.name in TYPE_ATTRIBUTES and attribute.i in old:
                attribute.i = new
    for tensor in graph.stored_tensors(model):
        if tensor.data_type in old and not tensors.is_external(tensor):
            tensor.CopyFrom(tensors.to_tensor(tensor.name, tensors.to_array(tensor, case.folder), new))
    for body in graph.graphs(model):  # large weights stay where they are, behind a Cast
        large = [tensor for tensor in body.initializer if tensor.data_type in old]
        casts = [helper.make_node("Cast", [f"{t.name}_stored"], [t.name], f"{t.name}_cast", to=new) for t in large]
        for tensor in large:
            tensor.name += "_stored"
        for cast in casts:
            body.node.insert(0, cast)
    feeds = [{n: tensors.convert(a, new) if n in changed else a for n, a in feed.items()} for feed in case.feeds]
    return case.edited(model, feeds)
