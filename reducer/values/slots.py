"""Find, read and write slots: the places in a case that hold values.

Inputs, weights and attributes are all read and written in the same way. Each slot knows which nodes read it, and has a
guess at whether its values are sizes. The guess only chooses what is tried first. `policy.py` decides what may stay,
from what the tries have shown.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple
from weakref import WeakKeyDictionary

import numpy as np
from onnx import AttributeProto, ModelProto, NodeProto, TensorProto, helper

from ..model import graph, tensors
from ..model.case import Case, Recipe
from ..model.graph import Schema, gives_size, is_scale
from .recipes import Shape, draw_runs, split_runs

SHAPE_ARITHMETIC = {
    *("Concat", "Gather", "Slice", "Squeeze", "Unsqueeze", "Reshape", "Transpose", "Expand", "Identity", "Cast"),
    *("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Floor", "Ceil", "Min", "Max", "Where", "Equal", "ReduceProd"),
}
INDEX_TYPES = (TensorProto.INT64, TensorProto.INT32)
MAX_ENTRIES = 64
ML_DOMAIN = "ai.onnx.ml"
# Integer attributes mostly describe structure, but the lists of ai.onnx.ml hold a vocabulary or trees. These lists
# are the exception, and hold counts.
COUNTS_IN_ML = {"vectors_per_class", "inputdimensions"}
# These integer attributes hold learned data.
LEARNED_INTEGERS = {"pool_int64s", "ngram_indexes", "default_int64", "replaced_value_int64"}

LITERAL_TYPES = {
    AttributeProto.FLOAT: TensorProto.FLOAT,
    AttributeProto.FLOATS: TensorProto.FLOAT,
    AttributeProto.INT: TensorProto.INT64,
    AttributeProto.INTS: TensorProto.INT64,
    AttributeProto.STRING: TensorProto.STRING,
    AttributeProto.STRINGS: TensorProto.STRING,
}


class Use(NamedTuple):
    """A use is one operand or attribute through which a node reads a value."""

    node: NodeProto
    operand: str  # the name of the operand or attribute in the operator's schema
    schema: Schema | None
    is_attribute: bool = False


class Structure:
    """A structure records how each value of a case is used, in all scopes and through calls."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.uses: defaultdict[str, list[Use]] = defaultdict(list)
        self.referrers: defaultdict[str, list[tuple[NodeProto, str]]] = defaultdict(list)
        self.parameters = {function.name: function.input for function in case.model.functions}
        nodes = list(graph.all_nodes(case.model))
        for node in nodes:
            self._note(node)
        outputs = {name for scope in graph.scopes(case.model) for name in graph.output_names(scope)}
        self.only_sizing: set[str] = set()
        data = outputs | case.from_feeds  # a table in which the user's input picks a size is no size itself
        for node in reversed(nodes):
            inner_arithmetic = node.op_type in SHAPE_ARITHMETIC and data.isdisjoint(node.output)
            if inner_arithmetic and all(map(self._feeds_a_size, self.uses_of(node.output[0]))):
                self.only_sizing.add(node.name)

    def uses_of(self, name: str) -> Iterator[Use]:
        for use in self.uses[name]:
            if use.node.op_type in self.parameters:  # a call, whose operand is the function's parameter
                yield from self.uses_of(use.operand)
            else:
                yield use

    def uses_of_attribute(self, node: NodeProto | None, name: str) -> Iterator[Use]:
        """Yield the uses of an attribute, through calls.

        `node` is None for a function's default. A Constant's attribute is used where its result is.
        """
        if node is None or node.op_type in self.parameters:
            for referrer in self.referrers[name]:
                yield from self.uses_of_attribute(*referrer)
        elif node.op_type == "Constant":
            yield from self.uses_of(node.output[0])
        else:
            yield Use(node, name, self.case.schema(node), is_attribute=True)

    def looks_like_size(self, uses: list[Use], element_type: int, shape: tuple[int, ...]) -> bool:
        """Return whether all that the value seems to do is give shapes, axes, pads or resize scales."""
        whole = element_type in INDEX_TYPES

        def takes_size(use: Use) -> bool:
            if is_scale(use.node.op_type, use.operand):
                return True
            if use.is_attribute:
                return whole and _gives_form(use, is_list=bool(shape))
            if whole and use_gives_size(use):
                return True
            return use.node.name in self.only_sizing

        return bool(uses) and math.prod(shape) <= MAX_ENTRIES and all(map(takes_size, uses))

    def _note(self, node: NodeProto) -> None:
        schema, parameters = self.case.schema(node), dict(enumerate(self.parameters.get(node.op_type, ())))
        for position, name in enumerate(node.input):
            operand = schema.operand(position) if schema else parameters.get(position, "")
            self.uses[name].append(Use(node, operand, schema))
        for attribute in node.attribute:
            if attribute.ref_attr_name:
                self.referrers[attribute.ref_attr_name].append((node, attribute.name))

    def _feeds_a_size(self, use: Use) -> bool:
        return use_gives_size(use) or use.node.name in self.only_sizing


def _gives_form(use: Use, is_list: bool) -> bool:
    if use.operand in COUNTS_IN_ML:
        return True
    holds_data = is_list and (use.node.domain == ML_DOMAIN or use.schema is None or use.operand == "value")
    return not holds_data and use.operand not in LEARNED_INTEGERS


def use_gives_size(use: Use) -> bool:
    return gives_size(use.node.op_type, use.operand)


@dataclass(frozen=True, eq=False)
class Slot:
    """A slot is a place in a case that holds values: an input, a weight or an attribute."""

    key: str  # the tensor's name, or OWNER.ATTRIBUTE
    place: str  # "input", "weight" or "attribute"
    element_type: int
    arrays: Sequence[np.ndarray]  # one for each run if it is an input, else one
    uses: Sequence[Use]
    fed: bool  # fed by the user, or computed from what they fed
    counted: bool  # computed from a size that follows from what they fed
    looks_like_size: bool  # a guess; see `Structure.looks_like_size`
    recipe: Recipe | None  # None while all of its values are the user's
    number: int  # goes into the salts; no other slot of the case has drawn with this number

    @property
    def size(self) -> int:
        return sum(array.size for array in self.arrays)

    @property
    def shapes(self) -> list[Shape]:
        return [array.shape for array in self.arrays]

    @cached_property
    def flat(self) -> np.ndarray:
        """This holds the values of all runs in one row. A position is an index into it."""
        return self.arrays[0].ravel() if len(self.arrays) == 1 else np.concatenate([a.ravel() for a in self.arrays])

    @property
    def values(self) -> np.ndarray:
        """These are the values that statistics are taken from: the one array, or the values of all runs."""
        return self.arrays[0] if len(self.arrays) == 1 else self.flat

    @property
    def kept(self) -> Sequence[int]:
        """These are the positions that hold the user's values."""
        return range(self.size) if self.recipe is None or self.recipe.pattern == "public" else self.recipe.kept

    def bound(self, recipe: Recipe) -> Recipe:
        """Return the recipe with this slot's salts.

        The salts do not contain the slot's key, since that would reveal the size of the whole model.
        """
        salts = recipe.salts or tuple(f"{self.number}/{run}" for run in range(len(self.arrays)))
        return replace(recipe, salts=salts)

    def drawn(self, recipe: Recipe, shapes: Sequence[Shape] | None = None) -> list[np.ndarray]:
        """Return the arrays that this recipe makes, with the slot's own values where the recipe keeps them."""
        arrays = draw_runs(self.bound(recipe), self.element_type, shapes or self.shapes)
        if not recipe.kept:
            return arrays
        is_kept = np.isin(np.arange(self.size), recipe.kept)
        return split_runs(np.where(is_kept, self.flat, np.concatenate([a.ravel() for a in arrays])), self.shapes)

    def changed(self, position: int, number: float) -> np.ndarray:
        """Return the slot's one array with another number at this position."""
        flat = self.flat.copy()
        flat[position] = number
        return flat.reshape(self.shapes[0])

    def with_entries(self, numbers: Mapping[int, float]) -> Recipe:
        """Return a recipe for this short list as it is now, but with these numbers at these positions."""
        kept = tuple(position for position in self.kept if position not in numbers)
        listed = [0 if position in kept else number for position, number in enumerate(self.flat.tolist())]
        for position, number in numbers.items():
            listed[position] = number
        earlier = self.recipe or Recipe("listed")
        sizes = tuple(position for position in earlier.sizes if position in kept)
        return Recipe("listed", listed=tuple(listed), kept=kept, sizes=sizes, statistics=earlier.statistics)


_slots: WeakKeyDictionary[Case, list[Slot]] = WeakKeyDictionary()


def slots(case: Case) -> list[Slot]:
    """Return all slots of the case. The list is cached."""
    if case not in _slots:
        _slots[case] = list(_find_slots(case))
    return _slots[case]


def dimensions(case: Case) -> set[int]:
    """Return the sizes of the case's data, but for those that follow from what the user fed."""
    data = (slot for slot in slots(case) if not slot.looks_like_size)
    sizes: set[int] = set()
    for slot in data:
        for run, shape in enumerate(slot.shapes):
            sizes.update(size for axis, size in enumerate(shape) if (slot.key, run, axis) not in case.fed_sizes)
    return sizes


def with_recipes(case: Case, recipes: Mapping[str, Recipe]) -> Case:
    """Return the case with the slots of these keys drawn from these recipes."""
    changed = [slot for slot in slots(case) if slot.key in recipes]
    bound = {slot.key: slot.bound(recipes[slot.key]) for slot in changed}
    return with_values(case, {slot.key: slot.drawn(bound[slot.key]) for slot in changed}, bound)


def drawn_again(case: Case, attempt: int) -> Case:
    """Return the case with all its synthetic values drawn from other seeds."""
    recipes = {slot.key: slot.recipe for slot in slots(case) if slot.recipe}
    return with_recipes(
        case, {key: replace(recipe, seed=recipe.seed + 10 * attempt, varied=False) for key, recipe in recipes.items()}
    )


def with_values(case: Case, values: Mapping[str, Sequence[np.ndarray]], recipes: Mapping[str, Recipe]) -> Case:
    """Return the case with other arrays, of any shape, in the slots with these keys.

    Arrays without a recipe count as the user's values.
    """
    model, feeds = graph.copy_of(case.model), [dict(feed) for feed in case.feeds]
    for declared in model.graph.input:
        if declared.name not in values:
            continue
        arrays = values[declared.name]
        for dim, size in zip(declared.type.tensor_type.shape.dim, arrays[0].shape):
            if tensors.is_fixed(dim):
                dim.dim_value = size
        if declared.name in case.feeds[0]:  # else it is a weight that is also listed as an input
            for feed, array in zip(feeds, arrays):
                feed[declared.name] = array
    for tensor in graph.initializers(model):
        if tensor.name in values:
            tensor.CopyFrom(tensors.to_tensor(tensor.name, values[tensor.name][0], tensor.data_type))
    for key, _, attribute in attributes(model):
        if key in values:
            attribute.CopyFrom(refilled(attribute, values[key][0]))
    unchanged = {key: recipe for key, recipe in case.recipes.items() if key not in values}
    return replace(case.edited(model, feeds), recipes={**unchanged, **recipes})


def only_runs(case: Case, runs: Sequence[int]) -> Case:
    """Return the case with these of its feeds, and with recipes that still draw them."""
    recipes = dict(case.recipes)
    for slot in slots(case):
        if slot.place == "input" and slot.recipe:
            recipes[slot.key] = _for_runs(slot.recipe, slot.shapes, runs)
    inputs = case.feeds[0]
    fed_sizes = {size for size in case.fed_sizes if size[0] not in inputs}
    fed_sizes |= {
        (name, new_run, axis)
        for name, run, axis in case.fed_sizes
        for new_run, old_run in enumerate(runs)
        if name in inputs and run == old_run
    }
    shortened = case.edited(case.model, [case.feeds[run] for run in runs])
    return replace(shortened, recipes=recipes, fed_sizes=frozenset(fed_sizes))


def run_twice(case: Case) -> Case:
    """Return the case with all its feeds run a second time in the same session."""
    return only_runs(case, [*range(len(case.feeds))] * 2)


def attributes(model: ModelProto) -> Iterator[tuple[str, NodeProto | None, AttributeProto]]:
    """Yield each attribute with its key and its node. A function's defaults have no node."""
    for node in graph.all_nodes(model):
        yield from ((f"{node.name}.{a.name}", node, a) for a in node.attribute if not a.ref_attr_name)
    for function in model.functions:
        yield from ((f"{function.name}.{a.name}", None, a) for a in function.attribute_proto)


def refilled(attribute: AttributeProto, array: np.ndarray) -> AttributeProto:
    """Return an attribute of the same name and type that holds this array."""
    if attribute.type == AttributeProto.TENSOR:
        return helper.make_attribute(attribute.name, tensors.to_tensor("", array, attribute.t.data_type))
    return helper.make_attribute(attribute.name, array.tolist(), attr_type=attribute.type)


def _for_runs(recipe: Recipe, shapes: Sequence[Shape], runs: Sequence[int]) -> Recipe:
    salts = tuple(recipe.salts[run] for run in runs)
    if not recipe.listed and not recipe.kept:
        return replace(recipe, salts=salts)
    by_run = split_runs(np.arange(sum(map(math.prod, shapes))), shapes)
    old_positions = np.concatenate([by_run[run].ravel() for run in runs])
    kept = tuple(np.flatnonzero(np.isin(old_positions, recipe.kept)).tolist())
    listed = recipe.listed
    if len(listed) > 1:
        listed = tuple(listed[position % len(listed)] for position in old_positions)
    return replace(recipe, salts=salts, kept=kept, sizes=(), listed=listed)


def _salt_number(recipe: Recipe) -> int:
    return int(recipe.salts[0].partition("/")[0])


def _find_slots(case: Case) -> Iterator[Slot]:
    structure = Structure(case)
    numbers = {key: _salt_number(recipe) for key, recipe in case.recipes.items() if recipe.salts}
    unused = itertools.filterfalse(set(numbers.values()).__contains__, itertools.count())

    def slot(key: str, place: str, element_type: int, arrays: list[np.ndarray], uses: list[Use]) -> Slot:
        guess = structure.looks_like_size(uses, element_type, arrays[0].shape)
        recipe = case.recipes.get(key)
        number = numbers[key] if key in numbers else next(unused)
        return Slot(key, place, element_type, arrays, uses, key in case.fed, key in case.counted, guess, recipe, number)

    for value in case.model.graph.input:
        if value.name not in case.feeds[0]:
            continue
        arrays, uses = [feed[value.name] for feed in case.feeds], list(structure.uses_of(value.name))
        yield slot(value.name, "input", value.type.tensor_type.elem_type, arrays, uses)
    for tensor in graph.initializers(case.model):
        arrays, uses = [tensors.to_array(tensor, case.folder)], list(structure.uses_of(tensor.name))
        yield slot(tensor.name, "weight", tensor.data_type, arrays, uses)
    for key, node, attribute in attributes(case.model):
        schema = case.schema(node) if node else None
        if schema and attribute.name not in schema.attributes:
            continue  # nothing reads it, and the rebuild leaves it out
        if attribute.type == AttributeProto.TENSOR:
            element_type, array = attribute.t.data_type, tensors.to_array(attribute.t, case.folder)
        elif attribute.type in LITERAL_TYPES:
            element_type = LITERAL_TYPES[attribute.type]
            array = tensors.portable(np.array(helper.get_attribute_value(attribute), tensors.numpy_type(element_type)))
        else:
            continue
        uses = list(structure.uses_of_attribute(node, attribute.name))
        place = "attribute" if any(use.is_attribute for use in uses) else "weight"
        yield slot(key, place, element_type, [array], uses)
