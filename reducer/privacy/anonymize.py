"""Replace every value in a whole model and in its inputs, so that it still runs and does the same work.

All values are replaced before the first run, so that no real value can influence a later choice. Otherwise a choice
might be kept because it matches a real value, such as the categories that the user's inputs happen to have.

A choice is judged by the `Flaws` of its run. The results on the user's values are not consulted, since values that were
picked for giving similar results would reveal something about the user's values.
"""

import bisect
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, ValueInfoProto

from ..model import cut, graph
from ..model.case import Case, Recipe
from ..runtime.runner import Outcome, Runs
from ..search.minimize import smallest_subset
from ..values import lookups, policy, slots, trees
from ..values.slots import MAX_ENTRIES, Slot
from . import stand_ins
from .shapes.probe import SizeProbe, is_operand, plainest_positions, with_sizes_marked
from .shapes.steering import steered

GAINS = (1, 0.5, 0.25, 0.125)  # factors on the spread of weight matrices; a smaller spread avoids overflow
TAME_GAINS = (1, 0.25, 1 / 16)
TRIES_FOR_ONE = 24  # the most recipes that are tried for one slot
SUSPECTS = 12  # how many of the slots nearest to a broken node are changed
SMALL_MODEL_VALUES = 1 << 18
ROWS_FOR_LABELS = 48
MOST_GROWTH = 16  # the largest factor by which the outputs may grow from one draw to the next
FRESH_STARTS = 12
# How many small changes are tried, by whether the model is small. A time limit would make the result vary.
TRIES_FOR_LIFE = {True: 200, False: 6}

Recipes = Mapping[str, Recipe]  # by slot
Run = Callable[[Case], Outcome]

SLIGHT = 1e-3
MOST_AT_THE_ENDS = 0.25  # the largest fraction of an output's probabilities that may be near 0 or 1
# The largest fraction of the rows that may have one label. With more, other inputs may well all get that label.
MOST_WITH_ONE_LABEL = 0.85


class Flaws(NamedTuple):
    """This counts what is wrong with a run on our values. Less is better, and the earlier fields weigh more."""

    fails: bool = False
    nonfinite: int = 0  # how many outputs have NaN or infinity
    lifeless: int = 0  # how many outputs are empty, the same for every row, or probabilities of 0 and 1
    one_sided: float = 0.0  # by how much the most frequent label exceeds MOST_WITH_ONE_LABEL, summed over the outputs


class Replaced(NamedTuple):
    case: Case
    obstacle: str = ""  # if the case still has real values, this says what went wrong without them


def with_our_values(
    original: Case, before: Outcome, generated: Collection[str], experiment: SizeProbe, run: Run, seed: int
) -> Replaced:
    """Replace the case's values with ours. The user's values stay only in the slots where ours break the model.

    `before` is the outcome on the user's values. It decides whether our values will do, and has no part in choosing
    them.
    """
    case = with_sizes_marked(original, experiment)
    for recipes in plainest_positions(case, experiment):
        case = slots.with_recipes(case, recipes)
    if bases := lookups.id_bases(case):  # even a round one tells where the user's ids lie, and ours begin at 0
        case = slots.with_recipes(case, {slot.key: Recipe("listed", listed=(0,)) for slot in bases})
    for node in list(filter(trees.is_ensemble, graph.all_nodes(case.model))):
        case = trees.regrow(case, node.name, trees.measure(case, node.name))
    chooser = _Chooser(case, generated, experiment, run, seed)
    chooser.choose()
    obstacle = _obstacle(before, chooser.outcome)
    if not obstacle:
        return Replaced(chooser.ours)

    def with_real(keys: Collection[str]) -> Case:
        return slots.with_recipes(case, {key: one for key, one in chooser.recipes.items() if key not in keys})

    real = smallest_subset(list(chooser.recipes), lambda keys: not _obstacle(before, run(with_real(keys))))
    return Replaced(with_real(real or chooser.recipes), obstacle)


def _obstacle(before: Outcome, after: Outcome) -> str:
    """Return what goes wrong with our values and did not with the user's, or "" if nothing does."""
    if after.fault:
        return after.fault.text
    pairs = (pair for runs in zip(before.runs, after.runs) for pair in zip(*runs))
    return "an output is NaN or infinite" if any(is_finite(old) and not is_finite(new) for old, new in pairs) else ""


def _output_size(outcome: Outcome) -> int:
    return sum(array.size for run in outcome.runs for array in run)


class _Chooser:
    """A chooser tries recipes until the model runs on our values with as few flaws as it can reach."""

    def __init__(self, case: Case, generated: Collection[str], experiment: SizeProbe, run: Run, seed: int) -> None:
        self._case, self._generated, self._run, self._seed = case, generated, run, seed
        self._slots = {slot.key: slot for slot in policy.with_real_values(case)}
        self._inputs = [slot for slot in self._slots.values() if slot.place == "input"]
        self._dimensions = slots.dimensions(case)
        self._is_small = sum(slot.size for slot in self._slots.values()) <= SMALL_MODEL_VALUES
        drafts = {
            slot: _ones_if_harmless(slot, experiment) or next(self._choices(slot)) for slot in self._slots.values()
        }
        first = {slot.key: recipe for slot, recipe in drafts.items()}
        steering = {key: recipe for group in steered(drafts, experiment.trace) for key, recipe in group.items()}
        first |= steering
        self._row_inputs = [slot for slot in self._inputs if slot.key not in steering]  # others may be trip counts
        self.ours = lookups.obey_operator_terms(slots.with_recipes(case, first))
        self.outcome = run(self.ours)
        self._flaws = self._flaws_of(self.ours, self.outcome)

    @property
    def recipes(self) -> Recipes:
        return {key: self.ours.recipes[key] for key in self._slots}

    def choose(self) -> None:
        if self._flaws.fails:
            self._repair(lambda outcome: outcome.fault is not None)
        if self._flaws.fails:
            return
        if not self._flaws.lifeless:  # a centred bias fits only the weights that it was made for
            self._try_each(self._centred_scores())
        self._try_each(self._other_draws())
        if self._flaws.nonfinite:
            self._repair(_has_nan)
        self._try_each(itertools.islice(self._small_changes(), TRIES_FOR_LIFE[self._is_small]))
        self._try_each(self._centred_scores())

    def _flaws_of(self, case: Case, outcome: Outcome) -> Flaws:
        more = self._with_more_rows(case) if label_outputs(case, outcome) else None
        return find_flaws(case, outcome, self._run(more).runs if more else ())

    def _with_more_rows(self, case: Case) -> Case | None:
        """Return the case with more inputs of the same kind, since the shared inputs may be a single row.

        Return None for a large model, or if no input can be drawn again.
        """
        if not self._is_small or not self._row_inputs:
            return None
        recipes, feeds = {slot: case.recipes[slot.key] for slot in self._row_inputs}, []
        for seed in range(1, math.ceil(ROWS_FOR_LABELS / max(batch_size(case.feeds[0]), 1)) + 1):
            drawn = {slot.key: slot.drawn(replace(one, seed=one.seed + seed))[0] for slot, one in recipes.items()}
            feeds.append({**case.feeds[0], **drawn})
        return case.edited(case.model, feeds)

    def _centred_scores(self) -> Iterator[Recipes]:
        """Give the last layer the bias with which each class scores 0 on average.

        After pooling, noise gives nearly the same scores in every row, so that any other bias decides the label.
        """
        biases = [
            slot
            for slot in self._slots.values()
            if _is_bias(slot) and slot.uses[0].node.output[0] in self.ours.producers
        ]
        if not self._flaws.one_sided or not biases:
            return
        bias = max(biases, key=lambda slot: self.ours.producers[slot.uses[0].node.output[0]])
        scores, without = bias.uses[0].node.output[0], self._with({bias.key: Recipe("listed", listed=(0,))})
        probe = cut.expose(self._with_more_rows(without) or without, [scores])
        rows = [run[probe.outputs.index(scores)] for run in self._run(probe).runs]
        if rows and all(one.shape[1:2] == (bias.size,) == (math.prod(one.shape[1:]),) for one in rows):
            means = np.concatenate(rows).astype(float).mean(axis=0).ravel()
            yield {bias.key: Recipe("listed", listed=tuple((-means).tolist()))}

    def _choices(self, slot: Slot) -> Iterator[Recipe]:
        if slot.place == "input":
            recipes = stand_ins.for_input(slot, self._case, slot.key in self._generated)
        else:
            recipes = stand_ins.for_weight(slot, self._dimensions)
        for recipe in itertools.islice(recipes, TRIES_FOR_ONE):
            yield replace(recipe, seed=recipe.seed + 1000 * self._seed, repeats=False)

    def _with(self, change: Recipes) -> Case:
        return lookups.obey_operator_terms(slots.with_recipes(self.ours, change))

    def _try_each(self, changes: Iterable[Recipes]) -> None:
        """Try each change, and keep it if it leaves fewer flaws. Stop when no flaws are left."""
        for change in changes:
            if self._flaws == NO_FLAWS:
                return
            if not any(self._is_new(key, recipe) for key, recipe in change.items()):
                continue
            if not self._flaws.nonfinite and any(map(self._breaks_lookup, change.items())):
                continue
            candidate = self._with(change)
            outcome = self._run(candidate)
            if _output_size(outcome) > max(_output_size(self.outcome) * MOST_GROWTH, SMALL_MODEL_VALUES):
                continue  # a drawn number has become a size
            if (flaws := self._flaws_of(candidate, outcome)) < self._flaws:
                self.ours, self.outcome, self._flaws = candidate, outcome, flaws

    def _other_draws(self) -> Iterator[Recipes]:
        start = self.recipes
        for attempt, gain in enumerate(GAINS, 1):
            yield {key: _with_another_seed(self._slots[key], recipe, attempt, gain) for key, recipe in start.items()}
        for gain in TAME_GAINS:
            yield {key: stand_ins.tamed(self._slots[key], recipe, gain) for key, recipe in start.items()}

    def _small_changes(self) -> Iterator[Recipes]:
        """Change the inputs in turns, pairs of them that may be two bounds, and the weights from the last one back."""
        for recipes in itertools.zip_longest(*map(self._choices, self._inputs)):
            yield from ({slot.key: recipe} for slot, recipe in zip(self._inputs, recipes) if recipe)
        bounds = [slot for slot in self._inputs if slot.arrays[0].size <= stand_ins.HANDFUL]
        for first, second in itertools.pairwise(bounds):
            for one, other in itertools.product(self._choices(first), itertools.islice(self._choices(second), 3)):
                yield {first.key: one, second.key: other}
        for slot in reversed(self._slots.values()):
            if slot.flat.dtype.kind == "f" and slot.place != "input":
                yield from ({slot.key: stand_ins.tamed(slot, self.recipes[slot.key], gain)} for gain in TAME_GAINS)
        if self._flaws.one_sided:
            yield from self._changes_for_labels()

    def _changes_for_labels(self) -> Iterator[Recipes]:
        """Take away each small offset, which may favour one class, and then draw again: all at once, and each alone."""
        weights = [slot for slot in reversed(self._slots.values()) if slot.place != "input"]
        floats = [slot for slot in weights if slot.flat.dtype.kind == "f"]
        for number in (0, 1):
            yield from ({slot.key: Recipe("listed", listed=(number,))} for slot in floats if slot.size <= MAX_ENTRIES)
        for attempt in range(len(GAINS) + 1, len(GAINS) + 1 + FRESH_STARTS):
            again = {
                key: _with_another_seed(self._slots[key], recipe, attempt, 1) for key, recipe in self.recipes.items()
            }
            yield again
            yield from ({slot.key: again[slot.key]} for slot in floats)

    def _repair(self, is_broken: Callable[[Outcome], bool]) -> None:
        """Find the first node that breaks, change one thing that it reads until it does not, and go on to the next."""
        count = len(self.ours.nodes)

        def breaks(case: Case, nodes: int) -> bool:
            return is_broken(self._run(_first_nodes(case, nodes)))

        sound = 0
        while is_broken(self.outcome):
            index = bisect.bisect_left(range(count), True, sound, count - 1, key=lambda i: breaks(self.ours, i + 1))
            candidates = map(self._with, self._changes_before(index))
            mended = next((case for case in candidates if not breaks(case, index + 1)), None)
            if mended is None:
                return
            self.ours, self.outcome, sound = mended, self._run(mended), min(index + 1, count - 1)
            self._flaws = self._flaws_of(mended, self.outcome)

    def _changes_before(self, index: int) -> Iterator[Recipes]:
        """Yield changes to the inputs that this node needs, together and alone, and to the nearest other values."""
        read = _read_before(self.ours, index, self._slots.values())
        inputs = [slot for slot in read if slot.place == "input"]
        floats = [slot for slot in read if slot.flat.dtype.kind == "f"]
        others = [slot for slot in read if slot.flat.dtype.kind != "f"]
        # An error mostly comes from an index or a size, and NaN from a float.
        likeliest = [*others, *floats] if self._flaws.fails else [*floats, *others]
        suspects = list(dict.fromkeys([*likeliest[:SUSPECTS], *inputs]))
        for recipes in itertools.zip_longest(*map(self._choices, suspects)):
            changes = {slot.key: recipe for slot, recipe in zip(suspects, recipes) if recipe}
            yield from ({key: recipe} for key, recipe in changes.items() if self._is_new(key, recipe))
            if len(together := {slot.key: changes[slot.key] for slot in inputs if slot.key in changes}) > 1:
                yield together

    def _breaks_lookup(self, change: tuple[str, Recipe]) -> bool:
        """Return whether, with this change, inputs might no longer be among their encoder's categories."""
        key, recipe = change
        slot = self._slots[key]
        is_looked_up = slot.place == "input" and bool(lookups.category_counts(self._case, slot))
        before = self.ours.recipes[key]
        changes_range = (recipe.pattern, recipe.high) != (before.pattern, before.high)
        return (is_looked_up or lookups.is_categories(slot)) and changes_range

    def _is_new(self, key: str, recipe: Recipe) -> bool:
        return self._slots[key].bound(recipe) != self.ours.recipes[key]


def _read_before(case: Case, index: int, among: Iterable[Slot]) -> list[Slot]:
    """Return the slots that this node depends on, the nearest first."""
    ancestors = sorted(case.ancestors(filter(None, case.nodes[index].output)))
    places = {node.name: at for at in ancestors for node in (case.nodes[at], *_inner_nodes(case, at))}
    last_read = {slot: max((places.get(use.node.name, -1) for use in slot.uses), default=-1) for slot in among}
    return sorted((slot for slot, at in last_read.items() if at >= 0), key=lambda slot: -last_read[slot])


def _inner_nodes(case: Case, index: int) -> Iterator[NodeProto]:
    """Yield the nodes in a node's bodies. For a call, yield the nodes of all functions."""
    node = case.nodes[index]
    is_call = any(function.name == node.op_type for function in case.model.functions)
    roots = case.model.functions if is_call else graph.bodies(node)
    return (inner for root in roots for scope in graph.nested(root) for inner in scope.node)


def _ones_if_harmless(slot: Slot, experiment: SizeProbe) -> Recipe | None:
    """Return ones for a position that no shape depends on. A drawn number would tell how large the user's is."""
    if not slot.looks_like_size or not policy.may_be_size(slot):
        return None
    ones = slot.with_entries(dict.fromkeys(policy.untried(slot), 1))
    followed = experiment.trace.follow({slot.key: slot.drawn(ones)[0]}, beside_fed_sizes=True)
    return ones if followed.all_ran and not followed.misses and is_operand(slot) else None


def _is_bias(slot: Slot) -> bool:
    is_added = len(slot.uses) == 1 and slot.uses[0].node.op_type in ("Gemm", "Add", "Conv")
    return is_added and slot.place == "weight" and slot.flat.dtype.kind == "f" and slot.shapes[0][-1:] == (slot.size,)


def _has_nan(outcome: Outcome) -> bool:
    """Return whether the run failed or gave NaN.

    Infinity is no sign of trouble inside a model, where masks have it.
    """
    floats = (array for run in outcome.runs for array in run if array.dtype.kind == "f")
    return outcome.fault is not None or any(np.isnan(array).any() for array in floats)


def _first_nodes(case: Case, count: int) -> Case:
    """Return the case's first nodes, with an output for each value that the later nodes would read."""
    if count == len(case.nodes):
        return case
    wanted = {*case.outputs, *(name for names in case.reads[count:] for name in names)}
    model = graph.copy_of(case.model)
    made = [name for node in case.nodes[:count] for name in node.output if name in wanted]
    graph.assign(model.graph.output, [ValueInfoProto(name=name) for name in made])
    graph.prune(model)
    return case.edited(model)


def _with_another_seed(slot: Slot, recipe: Recipe, attempt: int, gain: float) -> Recipe:
    """Return the recipe for another draw of noise. Tables stay as they are, since their draw is known to fit."""
    if recipe.pattern not in ("fine", "noise"):
        return recipe
    is_matrix = slot.place != "input" and slot.arrays[0].ndim > 1 and slot.arrays[0].dtype.kind == "f"
    return replace(recipe, seed=recipe.seed + 100 * attempt, spread=recipe.spread * (gain if is_matrix else 1))


NO_FLAWS = Flaws()


def find_flaws(case: Case, outcome: Outcome, on_other_inputs: Runs = ()) -> Flaws:
    """Judge a run of the case. Its labels are also judged on the runs with other inputs, if there are any."""
    if outcome.fault:
        return Flaws(fails=True)
    outputs = [(array, batch_size(feed)) for feed, run in zip(case.feeds, outcome.runs) for array in run]
    return Flaws(
        nonfinite=sum(not is_finite(array) for array, _ in outputs),
        lifeless=sum(_is_lifeless(array, batch) for array, batch in outputs if is_finite(array)),
        one_sided=sum(
            _one_sided(runs, position)
            for position in label_outputs(case, outcome)
            for runs in (outcome.runs, on_other_inputs)
        ),
    )


def label_outputs(case: Case, outcome: Outcome) -> list[int]:
    """Return the positions of the outputs that give each row a label: a whole number, a word, or a list of scores."""
    batch, first_run = batch_size(case.feeds[0]), outcome.runs[0] if outcome.runs else []

    def gives_labels(array: np.ndarray) -> bool:
        if array.dtype.kind == "f":
            return array.ndim == 2 and len(array) == batch and array.shape[1] > 1
        return array.dtype.kind in "iuU" and array.size == batch

    return [at for at, array in enumerate(first_run) if case.outputs[at] in case.from_feeds and gives_labels(array)]


def is_finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def batch_size(feed: Mapping[str, np.ndarray]) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)


def _one_sided(runs: Runs, position: int) -> float:
    outputs = (run[position] for run in runs if run[position].size)
    labels: list[object] = []
    for output in outputs:
        row_labels = output.argmax(-1) if output.dtype.kind == "f" else output
        labels += row_labels.ravel().tolist()
    if len(labels) < 2:
        return 0.0
    return max(max(Counter(labels).values()) / len(labels) - MOST_WITH_ONE_LABEL, 0.0)


def _is_lifeless(array: np.ndarray, batch: int) -> bool:
    if not array.size or array.dtype.kind != "f":
        return not array.size
    has_rows = batch > 1 and array.size % batch == 0
    rows = array.reshape(batch if has_rows else array.size, -1).astype(np.float64)
    is_uniform = len(rows) > 1 and np.ptp(rows, axis=0).max() <= SLIGHT * np.abs(rows).max()
    at_the_ends = (rows < SLIGHT / rows.shape[1]) | (rows > 1 - SLIGHT) if has_rows else rows > 1 - SLIGHT
    is_saturated = rows.min() >= 0 and rows.max() <= 1 and at_the_ends.mean() > MOST_AT_THE_ENDS
    return bool(is_uniform or is_saturated)
