"""Replace every value in a whole model and in its inputs, so that it still runs and does the same work."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..model import graph
from ..model.case import Case
from ..model.recipe import Recipe
from ..runtime.outcome import Outcome
from ..values import policy, public, slots, trees
from ..values.slots import Slot
from . import stand_ins
from .likeness import ALIKE, Unlikeness, unlikeness
from .shapes.experiment import Experiment

GAINS = (1, 1, 0.5, 0.25, 0.125)  # on the spread of weight matrices, which is the lever against overflow
SHARED_INPUT_TRIES = 3
TRIES_FOR_ONE = 24
TRIES_FOR_SHAPES = 40
LISTED_INPUT_VALUES = 1 << 16

Recipes = Mapping[str, Recipe]  # by slot


@dataclass
class Anonymizer:
    run: Callable[[Case], Outcome]
    before: Sequence[Sequence[np.ndarray]]  # the original's outputs
    seed: int
    obstacles: dict[str, str] = field(default_factory=dict)  # for each slot that had to stay, what went wrong

    def replace_weights(self, case: Case, experiment: Experiment) -> Case:
        """The result runs on the case's own inputs."""
        for node in list(filter(trees.is_ensemble, graph.all_nodes(case.model))):
            case = trees.regrow(case, node.name, trees.measure(case, node.name))
        weights = [slot for slot in policy.with_real_values(case) if slot.place != "input"]
        dimensions = slots.dimensions(case)

        def choices(slot: Slot) -> Iterator[Recipe]:
            return stand_ins.for_weight(slot, dimensions, experiment, self.seed)

        first = {slot.key: next(choices(slot)) for slot in weights}
        draws = (
            {slot.key: _for_attempt(slot, first[slot.key], attempt) for slot in weights}
            for attempt in range(len(GAINS))
        )
        recipes, found = self._most_alike(case, draws)
        if found.broken:
            recipes = self._as_many_as_work(case, weights, first, choices)
        return slots.with_recipes(case, recipes)

    def replace_inputs(self, case: Case, generated: Iterable[str]) -> Case:
        """Inputs that we made up are nobody's secret, and are known to fit."""
        inputs = {slot.key: slot for slot in slots.slots(case) if slot.place == "input"}
        ours = [inputs[key] for key in generated if 0 < inputs[key].size <= LISTED_INPUT_VALUES]
        case = slots.with_recipes(case, {s.key: Recipe("listed", listed=tuple(s.flat.tolist())) for s in ours})
        fed = [slot for slot in inputs.values() if slot not in ours and not public.is_plain(slot.flat)]
        if not fed:
            return case
        dimensions = slots.dimensions(case)
        choices = {slot.key: stand_ins.for_input(slot, dimensions, self.seed) for slot in fed}
        draws = [{key: listed[rank] for key, listed in choices.items()} for rank in range(SHARED_INPUT_TRIES)]
        recipes, found = self._most_alike(case, draws)
        if found.broken:
            recipes = self._as_many_as_work(case, fed, draws[0], lambda slot: iter(choices[slot.key]))
        if found != ALIKE:
            recipes = self._vary_one_by_one(case, recipes, choices)
        return slots.with_recipes(case, recipes)

    def _judge(self, case: Case, recipes: Recipes) -> Unlikeness:
        return unlikeness(self.before, self.run(slots.with_recipes(case, recipes)))

    def _most_alike(self, case: Case, draws: Iterable[Recipes]) -> tuple[Recipes, Unlikeness]:
        tried: dict[Unlikeness, Recipes] = {}
        for recipes in draws:
            tried.setdefault(self._judge(case, recipes), recipes)
            if ALIKE in tried:
                break
        return tried[min(tried)], min(tried)

    def _vary_one_by_one(self, case: Case, recipes: Recipes, choices: Mapping[str, Sequence[Recipe]]) -> Recipes:
        best = self._judge(case, recipes)
        changes = ((key, recipe) for key in recipes for recipe in choices[key])
        for key, recipe in itertools.islice(changes, TRIES_FOR_SHAPES):
            if best == ALIKE:
                break
            if (found := self._judge(case, {**recipes, key: recipe})) < best:
                recipes, best = {**recipes, key: recipe}, found
        return recipes

    def _as_many_as_work(
        self, case: Case, wanted: Sequence[Slot], first: Recipes, choices: Callable[[Slot], Iterator[Recipe]]
    ) -> Recipes:
        """Start from the original's values and put ours in, half by half, to find the slots that break the model."""
        accepted: dict[str, Recipe] = {}
        waiting = [wanted] if wanted else []
        while waiting:
            group = waiting.pop()
            recipes = {slot.key: first[slot.key] for slot in group}
            if len(group) == 1:
                accepted |= self._any_that_works(case, accepted, group[0], choices(group[0]))
            elif not self._judge(case, accepted | recipes).broken:
                accepted |= recipes
            else:
                waiting += [group[len(group) // 2 :], group[: len(group) // 2]]
        return accepted

    def _any_that_works(self, case: Case, accepted: Recipes, slot: Slot, choices: Iterator[Recipe]) -> Recipes:
        complaints = []
        for recipe in itertools.islice(choices, TRIES_FOR_ONE):
            outcome = self.run(slots.with_recipes(case, {**accepted, slot.key: recipe}))
            if not unlikeness(self.before, outcome).broken:
                return {slot.key: recipe}
            complaints.append(outcome.fault.text if outcome.fault else "an output is NaN or infinite")
        if policy.may_be_size(slot) and slot.size == 1 and slot.flat.dtype.kind == "i":
            return {slot.key: replace(slot.with_entries({}), sizes=(0,))}  # a count that the model cannot run without
        self.obstacles[slot.key] = complaints[0]
        return {}


def _for_attempt(slot: Slot, recipe: Recipe, attempt: int) -> Recipe:
    """Another draw of a weight. Tables stay as they are, since only that draw of them is known to fit."""
    if recipe.pattern != "fine":
        return recipe
    is_matrix = slot.arrays[0].ndim > 1 and slot.arrays[0].dtype.kind == "f"
    spread = recipe.spread * GAINS[attempt] if is_matrix else recipe.spread
    return replace(recipe, seed=recipe.seed + 100 * attempt, spread=spread)
