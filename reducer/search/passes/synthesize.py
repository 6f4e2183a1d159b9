"""Replace original values with synthetic ones, the plainest that keep the failure."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from ...model import graph
from ...model.case import Case
from ...model.recipe import Forest, Recipe
from ...oracle import discontinuities
from ...values import candidates, policy, slots, trees
from ...values.slots import Slot
from ..minimize import remove_chunks
from ..state import Search

SHARED_RUNGS = (candidates.PLAIN, candidates.SIGNED, candidates.NOISE, candidates.ALIKE)
TRIES_FOR_FEWEST = 200
FEW_SLOTS = 32
SMALL_FORESTS = ((1, 1), (2, 6), (4, 28))  # trees, and branches in all of them


def synthesize(search: Search) -> None:
    if not synthesize_at_once(search):
        for key, recipes in _ladders(search.best, search.seed).items():
            any(_attempt(search, {key: recipe}) for recipe in recipes)


def synthesize_at_once(search: Search) -> bool:
    _regrow_trees(search)
    ladders = _ladders(search.best, search.seed)
    for rung in SHARED_RUNGS if ladders else ():
        if _attempt(search, {key: recipes[rung] for key, recipes in ladders.items()}):
            if rung == candidates.ALIKE and len(ladders) <= FEW_SLOTS:
                # most tensors did not need their statistics, which we would have to disclose
                remove_chunks(
                    lambda: [key for key in ladders if search.best.recipes[key].rank],
                    lambda keys: _attempt(search, {key: ladders[key][candidates.PLAIN] for key in keys}),
                )
            return True
    return not ladders


def keep_fewest_real(search: Search) -> None:
    """Where a tensor cannot be replaced whole, replace all of its elements that can be."""
    ladders = _ladders(search.best, search.seed)
    for slot in _replaceable(search.best):
        _thin_out(search, slot, ladders[slot.key][candidates.ALIKE])


def _thin_out(search: Search, slot: Slot, recipe: Recipe) -> None:
    real: Sequence[int] = range(slot.size)
    tries = 0

    def replace_elements(chunk: Sequence[int]) -> bool:
        nonlocal real, tries
        tries += 1
        kept = tuple(np.setdiff1d(real, chunk).tolist()) if tries <= TRIES_FOR_FEWEST else ()
        if kept and _attempt(search, {slot.key: replace(recipe, kept=kept)}):
            real = kept
        return real is kept

    remove_chunks(lambda: real if tries <= TRIES_FOR_FEWEST else (), replace_elements)


def _attempt(search: Search, recipes: dict[str, Recipe]) -> bool:
    """A repro that is reduced again could be "replaced" by the very values it has; such a draw is made anew."""
    repeated = {
        slot.key: replace(recipes[slot.key], seed=recipes[slot.key].seed + 50)
        for slot in slots.slots(search.best)
        if slot.key in recipes and slot.size > 4 and np.array_equal(slot.drawn(recipes[slot.key])[0], slot.arrays[0])
    }
    return search.attempt(slots.with_recipes(search.best, recipes | repeated))


def _replaceable(case: Case) -> list[Slot]:
    originals = [slot for slot in slots.slots(case) if not slot.looks_like_size and policy.untried(slot)]
    return [slot for slot in originals if not trees.in_tree(slot) or slot.arrays[0].dtype.kind == "f"]


def _ladders(case: Case, seed: int) -> dict[str, list[Recipe]]:
    sizes, orders = slots.dimensions(case), any(map(discontinuities.orders, graph.all_nodes(case.model)))
    return {slot.key: _ladder(slot, sizes, orders, seed) for slot in _replaceable(case)}


def _ladder(slot: Slot, sizes: set[int], case_orders_values: bool, seed: int) -> list[Recipe]:
    array = slot.arrays[0] if len(slot.arrays) == 1 else slot.flat
    if array.dtype.kind == "f":
        avoid_ties = case_orders_values
    else:
        avoid_ties = slot.place == "attribute" or any(
            u.node.op_type.startswith(("Scatter", "MaxUnpool")) for u in slot.uses
        )
    recipes = candidates.recipes_for(array, slot.element_type, sizes, avoid_ties)
    return [replace(recipe, seed=recipe.seed + 100 * seed) for recipe in recipes]


def _regrow_trees(search: Search) -> None:
    for node in list(filter(trees.is_ensemble, graph.all_nodes(search.best.model))):
        if f"{node.name}.nodes_featureids" not in search.best.recipes:
            for forest in _forests(trees.measure(search.best, node.name)):
                if _attempt_forest(search, node.name, forest):
                    break


def _forests(original: Forest) -> Iterator[Forest]:
    for count, branches in SMALL_FORESTS:
        yield original._replace(trees=count, branches=branches)
    count, branches = (int(candidates.rough(number, 0)) for number in (original.trees, original.branches))
    yield original._replace(trees=count, branches=branches)


def _attempt_forest(search: Search, node_name: str, forest: Forest) -> bool:
    grown = trees.regrow(search.best, node_name, forest)
    lists = {key: recipes for key, recipes in _ladders(grown, search.seed).items() if key.startswith(f"{node_name}.")}
    forests = (slots.with_recipes(grown, {key: found[rung] for key, found in lists.items()}) for rung in SHARED_RUNGS)
    return any(map(search.attempt, forests))
