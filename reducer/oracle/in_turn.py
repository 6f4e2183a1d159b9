"""Judge many models by one metric and one truth, a sample at a time, and stop at the sample that settles a failure.

A model has failed as soon as it would miss the metric even if all further samples were exact.
"""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np

from ..model.case import Case
from ..runtime.runner import LARGE_MODEL_BYTES, Runs
from .comparator import Comparator
from .metric import Ruling, Score

# More errors can turn the last one into a pass, since the control then sees scores that vary.
MAY_STILL_PASS = (Ruling.RIGHT, Ruling.CANNOT_FAIL)


class InTurn:
    """This judges models on the comparator's target. The samples that earlier models got wrong run first."""

    def __init__(self, comparator: Comparator, outputs: Sequence[str], truth: Runs) -> None:
        self._comparator = comparator.with_metric(only_rules=True)
        self._outputs, self._truth = outputs, truth
        self._times_run, self._times_wrong = Counter[int](), Counter[int]()

    def accepts(self, case: Case, margin: float) -> bool | None:
        """Return whether the case passes with errors `margin` times as large, or None if it takes a whole trial."""
        if not self._may_reorder(case):
            return None
        answer = self._run_until_settled(case, margin)
        if case.external_bytes > LARGE_MODEL_BYTES:  # as after a whole trial, so that the other side has room
            self._comparator.target.release()
        return answer

    def _run_until_settled(self, case: Case, margin: float) -> bool | None:
        comparator = self._comparator
        order = sorted(range(len(case.feeds)), key=self._chance_of_being_wrong, reverse=True)
        exact_from_end = itertools.accumulate((self._exact[run] for run in reversed(order[1:])), initial=Score())
        so_far = Score()
        with comparator.target.counted():
            runs = comparator.target.run_each(case, [case.feeds[run] for run in order], comparator.timeout)
            for run, outputs, exact_rest in zip(order, runs, reversed(list(exact_from_end))):
                if outputs is None:
                    return None
                score = self._score(run, outputs, margin)
                self._times_run[run] += 1
                self._times_wrong[run] += self._ruling(score) not in MAY_STILL_PASS
                so_far += score
                if self._ruling(so_far + exact_rest) not in MAY_STILL_PASS:
                    return False
        return self._ruling(so_far) is Ruling.RIGHT

    def _may_reorder(self, case: Case) -> bool:
        """Return whether a metric decides, and the samples can run apart from each other and in any order."""
        comparator, side = self._comparator, self._comparator.target.side
        is_plain = side.gives_outputs and not side.facts.builds and not side.engine.builds_for_feeds
        return comparator.metric.decides and is_plain and comparator.repeat == 1 and not case.state

    def _chance_of_being_wrong(self, run: int) -> float:
        return (self._times_wrong[run] + 1) / (self._times_run[run] + 2)

    @cached_property
    def _exact(self) -> list[Score]:
        """These are the samples' scores for a model without any error."""
        return [self._score(run, outputs, 1) for run, outputs in enumerate(self._truth)]

    def _score(self, run: int, outputs: Sequence[np.ndarray], margin: float) -> Score:
        metric = replace(self._comparator.metric, margin=margin)
        return metric.score(self._outputs, run, self._truth[run], outputs, self._comparator.tolerance)

    def _ruling(self, score: Score) -> Ruling:
        return self._comparator.metric.ruling(score, self._comparator.tolerance)
