"""What is wrong with a run of a model on our values.

The original's results are not consulted: values that were picked for giving similar ones would tell of the user's.
"""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from ..model.case import Case
from ..runtime.outcome import Outcome, Runs

SLIGHT = 1e-3
MOST_AT_THE_ENDS = 0.25  # of an output's probabilities
MOST_WITH_ONE_LABEL = 0.85  # of the rows; with more, other inputs may well all get that label


class Flaws(NamedTuple):
    """Less is better, and the earlier fields weigh more."""

    fails: bool = False
    nonfinite: int = 0  # how many outputs have NaN or infinity
    lifeless: int = 0  # how many are empty, the same for every row, or probabilities of 0 and 1
    one_sided: float = 0.0  # by how much the share of the most frequent label is too large, summed over the outputs


NONE = Flaws()


def flaws(case: Case, outcome: Outcome, on_other_inputs: Runs = ()) -> Flaws:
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
    labels = [label for one in outputs for label in (one.argmax(-1) if one.dtype.kind == "f" else one).ravel().tolist()]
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
