"""Give inputs fixed shapes, and drop what the model declares about its other values."""

from ...model import graph, tensors
from ...model.case import Case
from ...model.edit.cut import Value
from ...values import sizes
from ..state import Search


def simplify_declarations(search: Search) -> None:
    if search.attempt(_without_annotations(_with_fixed_inputs(search.best))):
        return
    search.attempt(_without_annotations(search.best))
    fixed = _with_fixed_inputs(search.best)
    if fixed.model.graph.input != search.best.model.graph.input and not search.attempt(fixed):
        search.keep_shapes_open()


def _with_fixed_inputs(case: Case) -> Case:
    model = graph.copy_of(case.model)
    for value in model.graph.input:
        if value.name in case.feeds[0]:
            arrays = [feed[value.name] for feed in case.feeds]
            value.CopyFrom(Value(value.type.tensor_type.elem_type, arrays).as_input(value.name))
    return case.edited(model, same_values=True)


def _without_annotations(case: Case) -> Case:
    model = graph.copy_of(case.model)
    for scope in graph.scopes(model):
        del scope.value_info[:]
    for value in sizes.inner_declarations(model):
        tensors.loosen(value)
    return case.edited(model, same_values=True)
