"""Find the fewest regions that, taken from the original, make the converted model right.

The regions are ranked by their own error, by its effect on the outputs, or by the text of an error. A ranking only says
what to try first. A region is blamed because the model is wrong without it.
"""

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import helper, shape_inference

from .. import thresholds
from ..errors import InvalidGraph
from ..model import generate, graph, tensors
from ..model.case import Case, Feed
from ..model.inputs import ports
from ..oracle import validity
from ..oracle.comparator import Comparator
from ..oracle.failure import Status, Trial
from ..oracle.in_turn import InTurn
from ..oracle.recording import Recorder
from ..rounding.step_functions import multiplies
from ..runtime.runner import Outcome
from ..search.minimize import smallest_subset
from . import eight_bits, match, tolerance
from .pair import Pair, distance
from .restore import Regions

SESSIONS = 32
SESSIONS_FOR_WEIGHTS = 12
FEW_REGIONS = 16
# The fewest regions only just pass, so other inputs would fail. The model must pass with its errors times a margin.
MARGIN = 1.6
MARGIN_WITH_8_BITS = 1.3
HELD_OUT = 4  # one in this many samples is held out of the search
ENOUGH_ROWS = 256
NEARBY_SAMPLES = 24

FEW_REGIONS_TO_RANK = 8
MOST_RUNS = 160
COST_OF_A_PRODUCT = 8  # relative to another node, since a conversion is mostly done for the sake of the products


@dataclass(frozen=True)
class Samples:
    """Samples are feeds, together with the outputs that the original gives for them."""

    feeds: Sequence[Feed]
    truth: Outcome

    def only(self, indexes: Sequence[int]) -> "Samples":
        runs = [self.truth.runs[index] for index in indexes]
        return Samples([self.feeds[index] for index in indexes], replace(self.truth, runs=runs))


class Choice(NamedTuple):
    """A choice names the regions to restore, and those of their weights that are stored in 8 bits."""

    regions: frozenset[str]
    in_8_bits: frozenset[str]

    @staticmethod
    def of(regions: Collection[str], in_8_bits: Collection[str] = ()) -> "Choice":
        return Choice(frozenset(regions), frozenset(in_8_bits))


class Restorations:
    """Restorations run the model with some regions restored on the comparator's target, and remember the trials."""

    def __init__(
        self, regions: Regions, samples: Samples, comparator: Comparator, also: "Restorations | None" = None
    ) -> None:
        """Start with no trials. A choice of regions works only if it works on the samples of `also` too."""
        self.regions = regions
        self.was_cut_short = False
        self._samples, self._also = samples, also
        self._comparator = comparator.with_metric(feeds=samples.feeds)
        self._in_turn = InTurn(self._comparator, regions.pair.converted.outputs, samples.truth.runs)
        self._trials: dict[Choice, Trial] = {}  # of all samples, without the outputs
        self._passes: defaultdict[Choice, dict[float, bool]] = defaultdict(dict)  # by margin

    def trial(self, chosen: Collection[str]) -> Trial:
        choice = Choice.of(chosen)
        if choice not in self._trials:
            self._run_whole(choice, self._case(choice), ())
        return self._trials[choice]

    def works(self, chosen: Collection[str], margin: float = 1, in_8_bits: Collection[str] = ()) -> bool:
        """Return whether the model passes with these regions restored, even with errors `margin` times as large."""
        is_right = self._passes_with(Choice.of(chosen, in_8_bits), margin)
        return is_right and (self._also is None or self._also.works(chosen, margin, in_8_bits))

    def runs(self, chosen: Collection[str]) -> bool:
        """Return whether the model gives outputs with these regions restored."""
        return self.trial(chosen).relative_error is not None

    def is_known(self, chosen: Collection[str]) -> bool:
        return any(regions == frozenset(chosen) for regions, _ in (*self._trials, *self._passes))

    def find_fewest(self, ranked: Sequence[str], holds: Callable[[Sequence[str]], bool], too_few: int = 0) -> list[str]:
        """Return the fewest regions for which `holds` is true, or none if it is not true even for all.

        This finds a short start of the ranking that holds, and then removes regions within a budget of sessions.
        The first `too_few` regions are known not to be enough.
        """
        low, high = too_few, min(too_few + 1, len(ranked))
        while high < len(ranked) and not holds(ranked[:high]):
            low, high = high, min(high * (2 if high < FEW_REGIONS else 4), len(ranked))
        if not holds(ranked[:high]):
            return []
        while high - low > max(high // FEW_REGIONS, 1):
            middle = (low + high) // 2
            low, high = (low, middle) if holds(ranked[:middle]) else (middle, high)
        kept = list(ranked[:high])
        cheap = [name for name in kept if not self._multiplies(name)] if len(kept) > FEW_REGIONS else []

        budget = self._comparator.within(SESSIONS if len(kept) <= FEW_REGIONS else SESSIONS // 2)

        def holds_in_budget(some: Sequence[str]) -> bool:
            if budget.is_spent and not self.is_known([*cheap, *some]):
                self.was_cut_short = True
                return False
            return holds([*cheap, *some])

        products = smallest_subset([name for name in kept if name not in cheap], holds_in_budget)
        kept = [name for name in kept if name in cheap or name in products]
        cheap = []  # from here on, `holds_in_budget` may drop the cheap regions too
        return smallest_subset(kept, holds_in_budget) or kept

    def weights_of(self, chosen: Collection[str]) -> list[str]:
        """Return the weights that these regions bring along, and that could be stored in 8 bits."""
        return eight_bits.weights_fit_for_8_bits(self.regions.own_weights(chosen))

    def weights_in_8_bits(self, chosen: Sequence[str]) -> list[str]:
        """Return as many of the regions' weights as can be stored in 8 bits while the model keeps a margin."""
        weights = self.weights_of(chosen)
        margin = MARGIN_WITH_8_BITS if self.works(chosen, MARGIN) else 1
        budget = self._comparator.within(SESSIONS_FOR_WEIGHTS)

        def works_with(wide: Sequence[str]) -> bool:
            narrow = [name for name in weights if name not in wide]
            return not narrow or (not budget.is_spent and self.works(chosen, margin, narrow))

        wide = smallest_subset(weights, works_with)
        return [name for name in weights if name not in wide]

    def _multiplies(self, region: str) -> bool:
        return any(multiplies(self.regions.pair.original.nodes[index]) for index in self.regions.in_original[region])

    def _passes_with(self, choice: Choice, margin: float) -> bool:
        known = self._passes[choice]
        if any(has_passed and other >= margin for other, has_passed in known.items()):
            return True
        if any(not has_passed and other <= margin for other, has_passed in known.items()):
            return False
        case = self._case(choice)
        answer = self._in_turn.accepts(case, margin) if case else False
        if answer is None:
            self._run_whole(choice, case, (MARGIN_WITH_8_BITS, MARGIN))
        else:
            known[margin] = answer
        return known[margin]

    def _run_whole(self, choice: Choice, case: Case | None, margins: Sequence[float]) -> None:
        """Run all samples in their order. Note whether the trial passes, also with these margins, which rise."""
        truth = self._samples.truth
        trial = self._comparator.run_against(case, truth) if case else Trial(Status.UNKNOWN)
        self._trials[choice] = replace(trial, actual=None)
        passes = self._passes[choice][1] = trial.passed
        for margin in margins:
            if passes and case and trial.actual:
                passes = self._comparator.with_metric(margin=margin).accepts(case, truth, trial.actual)
            self._passes[choice][margin] = passes

    def _case(self, choice: Choice) -> Case | None:
        """Return the model to try, or None if false matches have made it a cycle."""
        try:
            case = self.regions.restore_for_trial(choice.regions, choice.in_8_bits, self._comparator.target.pool.folder)
        except InvalidGraph:
            return None
        return replace(case, feeds=tuple(self._samples.feeds))


def find_fewest_regions(
    trials: Restorations, ranked: Sequence[str], wants_8_bits: bool, too_few: int = 0
) -> tuple[list[str], list[str]]:
    """Return the fewest regions to restore, and those of their weights that can be stored in 8 bits.

    Both are empty if not even all regions help. One more region in 8 bits costs far fewer bytes than a weight in
    float32, so that is tried first.
    """

    def works_in_8_bits(some: Sequence[str]) -> bool:
        return trials.works(some, MARGIN, trials.weights_of(some))

    if wants_8_bits and works_in_8_bits(ranked):
        chosen = trials.find_fewest(ranked, works_in_8_bits, too_few)
        return chosen, trials.weights_of(chosen)
    chosen = trials.find_fewest(ranked, lambda some: trials.works(some, MARGIN), too_few)
    if not chosen and trials.works(ranked):  # no set has a margin
        chosen = trials.find_fewest(ranked, trials.works, too_few)
    return chosen, trials.weights_in_8_bits(chosen) if chosen and wants_8_bits else []


def searched_samples(case: Case, worst: int) -> list[int]:
    """Return the samples to search on. The others are held out, to show whether a result holds beyond these.

    With a state none is held out, since each sample needs the ones before it.
    """
    samples = range(len(case.feeds))
    held_out = [] if case.state else [sample for sample in samples if sample != worst][HELD_OUT - 2 :: HELD_OUT]
    return [sample for sample in samples if sample not in held_out]


def nearby_samples(pair: Pair, truth: Outcome, worst: int, comparator: Comparator) -> Samples | None:
    """Return variations of the worst sample with their truth, or None if they are not needed or not safe.

    The largest error of a few rows says little about further rows, so the variations add more. They must be inputs that
    the model is meant for. That is unknown where it has a state or calibrated ranges, or where the user's own function
    reads the inputs.
    """
    rows = sum(max((math.prod(array.shape[:-1]) for array in outputs), default=0) for outputs in truth.runs)
    if (
        rows >= ENOUGH_ROWS
        or pair.converted.state
        or tolerance.is_calibrated(pair.converted)
        or comparator.metric.functions
    ):
        return None
    feeds = generate.nearby(pair.converted.feeds[worst], NEARBY_SAMPLES)
    if not feeds:
        return None
    assert comparator.reference
    outcome = comparator.reference.run(pair.fed_like(worst, feeds).original, comparator.timeout)
    return None if outcome.fault else Samples(feeds, outcome)


def varied_samples(pair: Pair, worst: int, comparator: Comparator) -> Samples | None:
    """Return the worst sample with other values, at other sizes and much larger, as far as the original takes those.

    A false match can make a restored region right on the user's samples alone. An exact conversion has to be right on
    any input, so these are safe to ask of it.
    """
    if pair.converted.state or comparator.metric.is_users or comparator.metric.masks:
        return None
    assert comparator.reference
    feed, known = pair.converted.feeds[worst], ports(pair.converted.model.graph.input)
    feeds = [*generate.nearby(feed, 1), *generate.reshaped(feed, known), *generate.extreme(feed, known)]
    theirs = pair.fed_like(worst, feeds).original if feeds else None
    runs = comparator.reference.run_each(theirs, theirs.feeds, comparator.timeout) if theirs else ()
    taken = [(one, outputs) for one, outputs in zip(feeds, runs) if outputs is not None]
    return Samples([one for one, _ in taken], Outcome([outputs for _, outputs in taken])) if taken else None


def rank_by_local_error(regions: Regions) -> list[str]:
    return sorted(regions.in_original, key=lambda name: -regions.matches.local_errors[name])


def rank_by_effect(regions: Regions, original: Case, comparator: Comparator) -> list[str]:
    """Rank the regions by what each one's error does to the outputs that are judged.

    `original` has the one sample on which the regions were matched, and so has the comparator's metric.
    """
    ranked, values = rank_by_local_error(regions), regions.matches.local_values
    sizeless = [name for name in ranked if math.isinf(regions.matches.local_errors[name])]
    inexact = [name for name in ranked if thresholds.FLOAT32_ROUNDING < regions.matches.local_errors[name] < math.inf]
    sized = [name for name in inexact if values[name][0].dtype.kind == "f"]
    noisiest = sorted(sized, key=lambda name: -distance(*values[name]))[:MOST_RUNS]
    effects = _measure_effects(regions, original, noisiest, comparator) if len(ranked) > FEW_REGIONS_TO_RANK else {}

    def together(name: str) -> list[str]:
        """Return a region with its readers if it is quantized, since it stays so as long as any node around it is."""
        return [name, *sorted(regions.readers[name])] if regions.matches.taps[name].grid else [name]

    def worth(name: str) -> float:
        nodes = [original.nodes[index] for region in together(name) for index in regions.in_original[region]]
        return effects[name] ** 2 / (1 + COST_OF_A_PRODUCT * sum(map(multiplies, nodes)))

    worthy = [region for name in sorted(effects, key=worth, reverse=True) for region in together(name)]
    floats = [name for name in sizeless if tensors.is_float(regions.matches.types.get(name, 0))]
    return list(dict.fromkeys([*floats, *worthy, *ranked]))


def _measure_effects(
    regions: Regions, original: Case, names: Sequence[str], comparator: Comparator
) -> dict[str, float]:
    """Measure how far each region's own error moves the outputs, in a single session.

    The original gets an input that is added to each matched tensor. Each run feeds one region's own error, and zeros
    for the others.
    """
    assert comparator.reference
    values = regions.matches.local_values
    zeros = {f"{name}_error": np.zeros((), values[name][0].dtype) for name in names}
    feed = {**original.feeds[0], **zeros}
    with_errors = replace(_with_errors(original, names, regions), feeds=(feed,))
    opened = comparator.reference.open(with_errors, comparator.timeout, None)
    plain = opened if opened.fault else comparator.reference.resume(opened, [feed], comparator.timeout)
    effects = {}
    for name in names if not plain.fault else ():
        wanted, got = values[name]
        with np.errstate(invalid="ignore"):  # a mask is infinite on both sides
            error = np.nan_to_num(got - wanted, posinf=0, neginf=0).astype(wanted.dtype)
        moved = comparator.reference.resume(opened, [{**feed, f"{name}_error": error}], comparator.timeout)
        if moved.fault or comparator.should_stop():
            break
        outputs = zip(regions.pair.converted.outputs, plain.runs[0], moved.runs[0])
        effects[name] = max(
            _moved_by(*comparator.metric.select(output, 0, right, given)) for output, right, given in outputs
        )
    return effects


def _moved_by(wanted: np.ndarray, got: np.ndarray) -> float:
    """Return the distance of two outputs without each row's mean, which may dwarf what tells the labels apart."""
    if wanted.shape == got.shape and wanted.dtype.kind == "f" and wanted.ndim and wanted.shape[-1] > 1:
        with np.errstate(all="ignore"):
            wanted, got = (_centred(array) for array in (wanted, got))
    return min(distance(wanted, got), 10)


def _centred(array: np.ndarray) -> np.ndarray:
    means = array.mean(axis=-1, keepdims=True, dtype=float)
    return array - means.astype(np.promote_types(array.dtype, np.float32))


def _with_errors(case: Case, names: Sequence[str], regions: Regions) -> Case:
    model, nodes = graph.copy_of(case.model), []
    for node in model.graph.node:
        moved = [name for name in node.output if name in names]
        node.output[:] = [f"{name}_exact" if name in moved else name for name in node.output]
        nodes += [node, *(helper.make_node("Add", [f"{name}_exact", f"{name}_error"], [name]) for name in moved)]
    graph.assign(model.graph.node, nodes)
    types = regions.matches.types
    model.graph.input.extend(helper.make_tensor_value_info(f"{name}_error", types[name], None) for name in names)
    return case.edited(model)


def regions_by_name(pair: Pair, recorder: Recorder) -> Regions:
    """Return the regions of a converted model that does not load or run. It gives no values to match them by."""
    return Regions(
        pair,
        match.match_by_names(pair, _varying_types(pair.original, recorder), _varying_types(pair.converted, recorder)),
    )


def rank_by_error_text(regions: Regions, message: str) -> list[str]:
    """Rank first the regions that the error names, and then those with the same operators.

    A converter makes its mistake wherever it meets that operator.
    """
    pair = regions.pair
    named = set(validity.make_complaint(message, pair.converted.model).nodes)

    def is_named(region: str) -> bool:
        nodes = [pair.converted.nodes[index] for index in regions.in_converted.get(region, ())]
        return any(node.name in named or not named.isdisjoint(node.output) for node in nodes)

    def operator(region: str) -> str:
        return pair.original.nodes[pair.original.producers[region]].op_type

    operators = {operator(region) for region in regions.in_original if is_named(region)}
    return sorted(regions.in_original, key=lambda region: (not is_named(region), operator(region) not in operators))


def _varying_types(case: Case, recorder: Recorder) -> dict[str, int]:
    """Return the element types of the inputs and of all that depends on them, in the order of the graph.

    A declared type wins over an inferred one, since it is what the readers expect.
    """
    found = {value.name: value.type.tensor_type.elem_type for value in graph.declarations(case.model.graph)}
    if loaded := recorder.types(case):
        found |= loaded
    else:
        with contextlib.suppress(shape_inference.InferenceError):
            found = {name: one.tensor_type.elem_type for name, one in graph.inferred_types(case.model).items()} | found
    return {name: found[name] for name in (*case.feeds[0], *case.producers) if name in case.varying and found.get(name)}
