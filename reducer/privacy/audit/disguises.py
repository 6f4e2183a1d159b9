"""Recognize an original tensor, or its start or first corner, after rounding, rescaling, noising or shuffling."""

from collections.abc import Iterator, Sequence

import numpy as np

from .secrets import as_floats

CHANCE = 1e-11  # of a fit this good between unrelated tensors
BLOCK = 256  # so many shared tensors are compared with all originals at once
Shape = tuple[int, ...]


def disguised(shared: Sequence[tuple[Shape, np.ndarray]], private: Sequence[np.ndarray], sample: int) -> Iterator[int]:
    """The indices of the shared tensors that follow a private one.

    Each comes as its shape and its first `sample` values, of which those that are not finite do not count.
    """
    starts = np.full((len(private), sample), np.nan)
    for row, array in zip(starts, private):
        row[: array.size] = as_floats(array.ravel()[:sample])
    groups: dict[Shape | None, list[int]] = {}  # the small ones by shape, and all large ones under None
    for index, (shape, values) in enumerate(shared):
        counted = values[np.isfinite(values)]
        if counted.size >= 5 and np.unique(counted).size >= 3:
            groups.setdefault(shape if np.prod(shape) <= sample else None, []).append(index)
    for group, indices in groups.items():
        ours = np.array([shared[index][1] for index in indices])
        theirs = np.vstack([starts[:, : ours.shape[1]], *(_corners(private, group) if group else ())])
        shuffled = _shuffles(ours, theirs) if group else set()
        for first in range(0, len(indices), BLOCK):
            following = {first + row for row in _fits(ours[first : first + BLOCK], theirs)}
            yield from (indices[row] for row in sorted(following - shuffled))
        yield from (indices[row] for row in sorted(shuffled))


def _corners(private: Sequence[np.ndarray], shape: Shape) -> Iterator[np.ndarray]:
    for array in private:
        if array.ndim == len(shape) > 1 and array.shape[1:] != shape[1:] and all(map(int.__le__, shape, array.shape)):
            yield as_floats(array[tuple(map(slice, shape))])


def _shuffles(ours: np.ndarray, theirs: np.ndarray) -> set[int]:
    """The rows of ours that hold the values of one of theirs, in any order."""
    originals = {row.tobytes() for row in np.sort(theirs)}
    alike = (at for at, row in enumerate(np.sort(ours)) if row.tobytes() in originals)
    return {at for at in alike if np.isfinite(ours[at]).all() and _is_telling(ours[at]) and len(set(ours[at])) >= 6}


def _fits(ours: np.ndarray, theirs: np.ndarray) -> Iterator[int]:
    """The rows of ours that a straight line maps to one of theirs. All pairs are fitted by matrix products."""
    compared = np.array([_compared(row) for row in ours])
    weights, counts = compared.astype(float), compared.sum(axis=1, keepdims=True)
    known = np.isfinite(theirs)
    with np.errstate(all="ignore"):
        x = _centred(ours, compared)
        y = _centred(theirs, known)
        spread = weights @ (y**2).T - (weights @ y.T) ** 2 / counts
        explained = (x @ y.T) ** 2 / (spread * (x**2).sum(axis=1, keepdims=True))
    close = (explained > 0.7) & (weights @ (~known).T == 0)
    for row, other in zip(*np.nonzero(close)):
        unexplained = max(1 - explained[row, other], 1e-14)
        # Ties and repeats are not independent evidence, so the count of all values is only a first sieve.
        if unexplained ** (counts[row, 0] / 2 - 1) < CHANCE:
            original = theirs[other, compared[row]]
            if _is_telling(original) and unexplained ** (np.unique(original).size / 2 - 1) < CHANCE:
                yield int(row)


def _compared(values: np.ndarray) -> np.ndarray:
    """Which values a fit may use: none of a sorted list, since any two are alike, and not the one furthest out."""
    finite = np.isfinite(values)
    rises = np.diff(values[finite])
    distances = np.abs(np.where(finite, values, np.nan) - np.median(values[finite]))
    inner = distances < np.nanmax(distances)
    if (rises >= 0).all() or (rises <= 0).all() or inner.sum() < 4 or np.unique(values[inner]).size < 3:
        return np.zeros_like(finite)
    return inner


def _centred(rows: np.ndarray, counted: np.ndarray) -> np.ndarray:
    """Each row less its mean, and zero where it does not count."""
    values = np.where(counted, rows, 0)
    means = values.sum(axis=1, keepdims=True) / counted.sum(axis=1, keepdims=True).clip(1)
    return np.where(counted, values - means, 0)


def _is_telling(values: np.ndarray) -> bool:
    """Small whole numbers, and counts, are anybody's."""
    return bool((values % 1 != 0).any() or np.ptp(values) > max(8, 2 * np.unique(values).size))
