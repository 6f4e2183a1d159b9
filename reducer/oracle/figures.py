"""Measure one output against its truth, in each way that a task may care about. Figures of samples add up."""

import math
from dataclasses import dataclass

import numpy as np

from ..standalone.compare import Difference

BLOCK = 1 << 16  # elements at a time, since a decoder's logits are large
MOST_AXES_OF_SCORES = 3  # the last axis of an image is no list of classes


@dataclass(frozen=True)
class Figures:
    """Figures say how far one output is from its truth.

    A row lies along the last axis. In an output of whole numbers, each element is a label, and so a row.
    """

    is_beyond: bool = False  # whether the output is beyond the tolerance
    relative_error: float = 0.0  # the largest error, as the tolerance measures it
    largest: float = 0.0  # the largest difference, divided by the single largest value
    cosine: float = 1.0  # in the worst row
    rows: int = 0
    agreeing: int = 0  # the rows whose largest element is in the same place
    divergence: float = 0.0  # the KL divergence of the rows' softmax, summed
    # Sums of squares, after each row's mean is taken off, which changes no label and no softmax.
    error_squares: float = 0.0
    squares: float = 0.0
    is_float: bool = True
    may_be_scores: bool = False

    def __add__(self, other: "Figures") -> "Figures":
        return Figures(
            self.is_beyond or other.is_beyond,
            max(self.relative_error, other.relative_error),
            max(self.largest, other.largest),
            min(self.cosine, other.cosine),
            self.rows + other.rows,
            self.agreeing + other.agreeing,
            self.divergence + other.divergence,
            self.error_squares + other.error_squares,
            self.squares + other.squares,
            self.is_float and other.is_float,
            self.may_be_scores or other.may_be_scores,
        )

    @property
    def top1(self) -> float:
        return self.agreeing / self.rows if self.rows else 1.0

    @property
    def kl(self) -> float:
        return self.divergence / self.rows if self.rows else 0.0

    @property
    def centred_error(self) -> float:
        """The typical error, relative to how far apart the elements of a row are."""
        if not self.error_squares:
            return 0.0
        return math.sqrt(self.error_squares / self.squares) if self.squares else math.inf


def measure(wanted: np.ndarray, got: np.ndarray, counts: np.ndarray, found: Difference) -> Figures:
    """Return the figures of one output in one run, given the difference that was `found` in it.

    `counts` marks the elements that count. The others are zero in both arrays.
    """
    is_beyond, is_float = bool(found.kind), wanted.dtype.kind == "f"
    if found.kind in ("shape", "nonfinite"):
        return Figures(True, math.inf, math.inf, -1, max(wanted.size, 1), 0, math.inf, math.inf, 1, is_float)
    if not wanted.size:
        return Figures(is_float=is_float)
    if not is_float:
        agreeing, rows = int(((wanted == got) & counts).sum()), int(counts.sum())
        size = 0.0 if agreeing == rows else math.inf
        return Figures(is_beyond, found.share, size, -1 if size else 1, rows, agreeing, size, is_float=False)
    width = wanted.shape[-1] if wanted.ndim else 1
    peak = float(np.abs(wanted).max(where=np.isfinite(wanted), initial=0))
    largest = found.gap and (found.gap / peak if peak else math.inf)
    total = Figures(is_beyond, found.share, largest, may_be_scores=width > 1 and wanted.ndim <= MOST_AXES_OF_SCORES)
    rows_of_each = [array.reshape(-1, width) for array in (wanted, got, counts)]
    step = BLOCK // width + 1
    for start in range(0, wanted.size // width, step):
        total += _measure_rows(*(rows[start : start + step] for rows in rows_of_each))
    return total


def _measure_rows(wanted: np.ndarray, got: np.ndarray, counts: np.ndarray) -> Figures:
    kept = counts.any(axis=1)
    counts = counts[kept] & np.isfinite(wanted[kept])  # a token that is ruled out is -inf in both arrays
    first, second = (np.where(counts, array[kept], 0).astype(np.float64) for array in (wanted, got))
    scores = [np.where(counts, array, -np.inf) for array in (first, second)]
    centred = [np.where(counts, array - _row_means(array, counts), 0) for array in (first, second)]
    return Figures(
        cosine=_worst_cosine(first, second),
        rows=len(first),
        agreeing=int((scores[0].argmax(axis=1) == scores[1].argmax(axis=1)).sum()),
        divergence=_divergence(scores[0], scores[1], counts),
        error_squares=float(np.square(centred[0] - centred[1]).sum()),
        squares=float(np.square(centred[0]).sum()),
    )


def _row_means(array: np.ndarray, counts: np.ndarray) -> np.ndarray:
    return array.sum(axis=1, keepdims=True) / np.maximum(counts.sum(axis=1, keepdims=True), 1)


def _worst_cosine(first: np.ndarray, second: np.ndarray) -> float:
    lengths = np.linalg.norm(first, axis=1) * np.linalg.norm(second, axis=1)
    cosines = np.divide((first * second).sum(axis=1), lengths, out=np.zeros(len(first)), where=lengths > 0)
    return float(np.where((first == second).all(axis=1), 1, cosines).min(initial=1))


def _divergence(first: np.ndarray, second: np.ndarray, counts: np.ndarray) -> float:
    """Return the KL divergence between the softmax of both arrays, summed over their rows."""
    with np.errstate(all="ignore"):
        shifted = [scores - scores.max(axis=1, keepdims=True) for scores in (first, second)]
        ours, theirs = (one - np.log(np.exp(one).sum(axis=1, keepdims=True)) for one in shifted)
        return max(float(np.where(counts, np.exp(ours) * (ours - theirs), 0).sum()), 0.0)
