"""What is wrong with a run of a model on our values.

The original's results are not consulted: values that were picked for giving similar ones would tell of the user's.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..model.case import Case
from ..runtime.outcome import Outcome

SLIGHT = 1e-3
MOST_AT_THE_ENDS = 0.25  # of an output's probabilities


class Flaws(NamedTuple):
    """Less is better, and the earlier fields weigh more."""

    fails: bool = False
    nonfinite: int = 0  # how many outputs have NaN or infinity
    lifeless: int = 0  # how many are empty, the same for every row, or probabilities of 0 and 1


NONE = Flaws()


def flaws(case: Case, outcome: Outcome) -> Flaws:
    if outcome.fault:
        return Flaws(fails=True)
    outputs = [(array, _batch(feed)) for feed, run in zip(case.feeds, outcome.runs) for array in run]
    return Flaws(
        nonfinite=sum(not is_finite(array) for array, _ in outputs),
        lifeless=sum(_is_lifeless(array, batch) for array, batch in outputs if is_finite(array)),
    )


def is_finite(array: np.ndarray) -> bool:
    return array.dtype.kind != "f" or bool(np.isfinite(array).all())


def _batch(feed: Mapping[str, np.ndarray]) -> int:
    return next((len(array) for array in feed.values() if array.ndim), 1)


def _is_lifeless(array: np.ndarray, batch: int) -> bool:
    if not array.size or array.dtype.kind != "f":
        return not array.size
    has_rows = batch > 1 and array.size % batch == 0
    rows = array.reshape(batch if has_rows else array.size, -1).astype(np.float64)
    is_uniform = len(rows) > 1 and np.ptp(rows, axis=0).max() <= SLIGHT * np.abs(rows).max()
    at_the_ends = (rows < SLIGHT / rows.shape[1]) | (rows > 1 - SLIGHT) if has_rows else rows > 1 - SLIGHT
    is_saturated = rows.min() >= 0 and rows.max() <= 1 and at_the_ends.mean() > MOST_AT_THE_ENDS
    return bool(is_uniform or is_saturated)
