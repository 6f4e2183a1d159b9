"""Slots: every place in a case that holds values. Inputs, weights and attributes all read and write alike."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from weakref import WeakKeyDictionary

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper

from ..model import graph, tensors
from ..model.case import Case
from ..model.recipe import Recipe
from . import public
from .recipes import draw
from .uses import Structure, Use

LITERAL_TYPES = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.INTS: TensorProto.INT64,
    AttributeProto.STRING: TensorProto.STRING,
    AttributeProto.STRINGS: TensorProto.STRING,
}


@dataclass(frozen=True)
class Slot:
    key: str  # the tensor's name, or OWNER.ATTRIBUTE
    place: str  # "input", "weight" or "attribute"
    element_type: int
    arrays: Sequence[np.ndarray]  # one for each run if it is an input, else one
    uses: Sequence[Use]
    gives_form: bool  # shapes, axes, pads or resize scales
    recipe: Recipe | None

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    @property
    def origin(self) -> str:
        """One of "original", "structural" and "synthetic"."""
        if self.recipe:
            return "synthetic"
        return "structural" if self.gives_form or all(map(public.is_plain, self.arrays)) else "original"

    @property
    def real_values(self) -> int:
        return len(self.recipe.kept) if self.recipe else self.size * (self.origin == "original")

    def drawn(self, recipe: Recipe, shapes: Sequence[tuple[int, ...]] | None = None) -> list[np.ndarray]:
        """Synthetic arrays for this slot. Runs that had equal values have equal values again."""
        if recipe.pattern == "public":
            return list(self.arrays)
        arrays = []
        for array, shape in zip(self.arrays, shapes or [array.shape for array in self.arrays]):
            twin = next(run for run, other in enumerate(self.arrays) if other is array or _same(other, array))
            arrays.append(draw(recipe, self.element_type, shape, f"{self.key}/{twin}"))
        if recipe.kept:
            real, mixed = (np.concatenate([array.ravel() for array in group]) for group in (self.arrays, arrays))
            mixed = np.where(np.isin(np.arange(real.size), recipe.kept), real, mixed)
            parts = np.split(mixed, np.cumsum([array.size for array in arrays])[:-1])
            arrays = [part.reshape(array.shape) for part, array in zip(parts, arrays)]
        return arrays


_slots: WeakKeyDictionary[Case, list[Slot]] = WeakKeyDictionary()


def slots(case: Case) -> list[Slot]:
    if case not in _slots:
        _slots[case] = list(_find(case))
    return _slots[case]


def dimensions(case: Case) -> set[int]:
    return {size for slot in slots(case) for array in slot.arrays for size in array.shape}


def with_recipes(case: Case, recipes: Mapping[str, Recipe]) -> Case:
    values = {slot.key: slot.drawn(recipes[slot.key]) for slot in slots(case) if slot.key in recipes}
    return with_values(case, values, recipes)


def drawn_again(case: Case) -> Case:
    recipes = {slot.key: slot.recipe for slot in slots(case) if slot.recipe and slot.recipe.pattern != "tree"}
    return with_recipes(
        case, {key: replace(recipe, seed=recipe.seed + 10, varied=False) for key, recipe in recipes.items()}
    )


def with_values(case: Case, values: Mapping[str, Sequence[np.ndarray]], recipes: Mapping[str, Recipe]) -> Case:
    """Put other arrays, of any shape, in the slots with these keys."""
    model, feeds = graph.copy_of(case.model), [dict(feed) for feed in case.feeds]
    for declared in (value for value in model.graph.input if value.name in values):
        for feed, array in zip(feeds, values[declared.name] if declared.name in feeds[0] else ()):
            feed[declared.name] = array
        for dim, size in zip(declared.type.tensor_type.shape.dim, values[declared.name][0].shape):
            if dim.HasField("dim_value") and dim.dim_value >= 0:
                dim.dim_value = size
    for tensor in (tensor for scope in graph.graphs(model) for tensor in scope.initializer if tensor.name in values):
        tensor.CopyFrom(tensors.to_tensor(tensor.name, values[tensor.name][0], tensor.data_type))
    for key, _, attribute in attributes(model):
        if key in values:
            attribute.CopyFrom(refilled(attribute, values[key][0]))
    return replace(case.edited(model, feeds), recipes={**case.recipes, **recipes})


def attributes(model: ModelProto) -> Iterator[tuple[str, NodeProto | None, AttributeProto]]:
    """Each attribute with its key and its node. A function's defaults have no node."""
    for node in graph.all_nodes(model):
        yield from ((f"{node.name}.{a.name}", node, a) for a in node.attribute if not a.ref_attr_name)
    for function in model.functions:
        yield from ((f"{function.name}.{a.name}", None, a) for a in function.attribute_proto)


def refilled(attribute: AttributeProto, array: np.ndarray) -> AttributeProto:
    if attribute.type == AttributeProto.TENSOR:
        return helper.make_attribute(attribute.name, tensors.to_tensor("", array, attribute.t.data_type))
    return helper.make_attribute(attribute.name, array.tolist(), attr_type=attribute.type)


def _same(first: np.ndarray, second: np.ndarray) -> bool:
    return first.shape == second.shape and first.tobytes() == second.tobytes()


def _find(case: Case) -> Iterator[Slot]:
    structure = Structure(case)

    def slot(key: str, name: str, place: str, element_type: int, arrays: list[np.ndarray]) -> Slot:
        form = structure.gives_form(name, element_type, arrays[0].size, place == "input")
        return Slot(key, place, element_type, arrays, list(structure.uses_of(name)), form, case.recipes.get(key))

    for value in (value for value in case.model.graph.input if value.name in case.feeds[0]):
        arrays = [feed[value.name] for feed in case.feeds]
        yield slot(value.name, value.name, "input", value.type.tensor_type.elem_type, arrays)
    for tensor in (tensor for scope in graph.graphs(case.model) for tensor in scope.initializer):
        yield slot(tensor.name, tensor.name, "weight", tensor.data_type, [tensors.to_array(tensor, case.folder)])
    for key, node, attribute in attributes(case.model):
        if attribute.type == AttributeProto.TENSOR:
            element_type, array = attribute.t.data_type, tensors.to_array(attribute.t, case.folder)
        elif attribute.type in LITERAL_TYPES and not structure.is_form(node, attribute.name, attribute):
            element_type = LITERAL_TYPES[attribute.type]
            array = tensors.portable(np.array(helper.get_attribute_value(attribute), tensors.numpy_type(element_type)))
        else:
            continue
        if node and node.op_type == "Constant":
            yield slot(key, node.output[0], "weight", element_type, [array])
        else:
            uses = [Use(node, attribute.name)] if node else []
            scales = bool(node and node.op_type == "Upsample" and math.prod(array.shape) <= 8)
            yield Slot(key, "attribute", element_type, [array], uses, scales, case.recipes.get(key))
