"""Look for a bug behind the nodes that amplify rounding, by taking those nodes out one after the other."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from ..model.case import Case
from ..oracle.failure import LARGE_SHARES, Failure
from ..oracle.trial import Trial
from . import discontinuities
from .causes import Cause, Rounding
from .judge import RoundingJudge

AMPLIFIERS_TO_REMOVE = 4
BEYOND_FLIPS = 0.15  # of a float output's scale; flipped quantizers move a healthy model by a few percent


class Start(NamedTuple):
    case: Case
    failure: Failure | None  # None if nothing but rounding is left
    flip: Rounding | None = None


def rounding_or_bug(
    whole: Case, failure: Failure, judge: RoundingJudge, cut_down: Callable[[Case, Failure], Case]
) -> Rounding | Case | None:
    """The rounding that explains the mismatch, or else the part that `cut_down` left and in which no rounding does.

    None means that the mismatch did not show again.
    """
    removed = {node.name for node in whole.nodes if discontinuities.is_random(node)}
    causes = [Rounding(Cause.RANDOM, tuple(sorted(removed)))] if removed else []
    for _ in range(AMPLIFIERS_TO_REMOVE):
        if len(removed) == len(whole.nodes):
            return _most_telling(causes)
        rest = discontinuities.without(whole, removed, judge.recorder.fetch)
        start = _starting_point(rest, failure, judge, still_whole=not removed)
        if start.flip:
            causes.append(start.flip)
        if start.failure is None:
            return _most_telling(causes)
        part = cut_down(start.case, start.failure)
        cause = judge.cause_of_part(part, whole)
        if cause is None:
            return part
        if cause.cause is Cause.OVERFLOW:
            return cause
        causes.append(cause)
        if not any(node.name in cause.nodes for node in whole.nodes):  # it lies in a body, where we cannot take it out
            return _most_telling(causes)
        removed.update(cause.nodes)
    found = _most_telling(causes)
    return replace(found, all_of_it=False) if found else None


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
    edges = [] if judge.oracle.user_set_bar else discontinuities.step_edges(case, fetch)
    if not edges:
        return Start(case, failure if still_whole else judge.test(case).failure)
    least_share = min(*LARGE_SHARES, failure.share / 4)  # a smaller difference is not what the user has seen
    pinned = discontinuities.pin_before(case, edges, fetch)
    if (found := judge.test(pinned).failure) and found.share > least_share:
        return Start(pinned, found)
    pinned = discontinuities.pin_after(case, edges, fetch)
    trial = judge.oracle.observe(pinned)
    flip = _first_flip(case, pinned.outputs, trial, judge)
    if trial.failure and trial.failure.share > least_share:
        return Start(pinned, trial.failure, flip)
    if flip and not BEYOND_FLIPS < failure.share < np.inf:
        return Start(case, None, flip)
    return Start(case, judge.test(case).failure, flip)


def _first_flip(case: Case, outputs: list[str], trial: Trial, judge: RoundingJudge) -> Rounding | None:
    """The first step function whose result differs."""
    if trial.expected is None or trial.actual is None:
        return None
    compared = judge.oracle.compare(outputs, trial.expected.runs, trial.actual.runs)
    differing = [one.output for one in compared if one.difference.kind and one.output in case.producers]
    for index in sorted(case.producers[name] for name in differing):
        if discontinuities.is_step(case.nodes[index]):
            return Rounding(Cause.FLIP, (case.nodes[index].name,))
    return None
