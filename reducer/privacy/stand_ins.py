"""What `anonymize` tries in the place of each value, the most alike first."""

from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np

from ..model import tensors
from ..model.recipe import Recipe
from ..values import candidates, policy, trees
from ..values.slots import Slot
from ..values.uses import MAX_ENTRIES
from .shapes.experiment import Experiment
from .shapes.trace import Effect


def for_weight(slot: Slot, dimensions: Collection[int], experiment: Experiment, seed: int) -> Iterator[Recipe]:
    """Recipes for a value in the model itself. They keep the entries that a run shows to be sizes."""
    sizes = () if trees.in_tree(slot) else experiment.sizes(slot)
    kept: tuple[int, ...] = ()
    values = slot.arrays[0]
    if sizes or slot.looks_like_size:
        replaced = [position for position in policy.untried(slot) if position not in sizes]
        kept = tuple(position for position in range(slot.size) if position not in replaced)
        if not replaced:
            yield replace(slot.with_entries({}), sizes=sizes)
            return
        values = slot.flat[replaced] if kept else values
    if _is_learned(slot.element_type):
        recipes = _like_weights(values, slot.element_type, dimensions)
    else:
        recipes = _like_table(values, slot, dimensions)
    recipes = (replace(_seeded(recipe, seed), kept=kept, sizes=sizes) for recipe in recipes)
    if _is_learned(slot.element_type) and not slot.looks_like_size:
        yield from recipes
    else:
        yield from _same_shapes_first(slot, recipes, experiment)


def for_input(slot: Slot, dimensions: Collection[int], seed: int) -> list[Recipe]:
    """The first three are worth trying on all inputs at once."""
    recipes = _recipes(slot.values, slot.element_type, dimensions, avoid_ties=False)
    if tensors.is_float(slot.element_type):
        ranks = [candidates.ALIKE, candidates.NOISE, candidates.PLAIN]
    else:  # ALIKE may be a length that equals a dimension, and so the user's own number
        ranks = [candidates.NOISE, candidates.ALIKE, candidates.PLAIN]
    others = [] if slot.size > MAX_ENTRIES and tensors.is_float(slot.element_type) else recipes[candidates.ALIKE + 1 :]
    if slot.looks_like_size:  # random numbers rarely make a valid shape or valid pads
        rest = (1,) * (slot.arrays[0].size - 1)
        others = [*(Recipe("listed", listed=numbers) for numbers in ((1,), (0,), (2,), (-1, *rest))), *others]
    return [_seeded(recipe, seed) for recipe in (*(recipes[rank] for rank in ranks), *others)]


def _seeded(recipe: Recipe, seed: int) -> Recipe:
    return replace(recipe, seed=recipe.seed + 1000 * seed, repeats=False)


def _is_learned(element_type: int) -> bool:
    """Floats, and the integers that quantizers make of them."""
    is_quantized = tensors.is_integer(element_type) and tensors.numpy_type(element_type).itemsize == 1
    return tensors.is_float(element_type) or is_quantized


def _recipes(values: np.ndarray, element_type: int, dimensions: Collection[int], avoid_ties: bool) -> list[Recipe]:
    found = candidates.recipes_for(values, element_type, dimensions, avoid_ties)
    return [recipe for recipe in found if recipe.pattern != "public"]


def _like_weights(values: np.ndarray, element_type: int, dimensions: Collection[int]) -> Iterator[Recipe]:
    finite = values[np.isfinite(values)]
    if finite.size == 1:
        least, most = tensors.limits(element_type)
        nearest = min(max(candidates.nearest_power(float(finite[0])), least), most)
        yield Recipe("listed", listed=(nearest,), statistics=("offset",))
    else:
        alike = replace(candidates.resembling(finite), pattern="fine")
        if finite.size and finite.min() > 0:  # a variance or a scale, which must not come near zero
            alike = replace(
                alike, low=candidates.nearest_power(float(np.quantile(finite[: candidates.SAMPLE], 0.16))) / 2
            )
        yield alike
    yield from _recipes(values, element_type, dimensions, avoid_ties=False)


def _like_table(values: np.ndarray, slot: Slot, dimensions: Collection[int]) -> Iterator[Recipe]:
    """Indices, keys, flags and words."""
    recipes = _recipes(values, slot.element_type, dimensions, avoid_ties=slot.place == "attribute")
    if values.dtype.kind in "iu":
        if values.ndim and values.shape[-1] > 1 and (values == np.arange(values.shape[-1])).all():
            yield Recipe("count", statistics=("counts up",))
        if slot.place != "attribute" or values.size == 1:
            recipes.insert(0, recipes.pop(candidates.ALIKE))
    yield from recipes


def _same_shapes_first(slot: Slot, recipes: Iterator[Recipe], experiment: Experiment) -> Iterator[Recipe]:
    """Then those that change a shape, and last those that fail on their node alone."""
    other_shapes, failing = [], []
    for recipe in recipes:
        drawn = slot.drawn(recipe)[0]
        if recipe.pattern != "count" and np.array_equal(drawn, slot.arrays[0]):
            continue  # that would replace nothing
        effect = experiment.effect(slot, drawn)
        if effect is Effect.OTHER_SHAPES:
            other_shapes.append(recipe)
        elif effect is Effect.FAILS:
            failing.append(recipe)
        else:
            yield recipe
    yield from (*other_shapes, *failing)
