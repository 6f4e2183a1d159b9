"""Find where a case states sizes, change them, and guess which sizes must change together.

The size that is being changed is the pivot. A coupling is one guess at the sizes that have to follow it.
"""

import itertools
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, ValueInfoProto

from ..model import graph, tensors
from ..model.case import Case, Recipe
from ..model.graph import AXIS_OPERANDS
from . import policy, slots, trees
from .policy import OPEN_END, is_public
from .recipes import Shape, split_runs

PLAIN_SIZE = 2
# Whole numbers that may equal a size only by chance.
NEVER_SIZES = {*AXIS_OPERANDS, "perm", "bits", "strides", "dilations"}


class Size(NamedTuple):
    """A size is one dimension of a tensor, or one entry of an operand or attribute that gives sizes."""

    place: str  # "dimension" of a slot, "entry" of a shape operand, or "attribute"
    key: str
    run: int
    position: int
    value: int
    rank: int  # the rank of the tensor that has the dimension

    def whatever_its_value(self) -> "Size":
        """Return a key for this size's place, which stays the same when its value changes."""
        return self._replace(value=0)


def sizes(case: Case) -> Iterator[Size]:
    """Yield all sizes above 1 in the case."""
    for slot in slots.slots(case):
        if trees.in_tree(slot) or policy.is_terms(slot):
            continue
        if not slot.looks_like_size:
            for run, shape in enumerate(slot.shapes):
                yield from (Size("dimension", slot.key, run, at, n, len(shape)) for at, n in enumerate(shape) if n > 1)
        elif slot.flat.dtype.kind == "i" and not any(use.operand in NEVER_SIZES for use in slot.uses):
            place = "attribute" if slot.place == "attribute" else "entry"
            entries = enumerate(slot.flat.tolist())
            yield from (Size(place, slot.key, 0, at, n, 0) for at, n in entries if 1 < n < OPEN_END)


def fed_sizes(case: Case) -> list[Size]:
    """Return the sizes that still follow from what the user fed.

    Sizes up to 2 are left out, since any size is shrunk to those.
    """
    if not case.fed_sizes and not case.counted:
        return []
    found = []
    for slot in slots.slots(case):
        for run, shape in enumerate(slot.shapes):
            fed_axes = (axis for axis in range(len(shape)) if (slot.key, run, axis) in case.fed_sizes)
            found += [Size("dimension", slot.key, run, axis, shape[axis], len(shape)) for axis in fed_axes]
    untried = {slot.key: policy.untried(slot) for slot in slots.slots(case) if slot.counted}
    found += [size for size in sizes(case) if size.place == "entry" and size.position in untried.get(size.key, ())]
    return [size for size in found if size.value > PLAIN_SIZE]


def as_chosen(case: Case, chosen: Collection[Size]) -> Case:
    """Return the case with these sizes noted as numbers of our own choosing."""
    recipes = dict(case.recipes)
    for slot in slots.slots(case):
        entries = [size.position for size in chosen if size.key == slot.key and size.place == "entry"]
        if entries:
            recipes[slot.key] = slot.bound(slot.with_entries({at: slot.flat[at].item() for at in entries}))
    axes = {(size.key, size.run, size.position) for size in chosen if size.place == "dimension"}
    return replace(case, recipes=recipes, fed_sizes=case.fed_sizes - axes)


def resize(case: Case, changes: Mapping[Size, int], other_end: bool = False) -> Case:
    """Return the case with these sizes changed. Synthetic values are drawn again, and other values are cropped.

    With `other_end`, the crop keeps the end and not the start, and synthetic indices are kept inside the new sizes.
    """
    values, recipes = {}, {}
    for slot in slots.slots(case):
        own = {size: new for size, new in changes.items() if size.key == slot.key}
        recipe, shapes = slot.recipe, slot.shapes
        if slot.looks_like_size and own:
            numbers = {size.position: new for size, new in own.items()}
            values[slot.key], recipes[slot.key] = _with_entries(slot, numbers)
            continue
        if own:
            shapes = [_resized(shape, run, own) for run, shape in enumerate(shapes)]
            if recipe is None or recipe.kept:
                values[slot.key] = [_crop(array, shape, other_end) for array, shape in zip(slot.arrays, shapes)]
                continue
        if recipe and other_end and _is_index(slot) and not recipe.listed:
            recipe = _within(recipe, changes)
        if recipe and (own or recipe != slot.recipe):
            values[slot.key], recipes[slot.key] = slot.drawn(recipe, shapes), slot.bound(recipe)
    return loosened(slots.with_values(case, values, recipes))


def loosened(case: Case) -> Case:
    """Return the case without the sizes that it declares for computed values, since they may now be untrue."""
    model = graph.copy_of(case.model)
    for value in declarations_except_inputs(model):
        tensors.loosen(value)
    return case.edited(model)


def _with_entries(slot: slots.Slot, numbers: Mapping[int, int]) -> tuple[list[np.ndarray], Recipe]:
    """Return the slot's arrays and recipe with these numbers put in at these positions.

    Half of the user's number, or that number less ten, still counts as the user's. Only a number that everybody uses
    does not.
    """
    flat = slot.flat.copy()
    flat[list(numbers)] = list(numbers.values())
    ours = {at: number for at, number in numbers.items() if at not in slot.kept or is_public(np.array(number))}
    return split_runs(flat, slot.shapes), slot.bound(slot.with_entries(ours))


def _resized(shape: Shape, run: int, changes: Mapping[Size, int]) -> Shape:
    new_sizes = {size.position: new for size, new in changes.items() if size.run == run}
    return tuple(new_sizes.get(axis, size) for axis, size in enumerate(shape))


def declarations_except_inputs(model: ModelProto) -> list[ValueInfoProto]:
    """Return every declaration except those of the model's inputs."""
    _, *inner_scopes = graph.scopes(model)
    inner = [value for scope in inner_scopes for value in graph.declarations(scope)]
    return [*model.graph.value_info, *model.graph.output, *inner]


def _is_index(slot: slots.Slot) -> bool:
    whole = slot.recipe is not None and slot.recipe.pattern == "whole" and not slot.recipe.distinct
    return whole and slot.arrays[0].dtype.kind == "i" and slot.arrays[0].itemsize >= 4


def _within(recipe: Recipe, changes: Mapping[Size, int]) -> Recipe:
    """Fit a recipe for integers to the new sizes: a length follows its size, and an index stays below it."""

    def fit(number: float) -> float:
        if lengths := [new for size, new in changes.items() if size.value == number]:
            return min(lengths)
        last_indices = [new - 1 for size, new in changes.items() if size.value > number]
        return min([number, *last_indices])

    low = max(fit(recipe.low), -min(changes.values()))
    return replace(recipe, low=low, high=max(fit(recipe.high), low), planted=tuple(map(fit, recipe.planted)))


def _crop(array: np.ndarray, shape: Shape, from_end: bool) -> np.ndarray:
    starts = [old - new if from_end else 0 for old, new in zip(array.shape, shape)]
    return np.array(array[tuple(slice(start, start + size) for start, size in zip(starts, shape))])


def has_indices(case: Case) -> bool:
    """Return whether the case has synthetic integers that may be indices or lengths."""
    return any(map(_is_index, slots.slots(case)))


Change = dict[Size, int]
Coupling = Callable[[int], Change]  # maps the pivot's new size to all the sizes that follow it
MAX_SUBSETS = 24
MAX_SINGLE_SUMS = 4


def couplings(pivot: Size, everything: Sequence[Size]) -> Iterator[Coupling]:
    """Yield all guesses at what must change with the pivot, the plausible ones first."""
    yield from plausible(pivot, everything)
    yield from arbitrary(pivot, everything)


def plausible(pivot: Size, everything: Sequence[Size]) -> Iterator[Coupling]:
    """Yield guesses at what must change with the pivot: all that equals it, its multiples, or sums with it.

    When the 64 of a head goes to 2, the 768 of twelve heads scales to 24. When a length of 100 goes to 2, the 106 that
    padding makes of it shifts to 8.
    """
    multiples = _multiples(pivot, everything)
    equal = [size for size in multiples if size.value == pivot.value]
    places = (("dimension",), ("dimension", "entry"), ("dimension", "entry", "attribute"))
    groups = [
        tuple(size for size in related if size.place in kinds) for related in (equal, multiples) for kinds in places
    ]
    if pivot.rank != 1:
        groups.append(())
    yield from (_scaling(pivot, group) for group in dict.fromkeys(groups))
    sums = [size for size in everything if size.value > pivot.value and size.place != "attribute"]
    if not sums:
        return
    equal_dimensions = [size for size in equal if size.place == "dimension"]
    for group in [sums, *([size] for size in sums[:MAX_SINGLE_SUMS])]:
        yield _shifting(pivot, [*equal_dimensions, *group])
        yield _shifting(pivot, group)


def arbitrary(pivot: Size, everything: Sequence[Size]) -> Iterator[Coupling]:
    """Yield couplings with only some of the pivot's multiples, in case the others are multiples by chance."""
    if pivot.rank == 1:  # a bias never shrinks alone: a runtime may not notice, and read past its end
        return
    multiples = _multiples(pivot, everything)
    subsets = (group for count in range(1, len(multiples)) for group in itertools.combinations(multiples, count))
    yield from (_scaling(pivot, group) for group in itertools.islice(subsets, MAX_SUBSETS))


def _multiples(pivot: Size, everything: Sequence[Size]) -> list[Size]:
    return [size for size in everything if size != pivot and size.value % pivot.value == 0]


def _scaling(pivot: Size, group: Sequence[Size]) -> Coupling:
    return lambda new: {size: size.value // pivot.value * new for size in (pivot, *group)}


def _shifting(pivot: Size, group: Sequence[Size]) -> Coupling:
    return lambda new: {size: size.value - pivot.value + new for size in (pivot, *group)}
