"""Where a case states sizes, and the case with other sizes."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import AttributeProto, ModelProto, ValueInfoProto

from ..model import graph, tensors
from ..model.case import Case
from ..model.recipe import Recipe
from . import slots, trees
from .uses import AXIS_OPERANDS

# Whole-number attributes that may equal a size only by chance.
NEVER_SIZES = {"axis", "axes", "perm", "to", "dtype", "output_dtype", "stash_type", "bits", "strides", "dilations"}
OPEN_END = 2**31 - 1  # how exporters say "to the end" in a Slice


class Size(NamedTuple):
    place: str  # "dimension" of a slot, "entry" of a shape operand, or "attribute"
    key: str
    run: int
    position: int
    value: int
    rank: int  # of the tensor that has the dimension


def sizes(case: Case) -> Iterator[Size]:
    """All sizes above 1."""
    for slot in (slot for slot in slots.slots(case) if not trees.in_tree(slot)):
        for run, array in enumerate(slot.arrays):
            if not slot.gives_form:
                shape = enumerate(array.shape)
                yield from (Size("dimension", slot.key, run, axis, n, array.ndim) for axis, n in shape if n > 1)
            elif array.dtype.kind == "i" and not any(use.operand in AXIS_OPERANDS for use in slot.uses):
                entries = enumerate(array.ravel().tolist())
                yield from (Size("entry", slot.key, run, at, n, 0) for at, n in entries if 1 < n < OPEN_END)
    data = {slot.key for slot in slots.slots(case)}
    for key, _, attribute in slots.attributes(case.model):
        if key not in data and attribute.name not in NEVER_SIZES:
            numbers = [attribute.i] if attribute.type == AttributeProto.INT else attribute.ints
            yield from (Size("attribute", key, 0, at, n, 0) for at, n in enumerate(numbers) if 1 < n < OPEN_END)


def resize(case: Case, changes: Mapping[Size, int], other_end: bool = False) -> Case:
    """Synthetic values are drawn again, and others are cropped.

    With `other_end`, the crop keeps the end and not the start, and synthetic indices are kept inside the new sizes.
    """
    values, recipes = {}, {}
    for slot in slots.slots(case):
        shapes, arrays = [list(array.shape) for array in slot.arrays], list(slot.arrays)
        own = {size: new for size, new in changes.items() if size.key == slot.key}
        for size, new in own.items():
            if size.place == "dimension":
                shapes[size.run][size.position] = new
            else:
                arrays[size.run] = arrays[size.run].copy()
                arrays[size.run].flat[size.position] = new
        recipe = slot.recipe and (_within(slot.recipe, changes) if other_end and _is_index(slot) else slot.recipe)
        if recipe and recipe.pattern != "public" and (own or recipe != slot.recipe):
            values[slot.key], recipes[slot.key] = slot.drawn(recipe, [tuple(shape) for shape in shapes]), recipe
        elif own:
            values[slot.key] = [_crop(array, shape, other_end) for array, shape in zip(arrays, shapes)]
    resized = slots.with_values(case, values, recipes)
    model = graph.copy_of(resized.model)
    attributes = {key: attribute for key, _, attribute in slots.attributes(model)}
    for size, new in changes.items():
        if size.place == "attribute" and attributes[size.key].type == AttributeProto.INT:
            attributes[size.key].i = new
        elif size.place == "attribute":
            attributes[size.key].ints[size.position] = new
    for value in inner_declarations(model):
        tensors.loosen(value)
    return resized.edited(model)


def inner_declarations(model: ModelProto) -> list[ValueInfoProto]:
    """Every declaration but those of the model's inputs."""
    inner = [value for scope in list(graph.scopes(model))[1:] for value in graph.declarations(scope)]
    return [*model.graph.value_info, *model.graph.output, *inner]


def _is_index(slot: slots.Slot) -> bool:
    whole = slot.recipe is not None and slot.recipe.pattern == "whole" and not slot.recipe.distinct
    return whole and slot.arrays[0].dtype.kind == "i" and slot.arrays[0].itemsize >= 4


def _within(recipe: Recipe, changes: Mapping[Size, int]) -> Recipe:
    """A length follows its size, and an index stays below it."""

    def fit(number: float) -> float:
        same: list[float] = [new for size, new in changes.items() if size.value == number]
        return min(same or [number, *(new - 1 for size, new in changes.items() if size.value > number)])

    low = max(fit(recipe.low), -min(changes.values()))
    return replace(recipe, low=low, high=max(fit(recipe.high), low), planted=tuple(map(fit, recipe.planted)))


def _crop(array: np.ndarray, shape: list[int], from_end: bool) -> np.ndarray:
    starts = [old - new if from_end else 0 for old, new in zip(array.shape, shape)]
    return np.array(array[tuple(slice(start, start + size) for start, size in zip(starts, shape))])


def has_indices(case: Case) -> bool:
    return any(map(_is_index, slots.slots(case)))
