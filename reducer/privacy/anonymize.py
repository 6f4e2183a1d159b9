"""Replace every learned value in a whole model, so that it still runs and does the same work."""

from dataclasses import replace

import numpy as np

from ..model import graph, tensors
from ..model.case import Case
from ..model.recipe import Recipe
from ..values import candidates, public, slots, trees
from ..values.sizes import OPEN_END
from ..values.slots import Slot

FEW_INDICES = 8


def replace_weights(case: Case, seed: int, gain: float) -> Case:
    """`gain` scales the spread of large tensors, which is the lever against overflow."""
    for node in list(filter(trees.is_ensemble, graph.all_nodes(case.model))):
        case = trees.regrow(case, node.name, *trees.rough_size(case, node))
    sizes = slots.dimensions(case)
    originals = [slot for slot in slots.slots(case) if slot.origin == "original" and slot.place != "input"]
    recipes = {slot.key: replace(_recipe(slot, sizes, gain), seed=seed, repeats=False) for slot in originals}
    return slots.with_recipes(case, recipes)


def replace_inputs(case: Case, seed: int, rung: int) -> Case:
    recipes = {}
    for slot in (slot for slot in slots.slots(case) if slot.origin == "original" and slot.place == "input"):
        array = np.concatenate([array.ravel() for array in slot.arrays])
        choices = candidates.ladder(array, slot.element_type, slots.dimensions(case), avoid_ties=False)
        recipes[slot.key] = replace(choices[rung], seed=seed, repeats=False)
    return slots.with_recipes(case, recipes)


def _recipe(slot: Slot, sizes: set[int], gain: float) -> Recipe:
    array = slot.arrays[0]
    if public.is_well_known(array) and array.itemsize > 1:
        return Recipe("public")
    if tensors.is_float(slot.element_type) or (tensors.is_integer(slot.element_type) and array.itemsize == 1):
        return _like(array, gain)
    if array.dtype.kind in "iu" and slot.place != "attribute":
        entries = np.abs(array.ravel()[: FEW_INDICES + 1].astype(float)).tolist()
        if array.size <= FEW_INDICES and all(n <= FEW_INDICES or n in sizes or n >= OPEN_END for n in entries):
            return Recipe("public")  # it picks an axis or a part, and another number would break the graph
        if array.ndim and (array == np.arange(array.shape[-1])).all():
            return Recipe("count")
    choices = candidates.ladder(array, slot.element_type, sizes, avoid_ties=slot.place == "attribute")
    return choices[candidates.ALIKE if array.dtype.kind in "iu" and slot.place != "attribute" else candidates.PLAIN]


def _like(array: np.ndarray, gain: float) -> Recipe:
    finite = array[np.isfinite(array)]
    alike = candidates.resembling(finite)
    if finite.size == 1:
        return Recipe("constant", offset=candidates.rough(float(finite[0])), statistics=("offset",))
    if finite.size and finite.min() > 0:  # a variance or a scale, which must not come near zero
        alike = replace(alike, low=candidates.rough(float(np.quantile(finite[: candidates.SAMPLE], 0.16))) / 2)
    spread = alike.spread * (gain if array.ndim > 1 and array.dtype.kind == "f" else 1)
    return replace(alike, pattern="fine", spread=spread)
