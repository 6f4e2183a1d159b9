"""Measure one output against its truth, in each way that a task may care about. Figures of samples add up.

Beside each measure stands what a model that ignores its inputs would reach. That is the control of a metric.
"""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field, fields, replace
from functools import reduce
from operator import add
from typing import NamedTuple

import numpy as np

from .. import thresholds
from ..standalone.compare import Difference, Tolerance
from .outputs import Kind, Output, Reading, are_probabilities, are_within_0_and_1

BLOCK = 1 << 16  # elements at a time, since a decoder's logits are large
MOST_AXES_OF_SCORES = 3  # an output with more may as well be an image
MOST_RANKED = 256  # only the order of a row's highest scores counts
LEAST_PROBABILITY = 1e-12  # so that a zero has a logarithm
RULED_OUT_LOGIT = -5000  # models mask a token with -10,000 or less
NO_VARIATION = 1e-9  # rows whose squares vary by less than this fraction are one row, repeated


@dataclass(frozen=True)
class RowSums:
    """This holds the sums of rows. Rows of each width have their own count and sum."""

    by_width: Mapping[int, tuple[int, np.ndarray]] = field(default_factory=dict)

    @staticmethod
    def of(rows: np.ndarray) -> "RowSums":
        return RowSums({rows.shape[1]: (len(rows), rows.sum(axis=0))} if len(rows) else {})

    def __add__(self, other: "RowSums") -> "RowSums":
        sums = dict(self.by_width)
        for width, (count, total) in other.by_width.items():
            own_count, own_total = sums.get(width, (0, 0))
            sums[width] = own_count + count, own_total + total
        return RowSums(sums)

    @property
    def squares_of_mean(self) -> float:
        """The sum of squares that the rows would have if each were their mean."""
        return sum(float(total @ total) / count for count, total in self.by_width.values())


@dataclass(frozen=True)
class Spread:
    """A spread compares the errors in some rows with how much the true rows vary."""

    error_squares: float = 0.0
    squares: float = 0.0
    sums: RowSums = RowSums()
    error_sums: RowSums = RowSums()

    @staticmethod
    def of(wanted: np.ndarray, got: np.ndarray) -> "Spread":
        errors = wanted - got
        squares = _sum_of_squares(errors), _sum_of_squares(wanted)
        return Spread(*squares, RowSums.of(wanted), RowSums.of(errors))

    def __add__(self, other: "Spread") -> "Spread":
        return Spread(*(getattr(self, one.name) + getattr(other, one.name) for one in fields(self)))

    @property
    def variation(self) -> float:
        """The sum of squares of what differs between the true rows. It is 0 for a single row."""
        variation = self.squares - self.sums.squares_of_mean
        return variation if variation > NO_VARIATION * self.squares else 0.0

    @property
    def centred_error(self) -> float:
        """The typical error, relative to how far apart the elements of a row are."""
        if not self.error_squares:
            return 0.0
        return math.sqrt(self.error_squares / self.squares) if self.squares else math.inf

    @property
    def follows_truth(self) -> bool:
        """Whether the rows differ from each other much as the true rows do. Those of a constant answer do not.

        An error that all rows share is left to the metric. A single row has only its own elements to differ.
        """
        if not self.variation:
            return self.centred_error <= thresholds.MOST_ERROR_OF_VARIATION
        varying_error = self.error_squares - self.error_sums.squares_of_mean
        return varying_error <= thresholds.MOST_ERROR_OF_VARIATION**2 * self.variation


@dataclass(frozen=True)
class Labels:
    """This holds the figures of one reading of an output."""

    rows: int = 0
    agreeing: int = 0
    divergence: float = 0.0  # the rows' KL divergence, summed
    divergence_of_flat: float = 0.0  # the same for an answer that gives each class the same probability
    true_labels: Counter[object] = field(default_factory=Counter)
    spread: Spread = Spread()  # of the scores, less their row's mean or their threshold, which changes no label

    def __add__(self, other: "Labels") -> "Labels":
        return Labels(*(getattr(self, one.name) + getattr(other, one.name) for one in fields(self)))

    @property
    def top1(self) -> float:
        return self.agreeing / self.rows if self.rows else 1.0

    @property
    def kl(self) -> float:
        return self.divergence / self.rows if self.rows else 0.0

    @property
    def top1_of_constant(self) -> float:
        """The `top1` of a model that always gives the most common label. It is 0 if all rows are the same."""
        return max(self.true_labels.values()) / self.rows if self.spread.variation else 0.0

    @property
    def is_no_constant(self) -> bool:
        """Whether the scores follow the truth, and the labels are clearly better than a constant's, where they can be.

        Scores that are all shifted by one amount follow the truth, and can still lose every rare label.
        """
        rare = self.rows - max(self.true_labels.values(), default=0)
        keeps_rare_labels = not rare or self.rows - self.agreeing <= thresholds.MOST_ERROR_OF_VARIATION * rare
        return self.spread.follows_truth and keeps_rare_labels


@dataclass(frozen=True)
class Order:
    """An order counts the pairs of scores that are ranked as in the truth. True ties make no pair."""

    pairs: int = 0
    agreeing: int = 0
    lone: tuple[tuple[float, float], ...] = ()  # the true and the actual score of each sample that has only one

    @staticmethod
    def of(wanted: np.ndarray, got: np.ndarray) -> "Order":
        """Return the order of one row of scores."""
        highest = np.argsort(-wanted, kind="stable")[:MOST_RANKED]
        should_lead, leads = (scores[highest, None] > scores[highest] for scores in (wanted, got))
        return Order(int(should_lead.sum()), int((should_lead & leads).sum()))

    def __add__(self, other: "Order") -> "Order":
        return Order(self.pairs + other.pairs, self.agreeing + other.agreeing, self.lone + other.lone)

    @property
    def total(self) -> "Order":
        """The order in which the lone scores of all samples are ranked against each other, as one more row."""
        return replace(self, lone=()) + Order.of(*np.array(self.lone).T) if self.lone else self


class Pick(NamedTuple):
    """A pick is the next token that each side chooses, in one step and one row of a decoder's batch."""

    row: int
    expected: int
    actual: int
    lead: float  # how far the expected token's true logit is above the actual token's
    is_clear: bool  # the tokens differ, and the lead is more than a near tie


@dataclass(frozen=True)
class Figures:
    """Figures say how far one output is from its truth."""

    is_beyond: bool = False  # whether the output is beyond the tolerance
    relative_error: float = 0.0  # the largest error, as the tolerance measures it
    counted: int = 0  # how many elements were compared
    is_broken: bool = False  # it has another shape, or a NaN or an infinity where the truth has none
    is_float: bool = True
    may_be_scores: bool = False
    largest: float = 0.0  # the largest difference, divided by the single largest value
    # These measure the rows along the last axis, as for an embedding.
    cosine: float = 1.0  # in the worst row
    cosine_of_flat: float = 1.0  # the same for an answer whose elements are all equal
    directions: RowSums = RowSums()  # of the true rows, each scaled to length 1
    spread: Spread = Spread()  # of the rows, each less its mean
    by_reading: Mapping[Reading, Labels] | None = None  # None as long as there are no values
    order: Order = Order()
    picks: tuple[tuple[Pick, ...], ...] = ()  # for each step of a decoder

    def __add__(self, other: "Figures") -> "Figures":
        ours, theirs = self.by_reading, other.by_reading
        if ours is not None and theirs is not None:  # a reading has to fit every sample
            ours = {reading: labels + theirs[reading] for reading, labels in ours.items() if reading in theirs}
        return Figures(
            self.is_beyond or other.is_beyond,
            max(self.relative_error, other.relative_error),
            self.counted + other.counted,
            self.is_broken or other.is_broken,
            self.is_float and other.is_float,
            self.may_be_scores or other.may_be_scores,
            max(self.largest, other.largest),
            min(self.cosine, other.cosine),
            min(self.cosine_of_flat, other.cosine_of_flat),
            self.directions + other.directions,
            self.spread + other.spread,
            theirs if ours is None else ours,
            self.order + other.order,
            self.picks + other.picks,
        )

    @property
    def readings(self) -> dict[Reading, Labels]:
        """The readings that remain. Scores that never leave the range from 0 to 1 are probabilities."""
        found = dict(self.by_reading or {})
        if Reading(None, 0.5) in found:
            found.pop(Reading(None, 0.0), None)
        return found

    @property
    def cosine_of_constant(self) -> float:
        """The mean cosine of a model that always gives the mean row. It is -1 if all rows are the same."""
        sums = self.directions.by_width.values()
        if not self.spread.variation:
            return -1.0
        return sum(float(np.linalg.norm(total)) for _, total in sums) / sum(count for count, _ in sums)


class Pair(NamedTuple):
    """A pair holds one output of one run from both sides. Elements that do not count are zero in both."""

    wanted: np.ndarray
    got: np.ndarray
    counts: np.ndarray

    def rows(self, axis: int | None) -> Iterator["Pair"]:
        """Yield the rows along an axis in which anything counts, a block at a time and in float64."""
        width = 1 if axis is None else self.wanted.shape[axis]
        wanted, got, counts = (np.moveaxis(np.atleast_1d(one), axis or 0, -1).reshape(-1, width) for one in self)
        step = max(BLOCK // width, 1)
        for start in range(0, len(wanted), step):
            block = slice(start, start + step)
            finite = counts[block] & np.isfinite(wanted[block])  # a token that is ruled out is -inf on both sides
            kept = finite.any(axis=1)
            true, actual = (_filled(one[block], finite, 0)[kept].astype(np.float64) for one in (wanted, got))
            yield Pair(true, actual, finite[kept])

    def centred(self) -> tuple[np.ndarray, np.ndarray]:
        """Return both sides' rows, each less its mean. A row of one element stays as it is."""
        if self.wanted.shape[1] == 1:
            return self.wanted, self.got
        sizes = self.counts.shape[1] if self.counts.all() else self.counts.sum(axis=1, keepdims=True)
        wanted, got = (_filled(one - one.sum(axis=1, keepdims=True) / sizes, self.counts, 0) for one in self[:2])
        return wanted, got

    @property
    def last_wide_axis(self) -> int | None:
        """The last axis with more than one element. A column of scores is then one row."""
        return next((axis for axis in reversed(range(self.wanted.ndim)) if self.wanted.shape[axis] > 1), None)


def measure(pair: Pair, found: Difference, output: Output, asked: Collection[str], only_asked: bool) -> Figures:
    """Return the figures of one output in one run, given the difference that was `found` in it.

    `asked` has the kinds of the user's limits, since some figures are worth their time only then. With `only_asked`,
    the divergence and the cosine are among those.
    """
    wanted, got, counts = pair
    plain = Figures(bool(found.kind), found.share, count_marked(counts), is_float=wanted.dtype.kind == "f")
    if found.kind in ("shape", "nonfinite"):
        return replace(plain, is_broken=True, largest=math.inf, cosine=-1)
    if not plain.counted:
        return plain
    if not plain.is_float:
        labels = _measure_whole_labels(wanted[counts], got[counts])
        is_exact = labels.agreeing == labels.rows
        by_reading = {Reading(None): labels}
        return replace(plain, largest=0 if is_exact else math.inf, cosine=1 if is_exact else -1, by_reading=by_reading)
    peak = float(_filled(np.abs(wanted), np.isfinite(wanted), 0).max())
    is_scores = output.kind is not Kind.UNKNOWN or output.is_named_as_scores or wanted.ndim <= MOST_AXES_OF_SCORES
    needs_labels = is_scores or not {"top1", "kl", "rank"}.isdisjoint(asked)
    readings = output.readings(wanted) if needs_labels else []
    axis = pair.last_wide_axis if wanted.shape[-1:] == (1,) else wanted.ndim - 1 if wanted.ndim else None
    needs_directions = not only_asked or "cosine" in asked or not readings
    needs_divergence = not only_asked or "kl" in asked
    return replace(
        reduce(add, map(_measure_directions, pair.rows(axis)), plain) if needs_directions else plain,
        largest=found.gap and (found.gap / peak if peak else math.inf),
        may_be_scores=is_scores and bool(readings),
        by_reading={reading: _measure_labels(pair, reading, needs_divergence) for reading in readings},
        order=_measure_order(pair, output) if "rank" in asked else Order(),
    )


def count_marked(counts: np.ndarray) -> int:
    """Count the elements that count. A mask is mostly broadcast along the wide axes, which need not be walked."""
    compact = counts[tuple(slice(None) if stride else slice(1) for stride in counts.strides)]
    return int(np.count_nonzero(compact)) * (counts.size // max(compact.size, 1))


def _filled(values: np.ndarray, counts: np.ndarray, filler: float) -> np.ndarray:
    """Return the values with `filler` wherever they do not count."""
    return values if counts.all() else np.where(counts, values, filler)


def _sum_of_squares(rows: np.ndarray) -> float:
    return float(np.einsum("ij,ij", rows, rows))


def _measure_directions(rows: Pair) -> Figures:
    wanted, got = (_to_length_1(one) for one in rows[:2])
    cosines = np.where((rows.wanted == rows.got).all(axis=1), 1, (wanted * got).sum(axis=1))
    of_flat = np.abs((wanted * _to_length_1(rows.counts.astype(float))).sum(axis=1))
    return Figures(
        cosine=float(cosines.min(initial=1)),
        cosine_of_flat=float(of_flat.min(initial=1)),
        directions=RowSums.of(wanted),
        spread=Spread.of(*rows.centred()),
    )


def _to_length_1(rows: np.ndarray) -> np.ndarray:
    lengths = np.linalg.norm(rows, axis=1, keepdims=True)
    return np.divide(rows, lengths, out=np.zeros_like(rows), where=lengths > 0)


def _measure_whole_labels(wanted: np.ndarray, got: np.ndarray) -> Labels:
    """Measure an output in which each element is a label. Labels have no distance, so any wrong one is far off."""
    agreeing = int((wanted == got).sum())
    spread = Spread(error_squares=0 if agreeing == wanted.size else math.inf, squares=1)
    return Labels(wanted.size, agreeing, true_labels=_count_labels(wanted), spread=spread)


def _measure_labels(pair: Pair, reading: Reading, needs_divergence: bool) -> Labels:
    if reading.threshold is not None:
        is_probability = 0 < reading.threshold < 1 and are_within_0_and_1(pair.wanted)
        blocks = (_by_threshold(rows, reading.threshold, is_probability) for rows in pair.rows(reading.axis))
    else:
        assert reading.axis is not None
        is_probability = are_probabilities(pair.wanted, reading.axis)
        blocks = (_by_largest(rows, is_probability, needs_divergence) for rows in pair.rows(reading.axis))
    return sum(blocks, Labels())


def _by_largest(rows: Pair, is_probability: bool, needs_divergence: bool) -> Labels:
    """Measure rows whose label is the position of their largest element."""
    wanted, got = (_filled(one, rows.counts, -np.inf) for one in rows[:2])
    true_labels = wanted.argmax(axis=1)
    agreeing = int((true_labels == got.argmax(axis=1)).sum())
    divergences = 0.0, 0.0
    if needs_divergence:
        if is_probability:
            wanted, got = (_filled(_logarithm(one), rows.counts, -np.inf) for one in rows[:2])
        divergences = _divergences(wanted, got, rows.counts)
    return Labels(len(wanted), agreeing, *divergences, _count_labels(true_labels), Spread.of(*rows.centred()))


def _by_threshold(rows: Pair, threshold: float, is_probability: bool) -> Labels:
    """Measure rows of independent scores. A row agrees if each of its scores is on the true side of the threshold."""
    wanted, got = (np.where(rows.counts, one - threshold, 0) for one in rows[:2])
    agreeing = int(((wanted > 0) == (got > 0)).all(axis=1).sum())

    def as_two_classes(scores: np.ndarray) -> np.ndarray:
        both = (_logarithm(scores), _logarithm(1 - scores)) if is_probability else (scores, np.zeros_like(scores))
        return np.stack(both, axis=1)

    true, actual = (as_two_classes(one[rows.counts]) for one in rows[:2])
    divergences = _divergences(true, actual, np.ones(true.shape, bool))
    true_labels = (wanted > 0) @ np.arange(1, wanted.shape[1] + 1)  # one number for each row
    return Labels(len(wanted), agreeing, *divergences, _count_labels(true_labels), Spread.of(wanted, got))


def _count_labels(labels: np.ndarray) -> Counter[object]:
    return Counter(dict(zip(*(found.tolist() for found in np.unique(labels, return_counts=True)))))


def _logarithm(probabilities: np.ndarray) -> np.ndarray:
    return np.log(np.maximum(probabilities, LEAST_PROBABILITY))


def _divergences(wanted: np.ndarray, got: np.ndarray, counts: np.ndarray) -> tuple[float, float]:
    """Return the KL divergence of `got`, and that of a flat answer, from `wanted`. Both are summed over the rows."""
    with np.errstate(all="ignore"):
        true, actual = _log_softmax(wanted), _log_softmax(got)
        flat = -np.log(np.count_nonzero(counts, axis=1, keepdims=True))
        probabilities, is_possible = np.exp(true), np.isfinite(true)
        sums = (float(_filled(probabilities * (true - other), is_possible, 0).sum()) for other in (actual, flat))
        of_got, of_flat = (max(total, 0.0) for total in sums)
    return of_got, of_flat


def _log_softmax(rows: np.ndarray) -> np.ndarray:
    shifted = rows - rows.max(axis=1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis=1, keepdims=True))


def _measure_order(pair: Pair, output: Output) -> Order:
    is_classes = output.axis is not None and pair.wanted.ndim > 1 and pair.wanted.shape[output.axis] > 1
    axis = output.axis if is_classes else pair.last_wide_axis
    if axis is None:
        return Order(lone=((pair.wanted.item(), pair.got.item()),))
    rows = (row for block in pair.rows(axis) for row in zip(*block))
    return sum((Order.of(wanted[counts], got[counts]) for wanted, got, counts in rows), Order())


def find_picks(pair: Pair, tolerance: Tolerance) -> tuple[Pick, ...]:
    """Return each side's next token for each row of a batch that is still being written. The logits have two axes."""
    picks = []
    for row in np.flatnonzero(pair.counts.any(axis=1)):
        wanted, got = pair.wanted[row].astype(float), pair.got[row]
        expected, actual = int(wanted.argmax()), int(got.argmax())
        lead = float(wanted[expected] - wanted[actual])
        peak = float(np.abs(wanted).max(where=wanted > RULED_OUT_LOGIT, initial=0))
        # Each of the two logits may be off by the tolerance.
        allowed = 2 * ((tolerance.share + tolerance.rtol) * peak + tolerance.atol)
        near_tie = min(allowed, thresholds.NEAR_TIE_OF_LARGEST_LOGIT * peak, thresholds.NEAR_TIE_IN_LOGITS)
        picks.append(Pick(int(row), expected, actual, lead, is_clear=lead > near_tie))
    return tuple(picks)
