"""Look for a bug behind the nodes that amplify rounding, by taking those nodes out one after the other."""

import math
from collections.abc import Callable, Collection
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..model import graph
from ..model.case import Case
from ..oracle.failure import LARGE_SHARES, Failure
from ..oracle.trial import Trial
from . import step_functions
from .causes import Cause, Rounding
from .judge import RoundingJudge

AMPLIFIERS_TO_REMOVE = 4
BEYOND_FLIPS = 0.15  # of a float output's scale; flipped quantizers move a healthy model by a few percent
UNCHANGED = 0.05  # the share by which an error may move and still be the same one


class Part(NamedTuple):
    case: Case
    built_up: Rounding | None = None  # given where no stretch of the model is wrong on its own


CutDown = Callable[[Case, Failure], Part]


class Start(NamedTuple):
    case: Case
    failure: Failure | None  # None if nothing but rounding is left
    flip: Rounding | None = None


def rounding_or_bug(
    whole: Case, failure: Failure, judge: RoundingJudge, cut_down: CutDown, same_pattern: Callable[[Case], list[str]]
) -> Rounding | Case | None:
    """The rounding that explains the mismatch, or else a part that `cut_down` left and that is to blame for it.

    None means that the mismatch did not show again.
    """
    removed = {node.name for node in whole.nodes if step_functions.is_random(node)}
    causes = [Rounding(Cause.RANDOM, tuple(sorted(removed)))] if removed else []
    harmless: list[Case] = []  # bugs, but not the ones that spoil the user's output
    for _ in range(AMPLIFIERS_TO_REMOVE):
        if len(removed) == len(whole.nodes):
            return _explained(causes, harmless, whole, judge)
        rest = step_functions.without(whole, removed, judge.recorder.fetch)
        start = _starting_point(rest, failure, judge, still_whole=not removed)
        if start.flip:
            causes.append(start.flip)
        if start.failure is None:
            return _explained(causes, harmless, whole, judge)
        part, built_up = cut_down(start.case, start.failure)
        if built_up and built_up.shown_on_whole:
            return replace(_most_telling([*causes, built_up]) or built_up, all_of_it=False)
        if built_up and built_up.cause is not Cause.OVERFLOW:
            return _proved_on_whole([*causes, built_up], whole, judge)
        cause = built_up or judge.cause_of_part(part, whole)
        nodes = set(cause.nodes) if cause else {*(node.name for node in part.nodes), *same_pattern(part)}
        if cause is None:
            if not _is_harmless(nodes, start.case, start.failure, judge):
                return part
            harmless.append(part)
        elif cause.cause is not Cause.OVERFLOW:
            causes.append(cause)
        elif not _is_harmless(nodes, start.case, start.failure, judge):
            if _is_right_in_float32(whole, judge):
                return cause
            causes.append(cause)
        if not any(node.name in nodes for node in whole.nodes):  # it lies in a body, where we cannot take it out
            break
        removed.update(node.name for node in whole.nodes if node.name in nodes)
    return harmless[0] if harmless else _proved_on_whole(causes, whole, judge)


def _is_harmless(nodes: set[str], case: Case, failure: Failure, judge: RoundingJudge) -> bool:
    """Whether the output is just as wrong once these nodes are replaced by what they should give."""
    if judge.oracle.repeat > 1 or failure.output not in case.producers:
        return False
    if case.nodes[case.producers[failure.output]].name in nodes:
        return False
    rest = step_functions.without(case, nodes, judge.recorder.fetch)
    if rest is case:
        return False
    left = judge.oracle.observe(rest).failure
    if left is None or (left.kind, left.output) != (failure.kind, failure.output):
        return False
    return math.isclose(left.share, failure.share, rel_tol=UNCHANGED)


def _is_right_in_float32(whole: Case, judge: RoundingJudge) -> bool:
    if not judge.in_low_precision(whole):
        return False
    return judge.test_in_float32(step_functions.steadied(whole, judge.recorder.fetch)).passed


def _explained(
    causes: list[Rounding], harmless: list[Case], whole: Case, judge: RoundingJudge
) -> Rounding | Case | None:
    """With those nodes taken out, the rest of the model is right."""
    found = _most_telling(causes)
    if found and found.cause is Cause.RANDOM and _differs_out_of_reach(found.nodes, whole, judge):
        return Rounding(Cause.UNEXPLAINED)
    if found:
        return found
    if harmless:
        return harmless[0]
    return Rounding(Cause.UNEXPLAINED) if judge.test(whole).failure else None


def _differs_out_of_reach(nodes: Collection[str], whole: Case, judge: RoundingJudge) -> bool:
    """Whether an output is wrong that these nodes have no part in."""
    sources = [name for node in whole.nodes if node.name in nodes for name in node.output]
    reached = graph.computed_from(whole.model, sources)
    if reached.issuperset(whole.outputs):
        return False
    trial = judge.oracle.observe(whole)
    if trial.expected is None or trial.actual is None:
        return False
    compared = judge.oracle.compare(whole.outputs, trial.expected.runs, trial.actual.runs)
    return any(one.difference.kind and one.output not in reached for one in compared)


def _proved_on_whole(causes: list[Rounding], whole: Case, judge: RoundingJudge) -> Rounding:
    """Taking nodes out has not made the model right, so the claim needs an experiment on all of it."""
    found = _most_telling(causes)
    if _is_right_in_float32(whole, judge):
        return found or Rounding(Cause.HALF_PRECISION)
    if found and judge.cause(whole, judge.oracle.observe(whole)):
        return replace(found, all_of_it=False)
    return Rounding(Cause.UNEXPLAINED)


def _most_telling(causes: list[Rounding]) -> Rounding | None:
    """The first that was found. Randomness is the explanation only if there is no other."""
    return min(causes, key=lambda found: found.cause is Cause.RANDOM, default=None)


def _starting_point(case: Case, failure: Failure, judge: RoundingJudge, still_whole: bool) -> Start:
    """A form of the case that fails although its step functions cannot amplify rounding.

    In x -> MatMul -> Floor -> Sin, first Floor is fed the recorded product on both sides. If they still differ, that is
    a bug. If not, Sin is fed the recorded floor, which keeps MatMul and Floor together for a fusion. If then only a few
    of Floor's results are off by one, that is a flip.
    """
    fetch = judge.recorder.fetch
    edges = [] if judge.oracle.user_set_bar else step_functions.step_edges(case, fetch)
    last = case.nodes[case.producers[failure.output]] if failure.output in case.producers else None
    if not edges and still_whole and not (last and step_functions.is_step(last)):
        return Start(case, failure)
    if not edges:  # a step function that reads inputs alone may still round inside
        trial = judge.test(case)
        return Start(case, trial.failure, None if trial.failure else _first_flip(case, case.outputs, trial, judge))
    least_share = min(*LARGE_SHARES, failure.share / 4)  # a smaller difference is not what the user has seen
    pinned = step_functions.pin_before(case, edges, fetch)
    if (found := judge.test(pinned).failure) and found.share > least_share:
        return Start(pinned, found)
    pinned = step_functions.pin_after(case, edges, fetch)
    trial = replace(judge.oracle, excuses=step_functions.is_flip_or_selection).observe(pinned)
    flip = _first_flip(case, pinned.outputs, trial, judge)
    if trial.failure and trial.failure.share > least_share:
        return Start(pinned, trial.failure, flip)
    # A flipped quantizer moves a model by little. Any other step, such as an order of boxes, can move it by any amount.
    quantizes = any(map(step_functions.quantizes, case.nodes))
    if flip and not (quantizes and BEYOND_FLIPS < failure.share < np.inf):
        return Start(case, None, flip)
    return Start(case, judge.test(case).failure, flip)


def _first_flip(case: Case, outputs: list[str], trial: Trial, judge: RoundingJudge) -> Rounding | None:
    """The first step function whose result differs."""
    if trial.expected is None or trial.actual is None:
        return None
    compared = judge.oracle.compare(outputs, trial.expected.runs, trial.actual.runs)
    differing = [one.output for one in compared if one.difference.gap and one.output in case.producers]
    for index in sorted(case.producers[name] for name in differing):
        if step_functions.holds_step(case.nodes[index]):
            return Rounding(Cause.FLIP, (case.nodes[index].name,))
    return None
