"""Pair tensors of two models by what they hold."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ..model import tensors
from ..model.case import Case

Arrays = Mapping[str, np.ndarray]
SAMPLE = 1024
LEAST_VALUES = 4  # with fewer different ones, two tensors may be alike by chance
LEAST_WEIGHT = 16


def distance(wanted: np.ndarray, got: np.ndarray) -> float:
    """The size of the difference, as a share of the size of `wanted`. Unrelated tensors are about 1.4 apart."""
    if wanted.shape != got.shape:
        return np.inf
    if wanted.dtype.kind not in "fiub" or got.dtype.kind not in "fiub":
        return 0.0 if np.array_equal(wanted, got) else np.inf
    first, second = _sample(wanted), _sample(got)
    gap = float(np.linalg.norm(first - second))
    return gap / (float(np.linalg.norm(first)) or gap) if gap else 0.0


def layouts(rank: int) -> list[tuple[int, ...]]:
    """As it is, with the channels last, and with the channels first."""
    if rank < 3:
        return [()]
    return list(dict.fromkeys([(), (0, *range(2, rank), 1), (0, rank - 1, *range(1, rank - 1))]))


def by_value(original: Arrays, converted: Arrays, near: float) -> Iterator[tuple[str, str, tuple[int, ...]]]:
    """Tensors that are each other's nearest, with the axes that transpose the first into the second."""
    candidates = _by_shape(converted)
    for shape, names in _by_shape(original).items():
        for axes in layouts(len(shape)):
            others = candidates.get(tuple(shape[axis] for axis in axes) if axes else shape)
            if not others:
                continue
            ours = np.stack([_sample(original[name].transpose(axes) if axes else original[name]) for name in names])
            theirs = np.stack([_sample(converted[name]) for name in others])
            sizes = (ours**2).sum(axis=1)[:, None]
            squares = (sizes + (theirs**2).sum(axis=1) - 2 * ours @ theirs.T) / sizes
            for row, column in enumerate(squares.argmin(axis=1)):
                if squares[row, column] < near**2 and squares[:, column].argmin() == row:
                    yield names[row], others[column], axes


class Index:
    """Finds an array among many."""

    def __init__(self, arrays: Sequence[np.ndarray]) -> None:
        self._positions: dict[tuple[int, ...], list[int]] = defaultdict(list)
        for position, array in enumerate(arrays):
            if array.dtype.kind in "fiub" and np.unique(_sample(array)).size >= LEAST_VALUES:
                self._positions[array.shape].append(position)
        self._samples = {
            shape: np.stack([_sample(arrays[position]) for position in some]) for shape, some in self._positions.items()
        }

    def nearest(self, array: np.ndarray, near: float) -> int | None:
        """Its position, if it is within that distance."""
        if array.shape not in self._samples or array.dtype.kind not in "fiub":
            return None
        samples = self._samples[array.shape]
        gaps = np.linalg.norm(samples - _sample(array), axis=1) / np.linalg.norm(samples, axis=1)
        return self._positions[array.shape][int(gaps.argmin())] if gaps.min() < near else None


def by_weights(original: Case, converted: Case) -> Iterator[tuple[str, str]]:
    """What one weight is applied to in both models. This holds even behind a fault, where the values differ."""
    theirs = _applied_to(converted)
    for mark, names in _applied_to(original).items():
        if len(names) == len(theirs.get(mark, ())) == 1:
            yield names[0], theirs[mark][0]


def _applied_to(case: Case) -> dict[tuple[int, float, float], list[str]]:
    """By a mark of each weight that a transpose, or a rounding to float16, leaves as it is."""
    found = defaultdict(list)
    for tensor in case.model.graph.initializer:
        readers = case.readers.get(tensor.name, ())
        if not tensors.is_float(tensor.data_type) or len(tensor.dims) < 2 or len(readers) != 1:
            continue
        weight, operands = tensors.to_array(tensor, case.folder), set(case.reads[readers[0]]) & case.varying
        if weight.size >= LEAST_WEIGHT and len(operands) == 1:
            with np.errstate(over="ignore"):
                found[weight.size, float(np.float16(weight.min())), float(np.float16(weight.max()))].append(
                    operands.pop()
                )
    return found


def _by_shape(arrays: Arrays) -> dict[tuple[int, ...], list[str]]:
    found = defaultdict(list)
    for name, array in arrays.items():
        if array.dtype.kind == "f" and np.unique(_sample(array)).size >= LEAST_VALUES:
            found[array.shape].append(name)
    return found


def _sample(array: np.ndarray) -> np.ndarray:
    stride = 2 * (array.size // (2 * SAMPLE)) + 1  # an odd one visits every column
    largest = float(np.finfo(np.float32).max)
    return np.nan_to_num(array.flat[::stride].astype(np.float64), posinf=largest, neginf=-largest)
