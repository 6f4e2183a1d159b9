"""These passes replace the user's values with synthetic ones, the plainest that keep the failure.

The first passes replace data. `replace_lists` and the passes after it replace sizes, bounds, pads, axes and scales with
plain numbers, where the failure allows it.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np

from ...model import graph
from ...model.case import Case, Forest, Recipe
from ...rounding import step_functions
from ...values import candidates, policy, sizes, slots, trees
from ...values.slots import MAX_ENTRIES, Slot
from ..minimize import remove_chunks
from ..state import Search

SHARED_RANKS = (candidates.PLAIN, candidates.SIGNED, candidates.NOISE, candidates.ALIKE)
TRIES_FOR_FEWEST = 200
FEW_SLOTS = 32
SMALL_FORESTS = ((1, 1), (2, 6), (4, 28))  # trees, and branches in all of them

Choices = dict[str, list[Recipe]]  # for each slot, the plainest first

POWERS_BELOW = 6  # how many of the powers of two below an entry are tried
TRIES_TOGETHER = 64


def synthesize(search: Search) -> None:
    """Replace the user's data: first all slots at once, then one slot at a time."""
    synthesize_at_once(search)
    for key, recipes in _choices(search.best, search.oracle.seed).items():
        case = search.best
        search.attempt_in_turn(_draw(case, {key: recipe}) for recipe in recipes)


def synthesize_at_once(search: Search) -> None:
    """Try to replace the data in all slots with one candidate."""
    _regrow_trees(search)
    case, choices = search.best, _choices(search.best, search.oracle.seed)
    if not choices:
        return
    for rank in SHARED_RANKS:
        if search.attempt(_draw(case, {key: recipes[rank] for key, recipes in choices.items()})):
            if rank == candidates.ALIKE and len(choices) <= FEW_SLOTS:
                _drop_statistics(search, choices)
            return
    # A fusion may need one scale to be the product of two others, as it is when all of them are 1.
    scales = [slot for slot in _replaceable(case) if any("scale" in use.operand for use in slot.uses)]
    if ones := {slot.key: Recipe("listed", listed=(1,)) for slot in scales if slot.place != "attribute"}:
        others = ({key: recipes[rank] for key, recipes in choices.items()} for rank in SHARED_RANKS[:2])
        search.attempt_in_turn(_draw(case, recipes | ones) for recipes in others)


def keep_fewest_real(search: Search) -> None:
    """Where a tensor cannot be replaced whole, replace all of its elements that can be."""
    choices = _choices(search.best, search.oracle.seed)
    for slot in _replaceable(search.best):
        _thin_out(search, slot, choices[slot.key][candidates.ALIKE])


def _drop_statistics(search: Search, choices: Choices) -> None:
    """Use the plainest recipe in as many slots as possible.

    Most tensors do not need their statistics, and we would have to disclose them.
    """

    def not_plain() -> list[str]:
        return [key for key in choices if search.best.recipes[key].rank != candidates.PLAIN]

    def make_plain(keys: Sequence[str]) -> bool:
        return search.attempt(_draw(search.best, {key: choices[key][candidates.PLAIN] for key in keys}))

    remove_chunks(not_plain, make_plain)


def _thin_out(search: Search, slot: Slot, recipe: Recipe) -> None:
    """Replace as many elements of one slot as the failure allows, within TRIES_FOR_FEWEST tries."""
    real: Sequence[int] = slot.kept
    tries = 0

    def still_to_try() -> Sequence[int]:
        return real if tries < TRIES_FOR_FEWEST else ()

    def replace_elements(chunk: Sequence[int]) -> bool:
        nonlocal real, tries
        tries += 1
        kept = tuple(np.setdiff1d(real, chunk).tolist())
        if not kept or not search.attempt(_draw(search.best, {slot.key: replace(recipe, kept=kept)})):
            return False
        real = kept
        return True

    remove_chunks(still_to_try, replace_elements)


def _draw(case: Case, recipes: Mapping[str, Recipe]) -> Case:
    """Return the case with these slots drawn from these recipes.

    A repro that is reduced again could be "replaced" by the very values that it has, so such a draw gets another seed.
    A short draw does not, since it may equal the user's values by chance, and avoiding their values would reveal them.
    """
    fresh = dict(recipes)
    for slot in slots.slots(case):
        recipe = recipes.get(slot.key)
        if recipe and slot.size > MAX_ENTRIES and np.array_equal(slot.drawn(recipe)[0], slot.arrays[0]):
            fresh[slot.key] = replace(recipe, seed=recipe.seed + 50)
    return slots.with_recipes(case, fresh)


def _replaceable(case: Case) -> list[Slot]:
    originals = [slot for slot in slots.slots(case) if not slot.looks_like_size and policy.untried(slot)]
    return [slot for slot in originals if not trees.in_tree(slot) or slot.arrays[0].dtype.kind == "f"]


def _choices(case: Case, seed: int) -> Choices:
    dimensions = slots.dimensions(case)
    orders_values = any(map(step_functions.orders, graph.all_nodes(case.model)))
    found = {}
    for slot in _replaceable(case):
        avoid_ties = orders_values if slot.flat.dtype.kind == "f" else _needs_distinct_entries(slot)
        recipes = candidates.recipes_for(slot.values, slot.element_type, dimensions, avoid_ties)
        if policy.may_stay_as_public(slot):
            recipes.append(Recipe("public", listed=(slot.flat[0].item(),), rank=len(recipes)))
        found[slot.key] = [replace(recipe, seed=recipe.seed + 100 * seed) for recipe in recipes]
    return found


def _needs_distinct_entries(slot: Slot) -> bool:
    """Return whether the slot may hold the keys of a table, or the places that an operator writes to."""
    return slot.place == "attribute" or any(use.node.op_type.startswith(("Scatter", "MaxUnpool")) for use in slot.uses)


def _regrow_trees(search: Search) -> None:
    for node in list(filter(trees.is_ensemble, graph.all_nodes(search.best.model))):
        if f"{node.name}.nodes_featureids" not in search.best.recipes:
            search.attempt_in_turn(_regrown(search.best, node.name, search.oracle.seed))


def _regrown(case: Case, node_name: str, seed: int) -> Iterator[Case]:
    for forest in _forests(trees.measure(case, node_name)):
        grown = trees.regrow(case, node_name, forest)
        own = {key: recipes for key, recipes in _choices(grown, seed).items() if key.startswith(f"{node_name}.")}
        for rank in SHARED_RANKS:
            yield slots.with_recipes(grown, {key: recipes[rank] for key, recipes in own.items()})


def _forests(original: Forest) -> Iterator[Forest]:
    for count, branches in SMALL_FORESTS:
        yield original._replace(trees=count, branches=branches)
    count, branches = (int(candidates.power_below(number)) for number in (original.trees, original.branches))
    yield original._replace(trees=count, branches=branches)


def replace_lists(search: Search) -> None:
    """Replace all entries of each list of sizes at once.

    This frees the dimensions that the entries kept large, so it comes before shrinking.
    """
    _replace_fed_together(search)
    for key in _lists(search.best):
        _replace_list(search, key)


def replace_entries(search: Search) -> None:
    """Replace the entries that shrinking has left, one at a time."""
    for key in _lists(search.best):
        _replace_entries(search, key)


def replace_real(search: Search) -> None:
    """Replace only the lists that could not be shared as they are. This is used when time is up."""
    _replace_fed_together(search)
    for slot in policy.with_real_values(search.best):
        if slot.looks_like_size:
            _replace_list(search, slot.key)
            _replace_entries(search, slot.key)


def _replace_fed_together(search: Search) -> None:
    """Replace all lists of sizes that the user fed in one candidate.

    Two time stamps make a short range, but either of them and a plain number make an empty or a huge one.
    """
    fed = [slot for slot in slots.slots(search.best) if slot.looks_like_size and slot.fed and slot.kept]
    if len(fed) < 2:
        return
    for recipes in itertools.islice(itertools.product(*map(_plain_recipes, fed)), TRIES_TOGETHER):
        if _attempt(search, {slot.key: recipe for slot, recipe in zip(fed, recipes)}):
            return


def _replace_list(search: Search, key: str) -> None:
    for recipe in _plain_recipes(_slot(search.best, key)):
        if _attempt(search, {key: recipe}):
            return


def _replace_entries(search: Search, key: str) -> None:
    for position in policy.untried(_slot(search.best, key)):
        for recipe in _stand_ins(_slot(search.best, key), position):
            if _attempt(search, {key: recipe}):
                break


def _lists(case: Case) -> list[str]:
    return [slot.key for slot in slots.slots(case) if slot.looks_like_size and policy.untried(slot)]


def _slot(case: Case, key: str) -> Slot:
    return next(slot for slot in slots.slots(case) if slot.key == key)


def _plain_recipes(slot: Slot) -> Iterator[Recipe]:
    for numbers in candidates.plain_lists(slot.arrays[0]):
        repeated = np.resize(numbers, slot.size).tolist()
        yield slot.with_entries({position: repeated[position] for position in policy.untried(slot)})


def _stand_ins(slot: Slot, position: int) -> Iterator[Recipe]:
    """Yield recipes for one entry: plain numbers, then the powers of two around the entry.

    The entry's own number is never yielded. Where only that number works, a record coded in 0, 1 and 2 would come back
    whole, and count as ours.
    """
    own = slot.flat[position].item()
    for (number,) in candidates.plain_lists(np.array(own)):
        if number != own:
            yield slot.with_entries({position: number})
    if not math.isfinite(own):
        return
    above = math.frexp(own)[1]
    is_whole = isinstance(own, int)
    for power in range(above - POWERS_BELOW, above + 1):
        number = math.copysign(2.0**power, own)
        if number != own and (not is_whole or 0 <= power < 8 * slot.flat.itemsize - 1):
            yield replace(slot.with_entries({position: int(number) if is_whole else number}), statistics=("offset",))


def _attempt(search: Search, recipes: Mapping[str, Recipe]) -> bool:
    """Attempt these recipes, after the reference has ruled out the numbers that do not fit, which are most."""
    search.stop_if_asked()
    case = search.best
    candidate = sizes.loosened(slots.with_recipes(case, recipes))
    empty_before, empty = search.oracle.empty_outputs(case), search.oracle.empty_outputs(candidate)
    if empty_before is not None and (empty is None or empty > empty_before):
        return False
    if search.oracle.shapes_clash(candidate) and not search.oracle.shapes_clash(case):
        return False
    return search.attempt(candidate)
