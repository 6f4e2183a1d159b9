"""List the recipes that `anonymize` tries in place of each value, the most similar first."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ..model import graph, tensors
from ..model.case import Case, Recipe
from ..values import candidates, lookups, policy, trees
from ..values.slots import MAX_ENTRIES, Slot

HANDFUL = 4  # an input with at most this many numbers is more often a setting or a length than a signal


def for_weight(slot: Slot, dimensions: Collection[int]) -> Iterator[Recipe]:
    """Yield recipes for a value in the model itself. They keep the entries that the policy lets stay."""
    kept: tuple[int, ...] = ()
    values, sizes = slot.arrays[0], slot.recipe.sizes if slot.recipe else ()
    if slot.looks_like_size or sizes:
        replaced = list(policy.untried(slot))
        kept = tuple(position for position in range(slot.size) if position not in replaced)
        values = slot.flat[replaced] if kept else values
    if lookups.is_categories(slot) and values.dtype.kind != "U":
        yield Recipe("count")
    if _is_learned(slot.element_type):
        recipes = _like_weights(values, slot, dimensions)
    else:
        recipes = _like_table(values, slot, dimensions)
    yield from (replace(recipe, kept=kept, sizes=sizes) for recipe in recipes)


def for_input(slot: Slot, case: Case, is_generated: bool) -> Iterator[Recipe]:
    """Yield recipes for an input.

    A generated input gets no statistics, since its values were guessed from its name.
    """
    kind, is_few = slot.flat.dtype.kind, all(array.size <= HANDFUL for array in slot.arrays)
    for count in lookups.category_counts(case, slot)[:2]:
        yield Recipe("word" if kind == "U" else "category", 0, count - 1, spread=0)
    if slot.looks_like_size:
        yield from (Recipe("listed", listed=numbers) for numbers in candidates.plain_lists(slot.arrays[0]))
    if kind == "U":
        yield from candidates.recipes_for(slot.values, slot.element_type, (), avoid_ties=False)[:-1]
    elif kind == "f":
        if not is_generated:
            yield candidates.recipes_for(slot.values, slot.element_type, (), avoid_ties=False)[candidates.ALIKE]
        positive = Recipe("fine", 0, offset=0.75, spread=0.125)
        yield from (positive, Recipe("fine")) if is_few else (Recipe("fine"), positive)
    elif kind != "b":
        if not is_generated and not is_few:
            yield candidates.recipes_for(slot.values, slot.element_type, (), avoid_ties=False)[candidates.NOISE]
        most = tensors.limits(slot.element_type).most
        yield from (Recipe("category", 0, min(rows - 1, most)) for rows in lookups.row_counts(case, slot)[:1])
        if is_few:
            yield from _as_lengths(slot, case, less=0)[:1]
    if kind != "U":
        yield from (Recipe("listed", listed=(1,)), Recipe("listed", listed=(0,)), Recipe("category", 0, 1))
    if kind in "iu":
        yield from (Recipe("count"), *_as_lengths(slot, case, less=0), *_as_lengths(slot, case, less=1))


def tamed(slot: Slot, recipe: Recipe, gain: float) -> Recipe:
    """Return the recipe changed to noise of about size 1. Recipes that are not float noise stay as they are.

    The statistics of a whole table do not tell which column a scaler must scale down.
    """
    if recipe.pattern not in ("noise", "fine") or slot.flat.dtype.kind != "f" or _is_leaves(slot):
        return recipe
    if slot.place == "input":
        offset, spread = 0.0, 1.0
    elif recipe.low >= 0:
        offset, spread = gain, gain / 4
    else:
        offset, spread = 0.0, gain * candidates.nearest_power(slot.size**-0.25)  # keeps magnitudes in a square matrix
    low = min(recipe.low, 0)
    return replace(recipe, pattern="fine", low=low, offset=offset, spread=spread, statistics=("sign",))


def _as_lengths(slot: Slot, case: Case, less: int) -> list[Recipe]:
    """Return a recipe for each dimension of the inputs, which fills the slot with that size minus `less`.

    Each run gets its own size. Open dimensions come first, and among them the longest.
    """
    found = []
    for declared in case.model.graph.input:
        shapes = [feed[declared.name].shape for feed in case.feeds if declared.name in feed]
        fixed = [isinstance(dim, int) for dim in tensors.declared_dims(declared) or ()]
        found += [(fixed[axis : axis + 1] == [True], sizes) for axis, sizes in enumerate(zip(*shapes))]
    found.sort(key=lambda one: (one[0], -max(one[1])))
    most, counts = tensors.limits(slot.element_type).most, [array.size for array in slot.arrays]
    usable = dict.fromkeys(sizes for _, sizes in found if min(sizes) > 1 and max(sizes) <= most)
    if slot.size > MAX_ENTRIES * len(counts):
        return []
    return [Recipe("listed", listed=tuple((np.repeat(sizes, counts) - less).tolist())) for sizes in usable]


def _is_learned(element_type: int) -> bool:
    """Return whether this type holds learned weights: floats, and the integers that quantizers make of them."""
    is_quantized = tensors.is_integer(element_type) and tensors.numpy_type(element_type).itemsize == 1
    return tensors.is_float(element_type) or is_quantized


def _is_leaves(slot: Slot) -> bool:
    return trees.in_tree(slot) and "weights" in slot.uses[0].operand


def _like_weights(values: np.ndarray, slot: Slot, dimensions: Collection[int]) -> Iterator[Recipe]:
    finite = values[np.isfinite(values)]
    if not finite.size:
        yield Recipe("listed", listed=candidates.specials(values), statistics=("has NaN or infinity",))
    elif finite.size == 1:
        least, most = tensors.limits(slot.element_type)
        nearest = min(max(candidates.nearest_power(float(finite[0])), least), most)
        yield Recipe("listed", listed=(nearest,), statistics=("offset",))
    elif _is_leaves(slot) and finite.min() >= 0 and slot.uses[0].operand == "class_weights":
        # These are the trees' votes. They must not add up to more than 1, and between two classes a half decides.
        most = 1 / len(set(graph.attribute(slot.uses[0].node, "class_treeids").ints))
        yield Recipe("fine", 0, most, most / 2, most / 4, statistics=("sign",))
    elif _is_leaves(slot) and finite.min() >= 0:  # other ensembles may hold such votes too
        peak = candidates.power_below(float(finite.max()))
        yield Recipe("fine", 0, peak, peak / 2, peak / 4, statistics=("sign", "peak"))
    else:
        alike = replace(candidates.resembling(finite), pattern="fine")
        if finite.min() > 0:  # a variance or a scale, which must not come near zero
            low = candidates.nearest_power(float(np.quantile(finite[: candidates.SAMPLE], 0.16))) / 2
            alike = replace(alike, low=low)
        yield alike
    yield from candidates.recipes_for(values, slot.element_type, dimensions, avoid_ties=False)


def _like_table(values: np.ndarray, slot: Slot, dimensions: Collection[int]) -> Iterator[Recipe]:
    """Yield recipes for indices, keys, flags and words."""
    recipes = candidates.recipes_for(values, slot.element_type, dimensions, avoid_ties=slot.place == "attribute")
    if values.dtype.kind in "iu":
        if values.ndim and values.shape[-1] > 1 and (values == np.arange(values.shape[-1])).all():
            yield Recipe("count", statistics=("counts up",))
        if slot.place != "attribute" or values.size == 1:
            recipes.insert(0, recipes.pop(candidates.ALIKE))
    yield from recipes
